"""From a file to a `Table`."""

import csv
import gzip
import io
import json
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from fisheral.cli import layout
from fisheral.cli.layout import RULE, SAMPLE_LINES, WHITESPACE, Header
from fisheral.cli.table import BLANKS, Table
from fisheral.errors import FisheralError, InputError, optional

_TOTAL = r"(?i)(grand |sub[- ]?)?totals?\b.{0,24}|(zwischen|gesamt)?summe:?"
_MEAN = r"(?i)(sum|mean|average|avg|median|mittelwert|moyenne)s?\.?:?( \(.*\))?"
_SPREAD = (
    r"(?i)(s\.?d|sem?|std|st(d|andard)?[ .]*(dev|err)\w*|var(iance)?|(min|max)(imum)?|count|n)[.:]*"
)


def read(path: Path, wanted: Collection[str], encoding: str | None, names: list[str]) -> Table:
    """`wanted` are names that the header may have, and `names` serve if the file has none."""
    wanted = [*wanted, *names]
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    kind = path.name.lower().removesuffix(".gz").rpartition(".")[2]
    try:
        if kind in ("parquet", "pq") or path.is_dir():
            frame = pd.read_parquet(path, dtype_backend="pyarrow")
            return _typed(path, frame.reset_index(drop=frame.index.names == [None]))
        if kind in ("fits", "fit", "fts"):
            return _typed(path, _fits(path))
        if kind in ("xlsx", "xlsm", "xls", "ods"):
            return _sheet(path, wanted, names)
        return _text(path, wanted, encoding, names)
    except (FisheralError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{path} could not be read as a table: {error}") from error


def _typed(path: Path, frame: pd.DataFrame) -> Table:
    frame.index, frame.columns = 1 + np.arange(len(frame)), _distinct(list(map(str, frame.columns)))
    return Table(path, frame)


def _fits(path: Path) -> pd.DataFrame:
    table = optional("astropy.table", "fits").Table.read(
        path, unit_parse_strict="silent", character_as_bytes=False
    )
    return table[[name for name in table.colnames if table[name].ndim == 1]].to_pandas()


def _sheet(path: Path, wanted: Collection[str], names: list[str]) -> Table:
    def header(frame: pd.DataFrame) -> Header:
        return layout.header_of(frame[:SAMPLE_LINES].to_numpy().tolist(), wanted, names)

    def hits(name: str) -> int:
        return len({*map(layout.plain, header(sheets[name]).names)} & {*map(layout.plain, wanted)})

    found = pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="calamine")
    sheets = {name: own.map(_cell_text).astype(str) for name, own in found.items() if own.size}
    if not sheets:
        raise InputError(f"{path} is empty.")
    frame = sheets[name := max(sheets, key=hits)]
    table = _tidy(
        path, frame.set_axis(1 + np.arange(len(frame)))[header(frame).start :], header(frame), names
    )
    if len(sheets) > 1:
        table.note(f"read the sheet {name!r}, of {len(sheets)}")
    return table


def _cell_text(value: Any) -> str:
    """A long whole number has lost digits in a spreadsheet, and must not look as if it had not."""
    return (
        f"{value:.15E}"
        if isinstance(value, int | float) and abs(value) >= 1e15
        else str(value).strip()
    )


def _text(path: Path, wanted: Collection[str], encoding: str | None, names: list[str]) -> Table:
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        row = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, row {row} is not {error.encoding} text. Save it as UTF-8, or say which "
            "encoding it has, such as --encoding cp1252."
        ) from error
    stream = io.StringIO(text.rstrip("\x1a\0"), newline=None)
    lines = [stream.readline() for _ in range(SAMPLE_LINES)]
    while lines[-1].lstrip().startswith("#"):
        lines += [stream.readline() for _ in range(SAMPLE_LINES)]
    separator = layout.separator_of([line.rstrip("\n") for line in lines], wanted)
    rows, ends = _first_rows(lines, separator)
    header = layout.header_of(rows, wanted, names)
    if not header.width:
        raise InputError(f"{path} is empty.")
    rest = "".join(lines[[0, *ends][header.start] :]) + stream.read()
    split = _by_spaces if separator == WHITESPACE else _by_separator
    frame, odd = split(rest.rstrip("\n") + "\n", separator, header)
    remarks = [row for row, (count, line) in odd.items() if _is_remark(line, count, row, frame)]
    if faults := sorted(set(odd) - set(remarks)):
        count, line = odd[faults[0]]
        raise InputError(
            f"{path}, row {faults[0]} has {count} cells where the others have {header.width}: "
            f"{line[:60]!r}. Mark empty cells, and quote those that hold a separator."
        )
    table = _tidy(path, frame, header, names, separator)
    if not header.names:
        above = [i + 1 for i, row in enumerate(rows[: header.start]) if any(row)]
        table.say_skipped(above, "comments or titles")
    table.say_skipped([row for row in remarks if odd[row][1].strip()], "comments or rules")
    return table


