"""Bind a model to a table: find which columns it reads and in which types, and check those."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import jax
import numpy as np

from fisheral.arrays import precision
from fisheral.compat import mentions_float32
from fisheral.errors import FisheralError, InputError
from fisheral.models.codes import check_comparisons, check_range
from fisheral.models.model import Model
from fisheral.tables.columns import Columns, Levels, check_resolution, is_text
from fisheral.typing import Float

SINGLE, DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


class BoundModel(NamedTuple):
    """A traced model together with the checked columns that it reads.

    Attributes:
        model: the model, as traced on a row of this table.
        columns: the table, with text replaced by integer codes.
        levels: each text column's values, in the order of their codes.
        output_shape: the shape of one example's output.
        dtype: the precision in which the model runs.
        single_input: whether the model reads floats, and all of them came as float32.
    """

    model: Model
    columns: Columns
    levels: Levels
    output_shape: tuple[int, ...]
    dtype: np.dtype
    single_input: bool


def bind(
    model: Model,
    values: Float[np.ndarray, " parameter"],
    columns: Columns,
    levels: Levels,
    dtype: np.dtype,
    role: str = "f",
) -> BoundModel:
    """Trace the model on a row of a table, and check the columns that it reads.

    Args:
        model: the model to trace.
        values: all its parameters, as one vector.
        columns: the table.
        levels: the codes that earlier tables gave to text values, which this one keeps.
        dtype: the precision to run in. A model that holds float32 state runs in float32.
        role: what error messages call the function.

    Raises:
        InputError: if the model fails on a row or misuses a code, or if a column that it reads is
            not finite or is too finely spaced for float32.
    """
    columns.require_rows()
    first_rows = columns.first_rows()
    try:
        traced, output, dtypes = _trace(model, values, columns, first_rows, dtype, role)
        holds_float32 = output.dtype.itemsize < dtype.itemsize
    except InputError as error:
        if dtype == SINGLE or not mentions_float32(error):
            raise
        holds_float32 = True
    if holds_float32:
        dtype = SINGLE
        traced, output, dtypes = _trace(model, values, columns, first_rows, dtype, role)

    read, levels = columns.read(traced.reads, dtypes, levels)
    floats = {
        i: leaf for i, leaf in enumerate(read.leaves) if traced.reads[i] and dtypes[i].kind == "f"
    }
    cure = (
        "The model holds float32 arrays: make them NumPy float64."
        if holds_float32
        else "Use dtype=float64."
    )
    for i, leaf in floats.items():
        check_float32(leaf, read.label(i), dtype == SINGLE, f"{cure} Or subtract an offset.")
    values = values.astype(dtype)
    if texts := [i for i, first in enumerate(first_rows) if is_text(first)]:
        check_comparisons(model, values, read, texts)
    for i, leaf in enumerate(read.leaves):
        may_be_index = leaf.dtype.kind in "iu" and (
            dtypes[i].kind == "i" or traced.program.plainly_indexes
        )
        if traced.reads[i] and may_be_index:
            check_range(traced, values, read, i, dict(levels).get(read.keys[i]))
    return BoundModel(traced, read, levels, output.shape, dtype, all_single(floats.values()))


def check_float32(column: np.ndarray, label: str, is_rounded: bool, advice: str) -> None:
    """Refuse a column whose spread float32 has lost, or would lose if it `is_rounded` to that."""
    if is_single(column):
        advice = "Pass it as float64 from where it is read (`jnp.array` rounds it)."
    if is_single(column) or (is_rounded and column.dtype.kind != "b"):
        check_resolution(column, label, advice)


def is_single(array: np.ndarray) -> bool:
    """Whether an array holds floats of at most 32 bits.

    The size is compared, because the byte order of a FITS file makes its dtypes unequal to the
    native ones.
    """
    return array.dtype.kind == "f" and array.dtype.itemsize <= 4


def all_single(arrays: Iterable[np.ndarray]) -> bool:
    """Whether there are floats, and all of them came as float32."""
    return {is_single(array) for array in arrays if array.dtype.kind == "f"} == {True}


def checked_dtype(dtype: object) -> np.dtype | None:
    """Validate a user's `dtype` argument, which may be float32, float64 or `None`."""
    if dtype is None:
        return None
    for known in (SINGLE, DOUBLE):
        if dtype in (known.name, known.type) or getattr(dtype, "dtype", dtype) is known:
            return known
    raise InputError(f"dtype must be float32 or float64; got {dtype!r}.")


def _trace(
    model: Model,
    values: Float[np.ndarray, " parameter"],
    columns: Columns,
    first_rows: list[np.ndarray],
    dtype: np.dtype,
    role: str,
) -> tuple[Model, jax.ShapeDtypeStruct, tuple[np.dtype, ...]]:
    """Trace the model, and choose the dtype in which it gets each column.

    Integer columns become floats, so that x**-1 works. Those without which tracing fails stay
    integers, as when the model indexes with them.
    """

    def attempt(as_integers: set[int]) -> tuple[Model, jax.ShapeDtypeStruct, tuple[np.dtype, ...]]:
        dtypes = tuple(
            np.dtype(np.int32)
            if is_text(first)
            else np.dtype(f"i{dtype.itemsize}")
            if i in as_integers
            else first.dtype
            if first.dtype == bool
            else dtype
            for i, first in enumerate(first_rows)
        )
        example = columns.structure.unflatten(
            jax.ShapeDtypeStruct(first.shape[1:], column_dtype)
            for first, column_dtype in zip(first_rows, dtypes, strict=True)
        )
        try:
            with precision(dtype):
                return *model.trace(values.astype(dtype), example), dtypes
        except FisheralError:
            raise
        except Exception as error:
            raise InputError(_explain(error, columns, role)) from error

    try:
        return attempt(set())
    except InputError:
        as_integers = {i for i, first in enumerate(first_rows) if first.dtype.kind in "iu"}
        if not as_integers:
            raise
    best = attempt(as_integers)
    as_integers = {i for i in as_integers if best[0].reads[i]}
    for i in sorted(as_integers) if len(as_integers) > 1 else ():
        with suppress(InputError):
            best = attempt(as_integers - {i})
            as_integers.remove(i)
    return best


def _explain(error: Exception, columns: Columns, role: str) -> str:
    """Turn an exception from the user's function into a message with advice."""
    if isinstance(error, KeyError):
        return (
            f"{role} looks up {error}, which is neither a parameter nor a column of "
            f"{columns.name}. {columns.summary()}"
        )
    advice = (
        f"It is given one example, not all of {columns.name}, and returns a number or an array."
    )
    if isinstance(
        error, jax.errors.TracerArrayConversionError | jax.errors.ConcretizationTypeError
    ):
        advice = "Write it with jax.numpy, not NumPy or math, and with jnp.where in place of `if`."
    reason = str(error).partition("The error occurred while tracing")[0].strip()
    return f"{role} failed on a row of {columns.name}. {advice} {type(error).__name__}: {reason}"
