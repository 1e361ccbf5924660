"""The inputs of the labelled and pending examples, which say where a model has been tested."""

from typing import NamedTuple

import jax
import numpy as np

from fisheral.arrays import keep_rows, namespace
from fisheral.observations.candidates import Candidates
from fisheral.observations.response import Errors
from fisheral.tables.columns import rows_of
from fisheral.typing import Array, Bool, Float, PyTree

MOST_PARAMETERS = 256
"""A model with more parameters than this, or more outputs, gets no allowance for its own error.

Each pick would take seconds, and a model of that size can imitate most smooth departures anyway.
"""

_MOST_INPUTS = 64
"""Of more numbers than this in one example, evenly spaced ones are kept."""


class Examples(NamedTuple):
    """Some examples, in a form that does not depend on their table's.

    Attributes:
        inputs: the numbers that the model reads, with text as its codes.
        errors: each example's quoted error, averaged over its outputs.
        mask: false for the examples that are padding, whose other entries are zero.
        weights: how much each counts as a member of the pool from which it was taken.
    """

    inputs: Float[Array, "example input"]
    errors: Float[Array, " example"]
    mask: Bool[Array, " example"]
    weights: Float[Array, " example"]

    @classmethod
    def of(
        cls, x: PyTree, reads: tuple[bool, ...], error: Errors | float, mask: Bool[Array, " _"]
    ) -> "Examples":
        """Build them from a pytree of arrays, of whose leaves the model `reads` some."""
        xp, size = namespace(x, mask), len(mask)
        leaves = [leaf for leaf, read in zip(jax.tree.leaves(x), reads, strict=True) if read]
        flat = [xp.real(leaf).reshape(size, -1) for leaf in leaves]
        stride = 1 + (sum(part.shape[1] for part in flat) - 1) // _MOST_INPUTS
        inputs = xp.concatenate([xp.zeros((size, 0)), *flat], axis=1)[:, :: max(stride, 1)]
        errors = xp.broadcast_to(xp.asarray(error, inputs.dtype), xp.shape(error) or (size,))
        errors = errors.reshape(size, -1).mean(axis=1)
        return cls(
            keep_rows(mask, inputs), keep_rows(mask, errors), mask, mask.astype(errors.dtype)
        )

    @classmethod
    def read(cls, candidates: Candidates, reads: tuple[bool, ...]) -> "Examples":
        """Build them from a checked table that this process holds."""
        size, leaves = candidates.size, zip(candidates.columns.leaves, reads, strict=True)
        x = [rows_of(leaf, slice(None), size) for leaf, read in leaves if read]
        return cls.of(x, (True,) * len(x), candidates.error, np.ones(size, bool))

    def after(self, earlier: "Examples | None") -> "Examples":
        """Append these examples to the `earlier` ones, if there are any."""
        if earlier is None:
            return self
        # A model that indexes a matrix may be given tables with more or fewer spare columns.
        width = min(self.inputs.shape[1], earlier.inputs.shape[1])
        both = (part._replace(inputs=part.inputs[:, :width]) for part in (earlier, self))
        return Examples._make(map(namespace(self, earlier).concatenate, zip(*both, strict=True)))
