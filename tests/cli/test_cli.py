"""The command line gives the library's results, and fails in a line."""

import pickle
import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fisheral as fal
from fisheral.cli.main import main
from fisheral.cli.models import perceptron
from fisheral.errors import Argument, Row
from tests.support.models import by_site, linear, sites

POOL = sites(300).assign(name=[f"{i:04}" for i in range(300)])
DONE = POOL[:40].assign(y=lambda rows: rows.x + np.random.default_rng(2).normal(size=40))
MODEL = """
start = {"level": [0, 0, 0], "slope": 0, "bend": 0}
def f(p, row): return p["level"][row["site"]] + p["slope"] * row["x"] + p["bend"] * row["x"] ** 2
def typo(p, row): return p["slop"] * row["x"]
def flat(p, row): return p["slope"]
def peak(p): return p["slope"] + 2 * p["bend"]
"""
BOTH = "select --labeled done.csv --pool todo.csv --id name "
LINE = BOTH + '--formula "y ~ x" '


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DONE.to_csv("done.csv", index=False)
    POOL.to_csv("todo.csv", index=False)
    (tmp_path / "model.py").write_text(MODEL)


def ranked(command, name="next.csv"):
    assert main(shlex.split(f"{command} --output {name}")) == 0
    return pd.read_csv(name, dtype={"name": str})


def assert_same(table, picks):
    assert list(table.name) == list(POOL.name[picks.indices])
    assert_allclose(table.gain, picks.gains, rtol=1e-6)
    assert_allclose(table.filter(like="stderr").iloc[-1], picks.stderr, rtol=1e-6)


def line_rows(table):
    return np.stack([np.ones(len(table)), table.x], axis=1)


def test_rounds_with_a_formula(capsys):
    fit = fal.fit(linear, np.zeros(2), line_rows(DONE), DONE.y, DONE.err)
    command, options = (
        LINE + "--target X --error err -n 20",
        {"error": POOL.err, "exclude": range(40)},
    )
    first = fal.select(fit, line_rows(POOL), 20, 1, **options)
    assert_same(table := ranked(command + " --plot next.png"), first)
    assert list(table) == ["rank", *POOL, "pool_row", "gain", "cumulative_cost", "stderr_x"]
    assert_array_equal(table.pool_row, first.indices + 2)
    printed = capsys.readouterr()
    assert "Fit to 40 labels" in printed.out
    assert "proven efficiency" in printed.out
    assert "passed over 40 of 300 rows as already labelled" in printed.err

    second = fal.select(fit, line_rows(POOL), 20, 1, pending=first.indices, **options)
    assert_same(ranked(command + " --pending next.csv", "later.csv"), second)
    POOL.drop(first.indices).to_csv("todo.csv", index=False)
    assert_same(ranked(command + " --pending next.csv", "later.csv"), second)


def test_labels_in_two_files_and_an_output_as_the_pool():
    expected = ranked(LINE + "-n 5")
    DONE[:15].to_csv("done.csv", index=False)
    DONE[15:].to_parquet("more.parquet")
    assert ranked(LINE + "-n 5 --labeled more.parquet").equals(expected)
    ranked("select --pool next.csv --formula x --scatter 1 -n 4", "again.csv")
    assert "pick_pick_rank" in ranked(
        "select --pool again.csv --formula x --scatter 1 -n 3", "last.csv"
    )


def test_one_table_whose_blank_labels_are_the_pool():
    expected = ranked(LINE + "-n 5")
    POOL.assign(y=DONE.y).to_excel("all.xlsx", index=False)
    found = ranked('select --labeled all.xlsx --formula "y ~ x" -n 5')
    assert list(found.name) == list(expected.name)


def test_a_model_file_with_a_derived_target_a_budget_and_constraints():
    table = ranked(
        BOTH + "--model model.py:f --label y --start slope=1 --target model.py:peak --error err "
        "--cost err --budget 6 --least site=2 --spacing x=0.01 --include 0077"
    )
    fit = fal.fit(by_site, {"level": np.zeros(3), "slope": 1, "bend": 0}, DONE, DONE.y, "err")
    rules = [fal.PerGroup("site", 2), fal.Spacing(0.01, "x"), fal.Include([77])]
    picks = fal.select(
        fit,
        POOL,
        None,
        lambda p: p["slope"] + 2 * p["bend"],
        "err",
        exclude=range(40),
        cost="err",
        budget=6,
        constraints=rules,
    )
    assert_same(table, picks)
    assert_allclose(table.cumulative_cost, POOL.err[picks.indices].cumsum())


