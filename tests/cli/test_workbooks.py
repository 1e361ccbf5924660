"""A workbook gives the values that its user sees, or a message that names the cell or sheet."""

from pathlib import Path
from zipfile import ZipFile

import numpy as np
import openpyxl
import pytest
import xlsxwriter
from numpy.testing import assert_array_equal

import fisheral as fal
from fisheral.cli import reading

ROWS = [["name", "x", "y"], ["a", 1, 2.5], ["b", 950, 0], ["c", 3.125, 7.25]]
OLD = [ROWS[0], ["a", 1, 99]]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name="book.xlsx", **options):
    return reading.read(Path(name), ["name", "x", "y"], None, [], **options)


def save(sheets, states=(), merged=()):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = dict(states).get(name, "visible")
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    book.active = len(sheets) - 1
    book.save("book.xlsx")


def save_with_zeros(rows, values=()):
    """XlsxWriter stores 0 for a formula, unless it is given the value."""
    with xlsxwriter.Workbook("book.xlsx") as book:
        sheet = book.add_worksheet()
        for i, row in enumerate(rows):
            sheet.write_row(i, 0, row)
        for cell, value in values:
            sheet.write_formula(cell, f"={value}", None, value)


def assert_clean(table):
    assert_array_equal([table.numbers("x"), table.numbers("y")], [[1, 950, 3.125], [2.5, 0, 7.25]])


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_a_hidden_sheet_serves_only_if_named_or_alone(state):
    save({"old": OLD, "now": ROWS}, {"old": state})
    assert_clean(read())
    assert_array_equal(read("book.xlsx:old").numbers("y"), [99])
    save({"old": OLD, "now": [row[:2] for row in ROWS]}, {"old": state})
    assert not read().has("y")
    save({"data": ROWS, "cover": [["Our survey"]]}, {"data": state})
    assert_clean(read())


def test_sheets_that_fit_equally_well_are_named():
    save({"monday": OLD, "tuesday": ROWS})
    with pytest.raises(fal.InputError, match=r"monday, tuesday .*'book.xlsx:monday'"):
        read()
    assert_clean(read("book.xlsx:Tuesday"))
    save({"template": ROWS[:1], "data": ROWS, "copy": ROWS})
    assert_clean(read())


@pytest.mark.parametrize("writer", [save_with_zeros, lambda rows: save({"data": rows})])
def test_a_formula_without_a_value_is_refused_where_it_is_used(writer):
    writer([[*row, "=1+1" if i else "spare"] for i, row in enumerate(ROWS)])
    assert_clean(table := read())
    assert set(table.text("spare")) == {"(not calculated)"}
    for use in (table.numbers, table.levels, table.ids):
        with pytest.raises(fal.InputError, match="row 2, column 'spare' is a formula"):
            use("spare")
    writer([*ROWS, [None, "=B4+1", "=C4*2"]])
    with pytest.raises(fal.InputError, match="row 5, column 'y' is a formula"):
        read().numbers("y")
    writer([*ROWS, ["all", "=AVERAGE(B2:B4)", "=SUM($C$2:$C$4)"]])
    assert_clean(read())


def test_a_formula_with_a_value_is_read_even_if_that_is_zero():
    save_with_zeros(ROWS, [("C2", 2.5), ("C3", 0)])
    assert_clean(read())


@pytest.mark.parametrize("decimal", [",", "."])
def test_the_decimal_mark_applies_only_to_cells_of_text(decimal):
    save({"data": [*ROWS[:3], ["c", 3.125, f"7{decimal}25"]]})
    assert_clean(read(decimal=decimal))


def test_thousands_as_text_beside_stored_numbers_are_asked_about():
    save({"data": [ROWS[0], ["a", "1.564", 2.5], ["b", 992, 0]]})
    with pytest.raises(fal.InputError, match=r"row 2, column 'x'.*--decimal"):
        read().numbers("x")
    assert_array_equal(read(decimal=",").numbers("x"), [1564, 992])


def test_merged_cells_fill_their_rows_but_a_label_counts_once():
    save({"data": ROWS}, merged=["A2:A3", "C3:C4"])
    table = read(label="y")
    assert list(table.levels("name")) == ["a", "a", "c"]
    assert_array_equal(table.numbers("y"), [2.5, 0, np.nan])


def test_the_same_holds_in_open_document():
    def word(text, more=""):
        start = f'<table:table-cell office:value-type="string" {more}>'
        return f"{start}<text:p>{text}</text:p></table:table-cell>"

    def sheet(name, style, *rows):
        body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
        return f'<table:table table:name="{name}" table:style-name="{style}">{body}</table:table>'

    two, header = '<table:table-cell office:value-type="float" office:value="2"/>', word("name")
    header += word("x") + word("y")
    spaces = " ".join(
        f'xmlns:{own}="urn:oasis:names:tc:opendocument:xmlns:{own}:1.0"'
        for own in ("office", "table", "text", "style")
    )
    content = (
        f"<office:document-content {spaces}><office:automatic-styles>"
        '<style:style style:name="off" style:family="table">'
        '<style:table-properties table:display="false"/></style:style>'
        "</office:automatic-styles><office:body><office:spreadsheet>"
        + sheet("old", "off", header, word("z") + two + two)
        + sheet(
            "now",
            "on",
            header,
            word("a", 'table:number-rows-spanned="2"') + two + two,
            f'<table:covered-table-cell/>{two}<table:table-cell table:formula="of:=[.C2]*2"/>',
        )
        + "</office:spreadsheet></office:body></office:document-content>"
    )
    with ZipFile("book.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", content)
    table = read("book.ods")
    assert list(table.levels("name")) == ["a", "a"]
    with pytest.raises(fal.InputError, match="row 3, column 'y' is a formula"):
        table.numbers("y")
