"""The commands lose no typed label, and count each measurement once."""

import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fisheral as fal
from fisheral.cli import writing
from fisheral.cli.main import main

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"name": [f"{i:03}" for i in range(45)], "x": RNG.uniform(1, 9, 45).round(2)})
DONE = ROWS[:15].assign(y=lambda rows: (rows.x + RNG.normal(size=15)).round(3))
POOL = ROWS[15:].assign(y=np.nan)
SELECT = "select --labeled done.csv --pool todo.csv --formula y~x -n 3 "
BY_ID = SELECT + "--id name "
REPLAY = "replay --labeled done.csv --formula y~x --initial 6 --rounds 1 -n 2 --realizations 2 "


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(DONE, "done.csv")
    save(POOL, "todo.csv")


@pytest.fixture
def run(capsys):
    def printed(command, status=0):
        found = main(shlex.split(command))
        text = "".join(capsys.readouterr())
        assert found == status, text
        return text

    return printed


def save(frame, name):
    match Path(name).suffix:
        case ".xlsx":
            frame.to_excel(name, index=False)
        case ".parquet":
            frame.to_parquet(name)
        case suffix:
            frame.to_csv(name, index=False, sep="\t" if suffix == ".tsv" else ",")


def load(name):
    if name.endswith(".parquet"):
        return pd.read_parquet(name)
    if name.endswith(".xlsx"):
        return pd.read_excel(name, engine="openpyxl", dtype={"name": str})
    return pd.read_csv(name, sep=None, engine="python", dtype={"name": str})


def slope(x, y):
    return f"{np.polyfit(x, y, 1)[0]:.4g}"


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_an_output_is_replaced_only_until_it_is_edited(suffix, run):
    name = f"next{suffix}"

    def again(more="", status=0):
        return run(f"{BY_ID} -o {name} {more}", status)

    again()
    again("--strategy random")
    picks = load(name)
    for edited in (picks.assign(y=[14.125, np.nan, np.nan]), picks.assign(operator="me")):
        save(edited, name)
        before = Path(name).read_bytes()
        assert "is left as it is" in again(status=1)
        assert Path(name).read_bytes() == before
    Path(name).unlink()
    again()
    Path(f".{name}.fisheral").unlink()
    assert "is not known to be unedited" in again(status=1)


def test_replay_and_plots_keep_edits_too(run):
    for mse in (1.0, 2.0):
        writing.write_table(pd.DataFrame({"round": [0], "mse": [mse]}), Path("rounds.csv"))
        with writing.picture(Path("plot.svg")):
            pass
    for option, name in (("--output", "rounds.csv"), ("--plot", "plot.svg")):
        Path(name).write_text(Path(name).read_text() + "a remark")
        for command in (BY_ID, REPLAY):
            assert "has been edited" in run(f"{command} {option} {name}", 1)


def test_an_output_that_is_saved_while_the_command_runs_is_kept(run, monkeypatch):
    def select(*arguments, original=fal.select, **options):
        Path("next.csv").write_text("typed")
        return original(*arguments, **options)

    run(BY_ID + "-o next.csv")
    monkeypatch.setattr(fal, "select", select)
    run(BY_ID + "-o next.csv", 1)
    assert Path("next.csv").read_text() == "typed"


def test_the_sheets_of_one_workbook_serve_as_labels_and_pool_but_not_as_output(run):
    with pd.ExcelWriter("book.xlsx") as book:
        DONE.to_excel(book, sheet_name="done", index=False)
        ROWS[15:].to_excel(book, sheet_name="todo", index=False)
    command = "select --formula y~x -n 3 --labeled book.xlsx"
    assert "fit equally well" in run(f"{command} --pool book.xlsx", 1)
    assert slope(DONE.x, DONE.y) in run(f"{command} --pool book.xlsx:todo")
    assert "over the input" in run(f"{command}:done --pool book.xlsx:todo -o book.xlsx", 1)


