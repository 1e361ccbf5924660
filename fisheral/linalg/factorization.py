"""Information held as a root R, with R'R the information, never as normal equations.

A root has the axes (block, dimension, dimension). Rows have (candidate, block, row, dimension).
Targets are the columns of L, with the axes (block, dimension, target).
"""

from typing import Any, NamedTuple

import numpy as np

from fisheral.arrays import Array, cond, identity_like, namespace
from fisheral.linalg import lapack, unrolled
from fisheral.linalg.unrolled import matmul


def rank_tolerance(dtype: Any) -> float:
    """The singular-value ratio, on unit-norm columns, below which a direction is rounding.

    In float64, NIST's Filip has 2e-10 and is identified, while a·b·x has 6e-17.
    """
    return 1e-13 if np.dtype(dtype) == np.float64 else 2e-6


def triangular(stack: Array) -> Array:
    """The square upper-triangular root of stack'stack."""
    xp = namespace(stack)
    *blocks, height, width = stack.shape
    if unrolled.suits(stack, width):
        return unrolled.triangular(stack)
    if height < width:
        filler = xp.zeros((*blocks, width - height, width), stack.dtype)
        stack = xp.concatenate([stack, filler], axis=-2)
    return lapack.qr(stack, "r")


def spanning(columns: Array) -> Array:
    """An orthonormal basis of the whole space whose first vectors span `columns`."""
    if unrolled.suits(columns, columns.shape[-2]):
        return unrolled.spanning(columns)
    return lapack.qr(columns, "complete")[0]


def stacked(rows: Array) -> Array:
    """Every candidate's rows as one matrix per block."""
    count, blocks, height, width = rows.shape
    return rows.swapaxes(0, 1).reshape(blocks, count * height, width)


def join(*roots: Array) -> Array:
    """The root of the summed information."""
    return triangular(namespace(roots).concatenate(roots, axis=-2))


def qr_update(root: Array, rows: Array) -> Array:
    """The root once these candidates are labelled too."""
    updated = lapack.updated_root(root, stacked(rows))
    return join(root, stacked(rows)) if updated is None else updated


def invert(root: Array) -> Array:
    """H = R⁻¹, so that the covariance is HH'."""
    if unrolled.suits(root, root.shape[-1]):
        return unrolled.invert(root)
    return lapack.invert_triangular(root)


def is_identity(root: np.ndarray) -> bool:
    ones = np.diagonal(root, axis1=1, axis2=2) == 1
    return bool(ones.all() and np.count_nonzero(root) == ones.size)


def column_norms(matrix: Array, otherwise: Array = 1.0) -> Array:
    """Each column's norm, or `otherwise` for a zero column."""
    xp = namespace(matrix)
    # Dividing by the peak first keeps the squares of tiny and huge columns in range.
    peak = xp.abs(matrix).max(axis=-2)
    unit = matrix / xp.where(peak > 0, peak, 1)[..., None, :]
    return xp.where(peak > 0, peak * xp.sqrt((unit**2).sum(axis=-2)), otherwise)


def conditioning(root: Array, whiten: Array) -> Array:
    """How much whitening amplifies rounding: the root of the summed variance inflation factors."""
    xp = namespace(root)
    return xp.sqrt(((column_norms(root)[..., None] * whiten) ** 2).sum(axis=(-2, -1))).max()


def surely_full_rank(root: Array, whiten: Array, tolerance: float) -> Array:
    """Whether no singular value can be under the tolerance, judged without an SVD."""
    return conditioning(root, whiten) * root.shape[-1] ** 0.5 * tolerance < 1


