"""Detect that a model no longer computes the function for which its parameters were estimated."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import jax
import numpy as np

from fisheral.arrays import bucket, precision
from fisheral.errors import InputError
from fisheral.models.model import Model
from fisheral.tables.columns import Columns
from fisheral.typing import Array, Float, PyTree


@dataclass(frozen=True)
class Witness:
    """A record of a model's outputs at some labelled rows, made when it was fitted.

    No computation depends on it, so all witnesses compare as equal and none makes `jit` retrace.

    Attributes:
        values: the parameters, in the precision that f runs in.
        rows: the labelled rows, or 4,096 evenly spaced ones, with repeats up to a power of two.
        outputs: f at those rows.
        identity: the model's identity at that time.
    """

    values: Float[np.ndarray, " parameter"] = field(compare=False)
    rows: PyTree = field(compare=False)
    outputs: Float[np.ndarray, "example output"] = field(compare=False)
    identity: Hashable = field(compare=False)

    @classmethod
    def of(
        cls,
        model: Model,
        values: Float[np.ndarray, " parameter"],
        table: Columns,
        outputs: Float[np.ndarray, "example output"],
    ) -> "Witness":
        """Keep a sample of the rows of `table` and of their `outputs`."""
        size = min(4096, bucket(table.size, 256))
        sample = np.linspace(0, table.size - 1, size).round().astype(int)
        return cls(values, table.take(sample, size), outputs[sample], model.identity)

    def check(self, model: Model) -> None:
        """Refuse a newly traced `model` whose outputs differ from the recorded ones.

        An unchanged program is not evaluated again, unless it calls into Python.
        """
        if model.identity == self.identity and not model.program.callbacks:
            return
        with precision(self.values.dtype):
            require_same(self.outputs, np.asarray(_outputs(model, self.values, self.rows)), "f")


def require_same(then: np.ndarray, now: np.ndarray, role: str) -> None:
    """Raise an `InputError` unless the outputs `then` and `now` agree up to rounding."""
    tolerance = np.finfo(now.dtype).eps ** 0.5
    spread = np.ptp(then) if np.isfinite(then).all() else 0
    if then.shape != now.shape or not np.allclose(now, then, tolerance, tolerance * spread, True):
        raise InputError(
            f"{role} has changed since it was fitted: an array, dict or object that it reads was "
            "modified, or it draws random numbers. Fit again, or give it its own copy."
        )


@jax.jit(static_argnums=0)
def _outputs(
    model: Model, values: Float[Array, " parameter"], rows: PyTree
) -> Float[jax.Array, "example output"]:
    return jax.vmap(lambda row: model.linearize(values, row)[0].ravel())(rows)
