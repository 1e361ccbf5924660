"""Prediction variances as the scores of a lazy greedy search, since no pick can raise them.

A few picks in d dimensions change the whitened covariance only within their own span. While that
span is small, projecting the candidates on it replaces whitening them again, which would take d²
operations for each.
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
    """Return whether this many picks, after padding, span at most a quarter of the dimensions."""
    return 4 * bucket(picks * pool.shape[1], _LEAST_SPAN) <= pool.shape[2]


class Variances:
    """Each candidate's variance tr(ZΣZ') as picks shrink Σ. This implements `DecreasingScores`.

    Args:
        root: the information factor before the first pick.
        scored: the rows Z whose variances are wanted.
        rows: the rows that each candidate adds to the information when it is picked, or `None` if
            picks are to change nothing.
        gain: an increasing function that turns a variance into a score.
    """

    def __init__(
        self,
        root: np.ndarray,
        scored: Pool,
        rows: Pool | None,
        gain: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> None:
        self.scored, self.rows, self.gain, self.largest_variance = scored, rows, gain, np.inf
        self.start, self.picked = _Start(root, scored), list[np.ndarray]()

    def bounds(self) -> np.ndarray:
        """Return upper bounds on all scores: the starting variances less what the picks explain."""
        if self.picked and not (
            self._picks_are_few
            and self.largest_variance > 100 * self.start.rounding * self.start.variances.max()
        ):
            self._restart()
        start = self.start
        if not self.picked:
            return self.gain(start.variances)
        directions, singular = self._span()
        update_vectors = start.unwhitened(
            directions * (singular / np.hypot(1, singular))[..., None]
        )
        update_vectors = np.pad(
            update_vectors,
            (
                (0, 0),
                (0, bucket(len(singular[0]), _LEAST_SPAN) - len(singular[0])),
                (0, 0),
            ),
        )
        on_devices = self.scored.devices.copy(update_vectors.astype(start.dtype))
        reductions = self.scored.each(
            lambda chunk: _squares(self.scored.devices, on_devices, chunk.rows)
        )
        with np.errstate(invalid="ignore"):
            return self.gain(
                np.fmin(start.variances * (1 + 4 * start.rounding) - reductions, np.inf)
            )

    def watch(self, positions: np.ndarray) -> np.ndarray:
        """Return these candidates' scores in float64, and keep their whitened rows for `pick`."""
        if self.picked and not self._picks_are_few:
            self._restart()
        pools = (
            [self.scored]
            if self.rows is None or self.rows is self.scored
            else [self.scored, self.rows]
        )
        taken = [pool.take(positions) for pool in pools]
        self.raw_rows, self.height = taken[-1], taken[0].shape[2]
        self.watched = self.start.whitened(stacked(np.concatenate(taken, axis=2, dtype=np.float64)))
        if self.picked:
            directions, singular_values = self._span()
            shrink = 1 - 1 / np.hypot(1, singular_values)
            self.watched -= (self.watched @ directions.mT * shrink[:, None]) @ directions
        return self._scores()

    def pick(self, index: int) -> np.ndarray:
        """Pick one of the watched candidates, and return the new scores of all of them.

        This is Potter's square-root update, so that the variances remain sums of squares.
        """
        if self.rows is not None:
            self.picked.append(self.raw_rows[index].copy())
            end = (index + 1) * self.watched.shape[1] // len(self.raw_rows)
            for row in range(end - self.raw_rows.shape[2], end):
                picked_row = self.watched[:, row, None]
                label_std = np.sqrt(1 + picked_row @ picked_row.mT)
                self.watched -= (self.watched @ picked_row.mT) * (
                    picked_row / label_std / (1 + label_std)
                )
        return self._scores()

    @property
    def _picks_are_few(self) -> bool:
        return are_few(len(self.picked), self.rows or self.scored)

    def _scores(self) -> np.ndarray:
        blocks, _, width = self.watched.shape
        whitened = self.watched.reshape(blocks, len(self.raw_rows), -1, width)[:, :, : self.height]
        variances = np.vecdot(whitened, whitened).sum(axis=(0, 2))
        self.largest_variance = variances.max()
        return self.gain(variances)

    def _span(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the right singular vectors of the whitened picks, and their singular values."""
        rows = self.start.whitened(stacked(np.array(self.picked, np.float64)))
        basis, root = np.linalg.qr(rows.mT)
        rotation, singular_values, _ = lapack.svd(root)
        return (basis @ rotation).mT, singular_values

    def _restart(self) -> None:
        """Fold the picks into the information factor, and start again from there."""
        root = qr_update(self.start.root, np.array(self.picked, np.float64))
        self.start, self.picked = _Start(root, self.scored), []


class _Start:
    """An information factor, with upper bounds on the candidates' variances at it.

    If the factor is the identity, `whiten` is `None` and the matrix products are skipped.
    """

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
    """Reduce prediction points and a few picks to the coordinates that a forecast needs.

    These are the coordinates in the span of the picks, and one more for the length of a point's
    component outside it. If the covariance starts as the identity, labelling the picks leaves each
    point the same variance in the reduced coordinates as in the full ones.

    Args:
        points: the rows of the prediction points.
        rows: the rows of the picks, as (pick, block, row, dimension).

    Returns:
        `points` and `rows` in the reduced coordinates.
    """
    stack = stacked(rows.astype(np.float64))
    span = bucket(stack.shape[1], _LEAST_SPAN)
    basis = np.linalg.qr(pad(stack.swapaxes(0, 1), span).transpose(1, 2, 0))[0]
    inside = (rows.swapaxes(0, 1) @ basis[:, None]).swapaxes(0, 1)
    rounded_basis = basis.astype(points.dtype)

    def launch(which: Places, size: int, devices: Devices) -> Callable[[], Array]:
        coordinates = _split(devices, rounded_basis, points.launch(which, size, devices)())
        return lambda: coordinates

    narrow = replace(
        points, launch=launch, shape=(*points.shape[:2], span + 1), cache=False, compiles=True
    )
    return narrow, np.pad(inside, [(0, 0)] * 3 + [(0, 1)])


@sharded((None, 0), 0)
def _squares(vectors: Array | None, rows: Array) -> Array:
    """Sum each candidate's squared products with `vectors`, or with `None` its squared entries."""
    if vectors is None:
        return jnp.square(rows).sum(axis=(1, 2, 3))
    return jnp.square(project(vectors, rows.astype(vectors.dtype))).sum(axis=(0, 1, 2))


@sharded((None, 0), 0)
def _split(basis: Array, rows: Array) -> Array:
    """Return the rows' coordinates in `basis`, followed by the norm of what lies outside it."""
    stack = stacked(rows)
    inside = stack @ basis
    rest = jnp.linalg.norm(stack - inside @ basis.mT, axis=-1, keepdims=True)
    both = jnp.concatenate([inside, rest], axis=-1)
    return both.reshape(len(basis), len(rows), rows.shape[2], -1).swapaxes(0, 1)
