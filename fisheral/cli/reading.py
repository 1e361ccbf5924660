"""From a file to a `Table`."""

import csv
import gzip
import io
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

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


def read(
    path: Path,
    wanted: Collection[str],
    encoding: str | None,
    names: list[str],
    decimal: str | None = None,
    label: str | None = None,
    data_rows: Collection[int] = (),
) -> Table:
    """The rows of data in a file.

    `wanted` are names that the header may have, and `names` serve if the file has none.
    `data_rows` are never taken for summaries.
    """
    table = _by_format(path, [*wanted, *names], encoding, names, label)
    table.decimal = decimal
    leave_out_summaries(table, wanted, data_rows)
    return table


def _by_format(
    path: Path, wanted: list[str], encoding: str | None, names: list[str], label: str | None
) -> Table:
    if not (file := workbooks.file_and_sheet(path)[0]).exists():
        raise InputError(f"{file} does not exist.")
    kind = file.name.lower().removesuffix(".gz").rpartition(".")[2]
    try:
        if kind in ("parquet", "pq") or path.is_dir():
            frame = dataset(path, keep_zeros=True).to_table().to_pandas(types_mapper=pd.ArrowDtype)
            return _typed(path, frame.reset_index(drop=frame.index.names == [None]))
        if kind in ("fits", "fit", "fts"):
            return _typed(path, _fits(path))
        if kind in workbooks.KINDS:
            return workbooks.read_sheet(path, wanted, names, label)
        return _text(path, wanted, encoding, names)
    except (FisheralError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{path} could not be read as a table: {error}") from error


def _typed(path: Path, frame: pd.DataFrame) -> Table:
    frame.index, frame.columns = 1 + np.arange(len(frame)), distinct(list(map(str, frame.columns)))
    return Table(path, frame)


def _fits(path: Path) -> pd.DataFrame:
    table = optional("astropy.table", "fits").Table.read(
        path, unit_parse_strict="silent", character_as_bytes=False
    )
    return table[[name for name in table.colnames if table[name].ndim == 1]].to_pandas()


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
    stream = io.StringIO(text.removeprefix("\ufeff").rstrip("\x1a\0"), newline=None)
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
    table = tidy(path, frame, header, names, separator)
    table.say_skipped(layout.passed_over(rows, header), "above the table")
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
