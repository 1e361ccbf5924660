"""How a user's table becomes the input of a network or a kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, PyTree, namespace
from fisheral.errors import InputError
from fisheral.models.binding import SINGLE, BoundModel
from fisheral.tables.columns import Columns, Levels, first_row, is_text

Leaves = tuple[Array, ...]
"""The columns that a network reads, with examples on the first axis."""


class Leaf(NamedTuple):
    """One leaf of x. `dtype` is float32, or int32 for codes."""

    key: str
    shape: tuple[int, ...]
    dtype: str
    read: bool


@dataclass(frozen=True)
class Inputs:
    """The form of the training table, which later tables must share.

    Attributes:
        order: for a data frame that the network takes as one matrix, the order of its columns.
    """

    structure: Any
    fields: tuple[Leaf, ...]
    levels: Levels
    order: tuple[int, ...] | None = None

    @classmethod
    def bound(cls, table: Columns, bound: BoundModel, named: Callable[[np.dtype], str]) -> "Inputs":
        """As a model was found to read the table."""
        fields = zip(table.keys, table.first_rows(), bound.columns.dtypes, bound.reads, strict=True)
        return cls(
            table.structure,
            tuple(Leaf(key, row.shape[1:], named(own), read) for key, row, own, read in fields),
            bound.levels,
        )

    @classmethod
    def as_matrix(cls, frame: Any, dtype: np.dtype, aside: tuple[Any, ...]) -> "Inputs":
        """A data frame's columns side by side, with text one-hot.

        `aside` are the call's other arguments. A column that is one of those is no input.
        """
        taken = [one if isinstance(one, str) else _own_name(one, frame) for one in aside]
        names = [name for name in frame.columns if name not in taken]
        table = Columns.of({name: frame[name] for name in names}, "x")
        kinds = ["int32" if is_text(row) else dtype.name for row in table.first_rows()]
        levels = table.read((True,) * len(kinds), tuple(map(np.dtype, kinds)), ())[1]
        fields = (Leaf(key, (), kind, True) for key, kind in zip(table.keys, kinds, strict=True))
        order = tuple(table.keys.index(f"[{name!r}]") for name in names)
        return cls(table.structure, tuple(fields), levels, order)

    @property
    def used(self) -> list[Leaf]:
        return [field for field in self.fields if field.read]

    def read(self, x: Any, name: str) -> Leaves:
        """The checked columns of a table, in the units and precision that they came in."""
        table = Columns.of(x, name)
        table.require_rows()
        if self.order and table.keys == ("",):
            raise InputError(f"{name} must be a data frame with the columns of the labelled rows.")
        if missing := [field.key for field in self.used if field.key not in table.keys]:
            raise InputError(
                f"The model reads {name}{missing[0]}, which is not there. {table.summary()}"
            )
        keys = tuple(field.key for field in self.used)
        table, levels = table.only(keys).read((True,) * len(keys), (), self.levels)
        for i, (field, leaf) in enumerate(zip(self.used, table.leaves, strict=True)):
            if leaf.shape[1:] != field.shape:
                raise InputError(
                    f"A row of {table.label(i)} has the shape {leaf.shape[1:]}, but a labelled "
                    f"row had {field.shape}."
                )
            known, found = (dict(each).get(field.key, ()) for each in (self.levels, levels))
            if found and (new := leaf >= len(known)).any():
                raise InputError(
                    f"{table.label(i)} is {found[leaf[new][0]]!r} at row {first_row(new)}, which "
                    "the model does not know. Give the labelled rows that column as a pandas "
                    "category that lists every value."
                )
            if field.dtype == "int32" and (broken := leaf != np.round(leaf)).any():
                raise InputError(
                    f"{table.label(i)} holds codes, but is not whole at row {first_row(broken)}."
                )
        return table.leaves

    def pick(self, x: PyTree) -> Leaves:
        """`read` without checks, for traced arrays."""
        found = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(x)}
        return tuple(found[field.key] for field in self.used)

    def tree(self, leaves: Leaves) -> PyTree:
        """What the network receives."""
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

    def shapes(self, size: int) -> Leaves:
        return tuple(jax.ShapeDtypeStruct((size, *f.shape), f.dtype) for f in self.used)


def _own_name(column: Any, frame: Any) -> Any:
    name = getattr(column, "name", None)
    return name if name in list(frame.columns) and np.array_equal(frame[name], column) else None
