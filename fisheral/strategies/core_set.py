"""CoreSet (Sener and Savarese, 2018), as greedy k-centre."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import jax.numpy as jnp
import numpy as np

from fisheral.arrays import namespace, pytree
from fisheral.errors import Status
from fisheral.information.state import RunningScores
from fisheral.pools.pool import Pool
from fisheral.pools.positions import Batch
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
from fisheral.search.lazy import lazy_greedy
from fisheral.search.ranking import OverPool
from fisheral.strategies.base import FollowsScores
from fisheral.typing import Array, Index, Int, Mask, PerCandidate, Positions, Scalar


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
        pool, centres, first = starting_centres(request)
        eligible = request.eligible.after(first.positions, request.replicates)
        bounds, count = _LazyDistances(pool, centres), n - len(first.positions)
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


def starting_centres(request: Request) -> tuple[Pool, Points, Batch]:
    """Return the pool's factors, the centres to start from, and any pick made to get one.

    If nothing is labelled or pending, that pick is the candidate farthest from the origin.
    """
    replace(request.dense.pool, cache=False).check()  # only the factors will be read again
    pool = request.dense.candidates.pool("factors", cache=True).in_safe_precision()
    centres = flat(request.dense.seen.factors)
    if len(centres):
        return pool, centres.astype(np.float64), Batch.empty()
    bounds = _LazyDistances(pool, np.zeros((1, centres.shape[1])))
    first = next(lazy_greedy(bounds, request.eligible.mask, 1, False, pool.shortlist_size))
    return pool, flat(pool.take(first.positions)).astype(np.float64), first


class _LazyDistances:
    """The distances of a whole pool to their nearest centres. This implements `DecreasingScores`.

    Attributes:
        upper: an upper bound on each candidate's squared distance.
        measured: how many of the centres those bounds have taken into account.
    """

    def __init__(self, pool: Pool, centres: Points) -> None:
        self.pool, self.centres = pool, centres
        self.distance_bounds = DistanceBounds(pool)
        self.upper, self.measured = np.full(pool.size, np.inf), 0

    def bounds(self) -> OverPool:
        to_new_centres = self.distance_bounds.upper(self.centres[self.measured :])
        self.upper, self.measured = np.minimum(self.upper, to_new_centres), len(self.centres)
        return self.upper

    def among(self, positions: Positions) -> CentreDistances:
        points = flat(self.pool.take(positions)).astype(np.float64)
        distances = nearest_on_host(points, self.centres)[0]
        return CentreDistances(distances, points, distances)

    def add(self, picks: Batch) -> None:
        self.centres = np.concatenate([self.centres, flat(self.pool.take(picks.positions))])
