"""Join a model to a table: find what it reads, in which types, and check that much."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from fisheral.arrays import precision
from fisheral.errors import FisheralError, InputError
from fisheral.models.codes import check_comparisons, check_range
from fisheral.models.model import Model, Traced
from fisheral.tables.columns import Columns, Levels, check_resolution, is_text

SINGLE, DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


class BoundModel(NamedTuple):
    """A model and the columns it reads."""

    model: Model
    columns: Columns
    levels: Levels
    output_shape: tuple[int, ...]
    dtype: np.dtype
    single_input: bool  # every float that the model reads came as float32
    reads: tuple[bool, ...]


def bind(
    model: Model,
    values: np.ndarray,
    columns: Columns,
    levels: Levels,
    dtype: np.dtype,
    role: str = "f",
) -> BoundModel:
    """Bind in `dtype`, or in float32 for a model that holds its own state in it."""
    columns.require_rows()
    firsts = columns.first_rows()
    try:
        traced, dtypes = _trace(model, values, columns, firsts, dtype, role)
        single = traced.output.dtype.itemsize < dtype.itemsize
    except InputError as error:
        if "float32" not in str(error) or dtype == SINGLE:
            raise
        single = True
    if single:
        dtype = SINGLE
        traced, dtypes = _trace(model, values, columns, firsts, dtype, role)

    read, levels = columns.read(traced.reads, dtypes, levels)
    floats = {
        i: leaf for i, leaf in enumerate(read.leaves) if traced.reads[i] and dtypes[i].kind == "f"
    }
    for i, leaf in floats.items():
        if is_single(leaf):
            check_resolution(
                leaf,
                read.label(i),
                "Pass it as float64 from where it is read (`jnp.array` rounds it).",
            )
        elif dtype == SINGLE and leaf.dtype.kind != "b":
            cause = (
                "The model holds float32 arrays: make them NumPy float64."
                if single
                else "Use dtype=float64."
            )
            check_resolution(leaf, read.label(i), f"{cause} Or subtract an offset.")
    texts, values = [i for i, first in enumerate(firsts) if is_text(first)], values.astype(dtype)
    if texts:
        check_comparisons(model, values, read, texts)
    for i, leaf in enumerate(read.leaves):
        whole = leaf.dtype.kind in "iu" and (dtypes[i].kind == "i" or traced.plainly_indexes)
        if traced.reads[i] and whole:
            check_range(traced.model, values, read, i, dict(levels).get(read.keys[i]))
    single_input = all_single(floats.values())
    return BoundModel(
        traced.model, read, levels, traced.output.shape, dtype, single_input, traced.reads
    )


def is_single(array: np.ndarray) -> bool:
    """By size, since a FITS file's byte order makes its types unequal to ours."""
    return array.dtype.kind == "f" and array.dtype.itemsize <= 4


def all_single(arrays: Iterable[np.ndarray]) -> bool:
    """Whether there are floats, and all of them came as float32."""
    return {is_single(array) for array in arrays if array.dtype.kind == "f"} == {True}


def checked_dtype(dtype: Any) -> np.dtype | None:
    """The `dtype` argument."""
    if dtype is None:
        return None
    for known in (SINGLE, DOUBLE):
        if dtype in (known.name, known.type) or getattr(dtype, "dtype", dtype) is known:
            return known
    raise InputError(f"dtype must be float32 or float64; got {dtype!r}.")


def _trace(
    model: Model,
    values: np.ndarray,
    columns: Columns,
    firsts: list[np.ndarray],
    dtype: np.dtype,
    role: str,
) -> tuple[Traced, tuple[np.dtype, ...]]:
    """Integers arrive as floats, so that x**-1 works, unless the model indexes with them."""

    def attempt(kept: set[int]) -> tuple[Traced, tuple[np.dtype, ...]]:
        dtypes = tuple(
            np.dtype(np.int32)
            if is_text(first)
            else np.dtype(f"i{dtype.itemsize}")
            if i in kept
            else first.dtype
            if first.dtype == bool
            else dtype
            for i, first in enumerate(firsts)
        )
        shapes = [
            jax.ShapeDtypeStruct(first.shape[1:], own)
            for first, own in zip(firsts, dtypes, strict=True)
        ]
        try:
            with precision(dtype):
                return model.trace(
                    values.astype(dtype), columns.structure.unflatten(shapes)
                ), dtypes
        except FisheralError:
            raise
        except Exception as error:
            raise InputError(_explain(error, columns, role)) from error

    try:
        return attempt(set())
    except InputError:
        kept = {i for i, first in enumerate(firsts) if first.dtype.kind in "iu"}
        if not kept:
            raise
    best = attempt(kept)
    kept = {i for i in kept if best[0].reads[i]}
    for i in sorted(kept) if len(kept) > 1 else ():
        try:
            best = attempt(kept - {i})
            kept.remove(i)
        except InputError:
            continue
    return best


def _explain(error: Exception, columns: Columns, role: str) -> str:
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
