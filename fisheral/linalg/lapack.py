"""Decompositions of stacks of matrices, in NumPy or JAX.

On a CPU, jaxlib 0.10 spreads a stack over XLA's thread pool and waits inside that pool, so it
deadlocks once there are as many concurrent calls as cores. Under `vmap` every call is a stack. The
wrappers here therefore hand a CPU one matrix at a time.

JAX cannot differentiate those wrappers, so the three that a criterion's value needs have their
derivatives written out, as matrix products.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import identity_like, namespace
from fisheral.compat import custom_vmap
from fisheral.runtime.tuning import tuning
from fisheral.typing import Array, Float, InformationRoot, Square

Matrix = Float[Array, "... m n"]
Values = Float[Array, "... k"]
Result = TypeVar("Result")

_WIDE = 128
"""From this many dimensions on, a decomposition costs more than the Python around it."""


def qr_basis(matrix: Matrix, mode: str) -> Float[Array, "... m _"]:
    """Return the Q of each matrix's QR decomposition, with `mode` as in `numpy.linalg.qr`."""
    return _each(lambda one: namespace(one).linalg.qr(one, mode=mode)[0], matrix)


@jax.custom_jvp
def qr_triangle(matrix: Matrix) -> Square:
    """Return the R of each tall matrix's QR in JAX. It is differentiable if R is regular."""
    return _each(lambda one: jnp.linalg.qr(one, mode="r"), matrix)


@qr_triangle.defjvp
def _(primals: tuple[Matrix], tangents: tuple[Matrix]) -> tuple[Square, Square]:
    root = qr_triangle(primals[0])
    whiten = _invert_triangular(root)
    change = (primals[0] @ whiten).mT @ (tangents[0] @ whiten)
    return root, _lower_half(change + change.mT).mT @ root


def updated_root(
    root: InformationRoot, rows: Float[Array, "block row dimension"]
) -> InformationRoot | None:
    """Update an information root with new rows, at a cost quadratic in the dimension per row.

    Returns:
        The new factor from LAPACK's triangular-pentagonal QR, or `None` if the caller must factor
        anew. The update needs NumPy arrays, some rows, and a wide nonsingular float64 triangle.
    """
    if namespace(root, rows) is not np or not _is_wide_triangle(root) or not rows.shape[1]:
        return None
    from scipy.linalg.lapack import dtpqrt

    return np.stack([dtpqrt(0, 32, *pair)[0] for pair in zip(root, rows, strict=True)])


def svd(
    matrix: Matrix, full: bool = True
) -> tuple[Float[Array, "... m _"], Values, Float[Array, "... _ n"]]:
    """Return U, the singular values and V' of each matrix. U and V are square if `full`."""
    try:
        return _each(lambda one: namespace(one).linalg.svd(one, full_matrices=full), matrix)
    except np.linalg.LinAlgError:  # the fast method can fail where many values are near zero
        from scipy import linalg

        flat = matrix.reshape(-1, *matrix.shape[-2:])
        factors = zip(*(linalg.svd(one, full, lapack_driver="gesvd") for one in flat), strict=True)
        u, values, v = (np.reshape(part, matrix.shape[:-2] + part[0].shape) for part in factors)
        return u, values, v


def eigh(matrix: Square) -> tuple[Values, Square]:
    """Return the ascending eigenvalues and the eigenvectors of each symmetric matrix."""
    return _each(lambda one: namespace(one).linalg.eigh(one), matrix)


def invert_triangular(root: Square) -> Square:
    """Return the inverse of each nonsingular upper-triangular matrix."""
    if namespace(root) is jnp:
        return _invert_triangular(root)
    if not _is_wide_triangle(root):
        return np.linalg.inv(root)
    from scipy.linalg.lapack import dtrtri

    return np.stack([dtrtri(one.T, lower=True)[0].T for one in root])


@jax.custom_jvp
def _invert_triangular(root: Square) -> Square:
    return _each(
        lambda one: jax.lax.linalg.triangular_solve(one, identity_like(one), left_side=True), root
    )


@_invert_triangular.defjvp
def _(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Square, Square]:
    inverse = _invert_triangular(primals[0])
    return inverse, -inverse @ tangents[0] @ inverse


def cholesky(matrix: Square) -> Square:
    """Return the lower Cholesky factor of each positive definite matrix."""
    return _each(lambda one: namespace(one).linalg.cholesky(one), matrix)


def inverse_cholesky(matrix: Square) -> Square:
    """Return the inverse of `cholesky`, as `whitening` does, but in NumPy for a NumPy array."""
    if matrix.shape[-1] == 1:
        return matrix**-0.5
    return whitening(matrix) if namespace(matrix) is jnp else np.linalg.inv(cholesky(matrix))


@jax.custom_jvp
def whitening(covariance: Square) -> Square:
    """Return C⁻¹, where C is the lower Cholesky factor of `covariance`. It is differentiable."""
    return invert_triangular(cholesky(covariance).mT).mT


@whitening.defjvp
def _(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Square, Square]:
    whiten = whitening(primals[0])
    return whiten, -_lower_half(whiten @ tangents[0] @ whiten.mT) @ whiten


def _lower_half(symmetric: Square) -> Square:
    """Return the lower-triangular T for which T + T' is `symmetric`."""
    return jnp.tril(symmetric) - symmetric * identity_like(symmetric) / 2


def _is_wide_triangle(root: Square) -> bool:
    """Return whether `root` is a large nonsingular float64 upper triangle in every block."""
    wide = root.ndim == 3 and root.shape[1] == root.shape[2] >= _WIDE and root.dtype == np.float64
    return bool(wide and np.diagonal(root, axis1=1, axis2=2).all() and not np.tril(root, -1).any())


def _each(decompose: Callable[[Matrix], Result], matrix: Matrix) -> Result:
    """Apply `decompose` to a stack of matrices, one at a time if JAX runs it on a CPU."""
    if namespace(matrix) is not jnp or tuning().stacks_decompositions:
        return decompose(matrix)

    @custom_vmap
    def one_at_a_time(flat: Matrix) -> Result:
        if len(flat) == 1:
            return jax.tree.map(lambda part: part[None], decompose(flat[0]))
        return jax.lax.map(decompose, flat)

    def stacked(matrices: Matrix) -> Result:
        parts = one_at_a_time(matrices.reshape(-1, *matrices.shape[-2:]))
        return jax.tree.map(lambda part: part.reshape(*matrices.shape[:-2], *part.shape[1:]), parts)

    @one_at_a_time.def_vmap
    def under_vmap(size: int, batched: object, matrices: Matrix) -> tuple[Result, object]:
        parts = stacked(matrices)
        return parts, jax.tree.map(lambda _: True, parts)

    return stacked(matrix)
