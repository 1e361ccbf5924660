"""Likelihoods with parameters of their own, written with public names only."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import fisheral as fal
from tests.support.models import LINE, line

TRUTH = {"a": 1.0, "b": 0.5}
PRIOR = {"a": dist.Normal(0, 10), "b": dist.Normal(0, 10)}


@dataclass(frozen=True)
class Gamma(fal.Likelihood):
    """f is the log of the mean, and the shape is 1 / dispersion."""

    dispersion: float | None = None

    noise_parameters = (fal.NoiseParameter("dispersion"),)

    def log_prob(self, output, y, dispersion):
        return jax.scipy.stats.gamma.logpdf(y, 1 / dispersion, scale=jnp.exp(output) * dispersion)

    def noise(self, output, dispersion):
        return jnp.sqrt(dispersion)

    def mean(self, output):
        return jnp.exp(output)

    def sample(self, key, output, dispersion):
        return jax.random.gamma(key, 1 / dispersion) * dispersion * jnp.exp(output)


@dataclass(frozen=True)
class NegativeBinomial(fal.Likelihood):
    """f is the log of the mean, and the variance is mean + alpha · mean²."""

    alpha: float | None = None

    noise_parameters = (fal.NoiseParameter("alpha", least=1e-4),)

    def log_prob(self, output, y, alpha):
        size = 1 / alpha
        ways = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
        return (
            ways + y * (output + jnp.log(alpha)) - (y + size) * jnp.log1p(alpha * jnp.exp(output))
        )

    def noise(self, output, alpha):
        return jnp.sqrt(jnp.exp(-output) + alpha)

    def mean(self, output):
        return jnp.exp(output)


@dataclass(frozen=True)
class TwoComponents(fal.Scattered):
    """Normal labels with the variance scatter² + error² + relative · f²."""

    relative: float | None = None

    noise_parameters = (*fal.Scattered.noise_parameters, fal.NoiseParameter("relative"))

    def log_prob(self, output, y, variance):
        return jax.scipy.stats.norm.logpdf(y, output, self.noise(output, variance))

    def noise(self, output, variance):
        absolute, relative = variance
        return jnp.sqrt(absolute + relative * output**2)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x = rng.normal(size=40)
    return x, rng.gamma(4.0, np.exp(line(TRUTH, x)) / 4)


@pytest.fixture(scope="module")
def fit(table):
    return fal.fit(line, LINE, *table, likelihood=Gamma())


def test_the_dispersion_solves_the_adjusted_profile_equation(table, fit):
    x, y = table
    family = sm.families.Gamma(sm.families.links.Log())
    textbook = sm.GLM(y, sm.add_constant(x), family).fit(tol=1e-12)
    # Cox and Reid's adjustment adds the term in the number of parameters, 2, to the usual equation.
    shape = optimize.brentq(
        lambda k: 2 * len(y) * (np.log(k) - special.digamma(k)) - 2 / k - textbook.deviance, 0.1, 99
    )
    assert_allclose(fit.noise_params["dispersion"], 1 / shape, rtol=1e-6)
    assert_allclose(list(fit.params.values()), textbook.params, rtol=1e-6)
    assert_allclose(fit.covariance, textbook.normalized_cov_params / shape, rtol=1e-6)
    assert fit.names == ["a", "b"]
    assert f"dispersion {1 / shape:.4g}" in repr(fit)

    stated = fal.fit(line, LINE, x, y, likelihood=Gamma(0.5))
    assert_allclose(stated.covariance, textbook.normalized_cov_params / 2, rtol=1e-6)


@pytest.mark.parametrize("alpha", [0.5, 0.0], ids=["overdispersed", "at its limit"])
def test_a_parameter_that_changes_the_weights(alpha, rng):
    x = rng.normal(size=200)
    design, mean = sm.add_constant(x), np.exp(line(TRUTH, x))
    y = rng.poisson(rng.gamma(1 / alpha, alpha * mean)) if alpha else rng.binomial(40, mean / 40)
    fit = fal.fit(line, LINE, x, y, likelihood=NegativeBinomial())
    estimate = fit.noise_params["alpha"]
    textbook = sm.GLM(y, design, sm.families.NegativeBinomial(alpha=estimate)).fit(tol=1e-12)
    assert_allclose(list(fit.params.values()), textbook.params, rtol=1e-6)
    assert_allclose(list(fit.stderr.values()), textbook.bse, rtol=1e-5)

    def adjusted_loss(alpha, mean=textbook.mu):
        information = design.T * (mean / (1 + alpha * mean)) @ design
        log_likelihood = stats.nbinom.logpmf(y, 1 / alpha, 1 / (1 + alpha * mean)).sum()
        return np.linalg.slogdet(information)[1] / 2 - log_likelihood

    best = optimize.minimize_scalar(adjusted_loss, bounds=(1e-4, 5), options={"xatol": 1e-9})
    assert_allclose(estimate, best.x, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("scatter", "relative", "stated"),
    [(1.0, 0.04, None), (1.0, 0.04, 0.9), (1.0, -0.002, None)],
    ids=["both open", "one stated", "one at its limit"],
)
def test_two_components_maximise_the_adjusted_likelihood(scatter, relative, stated, rng):
    x = rng.uniform(0, 20, 300)
    y = x + rng.normal(size=300) * np.sqrt(0.3**2 + scatter**2 + relative * x**2)
    fit = fal.fit(line, {"a": 0.0, "b": 1.0}, x, y, 0.3, TwoComponents(scatter=stated))
    design, mean = sm.add_constant(x), fit.predict(x)

    def adjusted_loss(components):
        variance = 0.3**2 + components[0] + components[1] * mean**2
        squares = ((y - mean) ** 2 / variance).sum()
        return np.log(variance).sum() + np.linalg.slogdet(design.T / variance @ design)[1] + squares

    bounds = [(0, 9) if stated is None else (stated**2, stated**2), (0, 1)]
    best = optimize.minimize(
        adjusted_loss, [0.81, 0.01], method="Nelder-Mead", bounds=bounds, tol=1e-10
    )
    assert_allclose([fit.scatter**2, fit.noise_params["relative"]], best.x, rtol=1e-4, atol=1e-7)
    assert (fit.forecast_scatter > fit.scatter) == (stated is None)
    with jax.enable_x64(True):
        pure, status = fal.core.fit(line, TRUTH, x, y, 0.3, TwoComponents(scatter=stated))
        assert status == fal.core.Status.OK
        assert_allclose(pure.noise_params["relative"], best.x[1], rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("likelihood", [Gamma(), fal.Poisson()], ids=repr)
def test_each_output_has_a_value_of_its_own(likelihood, rng):
    x = rng.normal(size=40)
    y = np.ceil(rng.gamma([2, 20], np.exp(3 + x)[:, None] / [2, 20]))
    start = {"a": np.zeros(2), "b": np.zeros(2)}
    apart = [fal.fit(line, LINE, x, column, likelihood=likelihood).dispersion for column in y.T]
    assert_allclose(fal.fit(line, start, x, y, likelihood=likelihood).dispersion, apart, rtol=1e-6)


def test_select_with_a_budget(table, fit):
    pool = np.linspace(-3, 3, 13)
    cost = 1 + np.abs(pool)
    picks = fal.select(fit, pool, target="b", strategy=fal.DOptimal(), cost=cost, budget=9)

    def slope_variance(chosen):
        design = sm.add_constant(np.append(table[0], pool[chosen]))
        return np.linalg.inv(design.T @ design)[1, 1]

    subsets = (np.array(list(np.ndindex((2,) * len(pool)))) == 1)[1:]
    best = min(slope_variance(subset) for subset in subsets if cost[subset].sum() <= 9)
    assert cost[picks.indices].sum() <= 9
    assert_allclose(slope_variance(picks.indices), best)
    # The forecast allows for the estimate's uncertainty, much as Student's t does for a scatter.
    widening = picks.stderr / np.sqrt(fit.dispersion * best)
    assert_allclose(widening, stats.t.ppf(0.975, 38) / stats.norm.ppf(0.975), rtol=0.01)


def test_the_core_agrees_under_jit(table, fit, rng, strict):
    pool = rng.normal(size=50)

    @jax.jit
    def one_round(x, y):
        fit, status = fal.core.fit(line, LINE, x, y, likelihood=Gamma())
        return fit.noise_params, status, fal.core.greedy(fit, pool, 4, fal.DOptimal(), "b")

    noise, status, picks = one_round(*table)
    assert status == picks.status == fal.core.Status.OK
    assert_allclose(noise["dispersion"], fit.dispersion, rtol=1e-6)
    checked = fal.select(fit, pool, 4, "b", strategy=fal.DOptimal(refine=False))
    assert_array_equal(picks.indices, checked.indices)


def test_a_simulation_estimates_it_and_is_calibrated():
    study = fal.simulate(
        line,
        TRUTH,
        lambda key, m: jax.random.normal(key, (m,)),
        {"ours": fal.DOptimal(), "random": fal.Random()},
        "b",
        Gamma(0.25),
        pool_size=20,
        initial=12,
        rounds=3,
        batch=4,
        realizations=400,
    )
    assert not study.failed["ours"].any()
    assert_allclose(study.coverage["ours"], 0.95, atol=0.035)
    assert_allclose((study.stderr["ours"][:, -1] ** 2).mean(), study.mse["ours"][-1], rtol=0.2)
    assert study.gain_interval("ours")[1][-1] > 1


def test_a_posterior_samples_it(table):
    x, y = table
    posterior = fal.sample_posterior(line, PRIOR, x, y, Gamma(), sampler=fal.Nuts(500, 200))
    a, b, dispersion = np.ix_(*(np.linspace(*ends, 50) for ends in [(0, 2), (0, 1.5), (0.05, 1)]))
    scale = np.exp(a[..., None] + b[..., None] * x) * dispersion[..., None]
    log_density = stats.gamma.logpdf(y, 1 / dispersion[..., None], scale=scale).sum(axis=-1)
    mass = special.softmax(log_density + stats.halfcauchy.logpdf(dispersion))
    mean = (mass * dispersion).sum()
    draws = posterior.noise_params["dispersion"]
    assert_allclose(draws.mean(), mean, rtol=0.03)
    assert_allclose(draws.std(), np.sqrt((mass * (dispersion - mean) ** 2).sum()), rtol=0.15)
    assert len(fal.select(posterior, x, 2, strategy=fal.Bald()).indices) == 2


def test_it_is_never_silently_taken_as_known(table, rng):
    x, y = table
    draws = {name: rng.normal(size=50) for name in LINE}
    strategies = {"random": fal.Random()}
    for call in [
        lambda: fal.assume(line, TRUTH, Gamma()),
        lambda: fal.sample_posterior(line, PRIOR, likelihood=Gamma()),
        lambda: fal.Posterior.from_draws(line, draws, Gamma()),
        lambda: fal.simulate(line, TRUTH, jax.random.normal, strategies, likelihood=Gamma()),
        lambda: fal.replay(line, LINE, x, y, strategies, likelihood=Gamma(), initial=2, rounds=1),
        lambda: fal.fit(line, LINE, x[:2], y[:2], likelihood=Gamma()),
        lambda: fal.half_sample(line, x, y, params=LINE, likelihood=Gamma()),
        lambda: fal.linearize(line, TRUTH, x, y, likelihood=Gamma(0.25)),
        lambda: fal.assume(line, TRUTH, Gamma(-1.0)),
    ]:
        with pytest.raises(fal.InputError, match="dispersion"):
            call()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"noise": lambda self, output, v: 1 / jnp.sqrt(v)}, "noise must rise"),
        ({"noise": lambda self, output, v: jnp.sqrt(v[0])}, r"Faulty\.noise has the shape"),
        ({"fisher_root": lambda self, output: jnp.ones(3)}, r"Faulty\.fisher_root has the shape"),
        ({"mean": lambda self, output: output.sum()}, r"Faulty\.mean has the shape"),
        ({"observed": lambda self, output, y: jnp.ones(2)}, r"Faulty\.observed has the shape"),
        ({"noise_parameters": ("dispersion",)}, "must be a NoiseParameter"),
        ({"noise_parameters": (fal.NoiseParameter("shape"),)}, "names one of its fields"),
    ],
)
def test_a_faulty_likelihood_is_named(changes, message, table):
    with pytest.raises(fal.InputError, match=message):
        fal.fit(line, LINE, *table, likelihood=type("Faulty", (Gamma,), changes)())