def test_factors_interactions_and_transforms_before_any_label():
    table = ranked(
        'select --pool todo.csv --formula "~ site * poly(x, 2) + log(err)" --scatter 1 -n 12 '
        "--strategy d-optimal"
    )
    levels = pd.get_dummies(POOL.site).to_numpy()
    rows = np.column_stack(
        [*(levels * POOL.x.to_numpy()[:, None] ** k for k in range(3)), np.log(POOL.err)]
    )
    expected = fal.select(fal.assume(linear, np.zeros(10)), rows, 12, strategy=fal.DOptimal())
    assert set(table.name) == set(POOL.name[expected.indices])


def test_a_network():
    table = ranked(BOTH + '--formula "y ~ . - note - site" --network 8 -n 6')
    x = [np.column_stack([np.ones(len(rows)), rows.x, rows.err]) for rows in (DONE, POOL)]
    ensemble = fal.half_sample(perceptron([8]), x[0], DONE.y, shards=32)
    assert_same(table, fal.select(ensemble, x[1], 6, exclude=range(40)))


def test_a_sheet_with_no_labels_yet_in_a_european_locale():
    POOL.assign(y=np.nan).to_csv("all.csv", index=False, sep=";", decimal=",")
    command = 'select --labeled all.csv --formula "y ~ x" --scatter 1 --allowance 0 -n 2 -o o.csv'
    assert main(shlex.split(command)) == 0
    table = pd.read_csv("o.csv", sep=";", decimal=",")
    assert_allclose(sorted(table.x), [POOL.x.min(), POOL.x.max()])
    assert table.gain.dtype == float


def test_replay(tmp_path, capsys):
    table = ranked(
        'replay --labeled done.csv --formula "y ~ x" --target x --initial 8 -n 4 --plot r.svg'
    )
    rules = {"robust": fal.Robust(), "random": fal.Random()}
    study = fal.replay(linear, np.zeros(2), line_rows(DONE), DONE.y, rules, 1, initial=8, batch=4)
    assert_allclose(table.mse, study.to_frame().mse)
    plot, printed = (tmp_path / "r.svg").read_text(), capsys.readouterr().out
    assert "gain over random" in plot
    # The table's 40 rows are too few for any gain.
    assert "too small for a gain from 8 labels on" in plot
    assert "too small to measure a gain at 24 labels" in printed
    assert "A table of 120 rows" in printed
    assert "nan" not in printed
    cells = pd.read_csv("next.csv", keep_default_na=False).filter(like="gain")
    assert cells.to_numpy().tolist() == [[""] * 4] * 10


