import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import fisheral as fal
from fisheral.strategies import bald
from tests.support.models import line

PRIOR = {"a": dist.Normal(0.0, 1.0), "b": dist.Normal(0.0, 1.0)}
NOISE = fal.Gaussian(scatter=2.0)
POOL = np.linspace(-3, 3, 13)


def score_all(size):
    rng = np.random.default_rng(3)
    x = rng.normal(1, 2, 100)
    return x[:size], (rng.random(100) < special.expit(x - 0.5))[:size]


@pytest.fixture(scope="module")
def logistic():
    return fal.sample_posterior(line, PRIOR, *score_all(12), fal.Bernoulli())


@pytest.fixture(scope="module")
def grid():
    """The same posterior on a grid: a, b and their weights."""
    x, y = score_all(12)
    a, b = np.meshgrid(*[np.linspace(-4, 5, 181)] * 2, indexing="ij")
    logs = special.log_expit((2 * y - 1) * (a[..., None] + b[..., None] * x)).sum(axis=2)
    return a, b, special.softmax(logs - (a**2 + b**2) / 2)


@pytest.fixture(scope="module")
def conjugate():
    x = np.array([10.0, 11, 12.5, 13])
    return fal.sample_posterior(line, PRIOR, x, 0.5 * x, NOISE), fal.fit(
        line, {"a": 0, "b": 0}, x, 0.5 * x, None, NOISE, PRIOR
    )


def information(probabilities, weights, groups=None):
    """By enumerating the labels. `probabilities` is (..., candidate); `groups` is summed out."""
    total = 0.0
    for labels in itertools.product([0, 1], repeat=probabilities.shape[-1]):
        joint = weights * np.where(labels, probabilities, 1 - probabilities).prod(axis=-1)
        joint, own = (
            (joint, weights) if groups is None else (joint.sum(groups), weights.sum(groups))
        )
        total += special.rel_entr(joint, own * joint.sum()).sum()
    return total


def test_logistic_moments_match_quadrature(logistic, grid):
    *values, weights = grid
    for name, value in zip("ab", values, strict=True):
        mean = (weights * value).sum()
        spread = np.sqrt((weights * (value - mean) ** 2).sum())
        assert logistic.params[name] == pytest.approx(
            mean, abs=4 * spread / logistic.effective_size[name] ** 0.5
        )
        assert logistic.stderr[name] == pytest.approx(spread, 0.06)
    assert logistic.samples["a"].shape == (4000,)
    assert max(logistic.r_hat.values()) < 1.01
    assert logistic.divergences == 0
    expected = (
        weights[..., None] * special.expit(values[0][..., None] + values[1][..., None] * POOL)
    ).sum((0, 1))
    assert logistic.predict(POOL) == pytest.approx(expected, abs=0.02)


def test_a_line_is_conjugate_and_selects_as_its_fit(conjugate):
    posterior, fit = conjugate
    assert np.cov(posterior.values.T) == pytest.approx(fit.covariance, 0.1)
    assert all(abs(posterior.params[k] - fit.params[k]) < 0.08 * fit.stderr[k] for k in "ab")
    for strategy, target in itertools.product(
        [fal.DOptimal(), fal.AOptimal(), fal.IOptimal()], [None, "a"]
    ):
        ours, theirs = (fal.select(s, POOL + 0.1, 4, target, strategy=strategy) for s in conjugate)
        assert list(ours.indices) == list(theirs.indices)
        assert ours.gains == pytest.approx(theirs.gains)
        assert ours.stderr == pytest.approx(theirs.stderr, 0.03)


def test_bald_is_the_log_determinant_for_a_linear_gaussian_model(conjugate):
    posterior, fit = conjugate
    pool = 1e6 * np.linspace(-1, 2, 40)
    picks = fal.select(posterior, pool, 10, strategy=fal.Bald())
    rows = np.column_stack([np.ones(10), pool[picks.indices]]) / 2
    exact = np.linalg.slogdet(np.eye(10) + rows @ fit.covariance @ rows.T)[1] / 2
    assert exact > np.log(4000)  # more than the draws could show
    assert picks.gains.sum() == pytest.approx(exact, 1e-6)
    assert fal.information_gain(posterior, pool[picks.indices]) == pytest.approx(exact, 1e-6)