class Inverse(NamedTuple):
    """A root's pseudo-inverse. Rank is decided on unit-norm columns, so units do not matter."""

    whiten: Array  # H, with HH' a pseudo-inverse of the information; zero columns come last
    scale: Array  # the columns' norms
    null_space: (
        Array  # the unidentified directions as rows, on that scale, with zero rows for the rest
    )

    @classmethod
    def of(cls, root: Array, tolerance: float) -> "Inverse":
        """For a triangular root. This takes an SVD only if the rank is in doubt."""
        xp = namespace(root)
        scale = column_norms(root)
        regular = (xp.abs(xp.diagonal(root, axis1=-2, axis2=-1)) > tolerance * scale).all()
        whiten = invert(xp.where(regular, root, identity_like(root)))
        clear = regular & surely_full_rank(root, whiten, tolerance)
        plain = cls(whiten, scale, xp.zeros_like(root))
        return cond(~clear, lambda _: cls.by_svd(root, tolerance), plain)

    @classmethod
    def by_svd(cls, matrix: Array, tolerance: float, fallback_scale: Array = 1.0) -> "Inverse":
        """For any matrix. `fallback_scale` stands in for the norm of a zero column."""
        xp = namespace(matrix)
        scale = column_norms(matrix, fallback_scale)
        _, values, directions = lapack.svd(matrix / scale[..., None, :], full=False)
        identified = values > tolerance * values[..., :1]
        inverse = identified / xp.where(identified, values, 1)
        whiten = (directions * inverse[..., None]).mT / scale[..., None]
        return cls(whiten, scale, directions * ~identified[..., None])

    @property
    def rank(self) -> Array:
        return (self.null_space == 0).all(axis=-1).sum(axis=-1)

    def not_estimable(self, targets: Array, tolerance: float, jointly: bool = False) -> Array:
        """Which targets depend on an unidentified direction.

        The root of a sum over predictions is judged `jointly`: some of its columns are rounding.
        """
        xp, scaled = namespace(self, targets), targets / self.scale[..., None]
        norms = column_norms(scaled, 0.0 if jointly else 1.0)
        if jointly:
            norms = xp.maximum(norms.max(axis=-1, keepdims=True), xp.finfo(norms.dtype).tiny)
        leak = (matmul(self.null_space, scaled / norms[..., None, :]) ** 2).sum(axis=-2)
        return (leak > (max(1e-16, (100 * tolerance) ** 2) if jointly else 10 * tolerance)).any(
            axis=0
        )

    def involved(self, tolerance: float) -> Array:
        """Which coordinates take part in an unidentified direction."""
        return ((self.null_space**2).sum(axis=-2) > 10 * tolerance).any(axis=0)

    def variances(self, targets: Array, tolerance: float, jointly: bool = False) -> Array:
        """Each target's variance, summed over blocks; infinite if it is not determined."""
        known = (matmul(self.whiten.mT, targets) ** 2).sum(axis=(0, 1))
        return namespace(known).where(
            self.not_estimable(targets, tolerance, jointly), np.inf, known
        )


class NullSpaceRegularization(NamedTuple):
    """Where selection starts when the labels leave directions unidentified.

    `regularization` is one average candidate's information on those directions alone. `known` adds
    unit information where the pool is blind too, which no candidate's gain can notice.
    """

    known: Array
    regularization: Array
    reach: Inverse

    @classmethod
    def of(cls, root: Array, average: Array, tolerance: float) -> "NullSpaceRegularization":
        xp = namespace(root, average)
        reach = Inverse.by_svd(join(root, average), tolerance)
        labelled = Inverse.by_svd(root, tolerance, reach.scale)
        seen_null_space = average @ (labelled.null_space / labelled.scale[..., None, :]).mT
        basis = lapack.svd(seen_null_space)[0]
        missing = reach.rank - labelled.rank
        keep = xp.arange(root.shape[-1])[None] < missing[:, None]
        known = join(root, reach.null_space * reach.scale[..., None, :])
        return cls(known, (basis.mT @ average) * keep[..., None], reach)

    def root(self, share: float = 1.0) -> Array:
        """The known information plus a share of the borrowed."""
        return join(self.known, share**0.5 * self.regularization)
