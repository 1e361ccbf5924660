import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import fisheral as fal
from tests.support.models import line

EXACT = fal.Gaussian(scatter=0)


def test_a_curve_ends_at_the_orthogonal_distance_fit(rng):
    true, across, up = rng.uniform(0, 3, 40), rng.uniform(0.02, 0.1, 40), rng.uniform(0.05, 0.2, 40)
    x, y = true + across * rng.normal(size=40), 5 * np.exp(-true) + up * rng.normal(size=40)

    def residuals(values):  # with each true x as a parameter
        return np.append(
            (values[0] * np.exp(-values[1] * values[2:]) - y) / up, (values[2:] - x) / across
        )

    best = optimize.least_squares(residuals, [4, 1, *x], "3-point", xtol=1e-14, ftol=1e-14)
    fit = fal.fit(
        lambda p, x: p[0] * jnp.exp(-p[1] * x), np.ones(2), x, y, up, EXACT, x_error=across
    )
    assert fit.params == pytest.approx(best.x[:2], 1e-5)
    assert fit.covariance == pytest.approx(np.linalg.inv(best.jac.T @ best.jac)[:2, :2], 0.01)


def test_the_slope_is_not_flattened_and_the_scatter_is_found(rng):
    true = rng.normal(size=4000)
    x, y = true + 0.5 * rng.normal(size=4000), 2 * true + rng.normal(size=4000)
    fit = fal.fit(line, {"a": 0, "b": 0}, x, y, x_error=0.5)
    assert fit.params["b"] == pytest.approx(2, abs=3 * fit.stderr["b"])
    assert fit.scatter == pytest.approx(1, 0.1)
    assert fal.fit(line, {"a": 0, "b": 0}, x, y).params["b"] < 1.7


def test_tully_fisher_by_columns(data):
    table = pd.read_csv(data / "science" / "TFR.tab", sep=r"\s+")
    errors = {"error": "M_K_err", "x_error": {"logv": "logv_err"}}

    def f(params, row):
        return params["a"] + params["b"] * row["logv"]

    def variance(slope):
        return table["M_K_err"] ** 2 + (slope * table["logv_err"]) ** 2 + fit.scatter**2

    fit = fal.fit(f, {"a": 0, "b": 0}, table, table["M_K"], **errors)
    best = optimize.least_squares(
        lambda p: (p[0] + p[1] * table["logv"] - table["M_K"]) / variance(p[1]) ** 0.5, [0, -5]
    )
    assert [fit.params["a"], fit.params["b"]] == pytest.approx(best.x, 1e-4)
    ours = fal.select(fit, table, 10, "b", **errors)
    by_hand = np.sqrt(variance(fit.params["b"]) - fit.scatter**2)
    assert list(ours.indices) == list(
        fal.select(fit, table, 10, "b", by_hand, x_error={"logv": 0}).indices
    )
    with pytest.raises(fal.InputError, match="had errors on x"):
        fal.select(fit, table, 10, "b", "M_K_err")


def test_bad_errors_on_x_are_named(line_fit):
    for source, x_error, message in [
        (line_fit, [0.1, -1], "negative at row 1"),
        (line_fit, [0.1] * 3, r"shape \(3,\)"),
        (fal.assume(line, {"a": 0, "b": 1}, fal.Bernoulli()), 0.1, "takes errors"),
    ]:
        with pytest.raises(fal.InputError, match=message):
            fal.select(source, [1.0, 2.0], 1, x_error=x_error)


def test_a_candidate_at_a_peak_loses_to_its_error_on_x(rng):
    def arch(height, x):
        return height * (1 - x**2)

    guess = fal.assume(arch, 1.0, fal.Gaussian(0.01))
    x = np.array([0.0, 0.5])
    spread = np.var(arch(1, x[:, None] + 0.3 * rng.normal(size=10**6)), axis=1)
    scores = fal.fisher_scores(guess, x, x_error=0.3)
    assert scores == pytest.approx((1 - x**2) ** 2 / (0.01**2 + spread), 0.01)
    x = np.linspace(-0.1, 0.1, 20)
    with pytest.raises(fal.InputError, match="bends too much"):
        fal.fit(arch, 1.0, x, arch(1, x), 0.01, x_error=0.3)


def test_error_bars_hold_when_errors_on_x_are_as_wide_as_x(rng):
    true = rng.normal(size=20_000)
    x, y = true + rng.normal(size=len(true)), 0.3 * true + 0.3 * rng.normal(size=len(true))
    fit = fal.fit(line, {"a": 0, "b": 0}, x, y, 0.3, EXACT, x_error=1.0)
    # Deming regression's asymptotic variance. The plain covariance gives two thirds of this error.
    assert fit.stderr["b"] == pytest.approx(((0.18 + 0.09) / len(x)) ** 0.5, 0.05)


def test_a_model_may_bend_without_bound_at_a_row():
    x = np.linspace(0, 3, 30)
    fit = fal.fit(lambda a, x: a * x**1.5, 1.0, x, 2 * x**1.5, 0.1, EXACT, x_error=0.02)
    assert fit.params == pytest.approx(2)


def test_a_bend_leaves_no_bias_that_many_labels_would_show(rng):
    true = rng.uniform(-1, 1, 20_000)
    x, y = true + 0.1 * rng.normal(size=len(true)), true**2 + 0.1 * rng.normal(size=len(true))
    fit = fal.fit(lambda p, x: p[0] + p[1] * x**2, np.ones(2), x, y, 0.1, EXACT, x_error=0.1)
    assert (abs(fit.params - [0, 1]) < 3 * fit.stderr).all()
