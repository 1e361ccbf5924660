"""A row of totals or means is known by its numbers, and no row of data is lost to that search."""

import itertools

import numpy as np
import pandas as pd
import pytest

import fisheral as fal
from fisheral.cli import reading

RNG = np.random.default_rng(0)
X = RNG.uniform(0.2, 9, 15).round(2)
DATA = pd.DataFrame(
    {"name": [f"s{i}" for i in range(15)], "x": X, "y": (X + RNG.normal(size=15)).round(2)}
)
WORDS = DATA.assign(name=["".join(own) for own in itertools.permutations("abcd")][:15])
CORNERS = pd.DataFrame(
    [(f"run{i}", a, b) for i, (a, b) in enumerate(itertools.product([10, 20], [1, 3]))],
    columns=["name", "x", "z"],
).assign(y=[3.12, 5.47, 6.03, 9.18])


def statistic(name, kind, rows=DATA, digits=2):
    values = rows[["x", "y"]].agg(kind).round(digits)
    return pd.DataFrame([{"name": name, **values}])


def by_group(*kinds, rows=DATA):
    groups = [rows[i : i + 5] for i in (0, 5, 10)]
    return [own for g in groups for own in (g, *(statistic(k, k, g, 3) for k in kinds))]


def read(folder, parts, suffix=".csv", **options):
    frame, path = pd.concat(parts, ignore_index=True), folder / f"done{suffix}"
    if suffix == ".parquet":
        frame.to_parquet(path)
    elif suffix == ".xlsx":
        frame.to_excel(path, index=False)
    else:
        marks = {"sep": ";", "decimal": ","} if suffix == ".txt" else {}
        frame.to_csv(path, index=False, **marks)
    return reading.read(path, ["x", "y"], None, [], **options)


SITES = DATA.assign(name=np.tile(["north", "south", "west"], 5))
SUMMARISED = {
    "mean": [DATA, statistic("Keskiarvo", "mean")],
    "total": [DATA, statistic("合計", "sum")],
    "no name": [DATA, statistic(None, "mean")],
    "label only": [DATA, statistic("all", "mean").assign(x=np.nan)],
    "median": [DATA, statistic("middle", "median")],
    "mean of x and total of y": [DATA, statistic("all", "sum").assign(x=X.mean().round(2))],
    "block": [DATA, *(statistic(k, k) for k in ("count", "min", "mean", "std", "sem", "max"))],
    "on top": [statistic("mean", "mean"), statistic("sd", "std"), DATA],
    "rows added later": [DATA[:9], statistic("so far", "sum", DATA[:9]), DATA[9:]],
    "subtotals": [*by_group("sum"), statistic("all", "sum")],
    "means and deviations": by_group("mean", "std"),
    "among words": [WORDS, statistic("mean", "mean"), statistic("sd", "std")],
    "as a level": by_group("mean", rows=DATA.assign(name=list("abcde" * 3))),
    "of each level": [
        SITES,
        *(statistic(f"{k} mean", "mean", g) for k, g in SITES.groupby("name")),
    ],
}


@pytest.mark.parametrize("form", SUMMARISED)
def test_summaries_are_left_out_and_said(form, tmp_path, capsys):
    assert list(read(tmp_path, SUMMARISED[form]).numbers("y")) == list(DATA.y)
    assert "totals or averages" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".txt", ".xlsx", ".parquet"])
@pytest.mark.parametrize("form", ["mean", "no name", "block"])
def test_in_every_format(form, suffix, tmp_path):
    assert list(read(tmp_path, SUMMARISED[form], suffix).numbers("y")) == list(DATA.y)


def centre(name, y):
    return pd.DataFrame([{"name": name, "x": 15, "z": 2, "y": y}])


MANY = pd.DataFrame(
    np.random.default_rng(1).normal(size=(60, 2)).round(2), columns=["x", "y"]
).assign(name=[f"s{i}" for i in range(60)])
DOUBTFUL = {
    "a centre point at the mean": [CORNERS, centre("centre", 5.95)],
    "the greatest values again": [MANY, statistic("repeat", "max", MANY)],
    "named like the data": [DATA, statistic("s15", "mean")],
    "no names": [own.drop(columns="name") for own in (DATA, statistic("", "mean"))],
    "an old total": [DATA, statistic("total", "sum", DATA[:13])],
    "an old total among words": [WORDS, statistic("total", "sum", DATA[:13])],
    "an old mean": [DATA, statistic("mean", "mean", DATA[1:])],
}


@pytest.mark.parametrize("form", DOUBTFUL)
def test_a_row_that_could_be_data_is_named_and_can_be_kept(form, tmp_path):
    last = sum(map(len, DOUBTFUL[form])) + 1
    with pytest.raises(fal.InputError, match=f"row {last} .*--data-row .*done.csv:{last}"):
        read(tmp_path, DOUBTFUL[form])
    assert len(read(tmp_path, DOUBTFUL[form], data_rows=[last])) == last - 1


def test_an_unknown_statistic_below_a_known_one_is_named(tmp_path):
    ratio = statistic("CV", lambda own: own.std() / own.mean())
    with pytest.raises(fal.InputError, match="row 18 stands among statistics"):
        read(tmp_path, [DATA, statistic("mean", "mean"), ratio])


def test_the_row_after_a_summary_is_not_taken_for_the_minimum_of_its_own_group(tmp_path):
    ascending = DATA.assign(x=np.sort(DATA.x), y=np.sort(DATA.y))
    assert len(read(tmp_path, [statistic("mean", "mean"), ascending])) == len(DATA)


PLAIN = {
    "a name that sounds like one": [DATA, pd.DataFrame([{"name": "Total N", "x": 8.1, "y": 7.7}])],
    "a centre point": [CORNERS, centre("centre", 6.02)],
    "a centre point in a pool": [own.drop(columns="y") for own in (CORNERS, centre("run4", 0))],
    "doubling doses": [pd.DataFrame({"x": [0.001, 0.001, 0.002, 0.004, 0.008, 0.016, 0.032]})],
    "a grid": [pd.DataFrame({"x": np.linspace(0, 1, 31)[:4]})],
    "a shuffled grid": [pd.DataFrame({"x": RNG.permutation(np.linspace(0, 1, 31))})],
}


@pytest.mark.parametrize("form", PLAIN)
def test_data_stays(form, tmp_path):
    assert len(read(tmp_path, PLAIN[form])) == sum(map(len, PLAIN[form]))
