"""Whitening by covariance matrices, which like a kernel's may be singular."""

import numpy as np

from fisheral.arrays import namespace
from fisheral.errors import InputError
from fisheral.linalg import lapack
from fisheral.typing import Array, Float

RESOLUTION = 1e-12
"""A variance below this share of the prior variance counts as rounding error."""


def resolution(dtype: np.dtype) -> float:
    """Return `RESOLUTION`, or more in a precision that cannot resolve it."""
    return max(RESOLUTION, 10 * float(np.finfo(dtype).eps))


def generalised_whitening(covariance: Float[Array, "block n n"]) -> Float[Array, "block _ n"]:
    """Compute W such that W'W is a generalised inverse of each matrix.

    In NumPy, W has only as many rows as the highest rank. In JAX it is square, with rows of zeros.
    """
    if (xp := namespace(covariance)) is np:
        whiten = np.array([pivoted_whitening(matrix) for matrix in covariance])
        return whiten[:, whiten.any(axis=(0, 2))]
    values, vectors = lapack.eigh(covariance)
    is_resolved = values > resolution(values.dtype) * values[:, -1:]
    return vectors.mT / xp.sqrt(xp.where(is_resolved, values, xp.inf))[..., None]


def pivoted_whitening(covariance: Float[np.ndarray, "n n"]) -> Float[np.ndarray, "n n"]:
    """Compute a square W such that W'W is a generalised inverse of `covariance`.

    A pivoted Cholesky decomposition leaves out the variables that the others determine, so the rows
    of W beyond the rank are zero.

    Raises:
        InputError: if the matrix is not symmetric and positive semi-definite.
    """
    from scipy.linalg import lapack, solve_triangular

    whiten, diagonal = np.zeros_like(covariance), np.diag(covariance)
    if not (diagonal > 0).any() and not (diagonal < 0).any():
        return whiten
    scale = np.sqrt(np.where(diagonal > 0, diagonal, 1))
    correlation = covariance / scale / scale[:, None]
    factor, order, rank, _ = lapack.dpstrf(correlation, RESOLUTION, lower=True)
    factor, order = np.tril(factor)[:, :rank], order - 1
    schur_complement = (
        correlation[np.ix_(order[rank:], order[rank:])] - factor[rank:] @ factor[rank:].T
    )
    if (
        not np.allclose(correlation, correlation.T, atol=1e-6)
        or (abs(schur_complement) > 1e7 * RESOLUTION).any()
    ):
        raise InputError(
            "The kernel is not symmetric and positive semi-definite on these rows. tinygp's Matérn "
            "kernels need distance=L2Distance() for that in more than one dimension."
        )
    whiten[:rank, order[:rank]] = solve_triangular(
        factor[:rank], np.diag(1 / scale[order[:rank]]), lower=True
    )
    return whiten


def explained(
    covariance: Float[Array, "... label label"], cross: Float[Array, "... label target"]
) -> Float[np.ndarray, "... label target"]:
    """Compute how much of each target's variance each label explains beyond the earlier labels.

    Args:
        covariance: the labels' covariance with their noise.
        cross: their covariance with the targets.

    Returns:
        C⁻¹·cross, with C the lower Cholesky factor of `covariance`. The square of an entry is the
        fall in that target's variance when that label arrives.
    """
    return np.linalg.solve(np.linalg.cholesky(covariance), cross)
