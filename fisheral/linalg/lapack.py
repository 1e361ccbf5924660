"""Decompositions of stacks of matrices, in NumPy or JAX.

On a CPU, jaxlib 0.10 spreads a stack over XLA's thread pool and waits inside that pool, so it
deadlocks once there are as many concurrent calls as cores. Under `vmap` every call is a stack. The
wrappers here therefore hand a CPU one matrix at a time.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, cond, identity_like, namespace
from fisheral.compat import custom_vmap
from fisheral.runtime.tuning import tuning

WIDE = 128
"""From this many dimensions on, a decomposition costs more than the Python around it."""


def qr(matrix: Array, mode: str) -> Any:
    """Return the QR decomposition of each matrix, with `mode` as in `numpy.linalg.qr`."""
    return _each(lambda one: namespace(one).linalg.qr(one, mode=mode), matrix)


def updated_root(root: Array, rows: Array) -> Array | None:
    """Update an information factor with new rows, at a cost quadratic in the dimension per row.

    Args:
        root: the factor, as (block, dimension, dimension).
        rows: the stacked new rows, as (block, row, dimension).

    Returns:
        The new factor from LAPACK's triangular-pentagonal QR, or `None` if the caller must factor
        anew. The update needs NumPy arrays, some rows, and a wide nonsingular float64 triangle.
    """
    if namespace(root, rows) is not np or not _is_wide_triangle(root) or not rows.shape[1]:
        return None
    from scipy.linalg.lapack import dtpqrt

    return np.stack([dtpqrt(0, 32, *pair)[0] for pair in zip(root, rows, strict=True)])


def left_singular(matrix: Array) -> tuple[Array, Array]:
    """Return a complete basis of left singular vectors, and the singular values.

    For matrices of shape (..., m, n) these have the shapes (..., m, m) and (..., min(m, n)). The
    values match the basis's first columns, but may come in ascending or descending order.
    """

    def by_svd(_: Any) -> tuple[Array, Array]:
        return tuple(svd(matrix)[:2])

    if not (32 if namespace(matrix) is np else WIDE) <= matrix.shape[-2] <= matrix.shape[-1]:
        return by_svd(None)
    # The Gram matrix's eigenvectors are several times faster to find than an SVD, and as accurate
    # unless the singular values lie far apart.
    squares, basis = eigh(matrix @ matrix.mT)
    ill_conditioned = ~(
        squares[..., 0] > 1e10 * namespace(matrix).finfo(matrix.dtype).eps * squares[..., -1]
    ).all()
    return cond(ill_conditioned, by_svd, (basis, abs(squares) ** 0.5))


def svd(matrix: Array, full: bool = True) -> Any:
    """Return U, the singular values and V' of each matrix. U and V are square if `full`."""
    try:
        return _each(lambda one: namespace(one).linalg.svd(one, full_matrices=full), matrix)
    except np.linalg.LinAlgError:  # the fast method can fail where many values are near zero
        from scipy import linalg

        flat = matrix.reshape(-1, *matrix.shape[-2:])
        factors = zip(*(linalg.svd(one, full, lapack_driver="gesvd") for one in flat), strict=True)
        return tuple(np.reshape(part, matrix.shape[:-2] + part[0].shape) for part in factors)


def eigh(matrix: Array) -> Any:
    """Return the ascending eigenvalues and the eigenvectors of each symmetric matrix."""
    return _each(lambda one: namespace(one).linalg.eigh(one), matrix)


def invert_triangular(root: Array) -> Array:
    """Return the inverse of each nonsingular upper-triangular matrix."""
    if namespace(root) is np and not _is_wide_triangle(root):
        return np.linalg.inv(root)
    if namespace(root) is np:
        from scipy.linalg.lapack import dtrtri

        return np.stack([dtrtri(one.T, lower=True)[0].T for one in root])
    return _each(
        lambda one: jax.lax.linalg.triangular_solve(one, identity_like(one), left_side=True), root
    )


@jax.custom_jvp
def whitening(covariance: Array) -> Array:
    """Return C⁻¹, where C is the lower Cholesky factor of `covariance`. It is differentiable."""
    return invert_triangular(_each(jnp.linalg.cholesky, covariance).mT).mT


@whitening.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    whiten = whitening(primals[0])
    change = whiten @ tangents[0] @ whiten.mT
    return whiten, -(jnp.tril(change) - change * identity_like(change) / 2) @ whiten


def _is_wide_triangle(root: np.ndarray) -> bool:
    """Return whether `root` is a large nonsingular float64 upper triangle in every block."""
    wide = root.ndim == 3 and root.shape[1] == root.shape[2] >= WIDE and root.dtype == np.float64
    return bool(wide and np.diagonal(root, axis1=1, axis2=2).all() and not np.tril(root, -1).any())


def _each(decompose: Callable[[Array], Any], matrix: Array) -> Any:
    """Apply `decompose` to a stack of matrices, one at a time if JAX runs it on a CPU."""
    if namespace(matrix) is not jnp or tuning().stacks_decompositions:
        return decompose(matrix)

    @custom_vmap
    def one_at_a_time(flat: Array) -> Any:
        if len(flat) == 1:
            return jax.tree.map(lambda part: part[None], decompose(flat[0]))
        return jax.lax.map(decompose, flat)

    def stacked(matrices: Array) -> Any:
        parts = one_at_a_time(matrices.reshape(-1, *matrices.shape[-2:]))
        return jax.tree.map(lambda part: part.reshape(*matrices.shape[:-2], *part.shape[1:]), parts)

    @one_at_a_time.def_vmap
    def under_vmap(size: int, batched: Any, matrices: Array) -> Any:
        parts = stacked(matrices)
        return parts, jax.tree.map(lambda _: True, parts)

    return stacked(matrix)
