"""Write tables and pictures, with the user's text kept as text."""

import io
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import pandas as pd

from fisheral.cli import reading
from fisheral.cli.destinations import replacing
from fisheral.cli.layout import NUMBER
from fisheral.cli.table import Table
from fisheral.errors import InputError, optional

TABLES = ".csv", ".tsv", ".xlsx", ".parquet"
PICTURES = ".png", ".pdf", ".svg"

_SAFE_NUMBER = r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d{1,2})?"


def write_table(
    frame: pd.DataFrame,
    path: Path,
    texts: Collection[str] = (),
    separator: str = ",",
    is_ours: Callable[[Table], bool] | None = None,
) -> None:
    """`texts` are columns that stay text whatever they hold. `separator` is the user's own.

    `is_ours` recognises an earlier output by its content. By default it has the same columns.
    """

    def is_disposable(old: Path) -> bool:
        try:
            with redirect_stderr(io.StringIO()) as notes:
                table = reading.read(old, list(frame), None, [])
            # A note tells of rows or sheets that an output does not have.
            same = list(table.frame) == list(frame) if is_ours is None else is_ours(table)
            return same and not notes.getvalue()
        except (InputError, UnicodeError):
            return False

    with replacing(path, is_disposable) as draft:
        match path.suffix.lower():
            case ".parquet":
                _with_numbers(frame, texts).to_parquet(draft, index=False)
            case ".xlsx":
                _write_sheet(_with_numbers(frame, texts), draft)
            case suffix:
                separator = "\t" if suffix == ".tsv" else ";" if separator == ";" else ","
                commas = separator == ";" and frame.astype(str).map(_has_comma).any(axis=None)
                guarded = frame.apply(lambda column: _guarded_column(column, column.name in texts))
                text = guarded.rename(columns=_guarded).to_csv(
                    index=False, sep=separator, decimal="," if commas else ".", lineterminator="\n"
                )
                # Excel takes a file without the mark for a local encoding.
                draft.write_text(text, "ascii" if text.isascii() else "utf-8-sig", newline="")


@contextmanager
def picture(path: Path) -> Iterator[Any]:
    """Two axes to draw on."""
    figure = optional("matplotlib.figure", "plots").Figure((10, 4), layout="constrained")
    yield figure.subplots(1, 2)
    with replacing(path, lambda old: b"Matplotlib" in old.read_bytes()) as draft:
        figure.savefig(draft, dpi=110)
    print(f"Wrote the plot to {path}.")


def _has_comma(cell: Any) -> bool:
    return bool(re.fullmatch(r"-?\d+,\d+", str(cell)))


def _guarded_column(column: pd.Series, is_text: bool) -> pd.Series:
    if column.dtype.kind in "fiub" and not is_text:
        return column
    return column.astype(object).map(lambda cell: _guarded(cell, is_text))


def _guarded(cell: Any, is_text: bool = True) -> Any:
    """With an apostrophe before text that a spreadsheet would run."""
    runs = isinstance(cell, str) and re.match(r"\s*[-=+@]", cell)
    return f"'{cell}" if runs and (is_text or not NUMBER.fullmatch(cell)) else cell


def _with_numbers(frame: pd.DataFrame, texts: Collection[str]) -> pd.DataFrame:
    """Columns of text become numbers where no digit would be lost."""

    def converted(column: pd.Series) -> pd.Series:
        if column.name in texts:
            return column.astype(str)
        if (
            not pd.api.types.is_string_dtype(column)
            or not column.str.fullmatch(f"({_SAFE_NUMBER})?").all()
        ):
            return column
        return pd.to_numeric(column.replace("", None))

    return pd.DataFrame({name: converted(frame[name]) for name in frame.columns})


def _write_sheet(frame: pd.DataFrame, path: Path) -> None:
    """Long integers and times with a zone go as text, since a sheet holds neither."""
    long = [
        name
        for name in frame.columns
        if frame[name].dtype.kind in "iu" and frame[name].abs().max() >= 1e15
    ]
    long += [
        name
        for name in frame.columns
        if "tz=" in repr(frame[name].dtype) or hasattr(frame[name].dtype, "tz")
    ]
    with pd.ExcelWriter(path, engine="xlsxwriter") as writer:
        writer.book.add_worksheet("picks").add_write_handler(str, _write_text)
        frame.astype(dict.fromkeys(long, str)).to_excel(writer, sheet_name="picks", index=False)


def _write_text(sheet: Any, row: int, column: int, text: str, *style: Any) -> Any:
    """XlsxWriter by itself would make a formula of {=A1}, whatever its options say."""
    return sheet.write_string(row, column, text, *style) if text else None
