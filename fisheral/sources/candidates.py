"""A checked table joined to a source's response, evaluated in compiled chunks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.design.arrays import Array, PyTree, precision
from fisheral.design.pool import Pool, Rows
from fisheral.errors import InputError
from fisheral.sources.binding import DOUBLE, bind
from fisheral.sources.columns import Columns, first_row, numbers, rows_of
from fisheral.sources.model import Model
from fisheral.sources.parameters import Layout
from fisheral.sources.response import Measurement, Response

Part: TypeAlias = Literal["rows", "factors", "gradient", "mean", "noise"]

_CHUNK_NUMBERS = 2**18


@dataclass(frozen=True)
class Candidates:
    """Examples with their errors.

    Attributes:
        error_shape: the shape of one row's errors, or `None` if the likelihood takes none.
        plain: whether the factors are the mean's gradient.
    """

    response: Response
    columns: Columns
    dtype: np.dtype
    error_shape: tuple[int, ...] | None
    plain: bool
    error: np.ndarray = field(default_factory=lambda: np.zeros(()))

    @property
    def size(self) -> int:
        return self.columns.size

    def with_error(self, error: Any, x: Any) -> "Candidates":
        """With `error`: a number, an array, a column's name or a function of one row of x."""
        if error is None:
            return self
        table = Columns.of(x, self.columns.name)
        return replace(self, error=checked_errors(error, table, self.error_shape))

    def subset(self, positions: np.ndarray) -> "Candidates":
        """Only these rows."""
        leaves = tuple(leaf[positions] for leaf in self.columns.leaves)
        error = self.error[positions] if self.error.ndim else self.error
        return replace(self, columns=replace(self.columns, leaves=leaves), error=error)

    @cached_property
    def shapes(self) -> Measurement:
        """One candidate's measurement, as shapes and types."""
        with precision(self.dtype):
            return _shapes.eval_shape(self._response, *self.inputs(slice(0, 1), 1))

    def pool(self, part: Part, cache: bool = False) -> Pool:
        """One part of each measurement, as rows for the design layer."""
        blocks, height, width = getattr(self.shapes, "factors" if part == "rows" else part).shape[
            1:
        ]
        shape = blocks, min(height, width) if part == "rows" else height, width
        reader = Reader(part)
        return Pool(
            lambda which, size: self._evaluate(reader, which, size),
            self.size,
            shape,
            self.dtype,
            cache,
        )

    def collect(self, reader: Part | Callable[[Measurement], Array]) -> np.ndarray:
        """A part of every measurement, or a function of it that is a pytree."""
        reader = Reader(reader) if isinstance(reader, str) else reader
        numbers_read = sum(leaf[:1].size for leaf in self.columns.leaves if leaf.strides[0])
        size = chunk_size(self.size, max(numbers_read, math.prod(self.shapes.gradient.shape)))
        result, ahead = np.empty(0), self._launch(reader, slice(0, size), size)
        for start in range(0, self.size, size):
            current = ahead
            if (
                start + size < self.size
            ):  # the device works on the next chunk while this one is copied
                ahead = self._launch(reader, slice(start + size, start + 2 * size), size)
            part = np.asarray(self._checked(*current, slice(start, start + size), size))
            if not start:
                result = np.empty((self.size, *part.shape[1:]), part.dtype)
            result[start : start + size] = part[: self.size - start]
        return result

    def inputs(self, which: Rows, size: int) -> tuple[PyTree, np.ndarray]:
        """x and error for some rows, padded to `size`."""
        return self.columns.take(which, size), rows_of(self.error, which, size).astype(
            self.dtype, copy=False
        )

    @cached_property
    def _response(self) -> Response:
        with precision(self.dtype):
            return jax.device_put(cast(self.response, self.dtype))

    def _evaluate(self, reader: Callable[[Measurement], Array], which: Rows, size: int) -> Array:
        return self._checked(*self._launch(reader, which, size), which, size)

    def _launch(
        self, reader: Callable[[Measurement], Array], which: Rows, size: int
    ) -> tuple[Array, Array]:
        with precision(self.dtype):
            return _measure(self._response, reader, *self.inputs(which, size))

    def _checked(self, result: Array, checksum: Array, which: Rows, size: int) -> Array:
        if not math.isfinite(checksum):
            with precision(self.dtype):
                self._explain(result, which, size)
        return result

    def _explain(self, result: Array, which: Rows, size: int) -> None:
        """Name the first row that is not finite, unless only the checksum overflowed."""
        found = jax.tree.map(np.asarray, _shapes(self._response, *self.inputs(which, size)))
        positions = np.arange(self.size)[which]
        name = self.columns.name
        for faults, message in (
            (
                ~np.isfinite(found.mean),
                "The model's prediction is not finite at row {} of {}. Drop that row or change "
                "the model.",
            ),
            (
                ~np.isfinite(found.gradient),
                "The model's gradient is not finite at row {} of {}. " + GRADIENT_ADVICE,
            ),
            (~(found.noise > 0) & ~np.isfinite(np.asarray(result)).all(), ZERO_NOISE),
            (
                ~np.isfinite(np.asarray(result)),
                "The information overflows at row {} of {}. Rescale it, or use dtype=float64.",
            ),
        ):
            if faults.any():
                raise InputError(message.format(positions[first_row(faults)], name))


