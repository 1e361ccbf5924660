"""A new source takes one class: here a polynomial that is written without any model or autodiff."""

import itertools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fisheral as fal
from fisheral.arrays import pytree
from fisheral.observations.candidates import Candidates
from fisheral.observations.response import Measurement, Response
from fisheral.sources.dense import DenseSource
from fisheral.tables.columns import Columns
from tests.support import oracle
from tests.support.models import LINE, line

SCATTER = 0.5


@pytree
@dataclass(frozen=True)
class Powers(Response):
    scatter: float

    def __call__(self, x, error):
        factors = jnp.stack([x**0, x, x**2])[None, None]
        noise = jnp.hypot(self.scatter, error).reshape(1, 1)
        return Measurement(factors, noise, 0 * x, factors)


@pytree
@dataclass(frozen=True, eq=False)
class Quadratic(DenseSource):
    """Three coefficients, which have a unit normal prior unless `root` says otherwise."""

    @property
    def response(self):
        return Powers(SCATTER)

    def read(self, x, name, dtype=None):
        columns = replace(Columns.of(np.asarray(x, float), name), dtypes=(np.dtype(float),))
        return self, Candidates(self.response, columns, np.dtype(float), (), plain=True)


def rows(x):
    return np.vander(x, 3, increasing=True) / SCATTER


def mean_variance(batch, points):
    covariance = np.linalg.inv(np.eye(3) + rows(batch).T @ rows(batch))
    return np.trace(rows(points) @ covariance @ rows(points).T) * SCATTER**2 / len(points)


def test_in_select_with_a_budget(rng):
    pool, cost = rng.uniform(-1, 1, 10), rng.uniform(1, 2, 10)
    picks = fal.select(Quadratic(), pool, cost=cost, budget=5)
    batches = (list(b) for size in range(1, 6) for b in itertools.combinations(range(10), size))
    best = min(mean_variance(pool[batch], pool) for batch in batches if cost[batch].sum() <= 5)
    assert picks.cost <= 5
    assert picks.stderr**2 == pytest.approx(best)


def test_in_the_core(strict, rng):
    pool, identity = rng.uniform(-1, 1, 30), np.eye(3)[None]
    picks = jax.jit(lambda source: fal.core.greedy(source, pool, 5, fal.DOptimal()))(Quadratic())
    indices, gains = np.asarray(picks.indices), np.asarray(picks.gains)
    oracle.assert_greedy("log det", identity, rows(pool)[:, None, None], identity, indices, gains)
    value = jax.jit(lambda x: fal.core.criterion(Quadratic(), x, fal.IOptimal(pool)))(pool[indices])
    assert_allclose(value, mean_variance(pool[indices], pool))


class Wary(fal.Learner):
    """Fits a line, but selects as if the truth could be curved."""

    def source(self, fit):
        return Quadratic(root=1e-3 * jnp.eye(3)[None])


def test_in_simulate():
    def draw(key, m):
        return jnp.linspace(-1, 1, m)

    def chosen(learner):
        options = {"pool_size": 21, "rounds": 1, "batch": 3, "realizations": 2}
        study = fal.simulate(line, LINE, draw, {"d": fal.DOptimal()}, learner=learner, **options)
        return np.sort(study.chosen["d"], axis=1)

    # The D-optimal design for a quadratic adds the middle to a line's two ends.
    assert_allclose(chosen(Wary()), [[-1, 0, 1]] * 2, atol=1e-12)
    assert abs(chosen(None)).min() > 0.8
