"""Squared distances from candidates to their nearest centre, in the space of their factors."""

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.design.arrays import Array, bucket, namespace, pad, parts
from fisheral.design.devices import Devices, sharded
from fisheral.design.pool import Chunk, Pool
from fisheral.design.shortlisting import evenly_spaced

FLAGS = 24  # as many as a float32 sum holds exactly
_CENTRES_PER_PASS = 64


def flat(rows: Array) -> Array:
    """One vector per candidate."""
    return rows.reshape(len(rows), int(np.prod(rows.shape[1:])))


def squared(points: Array, centres: Array) -> Array:
    """From each point to its own centre, or to one for all. A twin is at exactly 0."""
    gaps = points - centres
    return np.einsum("ij,ij->i", gaps, gaps) if namespace(gaps) is np else (gaps**2).sum(axis=1)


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


class Ruler:
    """Bounds on distances for a whole pool, from matrix products in the pool's own precision."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        sample = flat(pool.take(np.unique(evenly_spaced(pool.size, 64))))
        self.origin = np.median(sample, axis=0).astype(pool.dtype)
        self.margin = float((8 + 2 * sample.shape[1] ** 0.5) * np.finfo(pool.dtype).eps)
        self.lengths: dict[int, Array] = {}

    def upper(self, centres: np.ndarray) -> np.ndarray:
        """An upper bound on each candidate's distance to the nearest of `centres`."""
        result = np.full(self.pool.size, np.inf, self.pool.dtype)
        for part in parts(centres, _CENTRES_PER_PASS):
            terms = self._terms(pad(part, bucket(len(part), 16)), 1)
            found = self.pool.each(lambda chunk, terms=terms: _closest(*self._of(chunk), terms))  # type: ignore[misc]
            result = np.fmin(result, found)
        return result

    def within(self, centres: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Per candidate, a bit for each of `FLAGS` centres that may be nearer than `distances`."""
        terms = self._terms(pad(centres, FLAGS), -1)

        def flags(chunk: Chunk) -> Array:
            limits = pad(distances[chunk.where].astype(self.pool.dtype), len(chunk.rows))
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


def _bounds(rows: Array, lengths: Array, terms: tuple[Array, ...]) -> Array:
    pulls, offsets, stretch = terms
    products = jax.lax.dot_general(pulls, flat(rows), (((1,), (1,)), ((), ())))
    return products + offsets[:, None] + stretch * lengths[None]


@sharded((0, 0, None), 0)
def _closest(rows: Array, lengths: Array, terms: tuple[Array, ...]) -> Array:
    return _bounds(rows, lengths, terms).min(axis=0)


@sharded((0, 0, None, 0), 0)
def _flags(rows: Array, lengths: Array, terms: tuple[Array, ...], limits: Array) -> Array:
    nearer = ~(_bounds(rows, lengths, terms) >= limits[None]) & (limits[None] > 0)
    bits = (jnp.where(nearer[i], jnp.float32(1 << i), 0) for i in range(FLAGS))
    return jnp.asarray(sum(bits), jnp.int32)
