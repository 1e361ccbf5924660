"""A table as the user wrote it, and its columns as numbers, names and ids."""

import difflib
import re
import sys
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from fisheral.cli.layout import name_key
from fisheral.cli.numerals import COMMA, POINT, as_numbers, like_thousands, thousands
from fisheral.errors import InputError
from fisheral.messages import listing
from fisheral.typing import Float

BLANKS = (
    "",
    "-",
    "--",
    "NA",
    "N/A",
    "n/a",
    "na",
    "#N/A",
    "NaN",
    "nan",
    "NAN",
    "NULL",
    "null",
    "None",
    r"\nodata",
)
"""What stands for no value in a column of numbers."""

BLANK_LEVEL = "(blank)"

UNCALCULATED = "(not calculated)"
"""What stands in a workbook's cell whose formula has no value yet."""

_LIKE_A_NUMBER = (
    r"([A-Z]{3} |pH ?|(about|approx|ca?)\.? )?[^\w]{0,3}\d[\d.,:/'T+-]*([eE][-+]?\d+)?"
    r"(\s.*|[^\d\s-]\S{0,7})?"
)
"""A cell that is a number or resembles one, such as "12 mg", "<0.5", "USD 1,200" or a date."""

_INVISIBLE = "\x1b\\[[0-9;]*m|[\\x00-\\x1f\xad\u200b\u2060\ufeff]"
"""A terminal's colour codes, control characters and spaces without width."""

_TRUTH_VALUES = {"true": "1", "yes": "1", "false": "0", "no": "0"}


