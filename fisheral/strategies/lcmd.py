"""Largest cluster, maximum distance (Holzmüller, Zaverkin, Kästner and Steinwart, 2023)."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from fisheral.design.arrays import Array
from fisheral.design.distances import Ruler, farness, flat, nearest_on_host, squared
from fisheral.design.greedy import Batch
from fisheral.design.progress import progress_bar
from fisheral.design.recurrence import first_best
from fisheral.strategies.core_set import longest
from fisheral.strategies.request import Request
from fisheral.strategies.spacing import Clusters, Spacing


@dataclass(frozen=True)
class Lcmd(Spacing):
    """Take the farthest member of the cluster with the largest sum of squared distances.

    A cluster is the candidates nearest to one labelled or picked row. Distances, the first pick
    and gains are as for `CoreSet`.
    """

    def score(self, state: Clusters) -> Array:
        distances = farness(state.points, state.distances)
        sizes = state.sizes.at[state.owners].add(jnp.where(state.eligible, distances, 0))
        return jnp.where(state.owners == first_best(sizes), distances, 0)

    def choose(self, request: Request) -> Batch:
        pool, eligible = request.factors(), request.eligible.copy()
        centres = flat(request.seen().factors).astype(np.float64)
        found = [
            nearest_on_host(np.asarray(rows)[:count], centres) for count, rows in pool.chunks()
        ]
        distances, owners = (np.concatenate(column) for column in zip(*found, strict=True))
        distances[~eligible] = 0
        sizes = (
            np.bincount(owners, distances, len(centres) + request.n)
            if len(centres)
            else np.zeros(request.n)
        )
        ruler = Ruler(pool) if pool.size > pool.shortlist_size else None
        positions, gains = np.empty(request.n, np.int64), np.empty(request.n)
        with progress_bar("selecting", request.n, "pick") as progress:
            for step, centre in enumerate(range(len(centres), len(sizes))):
                if not centre:
                    (position,), (gain,) = longest(pool, eligible)
                else:
                    position = _farthest_in_largest(distances, owners, sizes, eligible)
                    gain = distances[position]
                positions[step], gains[step], eligible[position] = (
                    position,
                    gain,
                    request.replicates,
                )

                # Only those whom the bound cannot rule out get a float64 distance.
                point = flat(pool.take(positions[step : step + 1])).astype(np.float64)
                maybe = np.flatnonzero((ruler.bound(point, -1) if ruler else -1) < distances)
                for part in np.split(
                    maybe, range(pool.shortlist_size, len(maybe), pool.shortlist_size)
                ):
                    new = squared(flat(pool.take(part)), point)
                    closer = new < distances[part]
                    moved, new = part[closer], new[closer]
                    if centre:
                        sizes -= np.bincount(owners[moved], distances[moved], len(sizes))
                    sizes[centre] += new.sum()
                    distances[moved], owners[moved] = new, centre
                progress.update()
        return Batch(positions, gains)


def _farthest_in_largest(
    distances: np.ndarray, owners: np.ndarray, sizes: np.ndarray, eligible: np.ndarray
) -> int:
    """`sizes` are running sums, so the winner's is recomputed in place until it stands."""
    while True:
        largest = first_best(sizes)
        members = np.flatnonzero(owners == largest)
        sizes[largest] = distances[members].sum()
        if first_best(sizes) == largest:
            break
    if not sizes[largest]:
        return int(np.argmax(eligible))
    return int(members[first_best(distances[members])])
