"""Decompositions of stacks of matrices, in NumPy or JAX.

On a CPU, jaxlib 0.10 spreads a stack over XLA's thread pool and waits there, so as many
concurrent calls as there are cores deadlock. Under `vmap` every call is a stack, so here a CPU
gets one matrix at a time.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, cond, identity_like, namespace
from fisheral.compat import custom_vmap
from fisheral.runtime.devices import on_cpu

WIDE = 128
"""From this many dimensions on, a decomposition costs more than the Python around it."""


def qr(matrix: Array, mode: str) -> Any:
    return _each(lambda one: namespace(one).linalg.qr(one, mode=mode), matrix)


def updated_root(root: Array, rows: Array) -> Array | None:
    """The QR root of both in square time for each row, where LAPACK offers that."""
    if namespace(root, rows) is not np or not _is_wide_triangle(root) or not rows.shape[1]:
        return None
    from scipy.linalg.lapack import dtpqrt

    return np.stack([dtpqrt(0, 32, *pair)[0] for pair in zip(root, rows, strict=True)])


def left_singular(matrix: Array) -> tuple[Array, Array]:
    """A full basis of left singular vectors, and the values that are not zero by shape."""

    def by_svd(_: Any) -> tuple[Array, Array]:
        return tuple(svd(matrix)[:2])

    if not (32 if namespace(matrix) is np else WIDE) <= matrix.shape[-2] <= matrix.shape[-1]:
        return by_svd(None)
    # Several times faster, and as good unless the values lie far apart.
    squares, basis = eigh(matrix @ matrix.mT)
    apart = ~(
        squares[..., 0] > 1e10 * namespace(matrix).finfo(matrix.dtype).eps * squares[..., -1]
    ).all()
    return cond(apart, by_svd, (basis, abs(squares) ** 0.5))


def svd(matrix: Array, full: bool = True) -> Any:
    try:
        return _each(lambda one: namespace(one).linalg.svd(one, full_matrices=full), matrix)
    except np.linalg.LinAlgError:  # the fast method can fail where many values are near zero
        from scipy import linalg

        flat = matrix.reshape(-1, *matrix.shape[-2:])
        found = zip(*(linalg.svd(one, full, lapack_driver="gesvd") for one in flat), strict=True)
        return tuple(np.reshape(part, matrix.shape[:-2] + part[0].shape) for part in found)


def eigh(matrix: Array) -> Any:
    return _each(lambda one: namespace(one).linalg.eigh(one), matrix)


def invert_triangular(root: Array) -> Array:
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
    """The inverse of the lower Cholesky factor."""
    return invert_triangular(_each(jnp.linalg.cholesky, covariance).mT).mT


@whitening.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    whiten = whitening(primals[0])
    change = whiten @ tangents[0] @ whiten.mT
    return whiten, -(jnp.tril(change) - change * identity_like(change) / 2) @ whiten


def _is_wide_triangle(root: np.ndarray) -> bool:
    wide = root.ndim == 3 and root.shape[1] == root.shape[2] >= WIDE and root.dtype == np.float64
    return bool(wide and np.diagonal(root, axis1=1, axis2=2).all() and not np.tril(root, -1).any())


def _each(decompose: Callable[[Array], Any], matrix: Array) -> Any:
    if namespace(matrix) is not jnp or not on_cpu():
        return decompose(matrix)

    @custom_vmap
    def in_turn(flat: Array) -> Any:
        if len(flat) == 1:
            return jax.tree.map(lambda part: part[None], decompose(flat[0]))
        return jax.lax.map(decompose, flat)

    def stacked(matrices: Array) -> Any:
        parts = in_turn(matrices.reshape(-1, *matrices.shape[-2:]))
        return jax.tree.map(lambda part: part.reshape(*matrices.shape[:-2], *part.shape[1:]), parts)

    @in_turn.def_vmap
    def with_lanes(size: int, batched: Any, matrices: Array) -> Any:
        parts = stacked(matrices)
        return parts, jax.tree.map(lambda _: True, parts)

    return stacked(matrix)
