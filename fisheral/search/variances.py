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

from fisheral.arrays import bucket, identity_like, pad
from fisheral.information.criteria import DCriterion, WhiteningBasis, project
from fisheral.information.dense import VarianceScores
from fisheral.linalg import lapack
from fisheral.linalg.factorization import invert, qr_update, stacked
from fisheral.pools.pool import Places, Pool
from fisheral.pools.positions import Batch
from fisheral.runtime.devices import Devices, sharded
from fisheral.search.passes import RoundedBasis, score_all
from fisheral.search.ranking import OverPool
from fisheral.typing import Array, Float, InformationRoot, PerCandidate, Positions, Rows

Vectors = Float[Array, "block vector dimension"]

_LEAST_SPAN = 64


def are_few(picks: int, shape: tuple[int, ...]) -> bool:
    """Return whether this many picks, after padding, span at most a quarter of the dimensions.

    `shape` is that of one candidate's rows, (block, row, dimension).
    """
    return 4 * bucket(picks * shape[1], _LEAST_SPAN) <= shape[2]


class VarianceBounds:
    """Each candidate's variance tr(ZΣZ') as picks shrink Σ. This implements `DecreasingScores`.

    Args:
        root: the information root before the first pick.
        scored: the rows Z whose variances are wanted.
        rows: the rows that each candidate adds to the information when it is picked, or `None` if
            picks are to change nothing. If they are `scored` itself, the variance is the
            D-criterion's score, and that criterion's gain decides what ties.
    """

    def __init__(self, root: InformationRoot, scored: Pool, rows: Pool | None) -> None:
        self.scored, self.rows, self.last_variance = scored, rows, np.inf
        self.start, self.picked = _Start(root, scored), list[np.ndarray]()

    def bounds(self) -> OverPool:
        """Return upper bounds on all scores: the starting variances less what the picks explain."""
        if self.picked and not (
            self._picks_are_few
            and self.last_variance > 100 * self.start.rounding * self.start.variances.max()
        ):
            self._restart()
        start = self.start
        if not self.picked:
            return start.variances
        directions, singular = self._span()
        update_vectors = start.unwhitened(
            directions * (singular / np.hypot(1, singular))[..., None]
        )
        padding = bucket(len(singular[0]), _LEAST_SPAN) - len(singular[0])
        update_vectors = np.pad(update_vectors, ((0, 0), (0, padding), (0, 0)))
        on_devices = self.scored.devices.copy(update_vectors.astype(start.dtype))
        reductions = self.scored.each(
            lambda chunk: _squares(self.scored.devices, on_devices, chunk.rows)
        )
        with np.errstate(invalid="ignore"):
            return np.fmin(start.variances * (1 + 4 * start.rounding) - reductions, np.inf)

    def among(self, positions: Positions) -> VarianceScores:
        if self.picked and not self._picks_are_few:
            self._restart()
        rows = self.scored.take(positions)
        if self.rows is not None and self.rows is not self.scored:
            rows = np.concatenate([rows, self.rows.take(positions)], axis=2)
        whitened = self.start.whitened(stacked(rows.astype(np.float64)))
        if self.picked:
            directions, singular_values = self._span()
            shrink = 1 - 1 / np.hypot(1, singular_values)
            whitened -= (whitened @ directions.mT * shrink[:, None]) @ directions
        return VarianceScores.of(
            whitened.reshape(len(whitened), len(positions), *rows.shape[2:]),
            self.scored.shape[1],
            0 if self.rows is None else self.rows.shape[1],
            self.rows is self.scored,
        )

    def add(self, picks: Batch) -> None:
        if self.rows is not None:
            self.picked += list(self.rows.take(picks.positions))
            self.last_variance = picks.gains[-1]

    @property
    def _picks_are_few(self) -> bool:
        return are_few(len(self.picked), (self.rows or self.scored).shape)

    def _span(self) -> tuple[Vectors, Float[Array, "block vector"]]:
        """Return the right singular vectors of the whitened picks, and their singular values."""
        rows = self.start.whitened(stacked(np.array(self.picked, np.float64)))
        basis, root = np.linalg.qr(rows.mT)
        rotation, singular_values, _ = lapack.svd(root)
        return (basis @ rotation).mT, singular_values

    def _restart(self) -> None:
        """Fold the picks into the information root, and start again from there."""
        root = qr_update(self.start.root, np.array(self.picked, np.float64))
        self.start, self.picked = _Start(root, self.scored), []


class _Start:
    """An information root, with upper bounds on the candidates' variances at it.

    If the factor is the identity, `whiten` is `None` and the matrix products are skipped.
    """

    def __init__(self, root: InformationRoot, pool: Pool) -> None:
        self.root, self.pool, self.dtype = root, pool, pool.dtype
        self.whiten = None if np.array_equal(root, identity_like(root)) else invert(root)
        self.rounding = 16 * (1 + root.shape[-1] ** 0.5) * float(np.finfo(pool.dtype).eps)
        if self.whiten is not None:
            rounded = RoundedBasis.of(
                WhiteningBasis(self.whiten, np.ones(1)), root, pool.devices, pool.dtype
            )
            self.dtype, self.rounding = rounded.dtype, rounded.rounding

    @cached_property
    def variances(self) -> OverPool:
        if self.whiten is not None:
            return score_all(DCriterion(), self.root, self.pool, "numerators")
        lengths = self.pool.each(lambda chunk: _squares(self.pool.devices, None, chunk.rows))
        return lengths.astype(np.float64) * (1 + self.rounding)

    def whitened(self, rows: Vectors) -> Vectors:
        return np.ascontiguousarray(rows) if self.whiten is None else rows @ self.whiten

    def unwhitened(self, vectors: Vectors) -> Vectors:
        return vectors if self.whiten is None else vectors @ self.whiten.mT


def narrowed(points: Pool, rows: Rows) -> tuple[Pool, Rows]:
    """Reduce prediction points and a few picks to the coordinates that a forecast needs.

    These are the coordinates in the span of the picks, and one more for the length of a point's
    component outside it. If the covariance starts as the identity, labelling the picks leaves each
    point the same variance in the reduced coordinates as in the full ones.

    Args:
        points: the rows of the prediction points.
        rows: the rows of the picks.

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
def _squares(vectors: Vectors | None, rows: Rows) -> PerCandidate:
    """Sum each candidate's squared products with `vectors`, or with `None` its squared entries."""
    if vectors is None:
        return jnp.square(rows).sum(axis=(1, 2, 3))
    return jnp.square(project(vectors, rows.astype(vectors.dtype))).sum(axis=(0, 1, 2))


@sharded((None, 0), 0)
def _split(
    basis: Float[Array, "block dimension span"], rows: Rows
) -> Float[Array, "candidate block row span+1"]:
    """Return the rows' coordinates in `basis`, followed by the norm of what lies outside it."""
    stack = stacked(rows)
    inside = stack @ basis
    rest = jnp.linalg.norm(stack - inside @ basis.mT, axis=-1, keepdims=True)
    both = jnp.concatenate([inside, rest], axis=-1)
    return both.reshape(len(basis), len(rows), rows.shape[2], -1).swapaxes(0, 1)