def test_blank_cells_are_left_out_and_said(capsys):
    best = ranked(LINE + "-n 3").pool_row[0]
    POOL.assign(x=POOL.x.where(POOL.index != best - 2)).to_csv("todo.csv", index=False)
    assert best not in list(ranked(LINE + "-n 3").pool_row)
    assert f"todo.csv: left out row {best}: blank in column 'x'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (LINE + "-n 3 --error eror", "done.csv has no column 'eror'. Did you mean 'err'?"),
        (LINE + "-n 3 --target z", "no term 'z'"),
        (LINE + "-n 3 --output ./todo.csv", "over the input todo.csv"),
        (LINE + "-n 3 --output out.doc", "must end in"),
        (LINE + "-n 300", "Cannot pick 300 from a pool of 260"),
        (LINE + "-n 3 --error x", "negative at row 3 of done.csv"),
        (LINE + "-n 3 --pending stripped.csv", "is '41', but todo.csv, row 43 has '0041'"),
        (LINE + "-n three", "Invalid value for '-n'"),
        (LINE + "-n 3 --budgt 3", "--budget"),
        (LINE + "-n 3 --labeled stripped.csv -o stripped.csv", "over the input stripped.csv"),
        (LINE + "-n 3 --pool done.csv", "--pool may be given only once"),
        (LINE + "--budget 3", "Pass --cost."),
        (LINE + "-n 3 --keep 0.5", "Pass --value and --keep, the share"),
        (LINE + "-n 3 --cost x --budget 1", "at row 42 of todo.csv."),
        (LINE + "-n 3 --include 0007", "must include row 9 of todo.csv, but"),
        (LINE + "-n 2 --least site=1", "meets --least 1 together with n = 2"),
        (LINE + "-n 5 --same-level site --spacing x=9", "meets --spacing 9 together with n = 5"),
        (LINE + "-n 3 --strategy random --most site=1", "Use --strategy d-optimal, a-optimal or"),
        (LINE + "-n 3 --most site=few", "--most takes a whole number"),
        (LINE + "-n 3 --decimal x", "Invalid value for '--decimal'"),
        (LINE + "-n 3 --data-row 17", "--data-row takes file:row"),
        (BOTH + "--model model.py:typo --label y -n 3", "looks up 'slop', which is not a param"),
        (BOTH + "--model model.py:flat --label y -n 3 --x-error x=1", "reads no column 'x'"),
        ("replay --labeled done.csv --formula y~x", "these --initial, --rounds and --batch,"),
        (BOTH + '--formula "y ~ x + x^2" -n 3', "Write I(x**2)"),
        (LINE, "-n, --budget or --until"),
        (BOTH + '--formula "y ~ log(x)" -n 3', "log(x) is not finite at row 3 of done.csv"),
        (BOTH + '--formula "y ~ (x" -n 3', "is not valid"),
        (BOTH + "--model model.py:g --label y -n 3", "has no function 'g'"),
        (BOTH + "--model model.py:f -n 3", "--label"),
        ("select --pool nowhere.csv --formula x -n 1", "nowhere.csv does not exist"),
    ],
)
def test_errors_take_one_line(command, message, capsys, tmp_path):
    (tmp_path / "stripped.csv").write_text("name\n41\n")
    assert main(shlex.split(command)) > 0
    *notes, last = capsys.readouterr().err.splitlines()
    assert last.startswith("error: ")
    assert message in last
    assert all(".csv: " in note for note in notes)
    assert_array_equal(pd.read_csv("todo.csv").site, POOL.site)


def test_errors_give_their_row_and_argument_to_programs(line_fit):
    x = np.arange(5.0)
    with pytest.raises(fal.InputError, match="pool is not finite at row 3: nan") as caught:
        fal.select(line_fit, np.where(x == 3, np.nan, x), 2)
    # The processes of one call send each other their errors by pickle.
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.row, error.argument) == (3, None)
    with pytest.raises(fal.InputError, match=r"Pass cost=\.$") as caught:
        fal.select(line_fit, x, budget=2)
    assert (caught.value.row, caught.value.argument) == (None, "cost")


def test_a_message_names_options_and_leaves_the_users_words_alone(monkeypatch, capsys):
    def refuse(*_, **__):
        limits = Argument("PerGroup", value="least=1, most=2")
        raise fal.InputError("'row 1, cost= ' at ", Row(1, "x"), " breaks ", limits)

    monkeypatch.setattr(fal, "fit", refuse)
    assert main(shlex.split(LINE + "-n 1")) == 1
    message = "error: 'row 1, cost= ' at row 3 of done.csv breaks --least 1 --most 2"
    assert capsys.readouterr().err.splitlines()[-1] == message


def test_a_level_typed_two_ways_is_refused_unless_declared(capsys):
    POOL.assign(site=POOL.site.mask(POOL.index == 50, "West")).to_csv("todo.csv", index=False)
    command = BOTH + '--formula "y ~ site" -n 1'
    assert main(shlex.split(command)) == 1
    assert "row 52, column 'site' is 'West', and others are 'west'" in capsys.readouterr().err
    assert list(ranked(command + " --factor site").name) == ["0050"]


def test_help_imports_no_jax_and_a_missing_extra_is_named():
    code = (
        "import sys; from fisheral.cli.main import main; main(['select', '--help']); "
        "assert 'jax' not in sys.modules; sys.modules['pandas'] = None; sys.exit(main(['select']))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "--formula" in result.stdout
    assert "needs pandas, which comes with the extra 'cli'" in result.stderr
