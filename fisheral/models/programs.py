"""Identify traced programs by their content, so that equal ones are compiled only once."""

import hashlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.compat import Jaxpr, Literal, called_back, subjaxprs


@dataclass(frozen=True)
class Program:
    """A fingerprint of some traced functions.

    Attributes:
        digest: a hash of their operations and constants.
        callbacks: the Python functions that they call while running, which the hash cannot cover.
        convolves: whether they contain a convolution.
        plainly_indexes: whether they index an array and have no loop.
    """

    digest: bytes
    callbacks: tuple[Hashable, ...]
    convolves: bool
    plainly_indexes: bool

    @classmethod
    def of(cls, *traced: Any) -> "Program":
        """Take the fingerprint of results of `jax.jit(...).trace`."""
        text = "".join(function.lower().as_text() for function in traced)
        digest = hashlib.blake2b(text.encode())
        if "jax.const" in text:  # newer versions of JAX leave arrays out of the text
            for array in _constants([function.jaxpr for function in traced]):
                is_key = jnp.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key)
                digest.update(np.asarray(jax.random.key_data(array) if is_key else array).tobytes())
        # Solvers index their own buffers out of range on purpose, so loops are not checked.
        indexes = ("gather" in text or "dynamic_slice" in text) and "while" not in text
        programs = [function.jaxpr.jaxpr for function in traced] if "callback" in text else []
        callbacks = tuple(callback for program in programs for callback in _callbacks(program))
        return cls(digest.digest(), callbacks, "convolution" in text, indexes)


def _callbacks(program: Jaxpr) -> Iterator[Hashable]:
    """Yield the Python callbacks in a program, except for those of Equinox.

    Equinox's callbacks, which Diffrax uses, only raise errors and are new objects at every trace.
    """
    for step in program.eqns:
        function = called_back(step)
        if function is not None and not str(getattr(function, "__module__", "")).startswith(
            "equinox."
        ):
            yield function if isinstance(function, MethodType) else Same(function)
    for inner in subjaxprs(program):
        yield from _callbacks(inner)


def _constants(node: Any) -> Iterator[Any]:
    """Yield the constants of a jaxpr and of every jaxpr that is nested in it."""
    if isinstance(node, list | tuple):
        for item in node:
            yield from _constants(item)
    elif isinstance(node, Literal):
        yield node.val
    elif hasattr(node, "eqns"):
        yield from getattr(node, "consts", ())
        yield from _constants([[*step.invars, *step.params.values()] for step in node.eqns])
        yield from _constants(node.outvars)


class Same:
    """A wrapper that compares and hashes by identity, so that any object can be a cache key."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.item is other.item