@pytest.mark.parametrize(
    ("name", "rows", "command", "labels"),
    [
        ("more.csv", DONE[:10], BY_ID, 15),
        ("more.csv", DONE, BY_ID, 15),
        ("more.xlsx", DONE[::-2].assign(note="checked"), BY_ID, 15),
        ("more.parquet", DONE.astype({"x": "float32", "y": "float32"}), BY_ID, 15),
        ("more.csv", DONE.round(1), BY_ID, 15),
        ("more.csv", DONE[:10].assign(name=range(10)), BY_ID, 15),
        ("more.csv", pd.concat([DONE[:2], DONE[:2]]), BY_ID, 17),
        ("more.csv", DONE[:10].assign(y=DONE.y + 0.1), BY_ID, 25),
        ("more.csv", DONE[:10].assign(name="b" + DONE.name), BY_ID, 25),
        ("more.csv", DONE[:10], BY_ID + "--replicates", 25),
        ("done.csv", pd.concat([DONE, DONE[:2]]), BY_ID, 17),
        ("done.csv", DONE, SELECT, 15),
        ("more.csv", DONE[5:][["x", "y"]], SELECT, 15),
    ],
)
def test_a_measurement_in_two_files_counts_once(name, rows, command, labels, run):
    save(rows, name)
    printed = run(f"{command} --labeled {name}")
    assert f"Fit to {labels} labels" in printed
    assert labels > 15 or slope(DONE.x, DONE.y) in printed


def test_without_ids_equal_outcomes_of_two_trials_both_count(run):
    for name in ("done.csv", "more.csv"):
        save(pd.DataFrame({"x": [1, 2, 3, 4, 5], "y": [0, 0, 1, 0, 1]}), name)
    assert "Fit to 10 labels" in run(SELECT + "--labeled more.csv")


def test_a_row_that_is_pending_in_two_files_counts_once(run):
    save(pd.DataFrame({"name": ["far"], "x": [20.0]}), "ordered.csv")
    once = run(BY_ID + "--pending ordered.csv")
    assert run(BY_ID + "--pending ordered.csv --pending ordered.csv") == once


def test_a_row_in_doubt_can_be_declared_data(run):
    save(pd.concat([DONE, DONE[["x", "y"]].mean().to_frame().T.assign(name="099")]), "done.csv")
    for command in (BY_ID, REPLAY):
        assert "--data-row done.csv:17" in run(command, 1)
    assert "Fit to 16 labels" in run(BY_ID + "--data-row done.csv:17")


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
def test_other_columns_become_numbers_only_if_nothing_is_lost(suffix, run):
    save(POOL.assign(volume=2.5, well=7, code="007", ready="yes"), "todo.csv")
    run(f"{BY_ID} -o next{suffix}")
    name = f"next{suffix}"
    picks = (
        pd.read_excel(name, engine="openpyxl", dtype=object)
        if suffix == ".xlsx"
        else pd.read_parquet(name)
    )
    assert list(picks.loc[0, ["volume", "well", "code", "ready"]]) == [2.5, 7, "007", "yes"]


def with_thousands(rows, scale):
    return rows.assign(x=[f"{scale * x:,.0f}".replace(",", ".") for x in rows.x])


@pytest.mark.parametrize(
    ("suffix", "scales"),
    [*((own, (300, 300)) for own in writing.TABLES), (".tsv", (100, 1000))],
)
def test_a_point_that_may_mark_thousands_is_asked_about(suffix, scales, run):
    done = DONE.assign(y=(1000 * DONE.y).round().astype(int))
    save(with_thousands(done, scales[0]), f"done{suffix}")
    save(with_thousands(POOL, scales[1]), f"todo{suffix}")
    command = SELECT.replace(".csv", suffix)
    assert "Pass --decimal" in run(command, 1)
    assert slope((scales[0] * done.x).round(), done.y) in run(command + "--decimal ,")


def test_three_decimals_beside_whole_numbers_are_still_decimals(run):
    save(POOL.assign(x=np.resize(["2", "1.125", "3.375", "8"], 30)), "todo.csv")
    run(SELECT)


@pytest.mark.parametrize(
    ("suffix", "cell", "more"),
    [
        (".csv", "1.250", ""),
        (".csv", "1.10", "--factor lot"),
        (".xlsx", "2E3", ""),
        (".parquet", "7", ""),
    ],
)
def test_text_that_looks_like_a_number_stays_text_in_a_workbook(suffix, cell, more, run):
    save(POOL.assign(lot=["950", *[cell] * 29]), f"todo{suffix}")
    run(SELECT.replace("todo.csv", f"todo{suffix}") + f"-o next.xlsx {more}")
    assert cell in set(pd.read_excel("next.xlsx", engine="openpyxl", dtype=object).lot)
