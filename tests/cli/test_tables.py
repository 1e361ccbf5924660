"""A file as people save it gives the clean file's values, or a message that names the cause."""

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from astropy.table import Table as Fits
from numpy.testing import assert_array_equal

import fisheral as fal
from fisheral.cli import reading, writing
from fisheral.cli.table import factor, id_keys

IDS = ["007", "4295806720038848123", "=1+1", "Ångström", "NA"]
MASS = [1.5, -0.25, 1200.0, 3e-5, 2.0]
ROWS = [["name", "Body Mass", "site"], *map(list, zip(IDS, map(str, MASS), "abcab", strict=True))]


def text(rows=ROWS, separator=",", before="", after="", end="\n"):
    return before + "".join(separator.join(row) + end for row in rows) + after


def changed(change, rows=ROWS):
    return [rows[0], *([name, change(mass), site] for name, mass, site in rows[1:])]


def read(folder, content, encoding=None, names=(), wanted=("name", "body_mass")):
    path = folder / "table.txt"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return reading.read(path, wanted, encoding, list(names))


def assert_clean(table):
    assert list(table.ids("NAME")) == IDS
    assert_array_equal(table.numbers("body_mass"), MASS)
    assert table.is_factor("site")


SPACED = [["name", "bodymass", "site"], *ROWS[1:]]
SAVED = {
    "clean": text(),
    "tabs": text(separator="\t"),
    "bars": text(separator="|"),
    "spaces after commas": text(separator=", "),
    "aligned": text(SPACED, "   ", "# made by hand\n", "# the end\n"),
    "header in a comment": text(SPACED, " ", "# made by hand\n# "),
    "quoted": text([[f'"{cell}"' for cell in row] for row in ROWS], " "),
    "decimal commas": text(changed(lambda mass: mass.replace(".", ",")), ";", "sep=;\n"),
    "quoted decimal commas": text(changed(lambda mass: '"' + mass.replace(".", ",") + '"')),
    "minus signs": text(changed(lambda mass: mass.replace("-", "−"))),
    "mark and CRLF": text(end="\r\n").encode("utf-8-sig"),
    "old Mac": text(end="\r"),
    "UTF-16": text(separator="\t").encode("utf-16"),
    "title": text(before="Masses, by site\nMeasured 2026\n\n"),
    "padded title": text(before="Masses,,\n,,\n", after=",,\n,,\n"),
    "blank rows": text(end="\n\n"),
    "trailing separators": text(end=",\n"),
    "units": text([ROWS[0], ["", "kg", ""], *ROWS[1:]]),
    "no units": text([ROWS[0], ["", "-", ""], *ROWS[1:]]),
    "rule": text([ROWS[0], ["---"] * 3, *ROWS[1:]]),
    "total": text(after="Total,1203.25003,\n"),
    "statistics": text(after="Mean,240.65,\nSD,536,\nMax,1200,\n"),
    "subtotal": text([*ROWS[:3], ["Subtotal a", "1.25", ""], *ROWS[3:]]),
    "units with a number": text([ROWS[0], ["", "1/s", ""], *ROWS[1:]]),
    "a title like a row": text(before="Run,12,3\n"),
    "footer": text(after="\nSource: our own\n"),
    "two files joined": text([*ROWS[:3], ROWS[0], *ROWS[3:]]),
}


@pytest.mark.parametrize("form", SAVED)
def test_text_gives_the_clean_values(form, tmp_path):
    assert_clean(read(tmp_path, SAVED[form]))
    if form != "a title like a row":  # only the names can tell that one
        assert_clean(read(tmp_path, SAVED[form], wanted=()))


@pytest.mark.parametrize(
    "form", ["units", "total", "two files joined", "footer", "a title like a row"]
)
def test_no_row_is_left_out_unsaid(form, tmp_path, capsys):
    read(tmp_path, SAVED[form])
    assert "table.txt: left out row" in capsys.readouterr().err


