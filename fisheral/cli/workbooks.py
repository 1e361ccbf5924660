"""From a workbook to a `Table`: which sheet is meant, and what its cells hold."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from fisheral.cli import layout, sheet_markup
from fisheral.cli.layout import SAMPLE_LINES, Header, plain
from fisheral.cli.table import UNCALCULATED, Table, closest
from fisheral.cli.tidying import tidy
from fisheral.errors import InputError
from fisheral.messages import listing

KINDS = "xlsx", "xlsm", "xls", "ods"


def file_and_sheet(path: Path) -> tuple[Path, str | None]:
    """The parts of book.xlsx:results. Any other path names no sheet."""
    found = re.fullmatch(rf"(?i)(.+\.(?:{'|'.join(KINDS)})):(.+)", path.name)
    return (path.with_name(found[1]), found[2]) if found else (path, None)


def read_sheet(path: Path, wanted: Collection[str], names: list[str], label: str | None) -> Table:
    """The sheet that `path` names, or else the visible one with most of the `wanted` columns."""
    file, name = file_and_sheet(path)
    with file.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as book:
        sheets = [own for own in book.sheets_metadata if own.typ == SheetTypeEnum.WorkSheet]
        every = [own.name for own in sheets]
        if name is not None:
            every = [closest(name, every, f"{file} has no sheet")]
        excel = not sheet_markup.is_open_document(file)
        loaded = {own: book.get_sheet_by_name(own, load_merged_cells=excel) for own in every}
    cells = {own: sheet.to_python(skip_empty_area=False) for own, sheet in loaded.items()}
    tops = {
        own: [list(map(_text, row)) for row in rows[:SAMPLE_LINES]] for own, rows in cells.items()
    }
    headers = {own: layout.header_of(tops[own], wanted, names) for own in every if cells[own]}
    if not headers:
        raise InputError(f"{path} is empty.")
    visible = [own.name for own in sheets if own.visible == SheetVisibleEnum.Visible]
    name = _meant(file, headers, visible, wanted, cells)
    header, grid = headers[name], pd.DataFrame(cells[name], dtype=object)

    totals = set()
    for (row, column), formula in sheet_markup.uncalculated_formulas(file, name).items():
        if row >= header.start and column < grid.shape[1]:
            grid.loc[row, column] = UNCALCULATED
            totals |= (
                {row + 1} if sheet_markup.sums_up_its_column(formula, (row, column)) else set()
            )
    grid = grid.fillna("").sort_index()
    merged = (
        loaded[name].merged_cell_ranges
        if excel
        else sheet_markup.merged_in_open_document(file, name)
    )
    _fill_merged(grid, merged, header, [plain(own) for own in header.names or names], label)

    grid.index += 1
    grid = grid.loc[header.start + 1 :].drop(totals)
    table = tidy(path, grid.map(_text).astype(str), header, names)
    numbers = grid.iloc[:, : table.frame.shape[1]].map(_number).astype(float)
    table.stored = numbers.set_axis(table.frame.columns, axis=1)
    table.say_skipped(layout.passed_over(tops[name], header), "above the table")
    table.say_skipped(sorted(totals), "totals or averages")
    if len(headers) > 1:
        table.note(f"read the sheet {name!r}, of {len(headers)}")
    return table


def _meant(
    file: Path,
    headers: dict[str, Header],
    visible: list[str],
    wanted: Collection[str],
    cells: dict[str, Any],
) -> str:
    """A hidden sheet is often an old version, so it serves only if no visible one could."""

    def hits(name: str) -> int:
        return len({*map(plain, headers[name].names)} & {*map(plain, wanted)})

    shown = [name for name in headers if name in visible]
    if not shown or (not any(map(hits, shown)) and any(map(hits, headers))):
        shown = list(headers)
    best = max(shown, key=hits)
    rivals = [
        name
        for name in shown
        if hits(name) == hits(best)
        and (hits(best) or headers[name].width == headers[best].width)
        and len(cells[name]) > headers[name].start
    ]
    if any(cells[name] != cells[rivals[0]] for name in rivals):
        raise InputError(
            f"The sheets {listing(rivals, 8)} of {file} fit equally well. Name the one that you "
            f"mean, as in '{file}:{rivals[0]}'."
        )
    return rivals[0] if rivals else best


def _fill_merged(
    grid: pd.DataFrame, merged: Any, header: Header, columns: list[str], label: str | None
) -> None:
    """A cell that spans several rows holds for each of them. A label is still measured once."""
    has_content = (grid != "").any(axis=1)
    for (top, column), (bottom, _) in merged:
        if top >= header.start and top in grid.index and column < grid.shape[1]:
            if label is not None and columns[column : column + 1] == [plain(label)]:
                continue
            rows = has_content.loc[top:bottom]
            grid.loc[rows.index[rows], column] = grid.at[top, column]


def _number(value: Any) -> float:
    return value if type(value) in (int, float) else np.nan


def _text(value: Any) -> str:
    if type(value) not in (int, float):
        return str(value).strip()
    # A long whole number has lost digits in a spreadsheet, and must not look as if it had not.
    return f"{value:.15E}" if abs(value) >= 1e15 else str(value).removesuffix(".0")