def test_growing_data_compiles_nothing(logistic, compilations):
    fal.select(logistic, POOL, 2, "b")
    compilations.clear()
    later = fal.sample_posterior(line, PRIOR, *score_all(100), fal.Bernoulli(), seed=1)
    fal.select(later, POOL[1:], 3, "b")
    assert not compilations
    assert later.stderr["b"] < logistic.stderr["b"]


def test_criteria_average_the_gains_over_draws(logistic):
    x, _ = score_all(12)
    a, b = logistic.values[np.linspace(0, 3999, 32).astype(int)].T[..., None]

    def rows(x):
        p = special.expit(a + b * x)
        return np.sqrt(p * (1 - p))[..., None] * np.stack([np.ones_like(x), x], axis=1)

    known, new = np.eye(2) + rows(x).mT @ rows(x), rows(POOL)
    before, after = (
        np.linalg.inv(known),
        np.linalg.inv(known[:, None] + new[..., None] * new[..., None, :]),
    )
    slope = np.stack([-1 / b, a / b**2], axis=-1)  # of the midpoint, -a / b
    for target, variance in [
        ("b", lambda covariance: covariance[..., 1, 1]),
        (
            lambda p: -p["a"] / p["b"],
            lambda c: (slope[..., None] * c * slope[..., None, :]).sum((2, 3)),
        ),
    ]:
        gains = np.log(variance(before[:, None]) / variance(after)).mean(axis=0)
        picks = fal.select(logistic, POOL, 1, target, strategy=fal.DOptimal())
        assert (picks.indices, picks.gains) == (gains.argmax(), pytest.approx(gains.max()))
        draws = target(logistic.samples) if callable(target) else logistic.samples[target]
        old, new = variance(before[:, None]).mean(), variance(after)[:, gains.argmax()].mean()
        spread = draws.var(ddof=1)
        cautious = max(1 / (1 / spread + 1 / new - 1 / old), spread * new / old)
        assert picks.stderr == pytest.approx(cautious**0.5)


def test_bald_is_greedy_on_the_enumerated_joint_gain(logistic):
    a, b = logistic.values[::4].T[..., None]
    source = fal.Posterior.from_draws(line, {"a": a[:, 0], "b": b[:, 0]}, fal.Bernoulli())
    p, picks, totals = special.expit(a + b * POOL), [], []
    for _ in range(5):
        gains = [
            information(p[:, [*picks, c]], np.full(1000, 1e-3)) * (c not in picks)
            for c in range(13)
        ]
        picks, totals = [*picks, np.argmax(gains)], [*totals, max(gains)]
    found = fal.select(source, POOL, 5, strategy=fal.Bald())
    assert list(found.indices) == picks
    assert found.gains.cumsum() == pytest.approx(totals)
    assert fal.information_gain(source, POOL[picks]) == pytest.approx(totals[-1])
    assert (
        list(fal.select(source, POOL, 3, strategy=fal.Bald(), pending=picks[:2]).indices)
        == picks[2:]
    )
    with jax.enable_x64(True):
        pure = jax.jit(lambda source: fal.core.greedy(source, POOL, 5, fal.Bald()))(source)
    assert pure.indices.tolist() == picks


def test_the_gain_about_a_target_matches_quadrature(logistic, grid):
    a, b, weights = grid
    for target, nuisance in (("a", 1), ("b", 0)):
        picks = fal.select(logistic, POOL, 4, target, strategy=fal.Bald())
        p = special.expit(a[..., None] + b[..., None] * POOL[picks.indices])
        gain = fal.information_gain(logistic, POOL[picks.indices], target=target)
        assert gain.parameter == pytest.approx(picks.gains.sum())
        assert gain.parameter == pytest.approx(information(p, weights, nuisance), 0.15)
        assert gain.predictive == pytest.approx(information(p, weights), 0.1)


