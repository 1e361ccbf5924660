"""Read a file of any supported format as a `Table`."""

import csv
import gzip
import io
import json
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from fisheral.cli import layout, workbooks
from fisheral.cli.layout import RULE, SAMPLE_LINES, WHITESPACE, Header
from fisheral.cli.summaries import leave_out_summaries
from fisheral.cli.table import Table
from fisheral.cli.tidying import distinct, tidy
from fisheral.errors import FisheralError, InputError, optional
from fisheral.tables.parquet import dataset

_COMMENT = re.compile(r"\s#\s.*")
_CELL = re.compile(r'"[^"]*"\S*|\S+')

IrregularRows = dict[int, tuple[int, str]]
"""For each row that has the wrong number of cells, that number and the row's text."""


def read(
    path: Path,
    expected: Collection[str],
    encoding: str | None,
    names: list[str],
    decimal: str | None = None,
    label: str | None = None,
    data_rows: Collection[int] = (),
) -> Table:
    """Read the rows of data in a file, and tell the user which other rows were left out.

    Args:
        path: the file, a folder of Parquet files, or a sheet as in `book.xlsx:results`.
        expected: the columns that the command needs, which help to find the sheet and the header.
        encoding: that of a text file, or `None` for any form of Unicode.
        names: the names of the columns, for a file that has no header.
        decimal: the decimal mark, if the user has named it.
        label: the column of labels, in which a merged cell counts only once.
        data_rows: rows that are never taken for summaries.

    Raises:
        InputError: if the file cannot be read, or could be read in more than one way.
    """
    table = _read_by_format(path, [*expected, *names], encoding, names, label)
    table.decimal = decimal
    leave_out_summaries(table, expected, data_rows)
    return table


def _read_by_format(
    path: Path, expected: list[str], encoding: str | None, names: list[str], label: str | None
) -> Table:
    if not (file := workbooks.file_and_sheet(path)[0]).exists():
        raise InputError(f"{file} does not exist.")
    kind = file.name.lower().removesuffix(".gz").rpartition(".")[2]
    try:
        if kind in ("parquet", "pq") or path.is_dir():
            frame = dataset(path, keep_zeros=True).to_table().to_pandas(types_mapper=pd.ArrowDtype)
            return _typed_table(path, frame.reset_index(drop=frame.index.names == [None]))
        if kind in ("fits", "fit", "fts"):
            return _typed_table(path, _read_fits(path))
        if kind in workbooks.KINDS:
            return workbooks.read_sheet(path, expected, names, label)
        return _read_text(path, expected, encoding, names)
    except (FisheralError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{path} could not be read as a table: {error}") from error


def _typed_table(path: Path, frame: pd.DataFrame) -> Table:
    """Wrap a frame from a format that stores types, and number its rows from 1."""
    names = distinct(list(map(str, frame.columns)))
    return Table(path, frame.set_axis(1 + np.arange(len(frame))).set_axis(names, axis=1))


def _read_fits(path: Path) -> pd.DataFrame:
    table = optional("astropy.table", "fits").Table.read(
        path, unit_parse_strict="silent", character_as_bytes=False
    )
    return table[[name for name in table.colnames if table[name].ndim == 1]].to_pandas()


def _read_text(
    path: Path, expected: Collection[str], encoding: str | None, names: list[str]
) -> Table:
    """Decode a text file, find its separator and its header, and split it into cells."""
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        row = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, row {row} is not {error.encoding} text. Save it as UTF-8, or say which "
            "encoding it has, such as --encoding cp1252."
        ) from error
    stream = io.StringIO(text.removeprefix("\ufeff").rstrip("\x1a\0"), newline=None)
    lines = [stream.readline() for _ in range(SAMPLE_LINES)]
    while lines[-1].lstrip().startswith("#"):
        lines += [stream.readline() for _ in range(SAMPLE_LINES)]
    separator = layout.separator_of([line.rstrip("\n") for line in lines], expected)
    rows, ends = _first_rows(lines, separator)
    header = layout.header_of(rows, expected, names)
    if not header.width:
        raise InputError(f"{path} is empty.")
    rest = "".join(lines[[0, *ends][header.start] :]) + stream.read()
    if separator == WHITESPACE:
        rest = "\n".join(map(_with_tabs, rest.splitlines()))
    frame, irregular = _split(rest.rstrip("\n") + "\n", separator.replace(WHITESPACE, "\t"), header)
    remarks = [
        row for row, (count, line) in irregular.items() if _is_remark(line, count, row, frame)
    ]
    if faults := sorted(set(irregular) - set(remarks)):
        count, line = irregular[faults[0]]
        raise InputError(
            f"{path}, row {faults[0]} has {count} cells where the others have {header.width}: "
            f"{line[:60]!r}. Mark empty cells, and quote those that hold a separator."
        )
    table = tidy(path, frame, header, names, separator)
    table.note_left_out(layout.passed_over(rows, header), "above the table")
    table.note_left_out([row for row in remarks if irregular[row][1].strip()], "comments or rules")
    return table


def _first_rows(lines: list[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """Return the cells of each row, and the line at which it ends. A quoted cell may span lines."""
    if separator == WHITESPACE:
        return [layout.cells(line, separator) for line in lines], list(range(1, len(lines) + 1))
    reader = csv.reader(lines, delimiter=separator)
    rows = [([cell.strip() for cell in row], reader.line_num) for row in reader]
    return [row for row, _ in rows], [end for _, end in rows]


def _split(text: str, separator: str, header: Header) -> tuple[pd.DataFrame, IrregularRows]:
    """Split the text below the header into regular rows, indexed as in the file, and the rest."""
    irregular: IrregularRows = {}

    def set_aside(row: arrow_csv.InvalidRow) -> str:
        irregular[header.start + row.number] = row.actual_columns, row.text
        return "skip"

    names = [str(i) for i in range(header.width)]
    frame = arrow_csv.read_csv(
        pa.BufferReader(text.encode()),
        arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
        arrow_csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    ).to_pandas()
    numbers = header.start + 1 + np.arange(len(frame) + len(irregular))
    frame.index = np.delete(numbers, np.array(list(irregular), int) - header.start - 1)
    for _, column in frame.items() if '"' in text else ():
        # A quote that was never closed swallows whole rows.
        whole_row = rf"\n([^\n]*{re.escape(separator)}){{{max(1, header.width - 1)}}}"
        if (swallowing := column.str.contains(whole_row.replace("(", "(?:"))).any():
            raise ValueError(
                f"row {swallowing.idxmax()} opens a quote that runs on over other rows."
            )
    return frame.apply(lambda column: column.str.strip()), irregular


def _with_tabs(line: str) -> str:
    """Put a tab between cells that are separated by runs of spaces, and drop a comment's text."""
    line = _COMMENT.sub("", line).strip()
    return "#" if line.startswith("#") else "\t".join(_CELL.findall(line))


def _is_remark(line: str, count: int, row: int, frame: pd.DataFrame) -> bool:
    """Return whether a line with `count` cells is blank, a comment, a rule or a closing remark."""
    line = line.strip(" \t,;")
    below = not len(frame) or row > frame.index[-1]
    footer = (
        below
        and bool(re.match(r"[^\W\d]+\b.*[^\W\d]{3}", line))
        and (count == 1 or not re.search(r"\d", line))
    )
    return not line or line.startswith("#") or bool(re.fullmatch(RULE, line)) or footer