@dataclass
class Table:
    """The rows of data in one file.

    A column is converted only when it is asked for, so that one that is not used may hold anything.
    Methods take a column's name as the user spells it, and refuse a cell that could be misread.

    Attributes:
        path: the file.
        frame: the cells, by their row in the file. They are text, unless the format has types.
        separator: that of a text file.
        has_names: whether the columns were named by a header or by the user.
        decimal: the decimal mark, if the user has named it.
        stored: the cells that a workbook holds as numbers, to which no decimal mark applies. The
            other cells are NaN, and any other format has `None`.
    """

    path: Path
    frame: pd.DataFrame
    separator: str = ","
    has_names: bool = True
    decimal: str | None = None
    stored: pd.DataFrame | None = None
    _numbers: dict[str, pd.Series] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.frame)

    def note(self, text: str) -> None:
        """Tell the user something about this file."""
        print(f"{self.path.name}: {text}.", file=sys.stderr)

    def note_left_out(self, rows: Collection[int], reason: str) -> None:
        """Tell the user that these rows, if there are any, are not used."""
        if len(rows):
            which = (
                f"row {min(rows)}" if len(rows) == 1 else f"{len(rows):,} rows ({listing(rows, 5)})"
            )
            self.note(f"left out {which}: {reason}")

    def leave_out(self, rows: Collection[int], reason: str) -> None:
        """Remove rows by their numbers in the file, and tell the user why."""
        self.note_left_out(rows, reason)
        self.frame = self.frame.drop(rows) if len(rows) else self.frame

    def part(self, which: np.ndarray) -> "Table":
        """Return a table with only the rows of a mask, or those at some positions."""
        return replace(self, frame=self.frame.iloc[which], _numbers=dict(self._numbers))

    def has(self, name: str) -> bool:
        """Return whether there is such a column, whatever its case and spacing."""
        return name_key(name) in map(name_key, self.frame.columns)

    def find(self, name: str) -> str:
        """Return the file's spelling of the column that a user means by `name`."""
        advice = "" if self.has_names else " It has no header; name them with --columns."
        if any(name in column and not column.isidentifier() for column in self.frame.columns):
            advice += " In a formula, a name with odd characters goes in backticks."
        return closest(name, list(self.frame.columns), f"{self.path} has no column", advice)

    def place(self, row: int, name: str | None = None) -> str:
        """Name a row, or a cell, for a message."""
        return f"{self.path}, row {row}" + (f", column {self.find(name)!r}" if name else "")

    def text(self, name: str) -> pd.Series:
        """Return a column as text, without the marks that keep a spreadsheet from running it."""
        column = self.frame[self.find(name)]
        if column.dtype.kind == "f":  # whole numbers beside blanks
            column = column.astype(str).str.removesuffix(".0").where(column.notna())
        text = column.astype(str).fillna("").str.strip()
        if text.str.startswith(("'", '="')).any():
            text = text.str.replace(r"^'([-=+@])", r"\1", regex=True)
            text = text.str.replace(r'^="(.*)"$', r"\1", regex=True)
        return text

    def is_factor(self, name: str) -> bool:
        """Return whether a column holds words, and nothing that looks like a number."""
        if self.frame[self.find(name)].dtype.kind in "fiubmM":
            return False
        for text in (self.text(name)[:100], self.text(name)):  # the first few often settle it
            values = pd.Series(text.unique())
            if (values := values[~values.isin(BLANKS)]).str.fullmatch(_LIKE_A_NUMBER).any():
                return False
        return not values.str.lower().isin(_TRUTH_VALUES).all()

    def levels(self, name: str) -> pd.Series:
        """Return a column as the levels of a factor, with 3.0 as 3 and a name for blanks."""
        self._refuse_uncalculated(name)
        text = self.text(name).str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)
        return text.replace("", BLANK_LEVEL)

    def ids(self, name: str) -> pd.Series:
        """Return a column as ids, and refuse one that is blank or has been rounded."""
        self._refuse_uncalculated(name)
        ids = self.text(name)
        self._refuse(ids == "", name, "is blank, and every row needs an id")
        self._refuse(
            ids.str.fullmatch(r"\d\.\d+[eE]\+(1[1-9]|[2-9]\d)"),
            name,
            "is {!r}: the id has lost digits. Store ids as text",
        )
        return ids

    def numbers(self, name: str) -> Float[np.ndarray, " example"]:
        """Return a column as numbers, with NaN for a blank, and refuse any other cell."""
        if (key := self.find(name)) not in self._numbers:
            self._numbers[key] = self._parse(key)
        values = self._numbers[key]
        return (values if len(values) == len(self) else values.reindex(self.frame.index)).to_numpy()

    def rough_numbers(self, name: str) -> pd.Series:
        """Return numbers, with NaN where a cell holds none. Unlike `numbers`, this never raises."""
        stored = self._stored(name)
        return stored.fillna(as_numbers(self.written(name)[stored.isna()], self.decimal))

    def written(self, name: str) -> pd.Series:
        """Return the cells in which a mark could be misread, with stored fractions as blanks."""
        if self.frame[self.find(name)].dtype.kind in "fiub":
            return pd.Series("", self.frame.index)
        text = self.text(name)
        return text if self.stored is None else text.mask(self._stored(name) % 1 > 0, "")

    def holds_text(self, name: str) -> bool:
        """Return whether a format that has numbers stores this column as text all the same."""
        if self.stored is not None:
            return bool(self._stored(name).isna().all())
        dtype = self.frame[self.find(name)].dtype
        return isinstance(dtype, pd.ArrowDtype) and dtype.kind == "U"

    def _stored(self, name: str) -> pd.Series:
        """Return the cells that the file holds as numbers and not as text, and NaN for the rest."""
        column = (self.frame if self.stored is None else self.stored)[self.find(name)]
        if column.dtype.kind not in "fiub":
            return pd.Series(np.nan, self.frame.index)
        return column.astype(np.float64).reindex(self.frame.index)

    def _parse(self, name: str) -> pd.Series:
        """Return `rough_numbers`, once no cell is left that is neither a clear number nor blank."""
        self._refuse_uncalculated(name)
        values, text = self.rough_numbers(name), self.written(name)
        words = text[values.isna() & ~text.isin(BLANKS)]
        if values.isna().all() and words.str.lower().isin(_TRUTH_VALUES).all():
            return words.str.lower().map(_TRUTH_VALUES).astype(float).reindex(text.index)
        mark = f" with --decimal {self.decimal!r}" if self.decimal else ""
        self._refuse(
            words.notna(),
            name,
            f"is {{!r}}, which is not a plain number{mark}. Correct it, or if the column holds "
            f"names, pass --factor {name!r}",
        )
        if self.decimal is None:
            self.refuse_unclear(self._unclear_marks(text.str.lstrip("−")), name)
        self._refuse(np.isinf(values), name, "is {!r}, which is not finite")
        return values

    def refuse_unclear(self, cells: pd.Series, name: str) -> None:
        """Raise if the mask `cells` marks any, and ask for `--decimal`."""
        self._refuse(
            cells,
            name,
            "is {!r}, whose mark may be for decimals or thousands. Pass --decimal , or --decimal .",
        )

    def _unclear_marks(self, text: pd.Series) -> pd.Series:
        """Return which cells have a mark that could be for decimals or for thousands.

        A cell such as 1,5, in this column or another, proves that the file has decimal commas.
        """

        def proves_commas(cells: pd.Series) -> bool:
            return bool((cells.str.fullmatch(COMMA) & ~cells.str.fullmatch(thousands(","))).any())

        def others_have_decimal_commas() -> bool:
            others = map(self.part(np.arange(len(self))[:1000]).text, self.frame.columns)
            commas_separate = self.separator == "," and self.stored is None
            return not commas_separate and any(map(proves_commas, others))

        commas, points = (text.str.contains(mark, regex=False) for mark in ",.")
        if commas.any():
            unproven = points.any() or not (proves_commas(text) or others_have_decimal_commas())
            return commas if unproven else like_thousands(text, ",")
        comma_locale = points.any() and (self.separator == ";" or others_have_decimal_commas())
        if comma_locale and text[points].str.fullmatch(thousands(".")).all():
            return points
        return like_thousands(text, ".")

    def _refuse_uncalculated(self, name: str) -> None:
        if self.stored is not None:
            self._refuse(
                self.text(name) == UNCALCULATED,
                name,
                "is a formula that was never calculated. Open the workbook in a spreadsheet, "
                "recalculate it and save it, or write the values in place of the formulas",
            )

    def _refuse(self, faults: pd.Series, name: str, complaint: str) -> None:
        """Raise for the first cell that `faults` marks. Its text replaces {!r} in `complaint`."""
        if faults.any():
            row = faults.idxmax()
            complaint = complaint.replace("{!r}", repr(str(self.frame.at[row, self.find(name)])))
            raise InputError(f"{self.place(row, name)} {complaint}" + "." * (complaint[-1] != "."))


