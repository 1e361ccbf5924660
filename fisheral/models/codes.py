"""Guards on columns that a model uses as codes. JAX accepts each of these mistakes in silence."""

import contextlib
import itertools
from typing import Any

import jax
import numpy as np
from jax.experimental import checkify

from fisheral.arrays import PyTree, precision
from fisheral.errors import InputError
from fisheral.models.model import Model
from fisheral.tables.columns import Columns, Levels, categories


def check_range(
    model: Model, values: np.ndarray, columns: Columns, i: int, levels: tuple[str, ...] | None
) -> None:
    """An index out of range is clamped, which would give one group another's parameter."""
    leaf = columns.leaves[i]
    for extreme in (np.argmax(leaf), np.argmin(leaf)):
        row, code = int(np.unravel_index(extreme, leaf.shape)[0]), int(leaf.flat[extreme])
        if _out_of_range(model, values, columns.example(row)):
            shown = code if levels is None else f"{levels[code]!r} (code {code})"
            raise InputError(
                f"{columns.label(i)} is {shown} at row {row}, and f indexes past the end of an "
                "array there. Codes start at 0, and the array needs an entry for each."
            )


def check_complete(
    model: Model,
    values: np.ndarray,
    given: Columns,
    read: Columns,
    known: Levels,
    role: str = "f",
    estimated: bool = False,
) -> None:
    """Constants and guesses belong to particular levels, so codes must not shift between tables.

    This checks the text columns that are new beyond `known`, and declare no categories. Where
    the parameters are `estimated`, any code will do for a level that only picks its own parameters.
    """
    for key, levels in read.levels[len(known) :]:
        if categories(given.leaves[i := given.keys.index(key)]) is not None:
            continue
        if _out_of_range(model, values, _with_code(read.example(0), i, len(levels))):
            continue
        if not estimated or _has_constants_by_code(model, values, read, i, len(levels)):
            raise InputError(
                f"{read.label(i)} has only the values {levels}, and {role} allows for more, so it "
                "is unclear which code is whose. Make it a pandas category that lists them all, "
                "or pass integer codes."
            )


def _has_constants_by_code(
    model: Model, values: np.ndarray, read: Columns, i: int, count: int
) -> bool:
    """Whether the codes index an array, and still matter once its parameters are all alike."""
    if not _out_of_range(model, values, _with_code(read.example(0), i, 2**30)):
        return False
    layout, alike = model.layout, values.copy()
    for start, stop in itertools.pairwise(layout.offsets):
        if np.isin(np.arange(start, stop), layout.free).any():
            alike[start:stop] = values[start:stop].mean() or 0.7
    rows = read.take(np.linspace(0, read.size - 1, 8).astype(int), 8)
    with precision(values.dtype):
        found = [_linearized(model, alike, _with_code(rows, i, code)) for code in range(count + 1)]
    outputs, gradients = (np.array(part) for part in zip(*found, strict=True))
    # A reference level has a parameter fewer than the others, and any level may serve as one.
    first = int(np.count_nonzero(gradients[0]) < np.count_nonzero(gradients[-1]))
    return not np.allclose(outputs[first:], outputs[-1], 1e-5, 0, equal_nan=True)


def _with_code(rows: PyTree, i: int, code: int) -> PyTree:
    leaves, structure = jax.tree.flatten(rows)
    leaves[i] = np.full_like(leaves[i], code)
    return jax.tree.unflatten(structure, leaves)


@jax.jit(static_argnums=0)
def _linearized(model: Model, values: Any, rows: PyTree) -> Any:
    return jax.vmap(model.linearize, (None, 0))(values, rows)


def check_comparisons(model: Model, values: np.ndarray, columns: Columns, texts: list[int]) -> None:
    """A code is never equal to a string, so `row["site"] == "west"` would always be false."""

    def call(values: Any, leaves: list[Any]) -> None:
        for i in texts:
            leaves[i] = leaves[i] if leaves[i].ndim else _Code()
        # Whatever else a plain integer cannot do is not the concern here.
        with contextlib.suppress(Exception):
            model(values, columns.structure.unflatten(leaves))
        for i in texts:
            if (text := getattr(leaves[i], "compared_with", None)) is not None:
                raise InputError(
                    f"{columns.label(i)} is compared with {text!r}, but text arrives as integer "
                    "codes. Make that comparison a column of the table, and read it in f."
                )

    with precision(values.dtype):
        jax.eval_shape(call, values, jax.tree.leaves(columns.example(0)))


class _Code(int):
    compared_with: str | None = None

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            self.compared_with = other
        return other == 0

    def __ne__(self, other: object) -> Any:
        return (self == other) ^ True

    __hash__ = int.__hash__


def _out_of_range(model: Model, values: np.ndarray, example: PyTree) -> bool:
    with precision(values.dtype):
        return bool(_checked_call(model, values, example)[0].get())


@jax.jit(static_argnums=0)
def _checked_call(model: Model, values: Any, example: PyTree) -> Any:
    return checkify.checkify(model, checkify.index_checks)(values, example)