def test_twins_are_not_both_picked_and_saturation_does_not_decide():
    prior = dist.Normal(0.0, 5.0).expand([2])
    source = fal.sample_posterior(lambda w, x: w @ x, prior, likelihood=fal.Bernoulli())
    assert list(fal.select(source, [[1, 0], [1, 0], [0, 0.9]], 2, strategy=fal.Bald()).indices) == [
        0,
        2,
    ]
    # One count here tells more than 2,048 draws can show.
    counts = fal.sample_posterior(lambda w, x: 12 + w @ x / 25, prior, likelihood=fal.Poisson())
    pool = np.array([[1, 0], [1, 0], [0, 0.5], [0.01, 0.01], [0, 0.5]])
    picks = fal.select(counts, pool, 4, strategy=fal.Bald())
    assert list(picks.indices[:2]) == [0, 2]
    assert 3 not in picks.indices
    assert picks.gains.sum() > np.log(2048)


@pytest.mark.parametrize("kind", ["counts", "normal"])
def test_bald_matches_quadrature_for_other_labels(kind):
    rates = stats.norm.ppf((np.arange(500) + 0.5) / 500)[np.random.default_rng(0).permutation(500)]
    if kind == "counts":
        source = fal.Posterior.from_draws(lambda r, x: r * x, rates, fal.Poisson())
        p = stats.poisson.pmf(np.arange(60)[:, None], np.exp(0.6 * rates))
    else:
        source = fal.Posterior.from_draws(lambda r, x: jnp.exp(r * x), rates, fal.Gaussian(0.5))
        p = special.softmax(
            stats.norm.logpdf(np.linspace(-4, 12, 900)[:, None], np.exp(0.6 * rates), 0.5), 0
        )
    exact = special.rel_entr(p, p.mean(axis=1, keepdims=True)).sum() / 500
    assert fal.information_gain(source, [0.6]) == pytest.approx(exact, 0.06)


def test_prior_draws_spread_a_design_over_what_the_rate_may_be():
    def decay(rate, t):
        return jnp.exp(-rate * t)

    times = np.geomspace(0.01, 100, 81)
    vague = fal.sample_posterior(decay, dist.LogNormal(0.0, 1.5), likelihood=fal.Gaussian(0.01))
    guess = fal.assume(decay, 1.0, fal.Gaussian(0.01))
    spans = [
        np.ptp(
            np.log(times[fal.select(s, times, 6, strategy=fal.DOptimal(), replicates=True).indices])
        )
        for s in (guess, vague)
    ]
    assert spans[0] == 0
    assert spans[1] > 2


def test_an_unknown_scatter_raw_dates_and_errors(rng):
    x, error = 2_459_000 + rng.uniform(0, 10, 200), rng.uniform(0.1, 1, 200)
    y = 0.3 * (x - 2_459_000) + np.hypot(0.5, error) * rng.normal(size=200)
    prior = {"a": dist.Normal(0.0, 1e8), "b": dist.Normal(0.0, 10.0)}
    posterior, fit = (
        fal.sample_posterior(line, prior, x, y, error=error),
        fal.fit(line, {"a": 0, "b": 0}, x, y, error),
    )
    assert posterior.params["b"] == pytest.approx(fit.params["b"], abs=0.2 * fit.stderr["b"])
    assert posterior.stderr["b"] == pytest.approx(fit.stderr["b"], 0.15)
    assert posterior.scatter.mean() == pytest.approx(fit.scatter, 0.05)
    with pytest.raises(fal.InputError, match="had errors"):
        fal.select(posterior, x, 1)


def test_chains_that_disagree_are_an_error():
    x = np.linspace(1, 2, 20)
    with pytest.raises(fal.ConvergenceError, match=r"converge in parameter.*several modes"):
        fal.sample_posterior(
            lambda s, x: s**2 * x, dist.Normal(0.0, 2.0), x, 4 * x, fal.Gaussian(0.1)
        )


