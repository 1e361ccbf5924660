"""Each candidate's variance, which no pick can raise, as scores for a lazy greedy.

A few picks in many dimensions change the covariance in their own span alone. Products with that
span then do for the d² operations a candidate of whitening again.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, bucket, pad
from fisheral.information.criteria import DCriterion, WhiteningBasis, project
from fisheral.linalg import lapack
from fisheral.linalg.factorization import invert, is_identity, qr_update, stacked
from fisheral.pools.pool import Places, Pool
from fisheral.runtime.devices import Devices, sharded
from fisheral.search.passes import RoundedBasis, score_all

_LEAST_SPAN = 64


def are_few(picks: int, pool: Pool) -> bool:
    """Whether that many picks span a small part of many dimensions."""
    return 4 * bucket(picks * pool.shape[1], _LEAST_SPAN) <= pool.shape[2]


class Variances:
    """The summed variances of the rows in `seen`, as those in `rows` are picked.

    Args:
        rows: `None` if a pick changes nothing.
        gain: what a variance is ranked by.
    """

    def __init__(
        self,
        root: np.ndarray,
        seen: Pool,
        rows: Pool | None,
        gain: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> None:
        self.seen, self.rows, self.gain, self.best = seen, rows, gain, np.inf
        self.start, self.picked = _Start(root, seen), list[np.ndarray]()

    def bounds(self) -> np.ndarray:
        if self.picked and not (
            self._picks_are_few
            and self.best > 100 * self.start.rounding * self.start.variances.max()
        ):
            self._start_afresh()
        start = self.start
        if not self.picked:
            return self.gain(start.variances)
        directions, sizes = self._span()
        pulls = start.unwhitened(directions * (sizes / np.hypot(1, sizes))[..., None])
        pulls = np.pad(
            pulls, ((0, 0), (0, bucket(len(sizes[0]), _LEAST_SPAN) - len(sizes[0])), (0, 0))
        )
        fixed = self.seen.devices.copy(pulls.astype(start.dtype))
        falls = self.seen.each(lambda chunk: _squares(self.seen.devices, fixed, chunk.rows))
        with np.errstate(invalid="ignore"):
            return self.gain(np.fmin(start.variances * (1 + 4 * start.rounding) - falls, np.inf))

    def watch(self, positions: np.ndarray) -> np.ndarray:
        if self.picked and not self._picks_are_few:
            self._start_afresh()
        pools = (
            [self.seen] if self.rows is None or self.rows is self.seen else [self.seen, self.rows]
        )
        taken = [pool.take(positions) for pool in pools]
        self.raw, self.height = taken[-1], taken[0].shape[2]
        self.watched = self.start.whitened(stacked(np.concatenate(taken, axis=2, dtype=np.float64)))
        if self.picked:
            directions, sizes = self._span()
            shrink = 1 - 1 / np.hypot(1, sizes)
            self.watched -= (self.watched @ directions.mT * shrink[:, None]) @ directions
        return self._scores()

    def pick(self, index: int) -> np.ndarray:
        """Potter's update of a square root, so that variances stay sums of squares."""
        if self.rows is not None:
            self.picked.append(self.raw[index].copy())
            end = (index + 1) * self.watched.shape[1] // len(self.raw)
            for row in range(end - self.raw.shape[2], end):
                own = self.watched[:, row, None]
                size = np.sqrt(1 + own @ own.mT)
                self.watched -= (self.watched @ own.mT) * (own / size / (1 + size))
        return self._scores()

    @property
    def _picks_are_few(self) -> bool:
        return are_few(len(self.picked), self.rows or self.seen)

    def _scores(self) -> np.ndarray:
        blocks, _, width = self.watched.shape
        seen = self.watched.reshape(blocks, len(self.raw), -1, width)[:, :, : self.height]
        variances = np.vecdot(seen, seen).sum(axis=(0, 2))
        self.best = variances.max()
        return self.gain(variances)

    def _span(self) -> tuple[np.ndarray, np.ndarray]:
        """The whitened picks' right singular vectors, and their singular values."""
        rows = self.start.whitened(stacked(np.array(self.picked, np.float64)))
        basis, root = np.linalg.qr(rows.mT)
        turn, sizes, _ = lapack.svd(root)
        return (basis @ turn).mT, sizes

    def _start_afresh(self) -> None:
        root = qr_update(self.start.root, np.array(self.picked, np.float64))
        self.start, self.picked = _Start(root, self.seen), []


class _Start:
    """A root, and upper bounds on the variances there. The identity takes no products."""

    def __init__(self, root: np.ndarray, pool: Pool) -> None:
        self.root, self.pool, self.dtype = root, pool, pool.dtype
        self.whiten = None if is_identity(root) else invert(root)
        self.rounding = 16 * (1 + root.shape[-1] ** 0.5) * float(np.finfo(pool.dtype).eps)
        if self.whiten is not None:
            rounded = RoundedBasis.of(
                WhiteningBasis(self.whiten, np.ones(1)), root, pool.devices, pool.dtype
            )
            self.dtype, self.rounding = rounded.dtype, rounded.rounding

    @cached_property
    def variances(self) -> np.ndarray:
        if self.whiten is not None:
            return score_all(DCriterion(), self.root, self.pool, "numerators")
        lengths = self.pool.each(lambda chunk: _squares(self.pool.devices, None, chunk.rows))
        return lengths.astype(np.float64) * (1 + self.rounding)

    def whitened(self, rows: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(rows) if self.whiten is None else rows @ self.whiten

    def unwhitened(self, vectors: np.ndarray) -> np.ndarray:
        return vectors if self.whiten is None else vectors @ self.whiten.mT


def narrowed(points: Pool, rows: np.ndarray) -> tuple[Pool, np.ndarray]:
    """Both in the span of a few `rows`, with one more dimension for the length of all the rest.

    If the covariance is the identity, labelling the rows leaves each point the same variance there.
    """
    stack = stacked(rows.astype(np.float64))
    span = bucket(stack.shape[1], _LEAST_SPAN)
    basis = np.linalg.qr(pad(stack.swapaxes(0, 1), span).transpose(1, 2, 0))[0]
    inside = (rows.swapaxes(0, 1) @ basis[:, None]).swapaxes(0, 1)
    own = basis.astype(points.dtype)

    def launch(which: Places, size: int, devices: Devices) -> Callable[[], Array]:
        found = _split(devices, own, points.launch(which, size, devices)())
        return lambda: found

    narrow = replace(
        points, launch=launch, shape=(*points.shape[:2], span + 1), cache=False, compiles=True
    )
    return narrow, np.pad(inside, [(0, 0)] * 3 + [(0, 1)])


@sharded((None, 0), 0)
def _squares(vectors: Array | None, rows: Array) -> Array:
    if vectors is None:
        return jnp.square(rows).sum(axis=(1, 2, 3))
    return jnp.square(project(vectors, rows.astype(vectors.dtype))).sum(axis=(0, 1, 2))


@sharded((None, 0), 0)
def _split(basis: Array, rows: Array) -> Array:
    stack = stacked(rows)
    inside = stack @ basis
    rest = jnp.linalg.norm(stack - inside @ basis.mT, axis=-1, keepdims=True)
    both = jnp.concatenate([inside, rest], axis=-1)
    return both.reshape(len(basis), len(rows), rows.shape[2], -1).swapaxes(0, 1)
