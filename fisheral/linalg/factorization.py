"""The information matrix in square-root form: QR updates, inversion, rank and estimability.

An information matrix M is held as an upper-triangular information root R with R'R = M, which the
code calls `root`. Forming M itself, as the normal equations do, would square the condition number.
A selection starts from the factor of the labelled data and updates it with each pick.

M is block diagonal, for example with one block for each posterior draw. `typing.py` has the axes.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fisheral.arrays import cond, identity_like, namespace
from fisheral.linalg import lapack, unrolled
from fisheral.linalg.unrolled import matmul
from fisheral.typing import (
    Array,
    Bool,
    Float,
    InformationRoot,
    Int,
    Rows,
    Scalar,
    Shaped,
    Square,
    TargetJacobian,
)


def rank_tolerance(dtype: DTypeLike) -> float:
    """Return the ratio of singular values below which a direction counts as rounding error.

    It applies once the columns are scaled to unit norm. In float64, NIST's Filip problem has a
    ratio of 2e-10 and is identified, while the overparameterised model a·b·x has 6e-17.
    """
    return 1e-13 if np.dtype(dtype) == np.float64 else 2e-6


def triangular(stack: Float[Array, "... height width"]) -> Float[Array, "... width width"]:
    """Return the square upper-triangular R with R'R = stack'stack, by QR decomposition."""
    xp = namespace(stack)
    *blocks, height, width = stack.shape
    if unrolled.suits(stack, width):
        return unrolled.triangular(stack)
    if height < width:
        filler = xp.zeros((*blocks, width - height, width), stack.dtype)
        stack = xp.concatenate([stack, filler], axis=-2)
    return xp.linalg.qr(stack, mode="r") if xp is np else lapack.qr_triangle(stack)


def compact(rows: Float[Array, "... height width"]) -> Float[Array, "... _ width"]:
    """Return rows with the same cross product, of which there are no more than columns."""
    return triangular(rows) if rows.shape[-2] > rows.shape[-1] else rows


def spanning(columns: Float[Array, "... dimension column"]) -> Square:
    """Return an orthonormal basis of the whole space whose first vectors span `columns`.

    This is the Q of a complete QR decomposition.
    """
    if unrolled.suits(columns, columns.shape[-2]):
        return unrolled.spanning(columns)
    return lapack.qr_basis(columns, "complete")


def weighted(rows: Rows, weights: Shaped[Array, " candidate"]) -> Rows:
    """Scale each candidate's rows so that its information is multiplied by its weight."""
    return rows * (weights.astype(rows.dtype) ** 0.5)[:, None, None, None]


def stacked(rows: Rows) -> Float[Array, "block candidate*row dimension"]:
    """Stack all candidates' rows into one matrix per block."""
    count, blocks, height, width = rows.shape
    return rows.swapaxes(0, 1).reshape(blocks, count * height, width)


def join(*roots: Float[Array, "... _ dimension"]) -> Square:
    """Return the information root of the sum of the information matrices with these roots."""
    return triangular(namespace(roots).concatenate(roots, axis=-2))


def qr_update(root: InformationRoot, rows: Rows) -> InformationRoot:
    """Return the factor of R'R + sum of G'G: the information once `rows` are labelled too."""
    updated = lapack.updated_root(root, stacked(rows))
    return join(root, stacked(rows)) if updated is None else updated


def invert(root: Square) -> Square:
    """Return the whitening matrix H = R⁻¹ of a nonsingular factor. The covariance is HH'."""
    if unrolled.suits(root, root.shape[-1]):
        return unrolled.invert(root)
    return lapack.invert_triangular(root)


def column_norms(
    matrix: Float[Array, "... row column"], otherwise: Array | float = 1.0
) -> Float[Array, "... column"]:
    """Return the Euclidean norm of each column, with `otherwise` in place of a norm of zero."""
    xp = namespace(matrix)
    # Dividing by the peak first keeps the squares of tiny and huge columns in range.
    peak = xp.abs(matrix).max(axis=-2)
    scaled = matrix / xp.where(peak > 0, peak, 1)[..., None, :]
    return xp.where(peak > 0, peak * xp.sqrt((scaled**2).sum(axis=-2)), otherwise)


def conditioning(root: Square, whiten: Square) -> Scalar:
    """Estimate by how much whitening with `whiten` = R⁻¹ amplifies rounding errors.

    This is the square root of the sum of the variance inflation factors, in the worst block.
    """
    xp = namespace(root)
    return xp.sqrt(((column_norms(root)[..., None] * whiten) ** 2).sum(axis=(-2, -1))).max()


def surely_full_rank(root: Square, whiten: Square, tolerance: float) -> Bool[Array, ""]:
    """Test without an SVD that no ratio of singular values can be below `tolerance`.

    The test is sufficient but not necessary, so a false result leaves the rank undecided.
    """
    return conditioning(root, whiten) * root.shape[-1] ** 0.5 * tolerance < 1


