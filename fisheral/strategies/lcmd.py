"""Largest cluster, maximum distance (Holzmüller, Zaverkin, Kästner and Steinwart, 2023)."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, parts
from fisheral.information.woodbury import TIE, first_best
from fisheral.pools.batch import Batch
from fisheral.pools.pool import Pool
from fisheral.runtime.progress import progress_bar
from fisheral.search.distances import FLAGS, DistanceBounds, farness, flat, nearest_on_host, squared
from fisheral.search.ranking import best_positions
from fisheral.strategies.core_set import longest
from fisheral.strategies.geometric import Clusters, Geometric
from fisheral.strategies.request import Request

_OUTERMOST = 256
_MOST_FLAGGED = 4
"""A pass's answers are kept for later if they name less than one candidate in this many."""


@dataclass(frozen=True)
class Lcmd(Geometric):
    """Take the farthest member of the cluster with the largest sum of squared distances.

    A cluster is the candidates nearest to one labelled or picked row. Distances, the first pick
    and gains are as for `CoreSet`.
    """

    def score(self, state: Clusters) -> Array:
        distances = farness(state.points, state.distances)
        sizes = state.sizes.at[state.owners].add(jnp.where(state.eligible, distances, 0))
        return jnp.where(state.owners == first_best(sizes), distances, 0)

    def choose(self, request: Request) -> Batch:
        pool, eligible = request.factors(), request.eligible.mask.copy()
        clusters = _Clusters(
            pool, flat(request.seen().factors).astype(np.float64), eligible, request.n
        )
        positions, gains = np.empty(request.n, np.int64), np.empty(request.n)
        with progress_bar("selecting", request.n, "pick") as progress:
            for step in range(request.n):
                if clusters.count:
                    position = clusters.next_pick(eligible)
                    gain = clusters.distances[position]
                else:
                    (position,), (gain,) = longest(clusters.distance_bounds, eligible)
                positions[step], gains[step], eligible[position] = (
                    position,
                    gain,
                    request.replicates,
                )
                clusters.add(position)
                progress.update()
        return Batch(positions, gains)


class _Clusters:
    """Every candidate's nearest centre and float64 distance, and each cluster's running sum."""

    def __init__(self, pool: Pool, centres: np.ndarray, eligible: np.ndarray, picks: int) -> None:
        self.pool, self.count = pool, len(centres)
        self.distances, self.owners = pool.each(
            lambda c: nearest_on_host(np.asarray(c.rows), centres)
        )
        self.distances[~eligible] = 0
        self.rounded = self.distances.astype(pool.dtype)
        self.sizes = np.bincount(self.owners, self.distances, self.count + picks)
        self.distance_bounds = DistanceBounds(pool)
        order = np.argsort(self.owners, kind="stable")
        self.members = np.split(order, self.owners[order].searchsorted(np.arange(1, self.count)))[
            : self.count
        ]
        self.renewed = self.sizes.copy()
        self.outermost: dict[int, tuple[np.ndarray, float]] = {}  # and the most that the rest have
        self.foreseen: dict[int, tuple[np.ndarray, np.ndarray, int]] = {}  # positions, flags, bit
        self.kept = 0.9  # about what a cluster keeps of its sum when it gives a pick

    def next_pick(self, eligible: np.ndarray) -> int:
        # A running sum that has fallen far has lost digits.
        for cluster in np.flatnonzero(self.sizes < 1e-3 * self.renewed).tolist():
            self.sizes[cluster] = self.renewed[cluster] = self.distances[
                self._members(cluster)
            ].sum()
        if not self.sizes[largest := int(first_best(self.sizes))]:
            return int(np.argmax(eligible))
        members = self._outermost(largest)
        return int(members[first_best(self.distances[members])])

    def add(self, position: int) -> None:
        point, maybe = (
            flat(self.pool.take(np.array([position]))).astype(np.float64),
            self._near(position),
        )
        owner, joined = self.owners[position], [maybe[:0]]
        before, self.sizes[self.count] = self.sizes[owner], 0
        for part in parts(maybe, self.pool.shortlist_size):
            new = squared(flat(self.pool.take(part)), point)
            closer = new < self.distances[part]
            moved, new = part[closer], new[closer]
            if self.count:
                self.sizes -= np.bincount(
                    self.owners[moved], self.distances[moved], len(self.sizes)
                )
            self.distances[moved], self.owners[moved] = new, self.count
            self.rounded[moved] = new
            self.sizes[self.count] += new.sum()
            joined.append(moved)
        if self.count and before > 0:
            self.kept += (np.clip(self.sizes[owner] / before, 0, 1) - self.kept) / 8
        self.members.append(np.concatenate(joined))
        self.renewed[self.count] = self.sizes[self.count]
        self.count += 1

    def _outermost(self, cluster: int) -> np.ndarray:
        """Some members, among whom is the farthest. A member keeps its distance until it leaves."""
        members, rest = self.outermost.get(cluster, (np.empty(0, np.int64), np.inf))
        members = members[self.owners[members] == cluster]
        if not self.distances[members].max(initial=0) * (1 - TIE) > rest:
            distances = self.distances[members := self._members(cluster)]
            if len(members):
                best = np.union1d(best_positions(distances, _OUTERMOST), [first_best(distances)])
                members, rest = members[best], np.delete(distances, best).max(initial=-1)
            self.outermost[cluster] = members, rest
        return members

    def _near(self, position: int) -> np.ndarray:
        """Who may be nearer to this pick than to their centre.

        One pass over the pool answers that for the likely next picks too. Distances only fall, so
        its answers stay safe.
        """
        if self.pool.size <= self.pool.shortlist_size or not self.count:
            return np.arange(self.pool.size)
        if position not in self.foreseen:
            most, recent = (
                self.pool.size // _MOST_FLAGGED,
                list(self.foreseen.items())[-8 * FLAGS :],
            )
            self.foreseen = {pick: near for pick, near in recent if len(near[0]) < most}
            picks = [position, *self._likely_next(position)]
            points = flat(self.pool.take(np.array(picks))).astype(np.float64)
            flags = self.distance_bounds.within(points, self.rounded)
            flags = flags[anyone := np.flatnonzero(flags != 0)]
            self.foreseen |= {pick: (anyone, flags, 1 << i) for i, pick in enumerate(picks)}
        anyone, flags, bit = self.foreseen.pop(position)
        return anyone[np.flatnonzero(flags & bit != 0)]

    def _likely_next(self, position: int) -> list[int]:
        """The farthest members of the largest clusters, by when each cluster's turn may come."""
        largest = np.argsort(-self.sizes[: self.count])[: 2 * FLAGS]
        prospects = self.sizes[largest, None] * self.kept ** np.arange(2 * FLAGS)
        found: list[int] = []
        queues: dict[int, list[int]] = {}
        for cluster in largest[np.argsort(-prospects.ravel(), kind="stable") // (2 * FLAGS)]:
            if cluster not in queues:
                members = self._outermost(cluster)
                queues[cluster] = members[np.argsort(self.distances[members])].tolist()
            if (
                queues[cluster]
                and (pick := queues[cluster].pop()) != position
                and pick not in self.foreseen
            ):
                found.append(pick)
            if len(found) == FLAGS - 1:
                break
        return found

    def _members(self, cluster: int) -> np.ndarray:
        """Clusters only lose members."""
        members = self.members[cluster]
        self.members[cluster] = members = members[self.owners[members] == cluster]
        return members
