"""What each strategy promises besides the contract that all of them keep."""

import itertools
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import fisheral as fal
from tests.support import oracle
from tests.support.models import LINE, absorption, line, linear

OPTIMAL = [fal.AOptimal(), fal.DOptimal(), fal.IOptimal()]

classical = partial(fal.select, strategy=fal.DOptimal())


def test_pending_rows_count_as_information(line_fit, rng):
    pool, ordered, rule = rng.normal(size=50), [], fal.DOptimal(refine=False)
    for _ in range(3):
        ordered += list(fal.select(line_fit, pool, 4, "b", strategy=rule, pending=ordered).indices)
    assert ordered == list(fal.select(line_fit, pool, 12, "b", strategy=rule).indices)
    conditioned = fal.select(
        line_fit.condition(pool[ordered[:4]]), pool, 8, "b", strategy=rule, exclude=ordered[:4]
    )
    assert list(conditioned.indices) == ordered[4:]


def test_random_is_uniform_and_seeded(line_fit):
    pool = np.arange(10.0)
    draws = [
        fal.select(line_fit, pool, 10, "b", strategy=fal.Random(), seed=seed) for seed in (0, 0, 1)
    ]
    assert list(draws[0].indices) == list(draws[1].indices) != list(draws[2].indices)
    before = draws[0].stderr_path["b"][0]
    assert_allclose(draws[0].gains.sum(), 2 * np.log(before / draws[0].stderr))
    keys = jax.random.split(jax.random.key(0), 4000)
    picks = jax.vmap(lambda key: fal.core.greedy(line_fit, pool, 2, fal.Random(), key=key).indices)(
        keys
    )
    assert abs(np.bincount(np.asarray(picks[:, 1])) - 400).max() < 4 * 19


@pytest.mark.parametrize(("rule", "kind"), [(fal.DOptimal, "determinant"), (fal.AOptimal, "trace")])
def test_exchange_leaves_no_swap_that_helps(rule, kind):
    improved = 0
    for seed in range(12):
        z = 3 * np.random.default_rng(seed).normal(size=(25, 1, 1, 5))
        prior = targets = np.eye(5)[None]

        def value(batch, z=z, prior=prior, targets=targets):
            return oracle.value(kind, oracle.with_rows(prior, z[batch]), targets)

        plain, refined = (
            fal.select(fal.Factors(), z, 6, strategy=rule(refine=r)) for r in (False, True)
        )
        best = value(refined.indices)
        assert best <= value(plain.indices) + 1e-12
        improved += best < value(plain.indices) - 1e-9
        assert_allclose(refined.gains.sum(), value([]) - best)
        oracle.assert_greedy(kind, prior, z[refined.indices], targets, np.arange(6))
        for slot, other in itertools.product(range(6), set(range(25)) - set(refined.indices)):
            assert value([*np.delete(refined.indices, slot), other]) >= best - 1e-7
    assert improved >= 2


def test_exchange_on_a_shortlist_never_loses(tiny_shortlist, rng):
    z = rng.normal(size=(700, 4))
    errors = [
        [fal.select(fal.Factors(), z, n, strategy=fal.IOptimal(refine=r)) for r in (False, True)]
        for n in (4, 5, 40, 300)
    ]
    assert all(refined.stderr <= plain.stderr for plain, refined in errors)
    assert any(refined.stderr < 0.999 * plain.stderr for plain, refined in errors)
    assert all(len(set(refined.indices)) == len(plain) for plain, refined in errors)


def test_a_line_takes_both_ends(either_path):
    picks = classical(fal.assume(line, LINE), np.linspace(-1, 1, 21), 10, replicates=True)
    assert sorted(picks.indices) == [0] * 5 + [20] * 5


ATKINSON = {"c": 21.8, "ke": 0.05884, "ka": 4.298}


@pytest.mark.parametrize(
    ("f", "params", "likelihood", "region", "points"),
    [
        (absorption, ATKINSON, fal.Gaussian(1), (0, 48), [0.2288, 1.3886, 18.417]),
        (lambda p, x: p[0] * x / (p[1] + x), [1, 2], fal.Gaussian(1), (0, 3), [0.8571, 3]),
        (
            lambda p, x: p[0] + p[1] * x / (x + p[2]),
            [1, 2, 3],
            fal.Gaussian(1),
            (0, 9),
            [0, 1.8, 9],
        ),
        (line, {"a": 0.9, "b": 0.8}, fal.Bernoulli(), (-5, 5), [-3.0543, 0.8043]),
    ],
)
def test_known_d_optimal_designs_without_labels(f, params, likelihood, region, points):
    grid = np.linspace(*region, 24001)
    picks = classical(fal.assume(f, params, likelihood), grid, 2 * len(points), replicates=True)
    assert_allclose(np.sort(grid[picks.indices]), np.repeat(points, 2), rtol=0.01, atol=2e-3)


