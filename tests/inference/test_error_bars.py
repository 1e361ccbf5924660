"""An error bar is as wide as the doubt: about the noise, and under a prior with an edge."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import fisheral as fal
from tests.support.models import LINE, line, linear

POOL = np.linspace(-1, 1, 400)


def design(x):
    return np.column_stack([np.ones(len(x)), x])


def student(freedom):
    return stats.t.ppf(0.975, freedom) / stats.norm.ppf(0.975)


@pytest.mark.parametrize("count", [3, 4, 7, 30, 3000])
def test_a_forecast_without_errors_is_students(count, rng):
    x = np.linspace(-1, 1, count)
    y = x + rng.normal(size=count)
    fit, textbook = fal.fit(line, LINE, x, y), sm.OLS(y, design(x)).fit()
    assert_allclose([fit.scatter**2, fit.stderr["b"]], [textbook.scale, textbook.bse[1]])
    assert_allclose(fit.forecast_scatter, fit.scatter * student(count - 2), rtol=2e-3)
    picks = fal.select(fit, POOL, 6, "b")
    both = np.append(x, POOL[picks.indices])
    assert_allclose(picks.stderr, fit.forecast_scatter / np.sqrt(len(both) * both.var()))
    assert_allclose(fit.condition(POOL[picks.indices]).stderr["b"], picks.stderr)
    assert ("the scatter is uncertain" in repr(picks)) == (count < 30)


@pytest.mark.parametrize("scatter", [0.0, 0.3, 2.0])
def test_the_forecast_scatter_under_errors_matches_a_fine_quadrature(scatter, rng):
    x, error = np.linspace(-1, 1, 25), rng.lognormal(0, 0.7, 25)
    y = x + np.hypot(scatter, error) * rng.normal(size=25)
    scatters, masses = np.linspace(1e-4, 8, 4000), []
    for own in scatters:  # the exact restricted likelihood, refitted at each scatter
        weight = 1 / (own**2 + error**2)
        q, r = np.linalg.qr(design(x) * weight[:, None] ** 0.5)
        left = weight @ y**2 - np.sum((q.T @ (y * weight**0.5)) ** 2)
        prior = ((1 - (q**2).sum(axis=1)) @ weight**2) ** 0.25
        masses.append(prior * np.sqrt(weight.prod() * np.exp(-left)) / abs(np.linalg.det(r)))
    masses = np.array(masses) / sum(masses)
    limit = optimize.brentq(lambda s: masses @ stats.norm.sf(1.96 * s / scatters) - 0.025, 0.01, 9)
    assert_allclose(fal.fit(line, LINE, x, y, error).forecast_scatter, limit, rtol=0.06)


def test_a_scatter_estimated_as_zero_does_not_make_precise_rows_exact(strict):
    x = np.linspace(-1, 1, 20)
    y = x + 0.8 * np.resize([1, -1, -1, 1], 20)
    # At a scatter of 0, the precise row near the centre would seem to tell more of the slope.
    pool, error, rule = np.array([0.1, 1.0]), np.array([0.001, 0.5]), fal.DOptimal(refine=False)
    fit = fal.fit(line, LINE, x, y, 1.0, frozen="a")
    picks, scatter = fal.select(fit, pool, 1, "b", error, rule), fit.forecast_scatter
    assert fit.scatter == 0
    assert 0.2 < scatter < 0.6
    assert_array_equal(picks.indices, [1])
    assert_allclose(picks.stderr**-2, x @ x / (1 + scatter**2) + 1 / (0.25 + scatter**2))

    @jax.jit
    def pure(y):
        fit = fal.core.fit(line, LINE, x, y, 1.0, frozen="a")[0]
        return fal.core.greedy(fit, pool, 1, rule, "b", error).gains

    assert_allclose(pure(y), picks.gains, rtol=1e-5)


def test_each_output_has_its_own_forecast_scatter(rng):
    x = np.linspace(-1, 1, 8)
    y = rng.normal(size=(8, 2)) * [1e-6, 1e6]
    fit = fal.fit(lambda p, x: p[0] + p[1] * x, np.zeros((2, 2)), x, y)
    assert_allclose(fit.forecast_scatter, fit.scatter * student(6), rtol=1e-4)


def test_until_spends_little_more_at_30_labels_and_refuses_at_4(rng):
    x, pool = np.linspace(-1, 1, 30), np.resize([-1.0, 1.0], 400)
    y = x + rng.normal(size=30)
    fit = fal.fit(line, LINE, x, y)
    needed = (fit.forecast_scatter / 0.1) ** 2 - x @ x
    classical = fal.select(fit, pool, target="b", strategy=fal.DOptimal(), until=0.1)
    assert needed <= len(classical) < needed + 2
    assert needed <= len(fal.select(fit, pool, target="b", until=0.1)) < 1.5 * needed
    assert needed < 1.15 * ((fit.scatter / 0.1) ** 2 - x @ x)
    with pytest.raises(fal.InputError, match=r"2 degree.* scatter="):
        fal.select(fal.fit(line, LINE, x[:4], y[:4]), pool, target="b", until=0.1)


@pytest.mark.parametrize("shape", [2.0, 1e9], ids=["overdispersed", "Poisson"])
def test_the_dispersion_is_pearsons_and_at_least_one(strict, shape):
    rng = np.random.default_rng(3)
    x = rng.uniform(0, 1, 40)
    y = rng.poisson(np.exp(3 + x) * rng.gamma(shape, 1 / shape, 40))
    textbook = sm.GLM(y, design(x), sm.families.Poisson()).fit(tol=1e-12)
    dispersion = max(1, textbook.pearson_chi2 / 38)
    pure = jax.jit(lambda: fal.core.fit(line, LINE, x, y, likelihood=fal.Poisson())[0])()
    for fit in (fal.fit(line, LINE, x, y, likelihood=fal.Poisson()), pure):
        assert_allclose(fit.dispersion, dispersion, rtol=1e-6)
        assert_allclose(fit.stderr["b"], textbook.bse[1] * dispersion**0.5, rtol=1e-6)
    for given in (1, 4):
        fit = fal.fit(line, LINE, x, y, likelihood=fal.Poisson(dispersion=given))
        assert_allclose(fit.stderr["b"], textbook.bse[1] * given**0.5, rtol=1e-6)
        assert_allclose(fal.select(fit, x, 0, "b").stderr, fit.stderr["b"])


def test_the_dispersion_is_one_without_residuals():
    fit = fal.fit(line, LINE, [0.0, 1.0], [3, 50], likelihood=fal.Poisson())
    assert_allclose(fal.select(fit, POOL, 0, "a").stderr, 3**-0.5)
    assert fit.dispersion == fal.assume(line, LINE, fal.Poisson()).dispersion == 1
    with pytest.raises(fal.InputError, match="1 or more"):
        fal.Poisson(dispersion=0.5)


@pytest.mark.parametrize("dispersion", [None, 2.5])
def test_sampled_counts_have_their_dispersion(dispersion):
    counts = fal.Poisson(dispersion).sample(jax.random.key(0), jnp.full(40_000, 3.0), 0.0)
    assert_array_equal(counts, np.round(counts))
    assert_allclose([counts.mean(), counts.var()], np.exp(3) * np.array([1, dispersion or 1]), 0.03)


def test_a_posterior_of_counts_widens_with_their_dispersion(rng):
    x, prior = rng.uniform(0, 1, 60), {"a": dist.Normal(0, 20), "b": dist.Normal(0, 20)}
    y = rng.poisson(np.exp(5 + x) * rng.gamma(5, 0.2, 60))
    textbook = sm.GLM(y, design(x), sm.families.Poisson()).fit(scale="X2")
    posterior = fal.sample_posterior(line, prior, x, y, fal.Poisson())
    assert_allclose(posterior.dispersion, textbook.scale, rtol=0.01)
    assert_allclose(posterior.stderr["b"], textbook.bse[1], rtol=0.08)


@pytest.mark.parametrize(
    ("prior", "exact"),
    [
        (dist.LogNormal(0.0, 3.0), stats.lognorm(3)),
        (dist.Gamma(0.5, 1.0), stats.gamma(0.5)),
        (dist.Beta(0.5, 0.5), stats.beta(0.5, 0.5)),
        (dist.HalfNormal(1.0), stats.halfnorm()),
        (dist.Exponential(1.0), stats.expon()),
    ],
    ids=lambda one: type(one).__name__,
)
def test_a_spike_or_an_edge_is_no_information(prior, exact):
    unbounded = np.linspace(-30, 12, 200_001)
    inside = exact.support()[1] == 1
    value = 1 / (1 + np.exp(-unbounded)) if inside else np.exp(unbounded)
    log_prior = exact.logpdf(value) + np.log(value * (1 - value) ** inside)
    for label, start in [(-0.5, 0.0), (0.0, 0.5), (0.4, 1e-9)]:
        fit = fal.fit(lambda p, x: p + 0 * x, start, [0.0], [label], 0.5, fal.Gaussian(0), prior)
        log = log_prior - 2 * (label - value) ** 2
        mass = np.exp(log - log.max()) / np.exp(log - log.max()).sum()
        assert_allclose(fit.params, value[log.argmax()], rtol=1e-3)
        assert 0.7 < fit.stderr / np.sqrt(mass @ (value - mass @ value) ** 2) < 1.7
    for guess in (0.0, 1e-6, 0.5):
        stderr = fal.assume(lambda p, x: p + 0 * x, guess, prior=prior).stderr
        assert np.diff(exact.cdf(exact.median() + stderr * np.array([-2, 2]))) > 0.7


def test_a_prior_takes_its_share_of_the_degrees_of_freedom(rng):
    x, y = rng.normal(size=(30, 20)), 3 * rng.normal(size=30)
    fit = fal.fit(linear, np.zeros(20), x, y, 1.0, fal.Gaussian(0), dist.Normal(0, 0.2))
    hat = x @ np.linalg.solve(x.T @ x + 25 * np.eye(20), x.T)
    verdict, chi_square = fit.lack_of_fit, np.sum((y - hat @ y) ** 2)
    assert_allclose(verdict[:2], [chi_square, 30 - np.trace(hat)], rtol=1e-4)
    assert_allclose(verdict.p_spread, stats.chi2.sf(*verdict[:2]))
    assert f"χ² is {chi_square:.1f} on {30 - np.trace(hat):.3g} degrees" in verdict.findings[0]


@pytest.mark.parametrize(
    ("likelihood", "level"), [(fal.Poisson(1), 5), (fal.Poisson(1), -1), (fal.Bernoulli(), 0)]
)
def test_the_spread_test_is_calibrated_for_other_labels(strict, likelihood, level, rng):
    def verdict(x, y):
        return fal.fit(line, LINE, x, y, likelihood=likelihood).lack_of_fit

    x, keys = 1.5 * rng.normal(size=100), jax.random.split(jax.random.key(0), 60)
    labels = jax.vmap(lambda key: likelihood.sample(key, level + x, 0.0))(keys)
    assert sum(verdict(x, y).p_spread < 0.05 for y in np.asarray(labels)) <= 6
    if level == 5:
        wide = verdict(x[:12], rng.poisson(np.exp(5 + x[:12]) * rng.gamma(5, 0.2, 12)))
        assert wide.p_spread < 1e-12
        assert f"is {wide.chi_square / 10:.3g} times the model's" in wide.findings[0]


def squared_exponential(p):
    return lambda a, b: p[0] ** 2 * jnp.exp(-(((a[:, None] - b[None]) / p[1]) ** 2) / 2)


def test_a_processs_fitted_scatter_is_widened_as_a_fits_is(rng):
    """With a kernel of 0 the labels are pure noise, and Student's result is exact."""
    x, y = np.arange(6.0), rng.normal(size=6)
    process = fal.gaussian_process(lambda a, b: 1e-8 * jnp.outer(a + 1, b + 1), x, y)
    assert_allclose(process.scatter, np.sqrt(np.mean(y**2)), rtol=1e-4)
    gain = fal.information_gain(process, x[:1])
    assert_allclose(2 * gain, 1e-8 / (process.scatter * student(6)) ** 2, rtol=1e-3)
    with pytest.raises(fal.InputError, match="scatter rests on 2 degree"):
        fal.select(fal.gaussian_process(squared_exponential([1, 1]), x[:2], y[:2]), x, until=0.1)


def test_a_kernel_fitted_to_few_labels_has_honest_error_bars(rng):
    x, held = np.append(rng.uniform(0, 6, 6), np.linspace(0, 6, 40)), []
    root = np.linalg.cholesky(np.exp(-((x[:, None] - x) ** 2) / 2) + 1e-9 * np.eye(46))
    for _ in range(20):
        f = root @ rng.normal(size=46)
        y = f[:6] + 0.3 * rng.normal(size=6)
        process = fal.gaussian_process(squared_exponential, x[:6], y, params=np.ones(2))
        held.append(abs(process.predict(x[6:]) - f[6:]) < 1.96 * process.stderr(x[6:]))
    assert np.mean(held) > 0.87
