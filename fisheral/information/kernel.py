"""Greedy picks from a covariance that is known only by its diagonal and by columns on demand.

It is held as the prior's less S'S, where S has a row for each labelled and each picked candidate.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, PyTree
from fisheral.errors import InputError
from fisheral.runtime.devices import check_memory

RESOLUTION = 1e-12
"""The share of its prior variance below which a variance is rounding."""

_PIECE = 4096
"""For how many candidates at a time the kernel is evaluated."""

_WORKING_PIECES, _WORKING_ROWS, _WORKING_MATRICES = 4, 8, 8
"""What is held besides a result: while a piece is built, a pick made, and a matrix factored."""

_BYTES_TO_COMPILE = 2**27


class KernelCovariance(NamedTuple):
    """Every array has the block first, and all but `cross` the candidate last.

    Attributes:
        stack: S, whose first `count` rows are in use.
        signs: -1 for a row of S that took a pick back, else 1.
        cross: the candidates' covariance with some points, if their variance is the goal.
    """

    prior: Array
    variance: Array
    noise: Array
    stack: Array
    signs: Array
    count: Array
    cross: Array | None

    def uncertainty(self) -> Array:
        return self.variance.sum(axis=0)

    def information(self) -> Array:
        """The rise in log det(I + N⁻¹K) that each candidate would bring."""
        return jnp.log1p(self.variance / self.noise).sum(axis=0)

    def reach(self) -> Array:
        """The mean squared covariance with the points, for each block."""
        assert self.cross is not None
        return (self.cross[..., None, :] @ self.cross[..., None])[..., 0, 0] / self.cross.shape[-1]

    def integrated(self) -> Array:
        """The fall in the points' mean variance."""
        return (self.reach() * self._inverse(self.variance, self.noise, self.prior)).sum(axis=0)

    def step(
        self, index: Array, prior_column: Array, sign: Array = 1.0
    ) -> tuple[Array, Array | None]:
        """By how much a pick (sign 1) or its removal (-1) moves the candidates and the points.

        `prior_column` is the pick's prior covariance, as (block, 1, candidate).
        """
        explained = (self.stack[:, :, index] * self.signs[None])[:, None] @ self.stack
        variance, *rest = (part[:, index, None] for part in (self.variance, self.noise, self.prior))
        scale = jnp.sqrt(self._inverse(sign * variance, *rest))
        points = None if self.cross is None else self.cross[:, index] * scale
        return (prior_column - explained)[:, 0] * scale, points

    def after(self, step: Array, points: Array | None, sign: Array = 1.0) -> "KernelCovariance":
        """Apart from `step`, so that when compiled alone it can write in place."""
        return self._replace(
            variance=jnp.maximum(self.variance - sign * step**2, 0),
            stack=self.stack.at[:, self.count].set(step),
            signs=self.signs.at[self.count].set(sign),
            count=self.count + 1,
            cross=None
            if points is None
            else self.cross - step[..., None] * (sign * points)[:, None],
        )

    @staticmethod
    def _inverse(variance: Array, noise: Array, prior: Array) -> Array:
        """One over a label's variance, or 0 if the label is known already."""
        floor = max(RESOLUTION, 10 * float(jnp.finfo(prior.dtype).eps)) * prior
        return jnp.where(variance + noise > floor, 1 / jnp.maximum(variance + noise, floor), 0)


def assembled(
    build: Callable[[PyTree, Array], KernelCovariance],
    x: PyTree,
    error: Array,
    blocks: int,
    rows: int,
) -> KernelCovariance:
    """The field `build(x, error)` of a whole pool, or a refusal if memory cannot hold it.

    Each candidate has `rows` numbers in each block. The field is filled in place, a piece at a
    time. Building it at once would take up to four times its size, and more if the kernel has
    large intermediate steps.
    """
    size = len(error)
    numbers = (rows + _WORKING_ROWS) * size + _WORKING_PIECES * rows * min(size, _PIECE)
    compiling = _BYTES_TO_COMPILE if size > _PIECE else 0
    check_memory(
        8 * blocks * numbers + compiling + sum(leaf.nbytes for leaf in jax.tree.leaves(x)),
        "Select in smaller batches or from fewer rows.",
        copies=1,
    )
    if size <= _PIECE:
        return build(x, error)

    def piece(start: int) -> KernelCovariance:
        return build(*jax.tree.map(lambda leaf: leaf[start : start + _PIECE], (x, error)))

    field = _widened(piece(0), size)
    for start in range(_PIECE, size, _PIECE):
        start = min(start, size - _PIECE)  # the last piece overlaps, so that all have one shape
        # Without the wait, pieces would pile up faster than they are written.
        field = _written(jax.block_until_ready(field), piece(start), start)
    return field


@partial(jax.jit, static_argnums=1)
def _widened(first: KernelCovariance, size: int) -> KernelCovariance:
    """With room for `size` candidates."""

    def widen(name: str, axis: int) -> Array:
        array = getattr(first, name)
        return jnp.pad(array, [(0, (size - _PIECE) * (own == axis)) for own in range(array.ndim)])

    return _changed(first, widen)


@partial(jax.jit, donate_argnums=0)
def _written(field: KernelCovariance, piece: KernelCovariance, start: Array) -> KernelCovariance:
    def write(name: str, axis: int) -> Array:
        whole, part = getattr(field, name), getattr(piece, name)
        return jax.lax.dynamic_update_slice_in_dim(whole, part, start, axis)

    return _changed(field, write)


def _changed(field: KernelCovariance, change: Callable[[str, int], Array]) -> KernelCovariance:
    """With `change(name, axis)` for each array that has the candidates along an axis."""
    axes = {"prior": 1, "variance": 1, "noise": 1, "stack": 2}
    if field.cross is not None:
        axes["cross"] = 1
    return field._replace(**{name: change(name, axis) for name, axis in axes.items()})


def check_conditioning(blocks: int, rows: int) -> None:
    """Refuse at once if there is no room to factor a kernel matrix and keep one a block."""
    check_memory(
        8 * (blocks + _WORKING_MATRICES) * rows**2,
        f"A Gaussian process factors a matrix of {rows:,} rows, labelled or picked. Use fewer.",
        on_device=False,
        copies=1,
    )


def pivoted_whitening(covariance: np.ndarray) -> np.ndarray:
    """W with W'W a generalised inverse. It leaves out rows that the others determine."""
    from scipy.linalg import lapack, solve_triangular

    whiten, diagonal = np.zeros_like(covariance), np.diag(covariance)
    if not (diagonal > 0).any() and not (diagonal < 0).any():
        return whiten
    scale = np.sqrt(np.where(diagonal > 0, diagonal, 1))
    unit = covariance / scale / scale[:, None]
    factor, order, rank, _ = lapack.dpstrf(unit, RESOLUTION, lower=True)
    factor, order = np.tril(factor)[:, :rank], order - 1
    rest = unit[np.ix_(order[rank:], order[rank:])] - factor[rank:] @ factor[rank:].T
    if not np.allclose(unit, unit.T, atol=1e-6) or (abs(rest) > 1e7 * RESOLUTION).any():
        raise InputError(
            "The kernel is not symmetric and positive semi-definite on these rows. tinygp's Matérn "
            "kernels need distance=L2Distance() for that in more than one dimension."
        )
    whiten[:rank, order[:rank]] = solve_triangular(
        factor[:rank], np.diag(1 / scale[order[:rank]]), lower=True
    )
    return whiten
