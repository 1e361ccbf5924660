"""What tells one compiled program from another, so that equal ones are compiled once."""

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
    """The digest of some traced functions, constants included.

    Attributes:
        callbacks: the Python functions that they call while running, which no digest can see.
    """

    digest: bytes
    callbacks: tuple[Hashable, ...]
    convolves: bool
    plainly_indexes: bool

    @classmethod
    def of(cls, *traced: Any) -> "Program":
        text = "".join(one.lower().as_text() for one in traced)
        digest = hashlib.blake2b(text.encode())
        if "jax.const" in text:  # newer versions of JAX leave arrays out of the text
            for array in _constants([one.jaxpr for one in traced]):
                is_key = jnp.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key)
                digest.update(np.asarray(jax.random.key_data(array) if is_key else array).tobytes())
        # Solvers index their own buffers out of range on purpose, so a loop hides the answer.
        indexes = ("gather" in text or "dynamic_slice" in text) and "while" not in text
        programs = [one.jaxpr.jaxpr for one in traced] if "callback" in text else []
        callbacks = tuple(found for one in programs for found in _callbacks(one))
        return cls(digest.digest(), callbacks, "convolution" in text, indexes)


def _callbacks(program: Jaxpr) -> Iterator[Hashable]:
    """Those of Equinox, and so of Diffrax, only raise errors, and are new at every trace."""
    for step in program.eqns:
        function = called_back(step)
        if function is not None and not str(getattr(function, "__module__", "")).startswith(
            "equinox."
        ):
            yield function if isinstance(function, MethodType) else Same(function)
    for inner in subjaxprs(program):
        yield from _callbacks(inner)


def _constants(node: Any) -> Iterator[Any]:
    """Of a jaxpr, and of all that are nested in it."""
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
    """Equal for the same object, whether or not that can be hashed."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.item is other.item
