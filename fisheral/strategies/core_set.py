"""CoreSet (Sener and Savarese, 2018), as greedy k-centre."""

from dataclasses import dataclass, replace

import numpy as np

from fisheral.arrays import Array
from fisheral.pools.batch import Batch
from fisheral.search.distances import DistanceBounds, farness, flat, nearest_on_host, squared
from fisheral.search.lazy import lazy_greedy
from fisheral.strategies.geometric import Clusters, Geometric
from fisheral.strategies.request import Request

_FRESH = 256
"""How many current bounds must lie above all the old ones, for a run of picks to stand."""


@dataclass(frozen=True)
class CoreSet(Geometric):
    """Take the candidate farthest from everything labelled or picked.

    Distances are between factors z, so they depend on units, and targets and errors play no part.
    With no labels the first pick is the longest z. A pick's gain is its squared distance.
    """

    def score(self, state: Clusters) -> Array:
        return farness(state.points, state.distances)

    def choose(self, request: Request) -> Batch:
        pool, eligible = request.factors(), request.eligible.mask.copy()
        distance_bounds = DistanceBounds(pool)
        centres = flat(request.seen().factors).astype(np.float64)
        start = Batch.empty()
        if not len(centres):
            start = longest(distance_bounds, eligible)
            centres, eligible[start.positions] = (
                flat(pool.take(start.positions)).astype(np.float64),
                request.replicates,
            )
        rest = lazy_greedy(
            _Distances(distance_bounds, centres, eligible),
            eligible,
            request.n - len(start.positions),
            request.replicates,
            pool.shortlist_size,
        )
        return Batch(*map(np.concatenate, zip(start, rest, strict=True)))


def longest(distance_bounds: DistanceBounds, eligible: np.ndarray) -> Batch:
    """The first pick when nothing is labelled: the farthest from the origin."""
    origin = np.zeros((1, int(np.prod(distance_bounds.pool.shape))))
    return lazy_greedy(
        _Distances(distance_bounds, origin, eligible),
        eligible,
        1,
        False,
        distance_bounds.pool.shortlist_size,
    )


class _Distances:
    """`upper` bounds each candidate's distance by the first `measured` centres."""

    def __init__(
        self, distance_bounds: DistanceBounds, centres: np.ndarray, eligible: np.ndarray
    ) -> None:
        self.distance_bounds, self.pool, self.centres = (
            distance_bounds,
            distance_bounds.pool,
            list(centres),
        )
        self.upper = np.where(eligible, np.inf, 0).astype(self.pool.dtype)
        self.measured = np.zeros(self.pool.size, np.int32)

    def bounds(self) -> np.ndarray:
        """Only the farthest meet the new centres, since old bounds hold for the rest."""
        sample = self.upper[:: max(1, self.pool.size // 4096)]
        # Against few new centres, a pass over everyone costs no more than gathering a quarter.
        few = len(self.centres) - self.measured.min() <= 64
        for share in (1 / 32, 1) if few else (1 / 32, 1 / 8, 1 / 3, 1):
            floor = np.quantile(sample, 1 - share, method="lower") if share < 1 else 0
            far = np.flatnonzero(self.upper >= floor)
            self._measure(far[self.measured[far] < len(self.centres)])
            if np.count_nonzero(self.upper[far] >= floor) >= _FRESH:
                break
        return self.upper.astype(np.float64)

    def _measure(self, stale: np.ndarray) -> None:
        levels = self.measured[stale]
        for level in np.flatnonzero(np.bincount(levels)):
            which, new = stale[levels == level], np.array(self.centres[level:])
            if 2 * len(which) > self.pool.size:
                found = self.distance_bounds.upper(new)[which]
            else:
                found = DistanceBounds(replace(self.pool, cache=False).among(which)).upper(new)
            self.upper[which] = np.minimum(self.upper[which], found)
        self.measured[stale] = len(self.centres)

    def watch(self, positions: np.ndarray) -> np.ndarray:
        self.points = flat(self.pool.take(positions)).astype(np.float64)
        self.distances = nearest_on_host(self.points, np.array(self.centres))[0]
        self.shifted = self.points - self.points[0]
        self.lengths = squared(self.shifted, 0)
        return self.distances

    def pick(self, index: int) -> np.ndarray:
        """A product tells who may be nearer to the pick, and only those are measured exactly."""
        self.centres.append(point := self.points[index].copy())
        least = (self.lengths + self.lengths[index]) * (1 - 1e-9)
        near = np.flatnonzero(least - self.shifted @ (2 * self.shifted[index]) < self.distances)
        self.distances[near] = np.minimum(self.distances[near], squared(self.points[near], point))
        return self.distances
