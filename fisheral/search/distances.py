"""Squared distances from candidates to their nearest centre, in the space of their factors."""

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, namespace, pad, parts
from fisheral.pools.pool import Chunk, Pool
from fisheral.runtime.devices import Devices, sharded
from fisheral.search.ranking import evenly_spaced

FLAGS = 24  # as many as a float32 sum holds exactly
_CENTRES_PER_PRODUCT = 64


def flat(rows: Array) -> Array:
    """One vector per candidate."""
    return rows.reshape(len(rows), int(np.prod(rows.shape[1:])))


def squared(points: Array, centres: Array) -> Array:
    """From each point to its own centre, or to one for all. A twin is at exactly 0."""
    if namespace(points, centres) is jnp:
        return ((points - centres) ** 2).sum(axis=1)
    gaps = points.astype(np.result_type(points, centres))  # mixed types would be slower
    gaps -= centres
    return np.vecdot(gaps, gaps)


def nearest(points: Array, centres: Array, mask: Array) -> tuple[Array, Array]:
    """Each point's distance to the nearest centre in `mask`, or infinity, and which that is."""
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


def farness(points: Array, distances: Array) -> Array:
    """The distances, or before there is any centre, the points' own squared lengths."""
    return namespace(points).where(distances == np.inf, squared(points, 0), distances)


def nearest_on_host(points: np.ndarray, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`nearest` in float64, with a bounded number of centres at a time."""
    points = flat(points).astype(np.float64)
    distances, owners = nearest(points, centres[:0], np.ones(0, bool))
    for start in range(0, len(centres), 1024):
        part = centres[start : start + 1024]
        found, local = nearest(points, part, np.ones(len(part), bool))
        distances, owners = (
            np.minimum(distances, found),
            np.where(found < distances, start + local, owners),
        )
    return distances, owners


class DistanceBounds:
    """Bounds on distances for a whole pool, from matrix products in the pool's own precision."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        sample = flat(pool.take(np.unique(evenly_spaced(pool.size, 64))))
        self.origin = np.median(sample, axis=0).astype(pool.dtype)
        self.margin = float((8 + 2 * sample.shape[1] ** 0.5) * np.finfo(pool.dtype).eps)
        self.lengths: dict[int, Array] = {}

    def upper(self, centres: np.ndarray) -> np.ndarray:
        """An upper bound on each candidate's distance to the nearest of `centres`."""
        size = _CENTRES_PER_PRODUCT if len(centres) > FLAGS else FLAGS
        groups = [self._terms(pad(part, size), 1) for part in parts(centres, size)]

        def closest(chunk: Chunk) -> list[Array]:
            own = self._of(chunk._replace(rows=self.pool.devices.shard(chunk.rows)))
            return [_closest(*own, terms) for terms in groups]

        return np.fmin(reduce(np.fmin, self.pool.each(closest)), np.inf)

    def within(self, centres: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Per candidate, a bit for each of `FLAGS` centres that may be nearer than `distances`."""
        terms = self._terms(pad(centres, FLAGS), -1)

        def flags(chunk: Chunk) -> Array:
            limits = pad(distances[chunk.where], len(chunk.rows))
            return _flags(*self._of(chunk), terms, limits)

        return self.pool.each(flags)

    def _of(self, chunk: Chunk) -> tuple[Devices, Array, Array]:
        devices, start = self.pool.devices, chunk.span.start
        if start not in self.lengths:
            self.lengths[start] = _lengths(devices, chunk.rows, self.origin)
        return devices, chunk.rows, self.lengths[start]

    def _terms(self, centres: np.ndarray, side: int) -> tuple[Array, ...]:
        """What turns rows and their lengths into upper (`side` 1) or lower (-1) bounds."""
        shifted = centres - self.origin
        size = (shifted**2).sum(axis=1)
        # The rows are not shifted, which would cost a copy, so their product rounds at their own
        # size.
        slack = self.margin * (2 * size + 4 * np.abs(shifted) @ np.abs(self.origin))
        terms = (
            -2 * shifted,
            size + 2 * shifted @ self.origin + side * slack,
            1 + 2 * side * self.margin,
        )
        return self.pool.devices.copy(tuple(np.asarray(term, self.pool.dtype) for term in terms))


@sharded((0, None), 0)
def _lengths(rows: Array, origin: Array) -> Array:
    return squared(flat(rows), origin[None])


def _products(rows: Array, pulls: Array) -> Array:
    return jax.lax.dot_general(pulls, flat(rows), (((1,), (1,)), ((), ())))


@sharded((0, 0, None), 0)
def _closest(rows: Array, lengths: Array, terms: tuple[Array, ...]) -> Array:
    pulls, offsets, stretch = terms
    products = _products(rows, pulls)
    return (
        reduce(jnp.minimum, (products[i] + offsets[i] for i in range(len(pulls))))
        + stretch * lengths
    )


@sharded((0, 0, None, 0), 0)
def _flags(rows: Array, lengths: Array, terms: tuple[Array, ...], limits: Array) -> Array:
    pulls, offsets, stretch = terms
    products, bars = _products(rows, pulls), limits - stretch * lengths
    bits = (
        jnp.where(products[i] + offsets[i] >= bars, 0, np.float32(1 << i)) for i in range(FLAGS)
    )
    return jnp.where(limits > 0, sum(bits), 0).astype(jnp.int32)
