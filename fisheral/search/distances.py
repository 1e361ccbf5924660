"""Squared Euclidean distances from candidates to their nearest centre.

The geometric strategies, `CoreSet` and `LCMD`, treat a candidate's flattened rows as a point, and
the labelled and picked candidates as centres. Every distance in this module is squared.
"""

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import namespace, pad, parts
from fisheral.pools.pool import Chunk, Pool
from fisheral.runtime.devices import Devices, sharded
from fisheral.search.ranking import evenly_spaced
from fisheral.typing import Array, Bool, Float, Int, PerCandidate, Positions, Rows

Points = Float[Array, "_ coordinate"]

_FEW_CENTRES, _MANY_CENTRES = 24, 64
"""The two numbers of centres that one matrix product may compare with a chunk."""


def flat(rows: Rows | Points) -> Points:
    """Flatten each candidate's rows into one vector."""
    return rows.reshape(len(rows), int(np.prod(rows.shape[1:])))


def squared(points: Points, centres: Points | float) -> PerCandidate:
    """Return the squared distance from each point to its own centre, or to one common centre.

    It is computed from differences, so a duplicate of the centre is at exactly 0.
    """
    if namespace(points, centres) is jnp:
        return ((points - centres) ** 2).sum(axis=1)
    differences = points.astype(np.result_type(points, centres))  # mixed types would be slower
    differences -= centres
    return np.vecdot(differences, differences)


def nearest(
    points: Points, centres: Points, mask: Bool[Array, " centre"]
) -> tuple[PerCandidate, Int[Array, " candidate"]]:
    """Find the nearest centre of each point, among the centres that `mask` marks.

    Returns:
        The squared distances, which are infinite if no centre counts, and the centres' indices.
    """
    xp = namespace(points, centres)
    if not len(centres):
        return xp.full(len(points), xp.inf, points.dtype), xp.zeros(len(points), xp.int32)
    origin = points[:1]  # dates and other large offsets would cancel below
    shifted = xp.where(mask[:, None], centres - origin, 0)
    closeness = (
        2 * (points - origin) @ shifted.T - xp.where(mask, (shifted**2).sum(axis=1), xp.inf)[None]
    )
    owners = closeness.argmax(axis=1).astype(xp.int32)
    return xp.where(mask.any(), squared(points, centres[owners]), xp.inf), owners


def farness(points: Points, distances: PerCandidate) -> PerCandidate:
    """Return `distances`, with a point's squared norm wherever it has no centre yet."""
    return namespace(points).where(distances == np.inf, squared(points, 0), distances)


def nearest_on_host(
    points: Rows | Points, centres: Points
) -> tuple[PerCandidate, Int[Array, " candidate"]]:
    """Compute `nearest` in NumPy and float64, with a bounded number of centres at a time."""
    points = flat(points).astype(np.float64)
    distances, owners = nearest(points, centres[:0], np.ones(0, bool))
    for start in range(0, len(centres), 1024):
        part = centres[start : start + 1024]
        part_distances, part_owners = nearest(points, part, np.ones(len(part), bool))
        owners = np.where(part_distances < distances, start + part_owners, owners)
        distances = np.minimum(distances, part_distances)
    return distances, owners


class DistanceBounds:
    """Bounds on the squared distances of a whole pool, from matrix products in its own precision.

    They expand |x - c|² into |x|² - 2x·c + |c|² around a central origin, with a margin for
    rounding.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        sample = flat(pool.take(np.unique(evenly_spaced(pool.size, 64))))
        self.origin = np.median(sample, axis=0).astype(pool.dtype)
        self.margin = float((8 + 2 * sample.shape[1] ** 0.5) * np.finfo(pool.dtype).eps)
        self.lengths: dict[int, Array] = {}

    def upper(self, centres: Points) -> Float[np.ndarray, " candidate"]:
        """Return an upper bound on each candidate's squared distance to the nearest centre."""
        size = _MANY_CENTRES if len(centres) > _FEW_CENTRES else _FEW_CENTRES
        groups = [self._terms(pad(part, size), 1) for part in parts(centres, size)]

        def closest(chunk: Chunk) -> list[Array]:
            arguments = self._chunk_arguments(
                chunk._replace(rows=self.pool.devices.shard(chunk.rows))
            )
            return [_closest(*arguments, terms) for terms in groups]

        return np.fmin(reduce(np.fmin, self.pool.each(closest)), np.inf)

    def maybe_nearer(
        self, centres: Points, distances: Float[np.ndarray, " candidate"]
    ) -> list[Positions]:
        """Find, for each centre, the candidates that may be nearer to it than their `distances`."""
        if self.pool.size <= self.pool.shortlist_size:
            return [np.arange(self.pool.size)] * len(centres)
        terms, can_move = self._terms(centres, -1), distances > 0
        lower = self.pool.each(lambda chunk: _to_each(*self._chunk_arguments(chunk), terms))
        return [np.flatnonzero(~(bounds >= distances) & can_move) for bounds in lower]

    def _chunk_arguments(self, chunk: Chunk) -> tuple[Devices, Array, Array]:
        """Return the devices, a chunk's rows, and their squared distances from the origin."""
        devices, start = self.pool.devices, chunk.span.start
        if start not in self.lengths:
            self.lengths[start] = _lengths(devices, chunk.rows, self.origin)
        return devices, chunk.rows, self.lengths[start]

    def _terms(self, centres: Points, side: int) -> tuple[Array, ...]:
        """Return (a, b, c) such that a·x + b + c·|x - origin|² bounds x's distance to each centre.

        The bound is from above if `side` is 1, and from below if it is -1.
        """
        shifted = centres - self.origin
        squared_norms = (shifted**2).sum(axis=1)
        # Shifting the rows would cost a copy, so the margin must cover the rounding of products
        # with the unshifted rows.
        slack = self.margin * (2 * squared_norms + 4 * np.abs(shifted) @ np.abs(self.origin))
        terms = (
            -2 * shifted,
            squared_norms + 2 * shifted @ self.origin + side * slack,
            1 + 2 * side * self.margin,
        )
        return self.pool.devices.copy(tuple(np.asarray(term, self.pool.dtype) for term in terms))


@sharded((0, None), 0)
def _lengths(rows: Rows, origin: Float[Array, " coordinate"]) -> PerCandidate:
    return squared(flat(rows), origin[None])


def _bounds(rows: Rows, lengths: PerCandidate, terms: tuple[Array, ...]) -> list[PerCandidate]:
    """Evaluate the bounds of `DistanceBounds._terms`, one centre after another."""
    coefficients, offsets, length_factor = terms
    products = jax.lax.dot_general(coefficients, flat(rows), (((1,), (1,)), ((), ())))
    return [products[i] + offsets[i] + length_factor * lengths for i in range(len(coefficients))]


_to_each = sharded((0, 0, None), 0)(_bounds)


@sharded((0, 0, None), 0)
def _closest(rows: Rows, lengths: PerCandidate, terms: tuple[Array, ...]) -> PerCandidate:
    return reduce(jnp.minimum, _bounds(rows, lengths, terms))
