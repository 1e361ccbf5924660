"""CoreSet (Sener and Savarese, 2018), as greedy k-centre."""

from dataclasses import dataclass

import numpy as np

from fisheral.design.arrays import Array
from fisheral.design.distances import Ruler, farness, flat, nearest_on_host, squared
from fisheral.design.greedy import Batch
from fisheral.design.lazy import lazy_greedy
from fisheral.strategies.geometric import Clusters, Geometric
from fisheral.strategies.request import Request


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
        ruler = Ruler(pool)
        centres = flat(request.seen().factors).astype(np.float64)
        start = Batch(np.empty(0, np.int64), np.empty(0))
        if not len(centres):
            start = longest(ruler, eligible)
            centres, eligible[start.positions] = (
                flat(pool.take(start.positions)).astype(np.float64),
                request.replicates,
            )
        rest = lazy_greedy(
            _Distances(ruler, centres),
            eligible,
            request.n - len(start.positions),
            request.replicates,
            pool.shortlist_size,
        )
        return Batch(*map(np.concatenate, zip(start, rest, strict=True)))


def longest(ruler: Ruler, eligible: np.ndarray) -> Batch:
    """The first pick when nothing is labelled: the farthest from the origin."""
    origin = np.zeros((1, int(np.prod(ruler.pool.shape))))
    return lazy_greedy(_Distances(ruler, origin), eligible, 1, False, ruler.pool.shortlist_size)


class _Distances:
    def __init__(self, ruler: Ruler, centres: np.ndarray) -> None:
        self.ruler, self.pool, self.centres, self.measured = ruler, ruler.pool, list(centres), 0
        self.upper = np.full(self.pool.size, np.inf, self.pool.dtype)

    def bounds(self) -> np.ndarray:
        self.upper = np.minimum(
            self.upper, self.ruler.upper(np.array(self.centres[self.measured :]))
        )
        self.measured = len(self.centres)
        return self.upper.astype(np.float64)

    def watch(self, positions: np.ndarray) -> np.ndarray:
        self.points = flat(self.pool.take(positions)).astype(np.float64)
        self.distances = nearest_on_host(self.points, np.array(self.centres))[0]
        return self.distances

    def pick(self, index: int) -> np.ndarray:
        self.centres.append(self.points[index])
        self.distances = np.minimum(self.distances, squared(self.points, self.points[index]))
        return self.distances
