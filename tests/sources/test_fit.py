"""Estimates and errors against statsmodels, SciPy and closed forms."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats

import fisheral as fal
from experiments import cosmology
from tests.support.models import LINE, decay, line, linear, product


@pytest.fixture
def design(rng):
    return sm.add_constant(rng.normal(size=(300, 2)))


TRUTH = np.array([0.3, -0.8, 0.5])


def assert_agrees(fit, reference):
    assert_allclose(fit.params, reference.params, rtol=1e-7)
    assert_allclose(fit.stderr, reference.bse, rtol=1e-6)
    assert_allclose(fit.covariance, reference.cov_params(), rtol=1e-5)


def test_least_squares(design, rng):
    y = design @ TRUTH + rng.normal(size=300)
    fit, reference = fal.fit(linear, np.zeros(3), design, y), sm.OLS(y, design).fit()
    assert_agrees(fit, reference)
    assert_allclose(fit.scatter**2, reference.scale)
    assert_allclose(fit.residuals, reference.resid, atol=1e-9)
    assert_allclose(fit.predict(design), reference.fittedvalues, atol=1e-9)
    assert_allclose(fit.factors(design)[:, 0, 0], design)


def test_weighted(design, rng):
    error = rng.lognormal(size=300)
    y = design @ TRUTH + error * rng.normal(size=300)
    fit = fal.fit(linear, np.zeros(3), design, y, error, fal.Gaussian(scatter=0.5))
    assert_agrees(fit, sm.WLS(y, design, 1 / (0.25 + error**2)).fit(cov_type="fixed scale"))


@pytest.mark.parametrize("scatter", [0.0, 0.05, 1.0, 30.0])
def test_scatter_maximises_the_restricted_likelihood(design, rng, scatter):
    error = rng.lognormal(1, 2, size=300)
    y = design @ TRUTH + np.hypot(scatter, 0.9 * error) * rng.normal(size=300)

    def restricted(s):
        variance = s**2 + error**2
        weighted = design / np.sqrt(variance)[:, None]
        squares = np.linalg.lstsq(weighted, y / np.sqrt(variance))[1][0]
        return squares + np.log(variance).sum() + np.linalg.slogdet(weighted.T @ weighted)[1]

    best = optimize.minimize_scalar(restricted, bounds=(0, 100), options={"xatol": 1e-9}).x
    assert_allclose(
        fal.fit(linear, np.zeros(3), design, y, error).scatter, best, rtol=1e-5, atol=1e-5
    )


def test_logistic(design, rng):
    y = rng.random(300) < 1 / (1 + np.exp(-design @ TRUTH))
    fit = fal.fit(linear, np.zeros(3), design, y, likelihood=fal.Bernoulli())
    reference = sm.Logit(y, design).fit(disp=0)
    assert_agrees(fit, reference)
    p = reference.predict()
    assert_allclose(fit.predict(design), p)
    assert_allclose(fit.factors(design)[:, 0, 0], design * np.sqrt(p * (1 - p))[:, None])
    assert fit.scatter is None


def test_poisson(design, rng):
    y = rng.poisson(np.exp(5 + design @ TRUTH))
    fit = fal.fit(linear, np.zeros(3), design, y, likelihood=fal.Poisson())
    assert_agrees(fit, sm.GLM(y, design, sm.families.Poisson()).fit(tol=1e-12))


def test_multinomial(design, rng):
    logits = np.column_stack([np.zeros(300), design @ TRUTH, design @ TRUTH[::-1]])
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    fit = fal.fit(
        lambda w, x: jnp.append(0.0, x @ w),
        np.zeros((3, 2)),
        design,
        y,
        likelihood=fal.Categorical(),
    )
    reference = sm.MNLogit(y, design).fit(disp=0)
    assert_allclose(fit.params, reference.params, rtol=1e-7)
    assert_allclose(fit.stderr, reference.bse, rtol=1e-6)
    assert_allclose(fit.residuals, np.eye(3)[y] - reference.predict(), atol=1e-8)


def test_student_t(design, rng):
    y = design @ TRUTH + 0.5 * rng.standard_t(3, size=300)
    fit = fal.fit(linear, np.zeros(3), design, y, likelihood=fal.StudentT(3, scatter=0.5))
    best = optimize.minimize(
        lambda w: -stats.t.logpdf(y, 3, design @ w, 0.5).sum(), TRUTH, tol=1e-10
    )
    assert_allclose(fit.params, best.x, atol=1e-6)
    weight = stats.t.expect(lambda r: (4 * r / (3 + r**2)) ** 2, (3,)) / 0.25
    assert_allclose(fit.covariance, np.linalg.inv(weight * design.T @ design), rtol=1e-6)

    free = optimize.minimize(
        lambda w: -stats.t.logpdf(y, 3, design @ w[:3], np.exp(w[3])).sum(), np.zeros(4)
    )
    estimated = fal.fit(linear, np.zeros(3), design, y, likelihood=fal.StudentT(3))
    assert_allclose(
        estimated.scatter, np.exp(free.x[3]) * 1.01, rtol=0.01
    )  # 3 of 300 degrees of freedom


def test_proportional_error(rng):
    t = np.linspace(0, 3, 200)
    y = 10 * np.exp(-t) * (1 + 0.2 * rng.normal(size=200))
    fit = fal.fit(
        decay, {"dose": 5, "rate": 0.5}, t, y, likelihood=fal.Gaussian(0, proportional=0.2)
    )

    def loss(p):
        mean = p[0] * np.exp(-p[1] * t)
        return -stats.norm.logpdf(y, mean, 0.2 * mean).sum()

    best = optimize.minimize(
        loss, [10, 1], method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-13}
    ).x
    assert_allclose([fit.params["dose"], fit.params["rate"]], best, rtol=1e-6)
    log_gradient = np.column_stack([np.full(200, 1 / best[0]), -t])
    assert_allclose(
        np.linalg.inv(fit.covariance), (1 / 0.04 + 2) * log_gradient.T @ log_gradient, rtol=1e-5
    )


def test_each_output_has_its_own_scatter(design, rng):
    y = (design @ TRUTH)[:, None] * [1, 1e6] + rng.normal(size=(300, 2)) * [1, 1e5]
    fit = fal.fit(linear, np.zeros((3, 2)), design, y)
    for k in range(2):
        reference = sm.OLS(y[:, k], design).fit()
        assert_allclose(fit.params[:, k], reference.params, rtol=1e-7)
        assert_allclose(fit.stderr[:, k], reference.bse, rtol=1e-6)


def test_own_likelihood(design, rng):
    @dataclass(frozen=True)
    class Exponential(fal.Likelihood):
        def log_prob(self, output, y, variance):
            return -output - y * jnp.exp(-output)

        def fisher_root(self, output):
            return jnp.ones_like(output)

        def mean(self, output):
            return jnp.exp(output)

    y = rng.exponential(np.exp(design @ TRUTH))
    reference = sm.GLM(y, design, sm.families.Gamma(sm.families.links.Log())).fit(
        scale=1.0, tol=1e-14
    )
    fit = fal.fit(linear, np.zeros(3), design, y, likelihood=Exponential())
    assert_allclose(fit.params, reference.params, rtol=1e-6)
    assert_allclose(fit.stderr, reference.bse, rtol=1e-6)


def test_normal_prior_is_conjugate(design, rng):
    y, mean, covariance = (
        design @ TRUTH + rng.normal(size=300),
        np.ones(3),
        0.01 * (np.eye(3) + 0.5),
    )
    with jax.enable_x64(True):
        prior = dist.MultivariateNormal(mean, covariance)
    fit = fal.fit(linear, np.zeros(3), design, y, likelihood=fal.Gaussian(1.0), prior=prior)
    posterior = np.linalg.inv(design.T @ design + np.linalg.inv(covariance))
    assert_allclose(fit.covariance, posterior, rtol=1e-8)
    assert_allclose(
        fit.params, posterior @ (design.T @ y + np.linalg.solve(covariance, mean)), rtol=1e-8
    )
    assert_allclose(fal.assume(linear, np.zeros(3), prior=prior).covariance, covariance)


@pytest.mark.parametrize(
    "limit", [{"bounds": {"b": (None, 1.5)}}, {"prior": {"b": dist.Uniform(-1, 1.5)}}]
)
def test_bounds_hold(rng, limit):
    x = rng.normal(1, 1, 50)
    y = 1 + 2 * x + 0.1 * rng.normal(size=50)
    fit = fal.fit(line, LINE, x, y, **limit)
    assert fit.params["b"] == 1.5
    assert_allclose(fit.params["a"], np.mean(y - 1.5 * x))


def test_frozen(design, rng):
    y = design @ TRUTH + rng.normal(size=300)
    fit = fal.fit(lambda p, x: x @ p["w"], {"w": [0, -0.8, 0]}, design, y, frozen="w[1]")
    reference = sm.OLS(y + 0.8 * design[:, 1], design[:, [0, 2]]).fit()
    assert_allclose(fit.params["w"], np.insert(reference.params, 1, -0.8))
    assert_allclose(fit.stderr["w"], np.insert(reference.bse, 1, 0))
    forecast = reference.bse[1] * fit.forecast_scatter / fit.scatter
    assert_allclose(fal.select(fit, design, 0, target="w[2]").stderr, forecast)
    with pytest.raises(fal.InputError, match=r"w\[1\] is frozen"):
        fal.select(fit, design, 1, target="w[1]")


@pytest.mark.parametrize("start", [1.0, 0.0])
def test_a_product_is_determined_but_its_factors_are_not(rng, start):
    x, pool = rng.normal(size=(2, 40))
    y = 3 * x + rng.normal(size=40)
    fit = fal.fit(product, {"a": start, "b": start}, x, y)
    reference = sm.OLS(y, x).fit()
    assert_allclose(fit.params["a"] * fit.params["b"], reference.params[0])
    assert fit.unidentified == ["a", "b"]
    assert "not identified" in repr(fit)
    with pytest.raises(fal.UnidentifiedError, match="a, b"):
        _ = fit.stderr
    with pytest.raises(fal.UnidentifiedError, match=r"determine a:.* a, b"):
        fal.select(fit, pool, 3, target="a")
    picks = fal.select(fit, pool, 3, lambda p: p["a"] * p["b"], strategy=fal.DOptimal())
    assert np.isfinite(fal.select(fit, pool, 3, lambda p: p["a"] * p["b"]).rmse)
    assert list(picks.indices) == list(np.argsort(-abs(pool))[:3])
    assert_allclose(
        picks.stderr, fit.forecast_scatter / np.sqrt(x @ x + (pool[picks.indices] ** 2).sum())
    )


@pytest.mark.parametrize(
    ("likelihood", "y"),
    [
        (fal.Bernoulli(), [0, 0, 0, 0, 1, 1, 1, 1]),
        (fal.Bernoulli(), [0, 0, 0, 1, 0, 1, 1, 1]),
        (fal.Bernoulli(), [1] * 8),
        (fal.Poisson(), [0] * 8),
    ],
)
@pytest.mark.parametrize("slope", [0.0, 30.0])
def test_no_finite_optimum_suggests_a_prior(likelihood, y, slope):
    x, start = np.array([-3, -2, -1, 0, 0, 1, 2, 3.5]), {"a": 0.0, "b": slope}
    with pytest.raises(fal.ConvergenceError, match="prior"):
        fal.fit(line, start, x, y, likelihood=likelihood)
    fit = fal.fit(line, start, x, y, likelihood=likelihood, prior=dist.Normal(0, 2))
    assert all(0 < error < 2 for error in fit.stderr.values())


def test_a_curve_that_runs_off_is_an_error():
    x = np.arange(1.0, 11)
    with pytest.raises(fal.ConvergenceError, match="b = "):
        fal.fit(
            lambda p, x: p["a"] * x / (p["b"] + x),
            {"a": 1, "b": 1},
            x,
            x + 0.01 * x**2,
            bounds={"b": (0, None)},
        )


def test_wells(data):
    wells = pd.read_csv(data / "tabular" / "wells.csv")
    fit = fal.fit(
        lambda b, x: b[0] + b[1] * x["dist100"] + b[2] * x["arsenic"],
        [0, 0, 0],
        wells,
        wells["switch"],
        likelihood=fal.Bernoulli(),
    )
    assert_allclose(fit.params, [0.0027, -0.8966, 0.4608], atol=5e-5)
    assert_allclose(fit.stderr, [0.0794, 0.1043, 0.0414], atol=5e-5)
    both = fal.fit(
        lambda b, x: b[0] + b[1] * x["dist100"] + b[2] * x["dist"],
        [0, 0, 0],
        wells,
        wells["switch"],
        likelihood=fal.Bernoulli(),
    )
    assert both.unidentified == ["[1]", "[2]"]


@pytest.mark.parametrize(
    ("name", "options", "columns", "expected"),
    [
        (
            "Pantheon+SH0ES.dat",
            {"sep": r"\s+"},
            ["zHD", "MU_SH0ES", "MU_SH0ES_ERR_DIAG"],
            (0.349, 0.019, 685),
        ),
        (
            "SCPUnion2.1_mu_vs_z.txt",
            {"sep": "\t", "comment": "#", "header": None},
            [1, 2, 3],
            (0.278, 0.019, 562),
        ),
        ("DES-SN5YR_HD.csv", {}, ["zHD", "MU", "MUERR_FINAL"], (0.361, 0.011, 1688)),
    ],
)
def test_matter_density(data, name, options, columns, expected):
    table = pd.read_csv(data / "science" / name, **options)[columns].to_numpy()
    z, modulus, error = table[table[:, 0] > 0.01].T
    fit = fal.fit(cosmology.distance_modulus, cosmology.START, z, modulus, error, fal.Gaussian(0))
    assert_allclose([fit.params["omega_m"], fit.stderr["omega_m"]], expected[:2], atol=5e-4)
    assert_allclose(((fit.residuals / error) ** 2).sum(), expected[2], atol=0.5)
