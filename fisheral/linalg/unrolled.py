"""Linear algebra in a few dimensions, unrolled into elementwise arithmetic that XLA can fuse.

Under `vmap`, a LAPACK call or a matrix product runs once for each element of the mapped axis, and
costs a microsecond or so whatever its size. That is more than a whole simulated round of a small
model should take, so such models use these versions, which make `simulate` 1.9 times as fast.
"""

from functools import reduce
from operator import add

import jax.numpy as jnp

from fisheral.arrays import identity_like, namespace
from fisheral.typing import Array, Float, Square

LARGEST = 4
"""The largest dimension that is unrolled."""


def suits(array: Array | tuple[Array, ...], dimension: int) -> bool:
    """Return whether to unroll: the arrays must be JAX's, and the dimension small."""
    return 0 < dimension <= LARGEST and namespace(array) is jnp


def matmul(
    left: Float[Array, "... m k"], right: Float[Array, "... k n"]
) -> Float[Array, "... m n"]:
    """Return `left @ right`, as a sum of outer products if the inner dimension is small."""
    if not suits((left, right), left.shape[-1]):
        return left @ right
    return reduce(add, (left[..., k, None] * right[..., None, k, :] for k in range(left.shape[-1])))


def triangular(stack: Float[Array, "... _ dimension"]) -> Square:
    """Return the R of a QR decomposition, by modified Gram-Schmidt.

    That method's R is as stable as the one from Householder reflections.
    """
    columns = [stack[..., j] for j in range(stack.shape[-1])]
    root = []
    for i in range(len(columns)):
        norm = jnp.sqrt(_dot(columns[i], columns[i]))
        unit = columns[i] / jnp.where(norm > 0, norm, 1)[..., None]
        row: list[Array] = [*[jnp.zeros_like(norm)] * i, norm]
        for j in range(i + 1, len(columns)):
            row.append(_dot(unit, columns[j]))
            columns[j] = columns[j] - row[-1][..., None] * unit
        root.append(jnp.stack(row, axis=-1))
    return jnp.stack(root, axis=-2)


def invert(root: Square) -> Square:
    """Return the inverse of an upper-triangular matrix, by back substitution."""
    identity = identity_like(root)
    rows: dict[int, Array] = {}
    for i in reversed(range(root.shape[-1])):
        rest = identity[..., i, :]
        for k, row in rows.items():
            rest = rest - root[..., i, k, None] * row
        rows[i] = rest / root[..., i, i, None]
    return jnp.stack([rows[i] for i in sorted(rows)], axis=-2)


def spanning(columns: Float[Array, "... dimension column"]) -> Square:
    """Return the square Q of a complete QR decomposition, by Householder reflections."""
    size = columns.shape[-2]
    identity = identity_like(jnp.zeros((*columns.shape[:-1], size), columns.dtype))
    basis = identity
    for j in range(columns.shape[-1]):
        below = jnp.where(identity[..., j:, :].any(axis=-2), matmul(basis.mT, columns)[..., j], 0)
        norm = jnp.sqrt(_dot(below, below))
        normal = below + jnp.where(below[..., j] < 0, -norm, norm)[..., None] * identity[..., j, :]
        half_squared_norm = _dot(normal, normal) / 2
        scaled = normal / jnp.where(half_squared_norm > 0, half_squared_norm, 1)[..., None]
        basis = basis - matmul(basis, normal[..., None]) * scaled[..., None, :]
    return basis


def _dot(left: Float[Array, "... k"], right: Float[Array, "... k"]) -> Float[Array, "..."]:
    if left.shape[-1] > 2 * LARGEST:
        return (left * right).sum(axis=-1)
    return reduce(add, (left[..., k] * right[..., k] for k in range(left.shape[-1])))