def test_typed_formats_give_them_too(tmp_path):
    frame = pd.DataFrame({"name": IDS, "Body Mass": MASS, "site": list("abcab")})
    frame.set_index("name").to_parquet(tmp_path / "t.parquet")
    with pd.ExcelWriter(
        tmp_path / "t.xlsx", "xlsxwriter", engine_kwargs={"options": {"strings_to_formulas": False}}
    ) as book:
        pd.DataFrame({"notes": ["none"]}).to_excel(book, sheet_name="about")
        frame.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
    for name in ("t.parquet", "t.xlsx"):
        assert_clean(reading.read(tmp_path / name, ["name"], None, []))
    Fits(
        {"id": [4295806720038848123, 2], "m": np.ma.array([1.5, 0], mask=[0, 1]), "s": ["a", "b"]}
    ).write(tmp_path / "t.fits")
    table = reading.read(tmp_path / "t.fits", [], None, [])
    assert (list(table.ids("id")), list(table.levels("s"))) == ([IDS[1], "2"], ["a", "b"])
    assert_array_equal(table.numbers("m"), [1.5, np.nan])


def test_headless_tables_single_columns_and_other_encodings(tmp_path):
    assert_clean(read(tmp_path, text(ROWS[1:]), names=ROWS[0]))
    assert_clean(read(tmp_path, text().encode("cp1252"), "cp1252"))
    assert_array_equal(read(tmp_path, text(ROWS[1:])).numbers("col2"), MASS)
    assert len(read(tmp_path, "#1,2\nb,\nc,4\n", names=["name", "x"])) == 3
    assert list(read(tmp_path, "name\nS 1\nS 2\n").ids("name")) == ["S 1", "S 2"]
    (german := read(tmp_path, "name;x\na;1.250\nb;1.000,5\nc;0,125\n")).decimal = ","
    assert_array_equal(german.numbers("x"), [1250, 1000.5, 0.125])
    assert_array_equal(read(tmp_path, "x\n1,5\n2\n3,25\n").numbers("x"), [1.5, 2, 3.25])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text().replace("-0.25", "n.d."), r"table.txt, row 3, column 'Body Mass' is 'n.d.'"),
        (text(changed(lambda mass: f"{mass} kg")), "row 2, column 'Body Mass' is '1.5 kg'"),
        (text(changed(lambda _: '"1,200"')), "row 2.*decimals or thousands"),
        (text(separator=";").replace("-0.25", "-0,25"), "row 3.*decimals or thousands"),
        (text().replace("-0.25", "-0,25"), "row 3 has 4 cells where the others have 3"),
        (text(SPACED, " ").replace("-0.25", ""), "row 3 has 2 cells"),
        (text(changed(lambda _: "2"), after="all,10,\n"), "row 7.*the sum of other rows"),
        (text(changed(lambda _: "1.250"), ";"), "row 2.*decimals or thousands"),
        (
            text(changed(lambda _: '"1,250"')).replace(",a", ',"1,2"'),
            "row 2.*decimals or thousands",
        ),
        (text(changed(lambda mass: f"{mass} ± 0.1")), "row 2.*not a plain number"),
        (text(changed(lambda mass: f"USD {mass}")), "row 2.*not a plain number"),
        (text().replace("1.5,a", '1.5,"a').replace("05,a", '05,a"'), "row 2 opens a quote"),
        (text().replace("2.0", "1e999"), "row 6.*not finite"),
        (text().replace(IDS[1], "4.29581E+18"), "row 3.*lost digits"),
        (text().replace("007", ""), "row 2, column 'name' is blank"),
        (text().replace("Body Mass", "body mas"), "Did you mean 'body mas'"),
        (text().replace("site", "Body Mass"), "Did you mean 'Body Mass_[12]' or"),
        (text().encode("cp1252"), "row 5 is not utf-8.*--encoding"),
        ("\n\n", "is empty"),
    ],
)
def test_what_is_unclear_is_refused_with_its_place(content, message, tmp_path):
    def use():
        table = read(tmp_path, content)
        assert not table.is_factor("body_mass")
        return table.ids("name"), table.numbers("body_mass")

    with pytest.raises(fal.InputError, match=message):
        use()


