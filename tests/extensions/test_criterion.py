"""A new criterion takes one class: here A-optimality with a weight for each parameter."""

import itertools
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fisheral as fal
from fisheral.information.criteria import LCriterion
from fisheral.strategies.optimal import Optimal
from tests.support import oracle
from tests.support.models import linear

WEIGHTS = (30.0, 1.0, 0.1)
TARGETS = np.diag(np.sqrt(WEIGHTS))[None]
SOURCE = fal.assume(linear, np.ones(3)).condition(np.eye(3))


@dataclass(frozen=True)
class WeightedA(Optimal):
    """Minimise the sum of the parameters' variances, each times its weight."""

    weights: tuple[float, ...]

    def criterion(self, setting):
        return LCriterion(np.diag(np.sqrt(self.weights))[None])


def weighted_variance(rows):
    return np.diag(np.linalg.inv(np.eye(3) + rows.T @ rows)) @ WEIGHTS


def test_in_select_with_a_budget(rng):
    pool, cost = rng.normal(size=(10, 3)), rng.uniform(1, 2, 10)
    picks = fal.select(SOURCE, pool, strategy=WeightedA(WEIGHTS), cost=cost, budget=5)
    batches = (list(b) for size in range(1, 6) for b in itertools.combinations(range(10), size))
    best = min(weighted_variance(pool[batch]) for batch in batches if cost[batch].sum() <= 5)
    assert picks.cost <= 5
    assert weighted_variance(pool[picks.indices]) == pytest.approx(best)
    assert picks.gains.sum() == pytest.approx(sum(WEIGHTS) - best)


def test_in_the_core(strict, rng):
    pool, rule = rng.normal(size=(30, 3)), WeightedA(WEIGHTS)
    picks = jax.jit(lambda pool: fal.core.greedy(SOURCE, pool, 5, rule))(pool)
    indices, gains = np.asarray(picks.indices), np.asarray(picks.gains)
    oracle.assert_greedy("trace", np.eye(3)[None], pool[:, None, None], TARGETS, indices, gains)
    value = jax.jit(lambda x: fal.core.criterion(SOURCE, x, rule))(pool[indices])
    assert_allclose(value, weighted_variance(pool[indices]))


def test_in_simulate():
    study = fal.simulate(
        linear,
        np.ones(3),
        lambda key, m: jax.random.normal(key, (m, 3)),
        {"first": WeightedA((1e6, 1.0, 1.0)), "last": WeightedA((1.0, 1.0, 1e6))},
        pool_size=50,
        rounds=20,
        realizations=16,
    )
    # Of 50 standard normals, the largest square is about 6.5 on average.
    first, last = (np.square(study.chosen[name]).mean(axis=(0, 1)) for name in ("first", "last"))
    assert first[0] > 5 > 2 > first[2]
    assert last[2] > 5 > 2 > last[0]
