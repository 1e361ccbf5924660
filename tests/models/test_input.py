"""Tables as people have them, and errors that name their cause."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fisheral as fal
from tests.support.models import LINE, by_site, line, site_fit, sites


def on_column(params, x):
    return line(params, x["x"])


def per_site(params, x):
    return params["offset"][x["site"]] + params["b"] * x["x"]


@pytest.fixture
def table(rng):
    x = rng.normal(size=40)
    return pd.DataFrame(
        {
            "id": 1234567890123456789 + np.arange(40),
            "x": x,
            "y": 1 + 2 * x + rng.normal(size=40),
            "err": rng.uniform(0.1, 1, 40),
            "site": ["north", "east", "south", "east"] * 10,
            "note": [None, "odd"] * 20,
            "blank": np.nan,
            "when": pd.date_range("2020-01-01", periods=40),
        }
    )


@pytest.mark.parametrize("index", [[f"s{i}" for i in range(40)], [7] * 40, np.arange(40)[::-1] / 2])
def test_a_catalogue_gives_the_arrays_result(table, index):
    x, y, err = (table[name].to_numpy() for name in ("x", "y", "err"))
    expected = fal.select(fal.fit(line, LINE, x[:15], y[:15], err[:15]), x[15:], 5, "b", err[15:])
    table.index = index
    before, done, pool = table.copy(), table.iloc[:15], table.iloc[15:].drop(columns="y")
    fit = fal.fit(on_column, LINE, done, done["y"], "err")
    for error in ("err", pool["err"], list(err[15:]), err[15:, None], lambda row: row["err"]):
        picks = fal.select(fit, pool, 5, "b", error)
        assert_array_equal(picks.indices, expected.indices)
        assert_allclose(picks.stderr, expected.stderr)
    assert_array_equal(fal.select(fit, pool.to_records(), 5, "b", "err").indices, expected.indices)
    pd.testing.assert_frame_equal(table, before)


def test_text_has_the_same_codes_in_labels_and_pool(table):
    start = {"offset": np.zeros(3), "b": 0}
    coded = table.assign(site=table["site"].map({"east": 0, "north": 1, "south": 2}))
    fit, reference = (fal.fit(per_site, start, t, t["y"]) for t in (table, coded))
    assert fit.levels == {"site": ("east", "north", "south")}
    assert_allclose(fit.params["offset"], reference.params["offset"])
    later = table["site"] != "east"
    assert_allclose(fit.predict(table[later]), reference.predict(coded[later]))


def test_a_level_that_only_the_pool_has(table):
    done = table[table["site"] != "north"]
    fit = fal.fit(per_site, {"offset": np.zeros(3), "b": 0}, done, done["y"])
    assert "north" in set(table["site"].iloc[fal.select(fit, table, 3).indices])
    short = fal.fit(per_site, {"offset": np.zeros(2), "b": 0}, done, done["y"])
    with pytest.raises(fal.InputError, match=r"'north' .code 2. at row 0"):
        fal.select(short, table, 3)


@pytest.mark.parametrize(
    "f", [per_site, lambda p, x: per_site(p, {**x, "site": x["site"].astype(int)})]
)
def test_an_integer_code_out_of_range_is_refused(table, f):
    start, table = {"offset": np.zeros(3), "b": 0}, table.assign(site=np.arange(40) % 3)
    fit = fal.fit(f, start, table, table["y"])
    for shift in (1, -4):
        with pytest.raises(fal.InputError, match="past the end"):
            fal.fit(f, start, table.assign(site=table["site"] + shift), table["y"])
    with pytest.raises(fal.InputError, match="is 7 at row 0"):
        fit.predict(table.assign(site=7))


@pytest.mark.parametrize(
    "test", [lambda s: s == "east", lambda s: s != "east", lambda s: s in ("east", "south")]
)
def test_comparing_a_code_with_text_is_refused(table, test):
    with pytest.raises(fal.InputError, match="compared with"):
        fal.fit(
            lambda p, x: per_site(p, x) + test(x["site"]),
            {"offset": np.zeros(3), "b": 0},
            table,
            table["y"],
        )


def test_a_guess_keeps_each_levels_code_whoever_is_in_the_pool(table):
    guess, later = fal.assume(per_site, {"offset": [0, 10, 20], "b": 0}), table["site"] != "east"
    with pytest.raises(fal.InputError, match="category"):
        guess.predict(table[later])
    assert_array_equal(
        guess.predict(table.astype({"site": "category"})[later]), guess.predict(table)[later]
    )


def test_integers_lists_and_columns_give_the_floats_result():
    def f(p, x):
        return p["a"] + p["b"] * x**-1

    x, y = [1, 2, 4, 5, 8], [9, 5, 4, 2, 2]
    expected = fal.fit(f, LINE, np.array(x, float), np.array(y, float))
    for labels in (y, tuple(y), np.array(y)[:, None], jnp.array(y), pd.DataFrame({"y": y})):
        fit = fal.fit(f, {"a": 0, "b": 0}, x, labels)
        assert fit.params == pytest.approx(expected.params)
        assert fit.residuals.shape == (5,)
    assert_array_equal(
        fal.select(fit, range(1, 9), 2).indices, fal.select(fit, np.arange(1.0, 9), 2).indices
    )


X, Y = [0.0, 1.0, 2.0, 3.0], [0.0, 1.0, 1.0, 0.0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": [0, 1, np.nan, np.nan]}, "x is not finite at row 2"),
        ({"x": np.ma.masked_equal(X, 1)}, "x is not finite at row 1"),
        ({"x": [0, 1, None, 3]}, "x must hold numbers, but row 2"),
        ({"x": ["0", "1", "n/a", "3"]}, "numbers as text .row 2"),
        ({"x": [[0], [1, 2], [2], [3]]}, "different lengths"),
        ({"x": pd.date_range("2020", periods=4)}, "Convert it"),
        ({"x": [], "y": []}, "x has no rows"),
        ({"x": 3.0}, "one row per example"),
        ({"x": {"u": X, "v": X[:3]}}, r"x\['v'\] has 3 rows but x\['u'\] has 4"),
        ({"y": [0, np.inf, 1, 1]}, "y is not finite at row 1"),
        ({"y": ["no", "yes", "no", "no"]}, "y must hold numbers, but row 0 is 'no'"),
        ({"y": Y[:3]}, "y has 3 rows but x has 4"),
        ({"y": np.ones((4, 2))}, r"y has the shape \(4, 2\)"),
        ({"error": [1, 1, 1, np.nan]}, "error is not finite at row 3"),
        ({"error": [1, -1, 1, 1]}, "error is negative at row 1"),
        ({"error": [1, 1]}, "error has 2 rows but x has 4"),
        ({"error": "sigma"}, "no column 'sigma'"),
        ({"error": 1, "likelihood": fal.Bernoulli()}, "takes no error"),
        ({"y": [1, 2, 2, 1], "likelihood": fal.Bernoulli()}, "y is 2.0 at row 1.*0 or 1"),
        ({"y": [1, 2, 0.5, 1], "likelihood": fal.Poisson()}, "y is 0.5 at row 2"),
        ({"likelihood": fal.Categorical()}, "one logit per class"),
        ({"likelihood": fal.Gaussian(scatter=0)}, "the scatter are both zero"),
        ({"likelihood": fal.Gaussian(scatter=[1, 2])}, "scatter has the shape"),
        ({"likelihood": fal.Gaussian}, "an instance"),
        ({"x": X[:2], "y": Y[:2]}, "2 labels .* scatter"),
        ({"params": {"a": 0, "b": np.nan}}, "b is not finite"),
        ({"params": {"a": 0}}, "looks up 'b'"),
        ({"params": {"a": 0, "b": None}}, "f failed"),
        ({"params": {}}, "not empty"),
        ({"params": np.zeros(10**5)}, "100,000 free parameters"),
        ({"f": lambda p, x: p["a"] + np.exp(p["b"] * x)}, "jax.numpy"),
        ({"f": lambda p, x: p["a"] + p["b"] / x}, "f is not finite at row 0"),
        ({"f": lambda p, x: p["a"] + jnp.sqrt(p["b"] + x)}, "gradient by b is not finite at row 0"),
        ({"bounds": {"b": (1, 2)}}, "b starts at 0.0"),
        ({"bounds": {"b": (1, 1)}}, "frozen"),
        ({"bounds": {"c": (0, 1)}}, "'c' is not a parameter"),
        ({"frozen": ["a", "b"]}, "Every parameter is frozen"),
        ({"prior": {"a": 1.0}}, "NumPyro"),
        ({"params": [0.5, 0.5], "prior": dist.Dirichlet(np.ones(2))}, "only intervals"),
        ({"prior": dist.Poisson(1.0)}, "only intervals"),
        ({"dtype": "int32"}, "float32 or float64"),
    ],
)
def test_fit_names_the_cause(changes, message):
    with pytest.raises(fal.InputError, match=message):
        fal.fit(**{"f": line, "params": LINE, "x": X, "y": Y, **changes})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pool": [0, np.inf, 1]}, "pool is not finite at row 1"),
        ({"pool": np.ones((4, 3))}, r"f returns \(3,\)"),
        ({"error": [1, 1, -2, 1]}, "error is negative at row 2"),
        ({"error": lambda x: jnp.log(x)}, "error is not finite at row 0"),
        ({"n": -1}, "n must be a whole number"),
        ({"n": 1.5}, "n must be a whole number"),
        ({"target": "bb"}, "Did you mean 'b'"),
        ({"target": ("a", "b")}, "use a list"),
        ({"target": []}, "target is empty"),
        ({"target": lambda p: p["c"]}, "target function failed"),
        ({"target": lambda p: jnp.sqrt(-p["b"])}, "gradient of target is not finite"),
        (
            {"target": lambda p: 2 * p["b"], "strategy": fal.AdjustedFisher()},
            "targets that are parameters",
        ),
        ({"strategy": "d-optimal"}, "an instance"),
        ({"pending": [[1, 2], [3]]}, "must be flat"),
        ({"pending": [4]}, "pending holds 4"),
        ({"exclude": [-1]}, "exclude holds -1"),
        ({"exclude": [0.5]}, "integer positions"),
        ({"exclude": [0, 1], "pending": [2]}, "2 from a pool of 1 .* of 4"),
        ({"source": fal.Factors}, "The source must"),
        ({"source": fal.Factors()}, "one array of numbers"),
        ({"source": fal.Factors(), "pool": np.eye(4), "target": "b"}, "no named parameters"),
        ({"source": fal.Factors(-1.0), "pool": np.eye(4)}, "scatter must be"),
        ({"source": fal.Factors(0.0), "pool": np.eye(4)}, "the scatter are both zero"),
        ({"source": fal.Factors(), "pool": [[1, 2], [3, np.nan]]}, "pool is not finite at row 1"),
        ({"source": fal.Factors().condition(np.eye(3)), "pool": np.eye(4)}, "4 columns"),
    ],
)
def test_select_names_the_cause(line_fit, changes, message):
    with pytest.raises(fal.InputError, match=message):
        fal.select(**{"source": line_fit, "pool": X, "n": 2, **changes})


def test_a_fit_with_errors_asks_for_the_pools():
    fit = fal.fit(line, LINE, X, Y, error=0.3)
    for call in (
        lambda: fal.select(fit, X, 1),
        lambda: fit.condition(X),
        lambda: fal.fisher_scores(fit, X),
    ):
        with pytest.raises(fal.InputError, match="Pass error="):
            call()


def test_a_missing_column_is_named(table):
    fit = fal.fit(on_column, LINE, table, table["y"])
    with pytest.raises(fal.InputError, match=r"looks up 'x'.* 'err'"):
        fal.select(fit, table[["err"]], 1)


def test_a_source_does_not_change_with_the_callers_arrays():
    x, y, start = np.array(X), np.array(Y), np.zeros(2)
    fit = fal.fit(lambda p, x: p[0] + p[1] * x, start, x, y)
    before = repr(fit), fit.residuals.copy()
    x[:], y[:], start[:], fit.params[:], fit.residuals[:] = 9, 9, 9, 9, 9
    assert repr(fit) == before[0]
    assert_array_equal(fit.residuals, before[1])


def test_functions_of_a_row_get_the_models_codes_or_must_see_every_level():
    fit, west = site_fit(), sites(50).query("site == 'west'")

    def price(row):
        return jnp.array([1.0, 2, 50])[row["site"]]

    assert fal.select(fit, west, 1, error=1, cost=price).cost == 50
    assert (
        fal.fisher_scores(fit, west, error=price) == fal.fisher_scores(fit, west, error=50)
    ).all()
    draws = {
        name: np.random.default_rng(len(name) + ord(name[0])).normal(size=(20, *np.shape(value)))
        for name, value in fit.params.items()
    }
    for source, cost in [
        (fal.assume(lambda p, row: p * row["x"], 1.0), price),
        (fal.Posterior.from_draws(by_site, draws, fal.Gaussian(1.0)), None),
    ]:
        with pytest.raises(fal.InputError, match=r"only the values \('west',\)"):
            fal.select(source, west, 1, cost=cost)


def test_odd_but_valid_tables():
    frame, guess = sites(30), fal.assume(lambda p, row: p * row["x"], 1.0)
    expected = fal.select(guess, frame, 3).indices
    for same in (pa.Table.from_pandas(frame), frame.rename(columns={"err": 7})):
        assert (fal.select(guess, same, 3).indices == expected).all()
    arms = np.where(np.arange(30) < 2, "None", "drug")
    assert {0, 1} < {*fal.select(guess, frame, 4, constraints=fal.PerGroup(arms, 2)).indices}
    with pytest.raises(fal.UnidentifiedError, match="No candidate"):
        fal.select(fal.Factors(), np.zeros((10, 3)), 2)
