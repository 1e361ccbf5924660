"""Read a workbook as a `Table`: choose the sheet, and interpret its formulas and merged cells."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import pandas as pd
from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from fisheral.cli import layout, sheet_markup
from fisheral.cli.layout import SAMPLE_LINES, Header, name_key
from fisheral.cli.sheet_markup import Cell
from fisheral.cli.table import UNCALCULATED, Table, closest
from fisheral.cli.tidying import tidy
from fisheral.errors import InputError
from fisheral.messages import listing

KINDS = "xlsx", "xlsm", "xls", "ods"


def file_and_sheet(path: Path) -> tuple[Path, str | None]:
    """Split `book.xlsx:results` into the file and the sheet. Any other path names no sheet."""
    match = re.fullmatch(rf"(?i)(.+\.(?:{'|'.join(KINDS)})):(.+)", path.name)
    return (path.with_name(match[1]), match[2]) if match else (path, None)


def read_sheet(path: Path, expected: Collection[str], names: list[str], label: str | None) -> Table:
    """Read the sheet that `path` names, or else the one that has most of the expected columns.

    The arguments are those of `reading.read`.
    """
    file, name = file_and_sheet(path)
    excel = not sheet_markup.is_open_document(file)
    with file.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as book:
        sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        titles = [sheet.name for sheet in sheets]
        if name is not None:
            titles = [closest(name, titles, f"{file} has no sheet")]
        loaded = {title: book.get_sheet_by_name(title, load_merged_cells=excel) for title in titles}
    cells = {title: sheet.to_python(skip_empty_area=False) for title, sheet in loaded.items()}
    first_rows = {
        title: [list(map(_text, row)) for row in rows[:SAMPLE_LINES]]
        for title, rows in cells.items()
        if rows
    }
    headers = {title: layout.header_of(rows, expected, names) for title, rows in first_rows.items()}
    if not headers:
        raise InputError(f"{path} is empty.")
    visible = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    name = _choose_sheet(file, headers, visible, expected, cells)
    header = headers[name]
    grid = pd.DataFrame(cells[name], dtype=object)

    # A total that was never calculated has no number by which to recognise it, only its formula.
    totals = set()
    for (row, column), formula in sheet_markup.uncalculated_formulas(file, name).items():
        if row >= header.start and column < grid.shape[1]:
            grid.loc[row, column] = UNCALCULATED
            if sheet_markup.sums_up_its_column(formula, (row, column)):
                totals.add(row + 1)
    grid = grid.fillna("").sort_index()
    merged = (
        loaded[name].merged_cell_ranges
        if excel
        else sheet_markup.merged_in_open_document(file, name)
    )
    _fill_merged(grid, merged or [], header, list(map(name_key, header.names or names)), label)

    grid.index += 1
    grid = grid.loc[header.start + 1 :].drop(totals)
    table = tidy(path, grid.map(_text).astype(str), header, names)
    numbers = grid.iloc[:, : table.frame.shape[1]].map(_number).astype(float)
    table.stored = numbers.set_axis(table.frame.columns, axis=1)
    table.note_left_out(layout.passed_over(first_rows[name], header), "above the table")
    table.note_left_out(sorted(totals), "totals or averages")
    if len(headers) > 1:
        table.note(f"read the sheet {name!r}, of {len(headers)}")
    return table


def _choose_sheet(
    file: Path,
    headers: dict[str, Header],
    visible: list[str],
    expected: Collection[str],
    cells: Mapping[str, Sequence[Sequence[object]]],
) -> str:
    """Return the name of the sheet whose header has most of the expected columns.

    A hidden sheet is often an old version, so it serves only if no visible one could.

    Raises:
        InputError: if several sheets fit equally well and differ in their cells.
    """

    def fit(name: str) -> tuple[bool, bool, int]:
        hits = len({*map(name_key, headers[name].names)} & {*map(name_key, expected)})
        return hits > 0, name in visible, hits

    best = max(headers, key=fit)
    tied = [
        name
        for name, header in headers.items()
        if fit(name) == fit(best)
        and (fit(best)[0] or header.width == headers[best].width)
        and len(cells[name]) > header.start
    ]
    if any(cells[name] != cells[tied[0]] for name in tied):
        raise InputError(
            f"The sheets {listing(tied, 8)} of {file} fit equally well. Name the one that you "
            f"mean, as in '{file}:{tied[0]}'."
        )
    return tied[0] if tied else best


def _fill_merged(
    grid: pd.DataFrame,
    merged: list[tuple[Cell, Cell]],
    header: Header,
    columns: list[str],
    label: str | None,
) -> None:
    """Copy each merged cell into all the rows that it spans, unless it is a label."""
    has_content = (grid != "").any(axis=1)
    for (top, column), (bottom, _) in merged:
        if top >= header.start and top in grid.index and column < grid.shape[1]:
            if label is not None and columns[column : column + 1] == [name_key(label)]:
                continue
            rows = has_content.loc[top:bottom]
            grid.loc[rows.index[rows], column] = grid.at[top, column]


def _number(value: object) -> float:
    """Return a cell's value if it is stored as a number, and NaN otherwise."""
    return value if isinstance(value, int | float) and not isinstance(value, bool) else math.nan


def _text(value: object) -> str:
    """Return a cell's value as the text that a user would have typed."""
    if math.isnan(number := _number(value)):
        return str(value).strip()
    # A long whole number has lost digits in a spreadsheet, and must not look as if it had not.
    return f"{number:.15E}" if abs(number) >= 1e15 else str(number).removesuffix(".0")
