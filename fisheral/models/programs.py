"""Identify traced programs by their content, so that equal ones are compiled only once."""

from collections.abc import Hashable
from dataclasses import dataclass
from types import MethodType

import jax

from fisheral.compat import jaxprs


@dataclass(frozen=True)
class Program:
    """A fingerprint of some traced functions. The defaults stand for one that is not traced yet.

    Attributes:
        digest: a hash of their operations and constants.
        callbacks: the Python functions that they call while running, which the hash cannot cover.
        convolves: whether they contain a convolution.
        plainly_indexes: whether they index an array and have no loop. Solvers index their own
            buffers out of range on purpose, so the indices in a loop cannot be checked.
    """

    digest: bytes = b""
    callbacks: tuple[Hashable, ...] = ()
    convolves: bool = False
    plainly_indexes: bool = False

    @classmethod
    def of(cls, *traced: jax.stages.Traced) -> "Program":
        """Take the fingerprint of results of `jax.jit(...).trace`."""
        functions, convolves, plainly_indexes = jaxprs.survey(traced)
        # Equinox's callbacks, which Diffrax uses, only raise errors and are new at every trace.
        callbacks = tuple(
            function if isinstance(function, MethodType) else Same(function)
            for function in functions
            if not str(getattr(function, "__module__", "")).startswith("equinox.")
        )
        return cls(jaxprs.digest(traced), callbacks, convolves, plainly_indexes)


class Same:
    """A wrapper that compares and hashes by identity, so that any object can be a cache key."""

    def __init__(self, item: object) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.item is other.item
