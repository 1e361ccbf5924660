"""Squared distances from candidates to their nearest centre, in the space of their factors."""

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.design.arrays import Array, bucket, namespace, pad
from fisheral.design.pool import Pool

_CENTRES_PER_PASS = 256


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
        sample = flat(pool.take(np.unique(np.linspace(0, pool.size - 1, 64).astype(int))))
        self.origin = np.median(sample, axis=0).astype(pool.dtype)
        self.margin = float((8 + 2 * sample.shape[1] ** 0.5) * np.finfo(pool.dtype).eps)
        self.lengths = [_lengths(rows, self.origin) for _, rows in pool.chunks()]

    def bound(self, centres: np.ndarray, side: int) -> np.ndarray:
        """An upper (`side` 1) or lower (-1) bound on each distance to the nearest of `centres`."""
        result = None
        for start in range(0, len(centres), _CENTRES_PER_PASS):
            shifted = centres[start : start + _CENTRES_PER_PASS] - self.origin
            if len(shifted) > 1:
                shifted = pad(
                    shifted, _CENTRES_PER_PASS if len(shifted) > 64 else bucket(len(shifted), 16)
                )
            # The rows are not shifted, which would cost a copy, so their product rounds at their
            # own size.
            size = (shifted**2).sum(axis=1)
            slack = self.margin * (2 * size + 4 * np.abs(shifted) @ np.abs(self.origin))
            offsets = size + 2 * shifted @ self.origin + side * slack
            fixed = jax.device_put(
                [
                    np.asarray(a, self.pool.dtype)
                    for a in (-2 * shifted, offsets, 1 + 2 * side * self.margin)
                ]
            )
            chunks = zip(self.pool.chunks(), self.lengths, strict=True)
            found = np.concatenate(
                [_closest(rows, lengths, *fixed) for (_, rows), lengths in chunks]
            )[: self.pool.size]
            result = found if result is None else np.minimum(result, found)
        if result is None:
            return np.full(self.pool.size, np.inf)
        return (
            result
            if np.isfinite(result.sum())
            else np.where(np.isfinite(result), result, side * np.inf)
        )


@jax.jit
def _lengths(rows: Array, origin: Array) -> Array:
    return squared(flat(rows), origin[None])


@jax.jit
def _closest(rows: Array, lengths: Array, pulls: Array, offsets: Array, stretch: Array) -> Array:
    products = jax.lax.dot_general(pulls, flat(rows), (((1,), (1,)), ((), ())))
    return stretch * lengths + jnp.min(products + offsets[:, None], axis=0)
