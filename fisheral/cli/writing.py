"""Write tables and pictures, with the user's text kept as text."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from xlsxwriter import format as formats
from xlsxwriter import worksheet

from fisheral.cli.destinations import replacing
from fisheral.cli.layout import NUMBER
from fisheral.errors import optional

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TABLES = ".csv", ".tsv", ".xlsx", ".parquet"
PICTURES = ".png", ".pdf", ".svg"


def write_table(
    frame: pd.DataFrame,
    path: Path,
    texts: Collection[str] = (),
    separator: str = ",",
) -> None:
    """Write a table in the format that the ending of `path` names.

    Args:
        frame: the table.
        path: where it goes. A file that a user has edited is not replaced.
        texts: the columns that stay text, whatever they hold.
        separator: that of the user's file. A `.csv` keeps a semicolon, and otherwise has commas.
    """
    frame = frame.astype(dict.fromkeys(texts, str))
    with replacing(path) as draft:
        match path.suffix.lower():
            case ".parquet":
                frame.to_parquet(draft, index=False)
            case ".xlsx":
                _write_sheet(frame, draft)
            case suffix:
                separator = "\t" if suffix == ".tsv" else ";" if separator == ";" else ","
                commas = separator == ";" and any(
                    column.astype(str).str.fullmatch(r"-?\d+,\d+").any()
                    for _, column in frame.items()
                )
                escaped = frame.apply(lambda column: _escaped_column(column, column.name in texts))
                text = escaped.rename(columns=_escaped).to_csv(
                    index=False, sep=separator, decimal="," if commas else ".", lineterminator="\n"
                )
                # Excel takes a file without a byte order mark for a local encoding.
                draft.write_text(text, "ascii" if text.isascii() else "utf-8-sig", newline="")


@contextmanager
def picture(path: Path) -> Iterator[tuple["Axes", "Axes"]]:
    """Yield two axes to draw on, side by side, and then save the figure at `path`."""
    figure = optional("matplotlib.figure", "plots").Figure((10, 4), layout="constrained")
    yield tuple(figure.subplots(1, 2))
    with replacing(path) as draft:
        figure.savefig(draft, dpi=110)
    print(f"Wrote the plot to {path}.")


def _escaped_column(column: pd.Series, is_text: bool) -> pd.Series:
    if column.dtype.kind in "fiub":
        return column
    return column.astype(object).map(lambda cell: _escaped(cell, is_text))


def _escaped(cell: object, is_text: bool = True) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and re.match(r"\s*[-=+@]", cell):
        return f"'{cell}" if is_text or not NUMBER.fullmatch(cell) else cell
    return cell


def _write_sheet(frame: pd.DataFrame, path: Path) -> None:
    """Write a workbook. Long integers and times with a zone go as text: a sheet holds neither."""
    as_text = {
        name: str
        for name, column in frame.items()
        if (column.dtype.kind in "iu" and (column.abs() >= 1e15).any())
        or "tz=" in repr(column.dtype)
        or hasattr(column.dtype, "tz")
    }
    with pd.ExcelWriter(path, engine="xlsxwriter") as writer:
        writer.book.add_worksheet("picks").add_write_handler(str, _write_text)
        frame.astype(as_text).to_excel(writer, sheet_name="picks", index=False)


def _write_text(
    sheet: worksheet.Worksheet, row: int, column: int, text: str, *style: formats.Format
) -> int | None:
    """Write a cell as text. XlsxWriter would make a formula of {=A1}, whatever its options say."""
    return sheet.write_string(row, column, text, *style) if text else None
