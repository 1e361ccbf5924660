"""What a workbook's XML says about its cells, beyond the values that calamine reads from it.

Rows and columns are counted from 0.
"""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

Cell = tuple[int, int]

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"


def uncalculated_formulas(path: Path, sheet: str) -> dict[Cell, str]:
    """The formulas that no spreadsheet has calculated, as in a workbook that a program wrote."""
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
    """The first and the last cell of each run of cells that is merged downward."""
    return [
        ((row, column), (row + int(height) - 1, column))
        for (row, column), cell in _open_document_cells(path, sheet)
        if (height := cell.get(f"{_TABLE}number-rows-spanned"))
    ]


def sums_up_its_column(formula: str, cell: Cell) -> bool:
    """Whether the formula is one function of cells in its own column, as a total is."""
    bare = re.sub(r"^(OF:)?=|[$\[\].]", "", formula.upper())
    found = re.fullmatch(r"\w+\((?:\d+[,;])?([A-Z]+)\d+:\1\d+\)", bare)
    return found is not None and _column(found[1]) == cell[1]


def _has_part(path: Path, name: str) -> bool:
    return zipfile.is_zipfile(path) and zipfile.Path(path, name).exists()


def _uncalculated_in_excel(path: Path, sheet: str) -> dict[Cell, str]:
    with zipfile.ZipFile(path) as archive:
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        entry = next(own for own in book.iterfind(".//{*}sheet") if own.get("name") == sheet)
        link = next(value for key, value in entry.items() if key.endswith("}id"))
        target = next(own.attrib["Target"] for own in links if own.get("Id") == link)
        markup = archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
    if not re.search(rb"<(\w+:)?f[ >/]", markup):
        return {}
    empty, zeros, calculated = {}, {}, set()
    row = -1
    for line in ElementTree.fromstring(markup).iterfind("{*}sheetData/{*}row"):
        row, column = int(line.get("r", row + 2)) - 1, -1
        for cell in line:
            column = _column(cell.attrib["r"]) if "r" in cell.attrib else column + 1
            if (formula := cell.findtext("{*}f")) is None:
                continue
            if (value := cell.findtext("{*}v")) == "0":
                zeros[row, column] = formula
            elif value or cell.get("t") in ("str", "inlineStr"):
                calculated.add(column)
            else:
                empty[row, column] = formula
    # Such a program stores 0 for every value, and asks the spreadsheet to calculate on opening.
    asked = any(own.get("fullCalcOnLoad") in ("1", "true") for own in book.iterfind("{*}calcPr"))
    return empty | {cell: own for cell, own in zeros.items() if asked and cell[1] not in calculated}


def _open_document_cells(path: Path, sheet: str) -> Iterator[tuple[Cell, ElementTree.Element]]:
    with zipfile.ZipFile(path) as archive:
        content = ElementTree.fromstring(archive.read("content.xml"))
    table = next(own for own in content.iter(f"{_TABLE}table") if own.get(f"{_TABLE}name") == sheet)
    row = 0
    for line in table.iter(f"{_TABLE}table-row"):
        column = 0
        for cell in line:
            yield (row, column), cell
            column += int(cell.get(f"{_TABLE}number-columns-repeated", 1))
        row += int(line.get(f"{_TABLE}number-rows-repeated", 1))


def _column(reference: str) -> int:
    """0 for A7, and 26 for AA7."""
    letters = reference.rstrip("0123456789")[::-1]
    return sum((ord(letter) - ord("A") + 1) * 26**i for i, letter in enumerate(letters)) - 1
