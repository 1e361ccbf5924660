"""What the rules that keep picks apart share: each candidate's nearest labelled or picked row."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from fisheral.arrays import Array
from fisheral.errors import Status
from fisheral.search.distances import flat, nearest, squared
from fisheral.strategies.base import Problem, Strategy


class Clusters(NamedTuple):
    """Centres are numbered: the labelled rows, then the picks. `sizes` has a place for each."""

    points: Array
    distances: Array
    owners: Array
    eligible: Array
    count: Array
    sizes: Array


@dataclass(frozen=True)
class Geometric(Strategy):
    """A rule on squared distances between factors z. It ignores targets and errors."""

    def init(self, problem: Problem) -> tuple[Clusters, Array]:
        points, seen = flat(problem.measure().factors), problem.source.seen
        centres, mask = (
            (points[:0], problem.mask[:0]) if seen is None else (flat(seen.factors), seen.mask)
        )
        distances, owners = nearest(points, centres.astype(points.dtype), mask)
        sizes = jnp.zeros(len(centres) + problem.n + 1, points.dtype)
        status = jnp.where(jnp.isfinite(points).all(), Status.OK, Status.NOT_FINITE)
        return Clusters(
            points, distances, owners, problem.mask, jnp.int32(len(centres)), sizes
        ), status

    def update(self, state: Clusters, index: Array) -> Clusters:
        distances = squared(state.points, state.points[index][None])
        closer = distances < state.distances
        return state._replace(
            distances=jnp.where(closer, distances, state.distances),
            owners=jnp.where(closer, state.count, state.owners),
            count=state.count + 1,
        )
