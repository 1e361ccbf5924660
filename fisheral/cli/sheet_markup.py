"""What a workbook's XML says about its cells, beyond the values that calamine reads from it.

Rows and columns are counted from 0.
"""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from xlsxwriter.utility import xl_cell_to_rowcol

Cell = tuple[int, int]
"""A row and a column."""

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"


def uncalculated_formulas(path: Path, sheet: str) -> dict[Cell, str]:
    """Return the formulas that were never calculated, as in a workbook that a program wrote."""
    if _has_part(path, "xl/workbook.xml"):
        return _uncalculated_in_excel(path, sheet)
    return {
        place: cell.attrib[f"{_TABLE}formula"]
        for place, cell in (_open_document_cells(path, sheet) if is_open_document(path) else ())
        if f"{_TABLE}formula" in cell.attrib
        and not len(cell)
        and not any(re.match(f"{_OFFICE}.*value$", key) for key in cell.attrib)
    }


def is_open_document(path: Path) -> bool:
    return _has_part(path, "content.xml")


def merged_in_open_document(path: Path, sheet: str) -> list[tuple[Cell, Cell]]:
    """Return the first and the last cell of each run of cells that is merged downward."""
    return [
        ((row, column), (row + int(height) - 1, column))
        for (row, column), cell in _open_document_cells(path, sheet)
        if (height := cell.get(f"{_TABLE}number-rows-spanned"))
    ]


def sums_up_its_column(formula: str, cell: Cell) -> bool:
    """Return whether the formula is one function of cells in its own column, as a total is."""
    bare = re.sub(r"^(OF:)?=|[$\[\].]", "", formula.upper())
    match = re.fullmatch(r"\w+\((?:\d+[,;])?([A-Z]{1,3})\d+:\1\d+\)", bare)
    return match is not None and xl_cell_to_rowcol(f"{match[1]}1")[1] == cell[1]


def _has_part(path: Path, name: str) -> bool:
    return zipfile.is_zipfile(path) and zipfile.Path(path, name).exists()


def _uncalculated_in_excel(path: Path, sheet: str) -> dict[Cell, str]:
    """Find the formulas without a value in one sheet of an Excel workbook."""
    with zipfile.ZipFile(path) as archive:
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        entry = next(node for node in book.iterfind(".//{*}sheet") if node.get("name") == sheet)
        link = next(value for key, value in entry.items() if key.endswith("}id"))
        target = next(node.attrib["Target"] for node in links if node.get("Id") == link)
        markup = archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
    if not re.search(rb"<(\w+:)?f[ >/]", markup):
        return {}
    formulas = {place: cell for place, cell in _excel_cells(markup) if cell.findall("{*}f")}
    values = {place: cell.findtext("{*}v") or "" for place, cell in formulas.items()}
    # Some programs store 0 for every formula, and ask the spreadsheet to calculate on opening.
    asked = any(node.get("fullCalcOnLoad") in ("1", "true") for node in book.iterfind("{*}calcPr"))
    calculated = {column for (_, column), value in values.items() if value not in ("", "0")}
    return {
        place: cell.findtext("{*}f", "")
        for place, cell in formulas.items()
        if (values[place] == "" and cell.get("t") not in ("str", "inlineStr"))
        or (values[place] == "0" and asked and place[1] not in calculated)
    }


def _excel_cells(markup: bytes) -> Iterator[tuple[Cell, ElementTree.Element]]:
    """Yield the place and the element of each cell. One that names no place follows the last."""
    row = -1
    for line in ElementTree.fromstring(markup).iterfind("{*}sheetData/{*}row"):
        row = int(line.get("r", row + 2)) - 1
        column = -1
        for cell in line:
            column = xl_cell_to_rowcol(cell.attrib["r"])[1] if "r" in cell.attrib else column + 1
            yield (row, column), cell


def _open_document_cells(path: Path, sheet: str) -> Iterator[tuple[Cell, ElementTree.Element]]:
    """Yield the place and the element of each cell. A run of equal cells comes only once."""
    with zipfile.ZipFile(path) as archive:
        content = ElementTree.fromstring(archive.read("content.xml"))
    table = next(
        node for node in content.iter(f"{_TABLE}table") if node.get(f"{_TABLE}name") == sheet
    )
    row = 0
    for line in table.iter(f"{_TABLE}table-row"):
        column = 0
        for cell in line:
            yield (row, column), cell
            column += int(cell.get(f"{_TABLE}number-columns-repeated", 1))
        row += int(line.get(f"{_TABLE}number-rows-repeated", 1))
