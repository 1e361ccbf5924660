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

from fisheral.design.arrays import Array, identity_like, namespace
from fisheral.design.devices import on_cpu


def qr(matrix: Array, mode: str) -> Any:
    return _each(lambda one: namespace(one).linalg.qr(one, mode=mode), matrix)


def svd(matrix: Array, full: bool = True) -> Any:
    return _each(lambda one: namespace(one).linalg.svd(one, full_matrices=full), matrix)


def eigh(matrix: Array) -> Any:
    return _each(lambda one: namespace(one).linalg.eigh(one), matrix)


def invert_triangular(root: Array) -> Array:
    if namespace(root) is np:
        return np.linalg.inv(root)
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


def _each(decompose: Callable[[Array], Any], matrix: Array) -> Any:
    if namespace(matrix) is not jnp or not on_cpu():
        return decompose(matrix)

    @jax.custom_batching.custom_vmap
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