def _first_rows(lines: list[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """Their cells, and the line at which each ends: a quoted cell may hold several."""
    if separator == WHITESPACE:
        return [layout.cells(line, separator) for line in lines], list(range(1, len(lines) + 1))
    reader = csv.reader(lines, delimiter=separator)
    found = [([cell.strip() for cell in row], reader.line_num) for row in reader]
    return [row for row, _ in found], [end for _, end in found]


Odd = dict[int, tuple[int, str]]
"""Rows with the wrong number of cells: that number, and their text."""


def _by_separator(text: str, separator: str, header: Header) -> tuple[pd.DataFrame, Odd]:
    odd: Odd = {}

    def aside(row: Any) -> str:
        odd[header.start + row.number] = row.actual_columns, row.text
        return "skip"

    names = [str(i) for i in range(header.width)]
    frame = arrow_csv.read_csv(
        pa.BufferReader(text.encode()),
        arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
        arrow_csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=aside,
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    ).to_pandas()
    numbers = header.start + 1 + np.arange(len(frame) + len(odd))
    frame.index = np.delete(numbers, np.array(list(odd), int) - header.start - 1)
    for _, column in frame.items() if '"' in text else ():
        # A quote that was never closed swallows whole rows.
        whole_row = rf"\n([^\n]*{re.escape(separator)}){{{max(1, header.width - 1)}}}"
        if (swallowing := column.str.contains(whole_row.replace("(", "(?:"))).any():
            raise ValueError(
                f"row {swallowing.idxmax()} opens a quote that runs on over other rows."
            )
    return frame.apply(lambda column: column.str.strip()), odd


def _by_spaces(text: str, separator: str, header: Header) -> tuple[pd.DataFrame, Odd]:
    lines = pd.Series(text.splitlines(), dtype=str)
    lines.index += header.start + 1
    lines = lines.str.replace(r"\s#\s.*", "", regex=True).str.strip()
    counts = lines.str.count(r'"[^"]*"|\S+')
    regular = (counts == header.width) & ~lines.str.startswith("#")
    frame = pd.read_csv(
        io.StringIO("\n".join(lines[regular])),
        sep=r"\s+",
        names=range(header.width),
        dtype=str,
        na_filter=False,
    )
    odd = {row: (counts[row], lines[row]) for row in lines.index[~regular]}
    return frame.set_axis(lines.index[regular]), odd


def _is_remark(line: str, count: int, row: int, frame: pd.DataFrame) -> bool:
    """A comment, a rule, or a few words below the table."""
    line = line.strip(" \t,;")
    below = not len(frame) or row > frame.index[-1]
    footer = (
        below
        and bool(re.match(r"[^\W\d]+\b.*[^\W\d]{3}", line))
        and (count == 1 or not re.search(r"\d", line))
    )
    return not line or line.startswith("#") or bool(re.fullmatch(RULE, line)) or footer


def _tidy(
    path: Path, frame: pd.DataFrame, header: Header, names: list[str], separator: str = ","
) -> Table:
    """Name the columns, and set aside the rows that are not data."""
    given = header.names or names
    while len(given) > header.width and not given[-1]:
        given = given[:-1]
    unnamed = frame.iloc[:, len(given) :] if given else frame.iloc[:, :0]
    if len(given) > header.width or (unnamed != "").any(axis=None):
        where = f"{path}, row {header.start} names" if header.names else "--columns names"
        raise InputError(
            f"{where} {len(given)} columns, but the rows of {path.name} have {header.width}."
        )
    frame = frame.iloc[:, : len(given) or None]
    frame.columns = _distinct(given or [""] * header.width)
    filled = frame != ""
    table = Table(path, frame[filled.any(axis=1)], separator, headed=bool(given))
    if not len(table):
        return table

    first = table.frame.iloc[:, int(filled.any().to_numpy().argmax())]
    ruled = table.frame[first.str.fullmatch(RULE)]
    table.skip(
        ruled.index[ruled.apply(lambda own: own.str.fullmatch(f"{RULE}|-*")).all(axis=1)], "rules"
    )
    remarks = table.frame.loc[first.index[first.str.startswith("#")]]
    table.skip(remarks.index[(remarks != "").sum(axis=1) < min(2, frame.shape[1])], "comments")
    if header.names:
        repeats = table.frame[table.frame.iloc[:, -1] == given[-1]]
        table.skip(repeats.index[(repeats == given).all(axis=1)], "repeats of the header")

    sample = table.frame[:SAMPLE_LINES]
    numeric = sample.apply(lambda column: column.str.fullmatch(layout.NUMBER.pattern))
    counted = numeric.columns[numeric[1:].mean() > 0.5]
    if (
        header.names
        and len(counted)
        and not numeric.iloc[0].any()
        and not sample[counted].iloc[0].isin(BLANKS).all()
    ):
        table.skip(sample.index[:1], "units")
    table.skip(_summaries(table.frame), "totals or averages")
    return table


def _summaries(frame: pd.DataFrame) -> list[int]:
    """Totals anywhere, and a closing block of statistics. A word that is common is a level."""
    rows: set[int] = set()
    for _, column in frame.iloc[:, :2].items():
        some = column[column.str.contains("otal|OTAL|umme")]  # the full pattern is slow
        totals = some.index[some.str.fullmatch(_TOTAL)]
        rows.update(totals if len(totals) <= max(2, len(column) // 4) else ())
        last = column[-8:]
        leads = last.str.fullmatch(_TOTAL) | last.str.fullmatch(_MEAN)
        block = last[(leads | last.str.fullmatch(_SPREAD))[::-1].cummin()[::-1]]
        if leads[block.index].any() and column.isin(block).sum() == len(block):
            rows.update(block.index)
    return sorted(rows)


def _distinct(names: list[str]) -> list[str]:
    """A name that is there twice is numbered both times, so that neither is taken by mistake."""
    names = [" ".join(name.split()) or f"col{i + 1}" for i, name in enumerate(names)]
    counts, seen = Counter(names), Counter[str]()
    found = []
    for name in names:
        seen[name] += 1
        found.append(name if counts[name] == 1 else f"{name}_{seen[name]}")
    return found
