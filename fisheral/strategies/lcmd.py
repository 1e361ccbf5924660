"""Largest cluster, maximum distance (Holzmüller, Zaverkin, Kästner and Steinwart, 2023)."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Self

import jax.numpy as jnp
import numpy as np

from fisheral.arrays import STATIC, parts, pytree
from fisheral.information.state import RunningScores, first_best
from fisheral.pools.pool import Pool
from fisheral.pools.positions import Batch
from fisheral.problems.problem import Problem
from fisheral.problems.request import Request
from fisheral.search.distances import (
    DistanceBounds,
    Points,
    farness,
    flat,
    nearest_on_host,
    squared,
)
from fisheral.search.greedy import collected
from fisheral.search.ranking import best_positions
from fisheral.strategies.base import FollowsScores
from fisheral.strategies.core_set import nearest_labelled, starting_centres
from fisheral.typing import Array, Bool, Index, Int, Mask, PerCandidate, Positions, Scalar

_PICKS_A_PASS, _MOST_KEPT = 8, 128
"""How many likely picks one pass over the pool serves, and for how many the results are kept."""


@pytree
@dataclass(frozen=True)
class Clusters(RunningScores):
    """The candidates by their nearest centre. Centres are numbered: labelled rows, then picks.

    Attributes:
        points: the candidates' points.
        distances: each one's squared distance to its centre.
        owners: the number of that centre.
        eligible: the candidates that count towards a cluster's size.
        centres: how many centres there are.
        most_centres: how many there can be.
    """

    points: Points
    distances: PerCandidate
    owners: Int[Array, " candidate"]
    eligible: Mask
    centres: Index
    most_centres: int = field(metadata=STATIC)

    def scored(self) -> Self:
        """Score the largest cluster's members by their distances, and all others with 0."""
        distances = farness(self.points, self.distances)
        counted = jnp.where(self.eligible, distances, 0)
        sizes = jnp.bincount(self.owners, counted, length=self.most_centres)
        return replace(self, scores=jnp.where(self.owners == first_best(sizes), distances, 0))

    def update(self, index: Index, sign: Scalar = 1.0, eligible: Mask | bool = True) -> Self:
        to_pick = squared(self.points, self.points[index][None])
        is_nearer = to_pick < self.distances
        distances = jnp.where(is_nearer, to_pick, self.distances)
        owners = jnp.where(is_nearer, self.centres, self.owners)
        return replace(self, distances=distances, owners=owners, centres=self.centres + 1).scored()


@dataclass(frozen=True)
class Lcmd(FollowsScores):
    """Take the farthest member of the cluster with the largest sum of squared distances.

    A cluster is the candidates nearest to one labelled or picked row. Distances, the first pick
    and gains are as for `CoreSet`.
    """

    def init(self, problem: Problem) -> tuple[Clusters, Index]:
        points, distances, owners, status = nearest_labelled(problem)
        labelled = 0 if problem.seen is None else len(problem.seen.mask)
        state = points, distances, owners, problem.mask, jnp.int32(labelled)
        return Clusters(distances, *state, labelled + problem.n + 1).scored(), status

    def choose(self, request: Request, n: int) -> Batch:
        pool, centres, first = starting_centres(request)
        eligible = request.eligible.after(first.positions, request.replicates).mask.copy()
        rest = _picks(pool, centres, eligible, n - len(first.positions), request.replicates)
        return collected(chain([first], rest), n)


def _picks(
    pool: Pool,
    centres: Points,
    eligible: Bool[np.ndarray, " candidate"],
    count: int,
    replicates: bool,
) -> Iterator[Batch]:
    """Yield the picks of `Clusters` for a pool that is read in chunks. This changes `eligible`.

    A pick touches only the candidates that a bound cannot keep in their clusters, and the clusters'
    sizes are running sums. A large cluster tends to be picked from again, so one pass over the pool
    finds those candidates for several of its farthest members. Distances only fall, so the result
    stays valid. That is twice as fast on 10⁶ × 63, where a pass for each pick ties bmdal_reg.
    """
    distances, owners = pool.each(lambda chunk: nearest_on_host(np.asarray(chunk.rows), centres))
    distances[~eligible] = 0
    sizes = np.bincount(owners, distances, len(centres) + count)
    summed_at, bounds = sizes.copy(), DistanceBounds(pool)
    touched: dict[int, Positions] = {}
    for centre in range(len(centres), len(sizes)):
        if (sizes < 1e-3 * summed_at).any():  # a running sum that has fallen far has lost digits
            sizes = np.bincount(owners, distances, len(sizes))
            summed_at = sizes.copy()
        members = np.flatnonzero(owners == first_best(sizes) if sizes.any() else eligible)
        pick = members[[int(first_best(distances[members]))]]
        yield Batch(pick, distances[pick])
        eligible[pick] = replicates
        point = flat(pool.take(pick)).astype(np.float64)
        if pick[0] not in touched:
            farthest = members[best_positions(distances[members], _PICKS_A_PASS)]
            likely = np.resize(np.append(pick, farthest[farthest != pick]), _PICKS_A_PASS)
            lists = bounds.maybe_nearer(flat(pool.take(likely)).astype(np.float64), distances)
            touched = dict([*touched.items(), *zip(likely, lists, strict=True)][-_MOST_KEPT:])
        for part in parts(touched.pop(pick[0]), pool.shortlist_size):
            to_pick = squared(flat(pool.take(part)), point)
            moved, to_pick = part[to_pick < distances[part]], to_pick[to_pick < distances[part]]
            sizes -= np.bincount(owners[moved], distances[moved], len(sizes))
            distances[moved], owners[moved] = to_pick, centre
            sizes[centre] += to_pick.sum()
        summed_at[centre] = sizes[centre]
