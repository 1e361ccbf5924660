"""Identify traced programs by their content, so that equal ones are compiled only once."""

from collections.abc import Hashable
from dataclasses import dataclass
from types import MethodType

import jax

from fisheral.compat import jaxprs


@dataclass(frozen=True)
class Program:
    """A fingerprint of some traced functions.

    Attributes:
        digest: a hash of their operations and constants.
        callbacks: the Python functions that they call while running, which the hash cannot cover.
        convolves: whether they contain a convolution.
        plainly_indexes: whether they index an array and have no loop. Solvers index their own
            buffers out of range on purpose, so the indices in a loop cannot be checked.
    """

    digest: bytes
    callbacks: tuple[Hashable, ...]
    convolves: bool
    plainly_indexes: bool

    @classmethod
    def of(cls, *traced: jax.stages.Traced) -> "Program":
        """Take the fingerprint of results of `jax.jit(...).trace`."""
        equations = [step for function in traced for step in jaxprs.live_equations(function.jaxpr)]
        # Equinox's callbacks, which Diffrax uses, only raise errors and are new at every trace.
        callbacks = tuple(
            function if isinstance(function, MethodType) else Same(function)
            for function in jaxprs.callbacks(equations)
            if not str(getattr(function, "__module__", "")).startswith("equinox.")
        )
        return cls(
            jaxprs.digest(traced),
            callbacks,
            jaxprs.uses(equations, jaxprs.CONVOLUTIONS),
            jaxprs.uses(equations, jaxprs.INDEXING) and not jaxprs.uses(equations, jaxprs.LOOPS),
        )


class Same:
    """A wrapper that compares and hashes by identity, so that any object can be a cache key."""

    def __init__(self, item: object) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.item is other.item
