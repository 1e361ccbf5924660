"""Checks on the columns that a model uses as integer codes.

JAX raises no error for an index out of range, for codes that refer to the wrong levels, or for a
code that is compared with a string. Each of them would give a wrong answer.
"""

import bisect
import contextlib
import itertools

import jax
import numpy as np
from jax.experimental import checkify

from fisheral.arrays import precision
from fisheral.errors import InputError, Row
from fisheral.models.model import Model
from fisheral.search.ranking import evenly_spaced
from fisheral.tables.columns import Columns, Levels, categories
from fisheral.typing import Array, Float, PyTree


def check_range(
    model: Model,
    values: Float[np.ndarray, " parameter"],
    columns: Columns,
    i: int,
    levels: tuple[str, ...] | None,
) -> None:
    """Refuse column `i` if its largest or smallest code makes f index out of range.

    JAX clamps such an index, which would give one group another group's parameter. `levels` holds
    the text of each code for the message, and is `None` for a column of integers.
    """
    leaf = columns.leaves[i]
    for extreme in (np.argmax(leaf), np.argmin(leaf)):
        row, code = int(np.unravel_index(extreme, leaf.shape)[0]), int(leaf.flat[extreme])
        if _out_of_range(model, values, columns.example(row)):
            shown = code if levels is None else f"{levels[code]!r} (code {code})"
            raise InputError(
                f"{columns.label(i)} is {shown} at ",
                Row(row),
                ", and f indexes past the end of an "
                "array there. Codes start at 0, and the array needs an entry for each.",
            )


def check_complete(
    model: Model,
    values: Float[np.ndarray, " parameter"],
    given: Columns,
    read: Columns,
    known: Levels,
    role: str = "f",
    estimated: bool = False,
    particular: tuple[int, ...] = (),
) -> None:
    """Refuse a text column that lacks some levels, if it matters which level gets which code.

    Codes are assigned to the values that occur, so a missing level shifts the later ones. Constants
    and guessed parameters belong to particular levels, and would then be applied to the wrong ones.
    Columns that declare their categories, or that an earlier table had, are not checked.

    Args:
        model: the traced model.
        values: its parameters, in the precision that it runs in.
        given: the table as the user gave it.
        read: the same table with text replaced by codes.
        known: the levels from earlier tables.
        role: what the error message calls the function.
        estimated: whether the parameters are fitted. Any code will then do for a level that only
            selects its own parameters.
        particular: the parameters that are meant for particular levels all the same.
    """
    for key, levels in read.levels[len(known) :]:
        if categories(given.leaves[i := given.keys.index(key)]) is not None:
            continue
        if _out_of_range(model, values, _with_code(read.example(0), i, len(levels))):
            continue
        if not estimated or _has_constants_by_code(model, values, read, i, len(levels), particular):
            raise InputError(
                f"{read.label(i)} has only the values {levels}, and {role} allows for more, so it "
                "is unclear which code is whose. Make it a pandas category that lists them all, "
                "or pass integer codes."
            )


def _has_constants_by_code(
    model: Model,
    values: Float[np.ndarray, " parameter"],
    read: Columns,
    i: int,
    count: int,
    particular: tuple[int, ...],
) -> bool:
    """Whether the codes index an array, and still change f when each leaf's entries are equal."""

    def is_beyond(code: int) -> bool:
        return _out_of_range(model, values, _with_code(read.example(0), i, code))

    if not is_beyond(2**30):
        return False
    layout, equalized = model.layout, values.copy()
    for start, stop in itertools.pairwise(layout.offsets):
        if np.isin(np.arange(start, stop), layout.free).any():
            equalized[start:stop] = values[start:stop].mean() or 0.7
    equalized[list(particular)] *= np.linspace(1, 2, len(particular))
    # Up to 1,024 codes beyond the labelled levels are compared with those.
    length = bisect.bisect_left(range(count + 1024), True, lo=count, key=is_beyond)
    rows = read.take(evenly_spaced(read.size, 8), 8)
    with precision(values.dtype):
        outputs, gradients = zip(
            *(_linearized(model, equalized, _with_code(rows, i, code)) for code in range(length)),
            strict=True,
        )
    used = [np.asarray(gradient).any(axis=(0, 1)) for gradient in gradients]
    # Where the others have a parameter each and code 0 has none, it is a reference level. Any level
    # can be that.
    is_reference = length > 2 and used[0].sum() < used[1].sum() and (used[1] != used[2]).any()
    return not np.allclose(outputs[int(is_reference) :], outputs[-1], 1e-5, 0, equal_nan=True)


def _with_code(rows: PyTree, i: int, code: int) -> PyTree:
    """Return the rows with leaf `i` set to `code` throughout."""
    leaves, structure = jax.tree.flatten(rows)
    leaves[i] = np.full_like(leaves[i], code)
    return jax.tree.unflatten(structure, leaves)


@jax.jit(static_argnums=0)
def _linearized(
    model: Model, values: Float[Array, " parameter"], rows: PyTree
) -> tuple[Float[jax.Array, "example ..."], Float[jax.Array, "example output free"]]:
    return jax.vmap(model.linearize, (None, 0))(values, rows)


def check_comparisons(
    model: Model, values: Float[np.ndarray, " parameter"], columns: Columns, texts: list[int]
) -> None:
    """Refuse a model that compares one of the text columns `texts` with a string.

    A code never equals a string, so `row["site"] == "west"` would always be false.
    """
    leaves = jax.tree.leaves(columns.example(0))
    codes = {i: _Code() for i in texts if not np.ndim(leaves[i])}

    def call(values: Float[jax.Array, " parameter"], leaves: list[jax.Array]) -> None:
        model(values, columns.structure.unflatten(codes.get(i, a) for i, a in enumerate(leaves)))

    # f may fail on a plain integer for other reasons, which do not matter here.
    with precision(values.dtype), contextlib.suppress(Exception):
        jax.eval_shape(call, values, leaves)
    for i, code in codes.items():
        if code.compared_with is not None:
            raise InputError(
                f"{columns.label(i)} is compared with {code.compared_with!r}, but text arrives as "
                "integer codes. Make that comparison a column of the table, and read it in f."
            )


class _Code(int):
    """The code 0, which records any string that it is compared with."""

    compared_with: str | None = None

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            self.compared_with = other
        return other == 0

    def __ne__(self, other: object) -> bool:
        return not self.__eq__(other)

    __hash__ = int.__hash__


def _out_of_range(model: Model, values: Float[np.ndarray, " parameter"], example: PyTree) -> bool:
    with precision(values.dtype):
        return bool(_index_error(model, values, example).get())


@jax.jit(static_argnums=0)
def _index_error(
    model: Model, values: Float[Array, " parameter"], example: PyTree
) -> checkify.Error:
    return checkify.checkify(model, checkify.index_checks)(values, example)[0]