def test_draws_from_a_numpyro_model():
    def model():
        for name, prior in {**PRIOR, "sigma": dist.LogNormal(0.0, 0.01)}.items():
            numpyro.sample(name, prior)
        numpyro.deterministic("constant", 1.0)

    samples = numpyro.infer.Predictive(model, num_samples=4000)(jax.random.key(0))
    with pytest.raises(fal.UnidentifiedError, match="constant"):
        fal.Posterior.from_draws(line, samples, scatter="sigma")
    del samples["constant"]
    picks = fal.select(fal.Posterior.from_draws(line, samples, scatter="sigma"), POOL, 2, "b")
    assert sorted(picks.indices) == [0, 12]
    assert picks.stderr == pytest.approx(19**-0.5, 0.02)


def test_bad_input_is_named():
    x, y = score_all(12)
    for arguments, message in [
        ((PRIOR, x), "both x and y"),
        ((PRIOR,), "scatter"),
        (({"a": 0.0, "b": PRIOR["b"]}, x, y), "'a' must be a NumPyro distribution"),
        (({"a": dist.Poisson(1.0), "b": PRIOR["b"]}, x, y), "continuous"),
        ((PRIOR, x, y + 1, fal.Bernoulli()), "0 or 1"),
        ((PRIOR, x, y, fal.Gaussian(0.0)), "both zero"),
    ]:
        with pytest.raises(fal.InputError, match=message):
            fal.sample_posterior(line, *arguments)


def test_nuts_in_a_study_agrees_with_the_conjugate_fit():
    def study(sampler):
        return fal.simulate(
            line,
            {"a": 0.5, "b": -1.0},
            lambda key, m: jax.random.normal(key, (m,)),
            {"ours": fal.DOptimal()},
            "b",
            learner=fal.Learner(prior=PRIOR, likelihood=fal.Gaussian(1.0), sampler=sampler),
            pool_size=20,
            rounds=3,
            realizations=4,
        )

    sampled, fitted = study(fal.Nuts(1000, 100, 1)), study(None)
    assert (sampled.chosen["ours"] == fitted.chosen["ours"]).all()
    assert sampled.stderr["ours"] == pytest.approx(fitted.stderr["ours"], 0.15)
    assert (abs(sampled.errors["ours"] - fitted.errors["ours"]) < 0.2 * fitted.stderr["ours"]).all()


def test_priors_that_are_far_from_normal(rng):
    signs = fal.Posterior.from_draws(lambda b, x: b * x, np.tile([-1.0, 1], 250), fal.Gaussian(0.1))
    assert fal.information_gain(signs, [1.0]) == pytest.approx(np.log(2), 1e-3)
    shares = fal.sample_posterior(lambda w, x: w @ x, dist.Dirichlet(np.ones(3)), likelihood=NOISE)
    assert fal.select(shares, np.vstack([np.eye(3), np.full(3, 9)]), 1).indices < 3


def test_bald_on_a_shortlist_finds_what_it_finds_on_the_whole_pool(logistic, monkeypatch):
    pool = np.linspace(-3, 3, 400)
    whole = fal.select(logistic, pool, 2, strategy=fal.Bald())
    monkeypatch.setattr(bald, "_MOST_OUTCOMES", 128)
    listed = fal.select(logistic, pool, 2, strategy=fal.Bald(), exclude=[200])
    assert listed.gains.sum() == pytest.approx(whole.gains.sum(), 0.01)


def test_a_forecast_starts_from_the_spread_of_skewed_draws(rng):
    draws = {"a": rng.normal(size=4000), "b": rng.normal(size=4000)}
    posterior, x = fal.Posterior.from_draws(line, draws, fal.Gaussian(1.0)), np.linspace(-1, 1, 9)

    def growth(params):
        return jnp.exp(params["b"])

    path = fal.select(posterior, x, 3, growth).stderr_path["growth"]
    assert path[0] == pytest.approx(np.exp(draws["b"]).std(ddof=1))
    assert (np.diff(path) < 0).all()
    step = fal.select(posterior, x, 1, lambda p: (p["a"] > 0) + 0.01 * p["b"]).stderr
    assert 0.3 < step < 0.5  # its gradient is blind to nearly all of its spread
    later = fal.select(posterior, x, 0, growth, pending=[0, 8]).stderr
    assert fal.select(posterior.condition(x[[0, 8]]), x, 0, growth).stderr == pytest.approx(later)