GRADIENT_ADVICE = (
    "A root, logarithm or division at zero does this, even in a branch that jnp.where does not "
    "take."
)
ZERO_NOISE = (
    "Row {} of {} has zero error and the scatter is zero, so its label would hold infinite "
    "information. Give it an error, or set a scatter."
)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Reader:
    part: Part

    def __call__(self, measurement: Measurement) -> Array:
        return getattr(measurement, self.part)


@jax.jit
def _measure(
    response: Response, reader: Callable[[Measurement], Array], x: PyTree, error: Array
) -> tuple[Array, Array]:
    measurement = response.over(x, error)
    result = reader(measurement)
    # A row that may be picked needs a prediction too; a score needs only the gradient.
    return result, result.sum() + (measurement.mean.sum() if reader == Reader("rows") else 0)


@jax.jit
def _shapes(response: Response, x: PyTree, error: Array) -> Measurement:
    return response.over(x, error)


def cast(tree: PyTree, dtype: np.dtype) -> PyTree:
    """With every leaf a host array, and its floats in `dtype`."""
    arrays = jax.tree.map(np.asarray, tree)
    return jax.tree.map(
        lambda array: array.astype(dtype) if array.dtype.kind == "f" else array, arrays
    )


def chunk_size(rows: int, width: int, small: int = 4096) -> int:
    """One of two sizes, so that a table that grows or shrinks keeps its compiled code."""
    large = 2 ** int(np.log2(max(16, _CHUNK_NUMBERS // width)))
    return large if rows > large else min(small, large)


def checked_errors(error: Any, table: Columns, shape: tuple[int, ...] | None) -> np.ndarray:
    """One number, one for each row, or `shape` of them for each row."""
    if shape is None:
        raise InputError("This likelihood has no measurement error, so it takes no error argument.")
    values = per_row(error, table, "error")
    if values.ndim and values.shape == shape != (table.size,):
        values = np.broadcast_to(values, (table.size, *shape))
    if values.ndim and len(values) != table.size:
        raise InputError(f"error has {len(values)} rows but {table.name} has {table.size}.")
    if math.prod(values.shape[1:]) == 1:
        values = values.reshape(values.shape[:1])
    elif values.shape[1:] != shape:
        raise InputError(f"error has the shape {values.shape}; expected {(table.size, *shape)}.")
    if values.min() < 0:
        row = first_row(values < 0)
        raise InputError(
            f"error is negative at row {row}: {np.atleast_1d(values)[row]}. It is a standard "
            "deviation."
        )
    return values


def per_row(value: Any, table: Columns, name: str) -> np.ndarray:
    """Resolve a number, an array, a column's name or a function of one row into finite numbers."""
    if isinstance(value, str):
        return numbers(table.column(value), f"{name} column {value!r}")
    if callable(value):
        layout, nothing = Layout.of(0.0)
        bound = bind(
            Model.of(lambda _, x: value(x), layout),
            nothing,
            table,
            (),
            DOUBLE,
            role=f"The {name} function",
        )
        size = chunk_size(table.size, sum(leaf[:1].size for leaf in bound.columns.leaves))
        with precision(bound.dtype):
            parts = [
                _values(bound.model, bound.columns.take(slice(i, i + size), size))
                for i in range(0, table.size, size)
            ]
        return numbers(np.concatenate(parts)[: table.size], name)
    return numbers(value, name)


@jax.jit(static_argnums=0)
def _values(model: Model, x: PyTree) -> Array:
    return jax.vmap(lambda row: model(jnp.zeros(1), row))(x)