@pytest.mark.parametrize(
    ("name", "shape", "column", "first"),
    [
        ("science/164922_fixed.txt", (401, 5), "time", 2450275.9700771),
        ("science/DES-SN5YR_HD.csv", (1829, 7), "MU", 40.5938),
        ("science/Pantheon+SH0ES.dat", (1701, 47), "zHD", 0.00122),
        ("science/R22_orig19_NIR.out", None, "sigma_2", 0.44),
        ("science/SCPUnion2.1_mu_vs_z.txt", (580, 5), "col2", 0.028488),
        ("science/TFR.tab", (55, 5), "M_K", -23.852),
        ("science/epic203771098.csv", (32, 4), "t", 2364.81958),
        ("tabular/buchwald_hartwig.csv", (4599, 17), "aryl_halide_number", 1),
        ("tabular/california_housing.csv", (20640, 10), "total_bedrooms", 129),
        ("tabular/diamonds.csv", (53940, 10), "price", 326),
        ("tabular/kin8nm.txt", (8192, 9), "col9", 0.53652416),
        ("tabular/power_plant.txt", (9568, 5), "col5", 480.48),
        ("tabular/wells.csv", (3020, 7), "arsenic", 2.36),
    ],
)
def test_the_reference_tables(name, shape, column, first, data):
    table = reading.read(data / name, [], None, [])
    lines = (data / name).read_text().splitlines()
    assert table.frame.shape == (
        shape or (sum(line.endswith("HST") for line in map(str.strip, lines[1:])), 11)
    )
    assert table.numbers(column)[0] == first


@pytest.mark.parametrize("suffix", writing.TABLES)
def test_output_keeps_text_as_text_and_reads_back(suffix, tmp_path):
    frame = read(tmp_path, text()).frame.assign(**{"@note": ["+x", "-2+3", "@a", "\t=b", "-"]})
    frame = frame.astype({"name": pd.ArrowDtype(pa.string())})
    frame = frame.astype({"Body Mass": float}) if suffix == ".xlsx" else frame
    writing.write_table(frame, path := tmp_path / f"out{suffix}", ["name"])
    assert_clean(reading.read(path, [], None, []))
    if suffix == ".xlsx":
        cells = list(openpyxl.load_workbook(path).active.iter_rows(min_row=2))
        assert [{row[i].data_type for row in cells} for i in range(4)] == [
            {"s"},
            {"n"},
            {"s"},
            {"s"},
        ]
    elif suffix != ".parquet":
        back = pd.read_csv(path, sep=None, engine="python", dtype=str, encoding="utf-8-sig")
        assert (back["name"][2], back["Body Mass"][1]) == ("'=1+1", "-0.25")
        assert back["'@note"].str.startswith("'").all()


def test_no_text_becomes_a_formula_or_a_link_in_a_workbook(tmp_path):
    cells = ["{=1+1}", "=A1", "https://example.org", "#N/A"]
    writing.write_table(pd.DataFrame({"{=B2}": cells}), path := tmp_path / "out.xlsx")
    found = [(own.value, own.data_type) for own in openpyxl.load_workbook(path).active["A"]]
    assert found == [(own, "s") for own in ("{=B2}", *cells)]


@pytest.mark.parametrize("twin", ["a\0", "a\u200b", "\x1b[32ma\x1b[0m"])
def test_a_level_or_id_that_differs_invisibly_is_not_a_new_one(twin, tmp_path):
    table = read(tmp_path, text().replace("1.5,a", f"1.5,{twin}"))
    with pytest.raises(fal.InputError, match="Write them alike"):
        factor([table], "site", as_written=False)
    assert list(id_keys(table.ids("site"))) == list("abcab")


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    (path := tmp_path / "out.parquet").write_text("old")

    def half(self, draft, **_):
        draft.write_text("half")
        raise OSError("no room")

    monkeypatch.setattr(pd.DataFrame, "to_parquet", half)
    with pytest.raises(OSError, match="no room"):
        writing.write_table(pd.DataFrame({"a": [1]}), path)
    assert [own.read_text() for own in tmp_path.iterdir()] == ["old"]
