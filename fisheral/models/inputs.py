"""How a user's table becomes the input of a network or a kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import namespace
from fisheral.errors import InputError, Row
from fisheral.models.binding import SINGLE, BoundModel
from fisheral.tables.columns import Columns, Levels, first_row, is_text
from fisheral.typing import Array, PerRow, PyTree, Shaped, TableLike

Leaves = tuple[Shaped[Array, "example ..."], ...]
"""The columns that a network reads, with examples on the first axis."""


class Leaf(NamedTuple):
    """A description of one leaf of x.

    Attributes:
        key: its path in the table.
        shape: its shape for one example.
        dtype: the name of the type in which the model gets it; int32 for codes.
        read: whether the model uses it.
    """

    key: str
    shape: tuple[int, ...]
    dtype: str
    read: bool


@dataclass(frozen=True)
class Inputs:
    """The form of the training table, which later tables must share.

    A fit is traced anew on every table by `bind`, and accepts new text values. A network or a
    kernel is bound once, and this is the record of that binding, against which tables are checked.

    Attributes:
        structure: the pytree structure of x.
        fields: a description of each leaf of x.
        levels: each text column's values, in the order of their codes.
        order: for a data frame that the network takes as one matrix, the order of its columns.
    """

    structure: jax.tree_util.PyTreeDef
    fields: tuple[Leaf, ...]
    levels: Levels
    order: tuple[int, ...] | None = None

    @classmethod
    def bound(cls, table: Columns, bound: BoundModel, named: Callable[[np.dtype], str]) -> "Inputs":
        """Describe a table as the model `bound` reads it. `named` gives each dtype's name."""
        fields = zip(
            table.keys, table.first_rows(), bound.columns.dtypes, bound.model.reads, strict=True
        )
        return cls(
            table.structure,
            tuple(Leaf(key, row.shape[1:], named(dtype), read) for key, row, dtype, read in fields),
            bound.levels,
        )

    @classmethod
    def as_matrix(cls, frame: TableLike, dtype: np.dtype, aside: tuple[PerRow, ...]) -> "Inputs":
        """Describe a data frame as one matrix of its columns, with text in one-hot coding.

        `aside` holds the call's other arguments, such as the labels. A column that one of them
        names or equals is left out of the inputs.
        """
        excluded = [
            argument if isinstance(argument, str) else _name_in_frame(argument, frame)
            for argument in aside
        ]
        names = [name for name in frame.columns if name not in excluded]
        table = Columns.of({name: frame[name] for name in names}, "x")
        kinds = ["int32" if is_text(row) else dtype.name for row in table.first_rows()]
        levels = table.read((True,) * len(kinds), tuple(map(np.dtype, kinds)), ())[1]
        fields = (Leaf(key, (), kind, True) for key, kind in zip(table.keys, kinds, strict=True))
        order = tuple(table.keys.index(f"[{name!r}]") for name in names)
        return cls(table.structure, tuple(fields), levels, order)

    @property
    def used(self) -> list[Leaf]:
        """The leaves that the model reads."""
        return [field for field in self.fields if field.read]

    def read(self, x: TableLike, name: str) -> tuple[Shaped[np.ndarray, "example ..."], ...]:
        """Return the arrays of `columns`."""
        return self.columns(x, name).leaves

    def columns(self, x: TableLike, name: str) -> Columns:
        """Check a table against this form, and return the columns that the model reads.

        They keep the units and the precision in which they came. `name` is the table's name in
        error messages.
        """
        table = Columns.of(x, name)
        table.require_rows()
        if self.order and table.keys == ("",):
            raise InputError(f"{name} must be a data frame with the columns of the labelled rows.")
        if missing := [field.key for field in self.used if field.key not in table.keys]:
            raise InputError(
                f"The model reads {name}{missing[0]}, which is not there. {table.summary()}"
            )
        keys = tuple(field.key for field in self.used)
        dtypes = tuple(np.dtype(field.dtype) for field in self.used)
        table, levels = table.only(keys).read((True,) * len(keys), dtypes, self.levels)
        for i, (field, leaf) in enumerate(zip(self.used, table.leaves, strict=True)):
            if leaf.shape[1:] != field.shape:
                raise InputError(
                    f"A row of {table.label(i)} has the shape {leaf.shape[1:]}, but a labelled "
                    f"row had {field.shape}."
                )
            known, present = (dict(source).get(field.key, ()) for source in (self.levels, levels))
            if present and (new := leaf >= len(known)).any():
                raise InputError(
                    f"{table.label(i)} is {present[leaf[new][0]]!r} at ",
                    Row(first_row(new)),
                    ", which the model does not know. Give the labelled rows that column as a "
                    "pandas category that lists every value.",
                )
            if field.dtype == "int32" and (inexact := leaf != np.round(leaf)).any():
                raise InputError(
                    f"{table.label(i)} holds codes, but is not whole at ",
                    Row(first_row(inexact)),
                    ".",
                )
        return table

    def pick(self, x: PyTree) -> Leaves:
        """Return the columns that the model reads without any check, as traced arrays require."""
        by_key = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(x)}
        return tuple(by_key[field.key] for field in self.used)

    def tree(self, leaves: Leaves) -> PyTree:
        """Assemble the network's input: a pytree with zeros for unread leaves, or one matrix."""
        if self.order is None:
            given, size = iter(leaves), len(leaves[0])
            return self.structure.unflatten(
                [
                    next(given) if f.read else jnp.zeros((size, *f.shape), f.dtype)
                    for f in self.fields
                ]
            )
        levels = dict(self.levels)
        parts = [
            (leaf[:, None] == np.arange(len(levels[field.key]))[None]).astype(SINGLE)
            if field.key in levels
            else leaf[:, None]
            for field, leaf in zip(self.fields, leaves, strict=True)
        ]
        return namespace(leaves).concatenate([parts[i] for i in self.order], axis=1)

    def shapes(self, size: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The shapes and types of the columns that the model reads, for `size` examples."""
        return tuple(jax.ShapeDtypeStruct((size, *f.shape), f.dtype) for f in self.used)


def _name_in_frame(column: PerRow, frame: TableLike) -> object:
    """The name of `column` if it is one of the frame's columns, and otherwise `None`."""
    name = getattr(column, "name", None)
    return name if name in list(frame.columns) and np.array_equal(frame[name], column) else None