def id_keys(ids: pd.Series, numeric: bool = True) -> pd.Series:
    """Return what is left of ids after the changes that a spreadsheet or a typist may make.

    Case, invisible characters and leading zeros are dropped. If `numeric`, an id that is a number
    is replaced by its value, so that 1e3 and 1000 agree.
    """
    ids = ids.str.lower().str.replace(_INVISIBLE, "", regex=True)
    if numeric and (which := ids.str.fullmatch(POINT) & (ids.str.len() <= 15)).any():
        ids = ids.mask(which, ids[which].astype("float64[pyarrow]").astype(str))
    return ids.str.lstrip("0")


def comparable(table: Table, name: str) -> pd.Series:
    """Return a column as text that is the same for the same values, whatever the file's format.

    A fraction keeps the digits of single precision, which is the least that a format stores.
    """
    values = table.rough_numbers(name)
    with np.errstate(over="ignore"):
        rounded = values.where(values == values.round(), values.astype(np.float32))
    text = table.text(name).replace(list(BLANKS), "").str.casefold().replace(_TRUTH_VALUES)
    return text.mask(values.abs() < 1e15, (rounded + 0).astype(str).str.removesuffix(".0"))


def check_marks(tables: list[Table], name: str) -> None:
    """Refuse 3.910 in one table beside 950 in another, although each is clear by itself."""
    if len(tables) > 1 and tables[0].decimal is None:
        cells = pd.concat([table.written(name) for table in tables], keys=range(len(tables)))
        for mark in ".,":
            if (unclear := like_thousands(cells, mark, one_writer=False)).any():
                which = unclear.idxmax()[0]
                tables[which].refuse_unclear(unclear[which], name)


def factor(tables: list[Table], name: str, as_written: bool) -> pd.Categorical:
    """Join one column of all the tables as a factor.

    Unless `as_written`, two levels that look like one name typed in two ways are refused.
    """
    cells = pd.concat([table.levels(name) for table in tables], keys=range(len(tables)))
    column = pd.Categorical(cells)
    spellings: dict[str, str] = {}
    for level in () if as_written else column.categories:
        key = name_key(unicodedata.normalize("NFKC", re.sub(_INVISIBLE, "", level))).rstrip(".")
        if (other := spellings.setdefault(key, level)) != level:
            rare, usual = sorted((level, other), key=lambda spelling: (column == spelling).sum())
            which, row = (cells == rare).idxmax()
            raise InputError(
                f"{tables[which].place(row, name)} is {rare!r}, and others are {usual!r}. Write "
                f"them alike, or if they differ, pass --factor {name!r}."
            )
    return column


def closest(name: str, names: list[str], lacking: str, advice: str = "") -> str:
    """Return the one of `names` that differs from `name` at most in case and spacing.

    Raises:
        InputError: if there is not exactly one. The message starts with `lacking`, suggests similar
            names, and ends with `advice`.
    """
    if name in names:
        return name
    if len(similar := [known for known in names if name_key(known) == name_key(name)]) == 1:
        return similar[0]
    by_key = {name_key(known): known for known in names}
    similar = similar or [by_key[k] for k in difflib.get_close_matches(name_key(name), by_key, 2)]
    hint = f" Did you mean {' or '.join(map(repr, similar))}?" if similar else ""
    raise InputError(f"{lacking} {name!r}.{hint} There are: {listing(names) or 'none'}.{advice}")
