"""Treat arrays, pytrees and data frames as checked columns, and read them a chunk at a time."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from numbers import Number
from typing import TYPE_CHECKING, TypeAlias

import jax
import numpy as np

from fisheral.arrays import pad
from fisheral.errors import InputError, Row
from fisheral.messages import is_number
from fisheral.pools.pool import Places
from fisheral.tables.sparse import dense_rows, is_sparse
from fisheral.tables.spool import Lazy, large_map, release, spooled
from fisheral.typing import Array, Bool, Int, PerRow, Positions, PyTree, TableLike

if TYPE_CHECKING:
    import pyarrow as pa

Levels: TypeAlias = tuple[tuple[str, tuple[str, ...]], ...]
"""For each text column, its values in the order of their codes."""

_BLOCK = 2**18
"""The numbers in a block of rows that is checked or encoded at once."""

_STRETCH = 2**27
"""The bytes of a memory map that are gathered from at once."""


@dataclass(frozen=True)
class Columns:
    """A user's table, split into the leaves of its pytree. Each has examples on its first axis.

    Attributes:
        name: what messages call the table, such as "pool".
        structure: the pytree into which the leaves fit.
        keys: each leaf's path, such as "['dose']". A plain array has the one key "".
        leaves: the columns as the user gave them, or after `read` as checked NumPy arrays.
        dtypes: after `read`, the type in which the model receives each leaf.
        levels: after `read`, the values of each text column in the order of their codes.
    """

    name: str
    structure: jax.tree_util.PyTreeDef
    keys: tuple[str, ...]
    leaves: tuple[TableLike, ...]
    dtypes: tuple[np.dtype, ...] = ()
    levels: Levels = ()

    @classmethod
    def of(cls, x: TableLike, name: str) -> "Columns":
        """Split x into its columns. Nothing is converted until the model is known to read it."""
        with_paths, structure = jax.tree.flatten_with_path(
            _as_tree(x, name), is_leaf=lambda node: isinstance(node, list) or is_sparse(node)
        )
        keys = tuple(jax.tree_util.keystr(path) for path, _ in with_paths)
        if not with_paths:
            raise InputError(f"{name} has no columns.")
        leaves = tuple(dense_rows(leaf) if is_sparse(leaf) else leaf for _, leaf in with_paths)
        columns = cls(name, structure, keys, leaves)
        for i, leaf in enumerate(columns.leaves):
            if not (isinstance(leaf, list) or getattr(leaf, "shape", hasattr(leaf, "chunks"))):
                raise InputError(f"{columns.label(i)} must have one row per example; got {leaf!r}.")
            if len(leaf) != columns.size:
                raise InputError(
                    f"{columns.label(i)} has {len(leaf)} rows but {columns.label(0)} has "
                    f"{columns.size}."
                )
        return columns

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.leaves[0])

    def require_rows(self) -> None:
        """Raise `InputError` if the table is empty."""
        if not self.size:
            raise InputError(f"{self.name} has no rows.")

    def label(self, i: int) -> str:
        """Name the leaf `i` for a message, as in pool['dose']."""
        return self.name + self.keys[i]

    def column(self, key: str) -> TableLike:
        """Return a column by its name."""
        return self.leaves[self.position(key)]

    def position(self, key: str) -> int:
        """Return the index among the leaves of the column named `key`."""
        if (path := f"[{key!r}]") not in self.keys:
            raise InputError(f"{self.name} has no column {key!r}. {self.summary()}")
        return self.keys.index(path)

    def part(self, rows: slice) -> PyTree:
        """Return the user's table with only these rows."""
        return self.structure.unflatten(
            (leaf.iloc if hasattr(leaf, "iloc") else leaf)[rows] for leaf in self.leaves
        )

    def only(self, keys: tuple[str, ...]) -> "Columns":
        """Return the table of only these columns, whose pytree is a tuple."""
        leaves = tuple(self.leaves[self.keys.index(key)] for key in keys)
        return Columns(self.name, jax.tree.structure((0,) * len(keys)), keys, leaves)

    def summary(self) -> str:
        """Return a sentence that lists the columns, for a message."""
        names = ", ".join(key.strip("[]") for key in self.keys)
        return f"Its columns are {names}." if names else "It is a plain array."

    def first_rows(self) -> list[np.ndarray]:
        """Return one row of each leaf, which gives its shape and kind."""
        return [
            as_array(leaf.head(1) if hasattr(leaf, "head") else leaf[:1], self.label(i))
            for i, leaf in enumerate(self.leaves)
        ]

    def read(
        self, reads: tuple[bool, ...], dtypes: tuple[np.dtype, ...], levels: Levels
    ) -> tuple["Columns", Levels]:
        """Check and convert the leaves that the model reads, and replace the others by zeros.

        Args:
            reads: whether the model reads each leaf.
            dtypes: the type in which it receives each.
            levels: the codes that text had in earlier tables. New values get the next codes.

        Returns:
            The converted table, and the levels with the new values added.
        """
        known = dict(levels)
        leaves = []
        for i, (leaf, first) in enumerate(zip(self.leaves, self.first_rows(), strict=True)):
            if not reads[i]:
                leaves.append(
                    np.broadcast_to(np.zeros((), dtypes[i]), (self.size, *first.shape[1:]))
                )
            elif is_text(first):
                codes, known[self.keys[i]] = _encode(
                    leaf, self.label(i), known.get(self.keys[i], ())
                )
                leaves.append(codes)
            elif self.keys[i] in known:
                raise InputError(
                    f"{self.label(i)} holds numbers, but it was text in the earlier rows."
                )
            else:
                leaves.append(numbers(leaf, self.label(i)))
        levels = tuple(known.items())
        return replace(self, leaves=tuple(leaves), dtypes=dtypes, levels=levels), levels

    def example(self, row: int) -> PyTree:
        """Return one row, in the form that the model takes."""
        return jax.tree.map(lambda leaf: leaf[0], self.take(slice(row, row + 1), 1))

    def take(self, which: Places, size: int) -> PyTree:
        """Return some rows as the model's pytree, padded to `size`."""
        parts = (
            rows_of(leaf, which, size).astype(dtype, copy=False)
            for leaf, dtype in zip(self.leaves, self.dtypes, strict=True)
        )
        return self.structure.unflatten(list(parts))


