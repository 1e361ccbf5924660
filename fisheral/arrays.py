"""Array helpers that let one function run in NumPy on the host and in JAX under a trace.

The checked calls run the small dense steps of a selection in NumPy, in float64 and with nothing to
compile. The pure core runs the same functions inside `jit`. Such a function asks `namespace` for
its array library, and uses `cond` and `while_loop` for control flow.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from fisheral.compat import custom_vmap
from fisheral.typing import Array, Bool, Flag, Index, PyTree, Scalar, Shaped, Square

Tree = TypeVar("Tree")

STATIC = {"static": True}
"""The metadata that marks a dataclass field as static: it holds a setting and not arrays."""


def pytree(cls: type[Tree]) -> type[Tree]:
    """Register a dataclass as a JAX pytree whose children are the fields not marked `STATIC`.

    This replaces JAX's `register_dataclass`, which treats two classes with like fields as equal, so
    that `jit` occasionally runs the program compiled for one class on the other.
    """
    all_fields = fields(cls)  # type: ignore[arg-type]
    static = [field.name for field in all_fields if field.metadata == STATIC]
    arrays = [field.name for field in all_fields if field.name not in static]

    def flatten(node: Tree) -> tuple[list[PyTree], tuple[object, ...]]:
        return [getattr(node, n) for n in arrays], tuple(getattr(node, n) for n in static)

    def unflatten(static_values: tuple[object, ...], children: list[PyTree]) -> Tree:
        return cls(**dict(zip(arrays + static, (*children, *static_values), strict=True)))

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
    return cls


def namespace(*trees: PyTree) -> ModuleType:
    """Return `jax.numpy` if any leaf of the arguments is a JAX array, and `numpy` otherwise."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def while_loop(
    should_continue: Callable[[Tree], Flag], step: Callable[[Tree], Tree], state: Tree
) -> Tree:
    """Apply `step` to the state for as long as `should_continue` holds, and return the result.

    This is `lax.while_loop` if the state holds a JAX array, and a Python loop otherwise.
    """
    if namespace(state) is jnp:
        return jax.lax.while_loop(should_continue, step, state)
    while should_continue(state):
        state = step(state)
    return state


def cond(condition: Flag, change: Callable[[Tree], Tree], state: Tree) -> Tree:
    """Return `change(state)` if `condition` holds, and `state` otherwise.

    Under `vmap`, a plain `lax.cond` always runs both branches. This version runs `change` only if
    at least one element of the mapped axis needs it.
    """
    if namespace(condition, state) is np:
        return change(state) if condition else state
    return jax.lax.cond(
        _any_under_vmap(condition),
        lambda: tree_where(condition, change(state), state),
        lambda: state,
    )


@custom_vmap
def _any_under_vmap(condition: Flag) -> Flag:
    """Return `condition`, or under `vmap` whether it holds anywhere along the mapped axis."""
    return condition


_any_under_vmap.def_vmap(lambda size, batched, condition: (_any_under_vmap(condition.any()), False))


def tree_where(condition: Flag, first: Tree, second: Tree) -> Tree:
    """Return the pytree `first` if the scalar `condition` holds, and `second` otherwise."""
    if namespace(condition) is np:
        return first if condition else second
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)


def identity_like(matrices: Square) -> Square:
    """Return identity matrices with the shape and dtype of a stack of square matrices."""
    xp = namespace(matrices)
    return xp.broadcast_to(xp.eye(matrices.shape[-1], dtype=matrices.dtype), matrices.shape)


def keep_rows(
    mask: Bool[Array, " row"], array: Shaped[Array, "row ..."], fill: float = 0
) -> Shaped[Array, "row ..."]:
    """Return `array` with `fill` wherever `mask`, which runs along the first axis, is false."""
    return namespace(mask, array).where(mask.reshape(-1, *(1,) * (array.ndim - 1)), array, fill)


def set_at(array: Array, index: Index, value: Scalar | Flag) -> Array:
    """Return a copy of `array` with `value` at `index`."""
    if namespace(array, index, value) is jnp:
        return jnp.asarray(array).at[index].set(value)
    array = array.copy()
    array[index] = value
    return array


def bucket(size: int, least: int) -> int:
    """Round `size` up to a power of two, and to at least `least`.

    Arrays are padded to this length so that nearby sizes share compiled code.
    """
    return max(least, 2 ** (size - 1).bit_length())


def parts(array: Shaped[Array, "_ ..."], size: int) -> list[Shaped[np.ndarray, "_ ..."]]:
    """Split `array` into consecutive pieces of `size` rows, of which the last may be shorter."""
    return [np.asarray(array[start : start + size]) for start in range(0, len(array), size)]


def pad(array: Shaped[Array, "_ ..."], size: int) -> Shaped[np.ndarray, "_ ..."]:
    """Extend `array` to `size` rows by repeating the last, so that the padding is valid data."""
    missing = size - len(array)
    return (
        np.concatenate([array, np.repeat(array[-1:], missing, axis=0)])
        if missing
        else np.asarray(array)
    )


@contextmanager
def precision(dtype: DTypeLike = np.float64) -> Iterator[None]:
    """Compute in `dtype` without touching JAX's global settings. Enter it outside `jit`."""
    with jax.enable_x64(np.dtype(dtype) == np.float64), jax.default_matmul_precision("highest"):
        yield
