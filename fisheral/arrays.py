"""One body of algebra for two places: NumPy on the host, JAX under a trace.

The host runs the small dense steps in float64 with nothing to compile. The core runs the same
functions inside `jit`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.compat import custom_vmap

Array: TypeAlias = Any
"""A NumPy array, a JAX array or a tracer."""

PyTree: TypeAlias = Any
State = TypeVar("State")
Node = TypeVar("Node")

STATIC = {"static": True}
"""The metadata of a dataclass field that is no array."""


def pytree(cls: type[Node]) -> type[Node]:
    """Register a dataclass with JAX. Fields marked `STATIC` are no leaves.

    JAX's `register_dataclass` takes two classes with like fields for equal, so now and then `jit`
    runs the program of one for the other.
    """
    own = fields(cls)  # type: ignore[arg-type]
    static = [field.name for field in own if field.metadata == STATIC]
    arrays = [field.name for field in own if field.name not in static]

    def flatten(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(node, n) for n in arrays], tuple(getattr(node, n) for n in static)

    def unflatten(fixed: tuple[Any, ...], children: Any) -> Node:
        return cls(**dict(zip(arrays + static, (*children, *fixed), strict=True)))

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
    return cls


def namespace(*trees: PyTree) -> Any:
    """`jax.numpy` if any leaf is a JAX array, else `numpy`."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def while_loop(
    going: Callable[[State], Array], step: Callable[[State], State], state: State
) -> State:
    """`lax.while_loop`, or a Python loop for a state on the host."""
    if namespace(state) is jnp:
        return jax.lax.while_loop(going, step, state)
    while going(state):
        state = step(state)
    return state


def cond(condition: Array, change: Callable[[State], State], state: State) -> State:
    """Apply `change` if `condition` holds.

    Under `vmap`, a plain `lax.cond` always runs both branches. This runs only if a lane needs it.
    """
    if namespace(condition, state) is np:
        return change(state) if condition else state
    return jax.lax.cond(
        _in_any_lane(condition), lambda: tree_where(condition, change(state), state), lambda: state
    )


@custom_vmap
def _in_any_lane(condition: Array) -> Array:
    return condition


_in_any_lane.def_vmap(lambda size, batched, condition: (_in_any_lane(condition.any()), False))


def tree_where(condition: Array, first: State, second: State) -> State:
    """`first` if `condition` holds, else `second`, for whole pytrees."""
    if namespace(condition) is np:
        return first if condition else second
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)


def identity_like(matrices: Array) -> Array:
    """Identity matrices that match a stack of square ones."""
    xp = namespace(matrices)
    return xp.broadcast_to(xp.eye(matrices.shape[-1], dtype=matrices.dtype), matrices.shape)


def keep_rows(mask: Array, array: Array, fill: float = 0) -> Array:
    """`array` with `fill` in the rows that `mask` leaves out."""
    return namespace(mask, array).where(mask.reshape(-1, *(1,) * (array.ndim - 1)), array, fill)


def bucket(size: int, least: int) -> int:
    """The power of two to pad `size` to, so that nearby sizes share compiled code."""
    return max(least, 2 ** (size - 1).bit_length())


def parts(array: Array, size: int) -> list[Array]:
    """`array` in pieces of `size` rows; the last may be shorter."""
    return [array[start : start + size] for start in range(0, len(array), size)]


def pad(array: Array, size: int) -> Array:
    """Repeat the last row up to `size` rows, so that padding is as valid as the data."""
    missing = size - len(array)
    return np.concatenate([array, np.repeat(array[-1:], missing, axis=0)]) if missing else array


@contextmanager
def precision(dtype: Any = np.float64) -> Iterator[None]:
    """Compute in `dtype` without touching JAX's global settings. Enter it outside `jit`."""
    with jax.enable_x64(np.dtype(dtype) == np.float64), jax.default_matmul_precision("highest"):
        yield