class Inverse(NamedTuple):
    """A generalised inverse of an information matrix that may be singular, and its null space.

    The rank is decided on columns scaled to unit norm, so the parameters' units do not affect it.

    Attributes:
        whiten: H such that HH' is the generalised inverse. Its zero columns come last.
        scale: the norms of the factor's columns.
        null_space: an orthonormal basis of the unidentified directions in the scaled coordinates,
            one in each row, filled up with zero rows to the shape of `whiten`.
    """

    whiten: Square
    scale: Float[Array, "... dimension"]
    null_space: Square

    @classmethod
    def of(cls, root: Square, tolerance: float) -> "Inverse":
        """Invert a triangular information root, with an SVD only if its rank is in doubt."""
        xp = namespace(root)
        scale = column_norms(root)
        nonzero_diagonal = (xp.abs(xp.diagonal(root, axis1=-2, axis2=-1)) > tolerance * scale).all()
        whiten = invert(xp.where(nonzero_diagonal, root, identity_like(root)))
        full_rank = nonzero_diagonal & surely_full_rank(root, whiten, tolerance)
        ordinary_inverse = cls(whiten, scale, xp.zeros_like(root))
        return cond(~full_rank, lambda _: cls.by_svd(root, tolerance), ordinary_inverse)

    @classmethod
    def by_svd(
        cls,
        matrix: Float[Array, "... _ dimension"],
        tolerance: float,
        fallback_scale: Array | float = 1.0,
    ) -> "Inverse":
        """Invert a factor that need not be triangular, by its singular value decomposition.

        `fallback_scale` stands in for the norm of a column that is zero.
        """
        xp = namespace(matrix)
        scale = column_norms(matrix, fallback_scale)
        _, values, directions = lapack.svd(matrix / scale[..., None, :], full=False)
        identified = values > tolerance * values[..., :1]
        inverse = identified / xp.where(identified, values, 1)
        whiten = (directions * inverse[..., None]).mT / scale[..., None]
        return cls(whiten, scale, directions * ~identified[..., None])

    @property
    def rank(self) -> Int[Array, "..."]:
        """The rank of each block."""
        return (self.null_space == 0).all(axis=-1).sum(axis=-1)

    def not_estimable(
        self, targets: TargetJacobian, tolerance: float, jointly: bool = False
    ) -> Bool[Array, " target"]:
        """Find the targets that have a component in the null space, and so are not estimable.

        Args:
            targets: the targets' gradients L.
            tolerance: see `rank_tolerance`.
            jointly: whether to measure each column against the largest and not against itself. This
                suits the factor of a sum over predictions, some of whose columns are only rounding
                error.

        Returns:
            A boolean for each target, which is true if it is not estimable in some block.
        """
        xp, scaled = namespace(self, targets), targets / self.scale[..., None]
        norms = column_norms(scaled, 0.0 if jointly else 1.0)
        if jointly:
            norms = xp.maximum(norms.max(axis=-1, keepdims=True), xp.finfo(norms.dtype).tiny)
        null_share = (matmul(self.null_space, scaled / norms[..., None, :]) ** 2).sum(axis=-2)
        return (
            null_share > (max(1e-16, (100 * tolerance) ** 2) if jointly else 10 * tolerance)
        ).any(axis=0)

    def involved(self, tolerance: float) -> Bool[Array, " dimension"]:
        """Return a boolean for each parameter: whether an unidentified direction involves it."""
        return ((self.null_space**2).sum(axis=-2) > 10 * tolerance).any(axis=0)

    def variances(
        self, targets: TargetJacobian, tolerance: float, jointly: bool = False
    ) -> Float[Array, " target"]:
        """Return the diagonal of L'HH'L summed over blocks, with infinity where not estimable."""
        if_estimable = (matmul(self.whiten.mT, targets) ** 2).sum(axis=(0, 1))
        return namespace(if_estimable).where(
            self.not_estimable(targets, tolerance, jointly), np.inf, if_estimable
        )


class NullSpaceRegularization(NamedTuple):
    """A nonsingular starting point for selection when the information so far is singular.

    The gains need a covariance, so a little of the pool's own information is added on the null
    space. That choice does not depend on the parameters' units, and exchange later shrinks it.

    Attributes:
        known: the factor of the information so far, plus unit information on the directions that no
            candidate measures either. No candidate's gain depends on that addition.
        regularization: a factor of one average candidate's information, restricted to the
            directions that the labels leave unidentified.
        attainable: the inverse for the labels and the pool together, which tells what any batch
            could make estimable.
    """

    known: InformationRoot
    regularization: InformationRoot
    attainable: Inverse

    @classmethod
    def of(
        cls, root: InformationRoot, average: InformationRoot, tolerance: float
    ) -> "NullSpaceRegularization":
        """Build it from the labels' factor and the factor of the pool's mean information."""
        xp = namespace(root, average)
        attainable = Inverse.by_svd(join(root, average), tolerance)
        labelled = Inverse.by_svd(root, tolerance, attainable.scale)
        average_on_null_space = average @ (labelled.null_space / labelled.scale[..., None, :]).mT
        basis = lapack.svd(average_on_null_space)[0]
        missing_rank = attainable.rank - labelled.rank
        keep = xp.arange(root.shape[-1])[None] < missing_rank[:, None]
        known = join(root, attainable.null_space * attainable.scale[..., None, :])
        return cls(known, (basis.mT @ average) * keep[..., None], attainable)

    def root(self, share: float = 1.0) -> InformationRoot:
        """Return the factor of the known information plus `share` times the regularization."""
        return join(self.known, share**0.5 * self.regularization)