def rows_of(array: np.ndarray, which: Places, size: int) -> np.ndarray:
    """Return some rows of an array, padded to `size`. A number stands for every row.

    The pages of a large memory map are given back as the rows are read, so that a pass over it
    does not fill the memory.
    """
    if not array.ndim:
        return array
    if isinstance(which, slice):
        if which.start:  # a pass goes forward, and has a few chunks in flight
            release(array[max(0, which.start - 5 * size) : max(0, which.start - 4 * size)])
        return pad(array[which], size)
    # `take` is the faster gather, but it would first copy an array that is not contiguous.
    gather = partial(array.take, axis=0) if array.flags.c_contiguous else array.__getitem__
    if large_map(array) is None:
        return pad(gather(which), size)
    pieces = []
    stretches = which * abs(array.strides[0]) // _STRETCH
    for part in np.split(which, np.flatnonzero(np.diff(stretches)) + 1):
        pieces.append(gather(part))
        release(array[part.min() : part.max() + 1])
    return pad(np.concatenate(pieces), size)


def blocks(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield consecutive blocks of an array's rows, each after the number of its first row."""
    step = max(1, _BLOCK // max(1, array[:1].size))
    for start in range(0, len(array), step):
        yield start, array[start : start + step]
        release(array[start : start + step])


def numbers(values: PerRow, label: str) -> np.ndarray:
    """Return `values` as an array of finite numbers, without a copy if it already is one.

    Raises:
        InputError: naming `label` and the first row that holds anything else.
    """
    array = as_array(values, label)
    if array.dtype.kind in "OUST":
        for row, item in enumerate(np.atleast_1d(array).tolist()):
            if not isinstance(item, Number | np.bool_ | list):
                raise InputError(f"{label} must hold numbers, but ", Row(row), f" is {item!r}.")
    if array.dtype.kind in "mMc":
        raise InputError(
            f"{label} has the type {array.dtype}. Convert it to real numbers, such as days since "
            "a date."
        )
    if array.dtype.kind not in "fiub":
        array = array.astype(np.float64)
    table = np.atleast_1d(array)
    for start, block in blocks(table) if array.dtype.kind == "f" else ():
        if not (finite := np.isfinite(block)).all():
            row = start + first_row(~finite)
            raise InputError(
                f"{label} is not finite at ", Row(row), f": {table[row]}. Correct or drop that row."
            )
    return array


def first_row(faults: Bool[Array, "..."]) -> int:
    """Return the first row in which a mask is true anywhere."""
    return int(np.argwhere(np.atleast_1d(faults))[0, 0])


def is_text(first: np.ndarray) -> bool:
    """Return whether a column holds text, judging by its first row."""
    kind = first.dtype.kind
    return kind in "UST" or (kind == "O" and isinstance(next(first.flat, None), str | bytes))


def check_resolution(array: np.ndarray, label: str, advice: str) -> None:
    """Refuse a column whose spread is lost in float32, as with Julian dates."""

    def unresolved(rows: np.ndarray) -> np.ndarray:
        low, high = (end.astype(np.float64) for end in (rows.min(axis=0), rows.max(axis=0)))
        # Fewer than 256 values of float32 lie between the least and the greatest.
        return np.asarray(
            high - low < 256 * np.spacing(np.maximum(-low, high).astype(np.float32))
        ) & (high > low)

    places = np.arange(0, len(array), max(1, len(array) // 1024))
    sample = rows_of(array, places, len(places))
    if unresolved(sample).any() and (columns := unresolved(array)).any():
        column = array.reshape(len(array), -1)[:, np.argmax(columns)]
        distinct = len(np.unique(column.astype(np.float32)))
        raise InputError(
            f"{label} spans only {np.ptp(column):.3g} near {column[0]:.8g}, which leaves "
            f"{distinct} distinct values in float32. {advice}"
        )


def _as_tree(x: TableLike, name: str) -> PyTree:
    """Turn a data frame, an Arrow table or a structured array into a dict of columns."""
    fields = getattr(getattr(x, "dtype", None), "names", None)
    if fields is None:
        fields = getattr(x, "column_names", getattr(x, "columns", None))  # Arrow's, or a frame's
    if fields is None:
        is_column = isinstance(x, range) or (
            isinstance(x, tuple) and all(isinstance(value, Number) for value in x)
        )
        return list(x) if is_column else x
    fields = list(fields)
    if len(set(fields)) < len(fields):
        repeated = next(field for field in fields if fields.count(field) > 1)
        raise InputError(f"{name} has more than one column named {repeated!r}.")
    mixed = len({type(field) for field in fields}) > 1  # JAX sorts a dict's keys
    return {str(field) if mixed else field: x[field] for field in fields}


def as_array(values: PerRow, label: str) -> np.ndarray:
    """Convert to NumPy, with NaN or `None` for a masked value, which NumPy alone would expose."""
    if is_sparse(values):
        values = dense_rows(values)
    if hasattr(values, "unmasked"):  # astropy's
        values = np.ma.array(np.asarray(values.unmasked), mask=values.mask)
    if (coded := _arrow_dictionary(values)) is not None:
        values = coded.cast(coded.type.value_type)
    if np.ma.is_masked(values) and isinstance(values, np.ma.MaskedArray):
        blank = np.nan if values.dtype.kind in "fiub" else np.array(None)
        values = np.where(values.mask, blank, values.data)
    try:
        return np.asarray(values)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"{label} has rows of different lengths. If they are chunks, pass iter() of them."
        ) from error


def _encode(
    values: PerRow, label: str, known: tuple[str, ...]
) -> tuple[Int[np.ndarray, "example ..."], tuple[str, ...]]:
    """Replace a column of text by integer codes.

    Args:
        values: the column.
        label: its name in messages.
        known: the values that already have the first codes.

    Returns:
        The codes, and all the values in the order of their codes. New values follow in the order
        that a categorical column declares, or else alphabetically.
    """
    declared = categories(values)
    if isinstance(values, Lazy):
        pieces = values.parts()
    else:
        whole = as_array(np.array(values, object) if isinstance(values, list) else values, label)
        pieces = (block for _, block in blocks(whole))
    # Values are numbered as they appear, and get their codes once all are known.
    seen: dict[Hashable, int] = defaultdict(itertools.count().__next__)
    order = spooled(
        np.fromiter(map(seen.__getitem__, piece.ravel().tolist()), np.int32).reshape(piece.shape)
        for piece in pieces
    )
    items = [item.decode() if isinstance(item, bytes) else item for item in seen]

    def first_fault(faults: list[bool]) -> tuple[Row, str]:
        number = int(np.argmax(faults))
        return Row(first_row(order == number)), f" is {items[number]!r}"

    if any(odd := [not isinstance(item, str) for item in items]):
        raise InputError(
            f"{label} holds text, but ",
            *first_fault(odd),
            ". Name it, as by fillna('none'), or drop that row.",
        )
    texts = list(map(str, items))
    words = [not is_number(item.replace(",", ".")) for item in texts]
    if declared is None and 2 * sum(words) < len(items):
        raise InputError(
            f"{label} holds numbers as text (",
            *first_fault(words),
            "). Convert it to numbers, or to a pandas category if they are names.",
        )
    new = declared if declared and {*declared} >= {*texts} else sorted({*texts, *(declared or ())})
    levels = tuple(dict.fromkeys([*known, *new]))
    codes = {level: code for code, level in enumerate(levels)}
    table = np.array([codes[text] for text in texts], np.int32)
    return spooled(table[block] for _, block in blocks(order)), levels


def categories(column: PerRow) -> tuple[str, ...] | None:
    """Return the values that a column declares, as a pandas category does, in their order."""
    if (coded := _arrow_dictionary(column)) is not None:
        whole = coded.combine_chunks() if hasattr(coded, "chunks") else coded
        return tuple(whole.dictionary.to_pylist())
    declared = getattr(getattr(column, "dtype", column), "categories", None)
    return None if declared is None else tuple(declared)


def _arrow_dictionary(column: PerRow) -> "pa.DictionaryArray | pa.ChunkedArray | None":
    """Return a column's data if it is categorical and held by Arrow, even inside pandas."""
    if hasattr(getattr(column, "dtype", None), "pyarrow_dtype"):
        column = (column.array if hasattr(column, "array") else column).__arrow_array__()
    return column if hasattr(getattr(column, "type", None), "index_type") else None


def checked_positions(given: object, size: int, name: str) -> Positions:
    """Read the argument `name` as places in a pool: integers, a boolean mask or `None`."""
    given = sorted(given) if isinstance(given, set | frozenset) else given
    try:
        array = np.empty(0, np.int64) if given is None else np.atleast_1d(np.asarray(given))
    except ValueError as error:
        raise InputError(
            f"{name} must be flat; join several batches with np.concatenate."
        ) from error
    if array.dtype == bool and array.shape == (size,):
        return np.flatnonzero(array)
    if array.size and (array.dtype.kind not in "iu" or array.ndim != 1):
        raise InputError(
            f"{name} must hold integer positions in the pool, or be a boolean mask of length "
            f"{size}."
        )
    if (outside := (array < 0) | (array >= size)).any():
        raise InputError(
            f"{name} holds {array[outside][0]}, which is not a position in a pool of {size}."
        )
    return array.astype(np.int64)


def named_codes(
    given: PerRow, table: Columns, name: str
) -> tuple[Int[np.ndarray, " example"], list[Hashable]]:
    """Number the groups into which an argument divides the rows of a table.

    Args:
        given: a value for each row, or the name of a column.
        table: the table.
        name: the argument's name in messages.

    Returns:
        Each row's group as an index into the distinct values, and those values.
    """
    values = as_array(table.column(given) if isinstance(given, str) else given, name)
    if values.shape != (table.size,):
        raise InputError(
            f"{name} has the shape {values.shape}, but {table.name} has {table.size} rows."
        )
    if values.dtype.kind == "O":
        numbering: dict[Hashable, int] = {}
        codes = np.array([numbering.setdefault(item, len(numbering)) for item in values.tolist()])
        names = list(numbering)
    else:
        distinct, codes = np.unique(values, return_inverse=True)
        names = distinct.tolist()
    if blank := [i for i, item in enumerate(names) if _is_blank(item)]:
        raise InputError(f"{name} is blank at ", Row(first_row(np.isin(codes, blank))), ".")
    return codes, names


def _is_blank(item: object) -> bool:
    return not isinstance(item, str) and str(item) in ("nan", "None", "<NA>", "NaT")