def test_the_singular_design_for_the_time_of_the_maximum():
    def peak(p):
        return jnp.log(p["ka"] / p["ke"]) / (p["ka"] - p["ke"])

    picks = classical(
        fal.assume(absorption, ATKINSON), np.linspace(0, 48, 4801), 100, peak, replicates=True
    )
    assert_allclose(100 * picks.stderr**2, 0.02815, rtol=5e-3)


def test_a_batch_too_small_to_determine_the_target_says_so():
    picks = fal.select(fal.assume(line, LINE), [1.0, 2.0, 4.0], 1, "b")
    assert "undetermined" in repr(picks)
    with pytest.raises(fal.UnidentifiedError, match="do not yet determine b"):
        _ = picks.stderr


def test_a_direction_that_only_the_pool_can_reach(rng):
    x, pool = rng.normal(size=(2, 30, 3))
    x[:, 2] = 0
    fit = fal.fit(linear, np.zeros(3), x, rng.normal(size=30))
    assert fit.unidentified == ["[2]"]
    picks = fal.select(fit, pool, 4, target=2)
    design = np.vstack([x, pool[picks.indices]])
    assert_allclose(
        picks.stderr, fit.forecast_scatter * np.sqrt(np.linalg.inv(design.T @ design)[2, 2])
    )


@pytest.mark.parametrize(
    "strategy", [fal.AOptimal(), fal.DOptimal(), fal.AdjustedFisher()], ids=repr
)
def test_a_target_on_which_no_candidate_depends(strategy):
    def f(p, x):
        return jnp.where(x > 0, p["right"], p["left"])

    source, pool = fal.assume(f, {"left": 0, "right": 0}), [1.0, 2.0]
    for known in (source, source.condition([-1.0, 1.0])):
        with pytest.raises(fal.UnidentifiedError, match="left"):
            fal.select(known, pool, 1, "left", strategy=strategy)


def test_dependent_targets_count_once(rng):
    x, pool = rng.normal(size=(2, 30, 4))
    fit = fal.fit(linear, np.zeros(4), x, rng.normal(size=30))
    expected = fal.select(fit, pool, 5, [0, 1])
    for target in ([0, 1, 0], lambda w: jnp.array([w[0], 1e9 * w[1], w[0] + w[1]])):
        picks = fal.select(fit, pool, 5, target)
        assert_array_equal(picks.indices, expected.indices)
        assert_allclose(picks.gains, expected.gains)


def test_prediction_points(line_fit):
    pool, rule = np.linspace(-3, 3, 13), fal.IOptimal(points=[-10.0, -9.0], refine=False)
    picks = fal.select(line_fit, pool, 4, strategy=rule)
    rows, points = (np.column_stack([np.ones(len(x)), x]) for x in (pool, rule.points))
    prior = np.linalg.cholesky(np.linalg.inv(line_fit.covariance)).T[None]
    prior = prior * line_fit.scatter / line_fit.forecast_scatter
    rows, targets = rows[:, None, None] / line_fit.forecast_scatter, points.T[None] / np.sqrt(2)
    oracle.assert_greedy("trace", prior, rows, targets, picks.indices, picks.gains)
    assert_allclose(
        picks.stderr**2,
        oracle.value("trace", oracle.with_rows(prior, rows[picks.indices]), targets),
    )


def test_categorical_gains_are_joint_over_the_classes(rng):
    def f(w, x):
        return jnp.append(0.0, x @ w)

    weights, (x, pool) = rng.normal(size=(2, 2)), rng.normal(size=(2, 40, 2))

    def information(rows):
        p = np.exp(rows @ weights) / (1 + np.exp(rows @ weights).sum(axis=1, keepdims=True))
        return sum(
            np.kron(np.outer(r, r), np.diag(q) - np.outer(q, q))
            for r, q in zip(rows, p, strict=True)
        )

    source = fal.assume(f, weights, fal.Categorical()).condition(x)
    picks = classical(source, pool, 1)
    gains = [np.linalg.slogdet(information(np.vstack([x, row])))[1] for row in pool]
    assert picks.indices == [np.argmax(gains)]
    assert_allclose(picks.gains, max(gains) - np.linalg.slogdet(information(x))[1])


def test_a_classifiers_forecast_is_in_probabilities():
    source = fal.assume(line, {"a": 0.5, "b": 1.0}, fal.Bernoulli()).condition(
        np.linspace(-2, 2, 50)
    )
    pool = np.linspace(-3, 3, 7)
    p = expit(0.5 + pool)
    gradient = np.column_stack([np.ones(7), pool]) * (p * (1 - p))[:, None]
    expected = np.sqrt(np.trace(gradient @ source.covariance @ gradient.T) / 7)
    assert_allclose(fal.select(source, pool, 0).stderr, expected)


