"""CoreSet (Sener and Savarese, 2018), as greedy k-centre."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from fisheral.arrays import namespace, pytree
from fisheral.errors import Status
from fisheral.information.state import RunningScores
from fisheral.pools.batch import Batch
from fisheral.pools.pool import Pool
from fisheral.problems.problem import Problem
from fisheral.problems.request import Request
from fisheral.search.distances import (
    DistanceBounds,
    Points,
    farness,
    flat,
    nearest,
    nearest_on_host,
    squared,
)
from fisheral.search.greedy import collected
from fisheral.search.lazy import Bounds, lazy_greedy
from fisheral.strategies.base import FollowsScores
from fisheral.typing import Array, Index, Mask, PerCandidate, Positions, Scalar

_LEAST_FRESH = 256
"""How many current bounds must lie above all the old ones, for a run of picks to be likely."""


@pytree
@dataclass(frozen=True)
class CentreDistances(RunningScores):
    """The candidates' points, and each one's squared distance to the nearest centre."""

    points: Points
    distances: PerCandidate

    def update(self, index: Index, sign: Scalar = 1.0, eligible: Mask | bool = True) -> Self:
        to_pick = squared(self.points, self.points[index][None])
        distances = namespace(to_pick).minimum(self.distances, to_pick)
        return replace(self, scores=distances, distances=distances)


@dataclass(frozen=True)
class CoreSet(FollowsScores):
    """Take the candidate farthest from everything labelled or picked.

    Distances are between factors z, so they depend on units, and targets and errors play no part.
    With no labels the first pick is the longest z. A pick's gain is its squared distance.
    """

    def init(self, problem: Problem) -> tuple[CentreDistances, Index]:
        points, distances, _, status = nearest_labelled(problem)
        return CentreDistances(farness(points, distances), points, distances), status

    def choose(self, request: Request, n: int) -> Batch:
        pool, eligible = request.dense.factors(), request.eligible
        centres, first = flat(request.dense.seen.factors).astype(np.float64), Batch.empty()
        if not len(centres):
            first = longest(pool, eligible.mask)
            centres = flat(pool.take(first.positions)).astype(np.float64)
            eligible = eligible.after(first.positions, request.replicates)
        bounds, count = _LazyDistances(pool, centres, eligible.mask), n - len(first.positions)
        rest = lazy_greedy(bounds, eligible.mask, count, request.replicates, pool.shortlist_size)
        return collected(chain([first], rest), n)


def nearest_labelled(
    problem: Problem,
) -> tuple[Points, PerCandidate, Int[Array, " candidate"], Index]:
    """Find each candidate's nearest labelled row.

    Returns:
        The candidates' points, their squared distances, the indices of those rows, and a `Status`.
    """
    points, seen = flat(problem.measure().factors), problem.seen
    centres, mask = (
        (points[:0], problem.mask[:0]) if seen is None else (flat(seen.factors), seen.mask)
    )
    status = jnp.where(jnp.isfinite(points).all(), Status.OK, Status.NOT_FINITE)
    return points, *nearest(points, centres.astype(points.dtype), mask), status


def longest(pool: Pool, eligible: Mask) -> Batch:
    """Return the first pick when nothing is labelled: the candidate farthest from the origin."""
    bounds = _LazyDistances(pool, np.zeros((1, int(np.prod(pool.shape)))), eligible)
    return next(lazy_greedy(bounds, eligible, 1, False, pool.shortlist_size))


class _LazyDistances:
    """The distances of a whole pool to their nearest centres. This implements `DecreasingScores`.

    Attributes:
        upper: an upper bound on each candidate's squared distance.
        measured: how many of the centres each of those bounds has taken into account.
    """

    def __init__(self, pool: Pool, centres: Points, eligible: Mask) -> None:
        self.pool, self.centres = pool, centres
        self.distance_bounds = DistanceBounds(pool)
        self.upper = np.where(eligible, np.inf, 0).astype(pool.dtype)
        self.measured = np.zeros(pool.size, np.int32)

    def bounds(self) -> Bounds:
        """Only the farthest are compared with the new centres. Old bounds hold for the rest."""
        sample = self.upper[:: max(1, self.pool.size // 4096)]
        # Against few new centres, a pass over everyone costs no more than gathering a quarter.
        few = len(self.centres) - self.measured.min() <= 64
        for share in (1 / 32, 1) if few else (1 / 32, 1 / 8, 1 / 3, 1):
            floor = np.quantile(sample, 1 - share, method="lower") if share < 1 else 0
            far = np.flatnonzero(self.upper >= floor)
            self._measure(far[self.measured[far] < len(self.centres)])
            if np.count_nonzero(self.upper[far] >= floor) >= _LEAST_FRESH:
                break
        return self.upper.astype(np.float64)

    def among(self, positions: Positions) -> CentreDistances:
        points = flat(self.pool.take(positions)).astype(np.float64)
        distances = nearest_on_host(points, self.centres)[0]
        return CentreDistances(distances, points, distances)

    def add(self, picks: Batch) -> None:
        self.centres = np.concatenate([self.centres, flat(self.pool.take(picks.positions))])

    def _measure(self, stale: Positions) -> None:
        """Bring these candidates' bounds up to date."""
        levels = self.measured[stale]
        for level in np.flatnonzero(np.bincount(levels)):
            which, new = stale[levels == level], self.centres[level:]
            if 2 * len(which) > self.pool.size:
                upper = self.distance_bounds.upper(new)[which]
            else:
                upper = DistanceBounds(replace(self.pool, cache=False).among(which)).upper(new)
            self.upper[which] = np.minimum(self.upper[which], upper)
        self.measured[stale] = len(self.centres)