def test_algorithm_1_and_its_ablations(rng):
    x, pool, error = rng.normal(2, 1, 20), rng.normal(2, 1, 200), rng.lognormal(size=220)
    fit = fal.fit(line, LINE, x, x + np.hypot(1, error[:20]) * rng.normal(size=20), error[:20])
    squares, centred = np.mean(fit.residuals**2), (pool - x.mean()) ** 2
    for options, expected in [
        ({}, centred / (fit.scatter**2 + error[20:] ** 2)),
        ({"centre": False}, pool**2 / (fit.scatter**2 + error[20:] ** 2)),
        ({"errors": False}, centred / squares),
        ({"literal_variance": True}, centred / (squares + error[20:] ** 2)),
    ]:
        picks = fal.select(fit, pool, 10, "b", error[20:], fal.AdjustedFisher(**options))
        assert_array_equal(picks.indices, np.argsort(-expected)[:10])
        assert_allclose(picks.gains, expected[picks.indices])
    variance = fit.scatter**2 + error[20:] ** 2
    assert_allclose(fal.fisher_scores(fit, pool, "b", error[20:]), pool**2 / variance)
    assert_allclose(fal.fisher_scores(fit, pool, error=error[20:]), (1 + pool**2) / variance)


def test_algorithm_1_does_not_centre_without_an_intercept(rng):
    x, pool = rng.normal(2, 1, (2, 20))
    fit = fal.fit(lambda b, x: b * x, 0.0, x, x + rng.normal(size=20))
    assert fal.select(fit, pool, 1, strategy=fal.AdjustedFisher()).indices == [np.argmax(abs(pool))]


def test_where_each_rule_puts_a_logistic_slope(rng):
    x = rng.normal(5, 2, 400)
    fit = fal.fit(line, LINE, x, rng.random(400) < expit(x - 5), likelihood=fal.Bernoulli())
    logits = np.linspace(-5, 5, 4001)
    pool = (logits - fit.params["a"]) / fit.params["b"]
    picks = fal.select(fit, pool, 2, "b", strategy=fal.AdjustedFisher())
    assert_allclose(logits[picks.indices], [-1.5434, 1.5434], atol=2e-3)
    picks = classical(fal.assume(line, fit.params, fal.Bernoulli()), pool, 2, "b")
    assert_allclose(np.sort(logits[picks.indices]), [-2.3994, 2.3994], atol=2e-2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [6, 9000])
def test_predictions_are_determined_although_an_intercept_is_not(size, dtype):
    def effects(params, group):
        return params["mean"] + params["group"][group]

    groups, start = np.repeat([0, 1, 2], 2), {"mean": 0.0, "group": np.zeros(3)}
    fit = fal.fit(effects, start, groups, np.arange(6.0), likelihood=fal.Gaussian(1.0), dtype=dtype)
    pool = np.resize(groups, size)
    for rule in (fal.IOptimal(), fal.DOptimal()):
        picks = fal.select(fit, pool, 3, strategy=rule)
        assert sorted(pool[picks.indices]) == [0, 1, 2]
        assert_allclose(
            picks.stderr_path["the predictions"][[0, 3]], [0.5**0.5, 3**-0.5], rtol=1e-5
        )
    assert fal.core.greedy(fit, groups, 3, fal.IOptimal()).status == fal.core.Status.OK
    with pytest.raises(fal.UnidentifiedError, match="predictions at every point"):
        fal.select(
            fal.assume(effects, start, dtype=dtype),
            pool,
            3,
            strategy=fal.IOptimal(),
            exclude=pool == 2,
        )
    held = fal.fit(effects, start, groups, np.arange(6.0), frozen="group[0]")
    assert fal.select(held, pool, 3, "group").stderr.shape == (2,)


def test_mistakes_in_a_users_strategy_or_likelihood_are_named(line_fit):
    @dataclass(frozen=True)
    class Mistaken(fal.Strategy):
        change: object

        def init(self, problem):
            return self.change(problem.measure().weighted), fal.core.Status.OK

        def score(self, state):
            return state

    class Bare(fal.Likelihood):
        def log_prob(self, output, y, variance):
            return -abs(y - output)

    for change, message in [(jnp.square, "one number for each"), (np.asarray, "with jax.numpy")]:
        with pytest.raises(fal.InputError, match=message):
            fal.select(line_fit, np.arange(9.0), 3, strategy=Mistaken(change))
    with pytest.raises(fal.InputError, match="fisher_root or noise"):
        fal.assume(line, LINE, Bare())
