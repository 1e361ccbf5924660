"""Arrays, pytrees and data frames as checked columns, read a chunk at a time."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from numbers import Number
from typing import Any, TypeAlias

import jax
import numpy as np

from fisheral.arrays import PyTree, pad
from fisheral.errors import InputError, Row
from fisheral.pools.pool import Places
from fisheral.tables.sparse import dense_rows, is_sparse
from fisheral.tables.spool import Lazy, is_large_map, release, spooled

Levels: TypeAlias = tuple[tuple[str, tuple[str, ...]], ...]
"""For each text column, its values in the order of their codes."""

_BLOCK = 2**18
_STRETCH = 2**27
"""The bytes of a memory map that are gathered from at once."""


@dataclass(frozen=True)
class Columns:
    """The leaves of x, with examples on the first axis.

    Attributes:
        dtypes: what the model receives.
        levels: the codes that text has for the source.
    """

    name: str
    structure: Any
    keys: tuple[str, ...]
    leaves: tuple[Any, ...]
    dtypes: tuple[np.dtype, ...] = ()
    levels: Levels = ()

    @classmethod
    def of(cls, x: Any, name: str) -> "Columns":
        """Split x into its columns. Nothing is converted until the model is known to read it."""
        found, structure = jax.tree.flatten_with_path(
            _as_tree(x, name), is_leaf=lambda node: isinstance(node, list) or is_sparse(node)
        )
        keys = tuple(jax.tree_util.keystr(path) for path, _ in found)
        if not found:
            raise InputError(f"{name} has no columns.")
        leaves = tuple(dense_rows(leaf) if is_sparse(leaf) else leaf for _, leaf in found)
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
        return len(self.leaves[0])

    def require_rows(self) -> None:
        if not self.size:
            raise InputError(f"{self.name} has no rows.")

    def label(self, i: int) -> str:
        return self.name + self.keys[i]

    def column(self, key: str) -> Any:
        """A column by its name."""
        return self.leaves[self.position(key)]

    def position(self, key: str) -> int:
        wanted = f"[{key!r}]"
        if wanted not in self.keys:
            raise InputError(f"{self.name} has no column {key!r}. {self.summary()}")
        return self.keys.index(wanted)

    def part(self, rows: slice) -> PyTree:
        """x itself, with only these rows."""
        return self.structure.unflatten(getattr(leaf, "iloc", leaf)[rows] for leaf in self.leaves)

    def only(self, keys: tuple[str, ...]) -> "Columns":
        """These columns, as a tuple."""
        leaves = tuple(self.leaves[self.keys.index(key)] for key in keys)
        return Columns(self.name, jax.tree.structure((0,) * len(keys)), keys, leaves)

    def summary(self) -> str:
        names = ", ".join(key.strip("[]") for key in self.keys)
        return f"Its columns are {names}." if names else "It is a plain array."

    def first_rows(self) -> list[np.ndarray]:
        """One row of each leaf, which gives its shape and kind."""
        return [
            as_array(leaf.head(1) if hasattr(leaf, "head") else leaf[:1], self.label(i))
            for i, leaf in enumerate(self.leaves)
        ]

    def read(
        self, reads: tuple[bool, ...], dtypes: tuple[np.dtype, ...], levels: Levels
    ) -> tuple["Columns", Levels]:
        """Check and convert the leaves in `reads`, and blank the others.

        Text keeps the codes that `levels` gives it, and new values get the next codes.
        """
        known, leaves = dict(levels), []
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
        return jax.tree.map(lambda leaf: leaf[0], self.take(slice(row, row + 1), 1))

    def take(self, which: Places, size: int) -> PyTree:
        """Some rows, padded to `size`."""
        parts = (
            rows_of(leaf, which, size).astype(dtype, copy=False)
            for leaf, dtype in zip(self.leaves, self.dtypes, strict=True)
        )
        return self.structure.unflatten(list(parts))


def rows_of(array: np.ndarray, which: Places, size: int) -> np.ndarray:
    """Some rows of an array, padded to `size`. A number stands for every row."""
    if not array.ndim:
        return array
    if isinstance(which, slice):
        if which.start:  # a pass goes forward, and has a few chunks in flight
            release(array[max(0, which.start - 5 * size) : max(0, which.start - 4 * size)])
        return pad(array[which], size)
    # `take` is the faster gather, but it would first copy an array that is not contiguous.
    gather = partial(array.take, axis=0) if array.flags.c_contiguous else array.__getitem__
    if not is_large_map(array):
        return pad(gather(which), size)
    pieces, stretches = [], which * abs(array.strides[0]) // _STRETCH
    for part in np.split(which, np.flatnonzero(np.diff(stretches)) + 1):
        pieces.append(gather(part))
        release(array[part.min() : part.max() + 1])
    return pad(np.concatenate(pieces), size)


def blocks(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Where each piece of an array starts, and the piece."""
    step = max(1, _BLOCK // max(1, array[:1].size))
    for start in range(0, len(array), step):
        yield start, array[start : start + step]
        release(array[start : start + step])


def numbers(values: Any, label: str) -> np.ndarray:
    """`values` as an array of finite numbers, without a copy if it already is one."""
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


def first_row(faults: np.ndarray) -> int:
    """The first row that has a fault."""
    return int(np.argwhere(np.atleast_1d(faults))[0, 0])


def is_text(first: np.ndarray) -> bool:
    kind = first.dtype.kind
    return kind in "UST" or (kind == "O" and isinstance(next(first.flat, None), str | bytes))


def check_resolution(array: np.ndarray, label: str, advice: str) -> None:
    """Refuse a column whose spread is lost in float32, as with Julian dates."""

    def crushed(rows: np.ndarray) -> np.ndarray:
        low, high = (end.astype(np.float64) for end in (rows.min(axis=0), rows.max(axis=0)))
        return np.asarray(
            high - low < 256 * np.spacing(np.maximum(-low, high).astype(np.float32))
        ) & (high > low)

    places = np.arange(0, len(array), max(1, len(array) // 1024))
    sample = rows_of(array, places, len(places))
    if crushed(sample).any() and (columns := crushed(array)).any():
        column = array.reshape(len(array), -1)[:, np.argmax(columns)]
        distinct = len(np.unique(column.astype(np.float32)))
        raise InputError(
            f"{label} spans only {np.ptp(column):.3g} near {column[0]:.8g}, which leaves "
            f"{distinct} distinct values in float32. {advice}"
        )


def _as_tree(x: Any, name: str) -> PyTree:
    fields = getattr(getattr(x, "dtype", None), "names", None)
    if fields is None:
        fields = getattr(x, "column_names", getattr(x, "columns", None))  # Arrow's, or a frame's
    if fields is None:
        return (
            list(x)
            if isinstance(x, range)
            or (isinstance(x, tuple) and all(isinstance(v, Number) for v in x))
            else x
        )
    fields = list(fields)
    if len(set(fields)) < len(fields):
        repeated = next(field for field in fields if fields.count(field) > 1)
        raise InputError(f"{name} has more than one column named {repeated!r}.")
    mixed = len({type(field) for field in fields}) > 1  # JAX sorts a dict's keys
    return {str(field) if mixed else field: x[field] for field in fields}


def as_array(values: Any, label: str) -> np.ndarray:
    """With NaN or `None` for what is masked or null, which `np.asarray` alone would fill in."""
    if is_sparse(values):
        values = dense_rows(values)
    if hasattr(values, "unmasked"):  # astropy's
        values = np.ma.array(np.asarray(values.unmasked), mask=values.mask)
    if (coded := _arrow_dictionary(values)) is not None:
        values = coded.cast(coded.type.value_type)
    if np.ma.is_masked(values) and isinstance(values, np.ma.MaskedArray):
        values = np.where(values.mask, np.nan if values.dtype.kind in "fiub" else None, values.data)  # type: ignore[arg-type]
    try:
        return np.asarray(values)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"{label} has rows of different lengths. If they are chunks, pass iter() of them."
        ) from error


def _encode(values: Any, label: str, known: tuple[str, ...]) -> tuple[np.ndarray, tuple[str, ...]]:
    declared = categories(values)
    if isinstance(values, Lazy):
        pieces = values.parts()
    else:
        whole = as_array(np.array(values, object) if isinstance(values, list) else values, label)
        pieces = (block for _, block in blocks(whole))
    # Values are numbered as they appear, and get their codes once all are known.
    seen: dict[Any, int] = defaultdict(itertools.count().__next__)
    order = spooled(
        np.fromiter(map(seen.__getitem__, piece.ravel().tolist()), np.int32).reshape(piece.shape)
        for piece in pieces
    )
    items = [item.decode() if isinstance(item, bytes) else item for item in seen]

    def first(faults: list[bool]) -> tuple[Row, str]:
        number = int(np.argmax(faults))
        return Row(first_row(order == number)), f" is {items[number]!r}"

    if any(odd := [not isinstance(item, str) for item in items]):
        raise InputError(
            f"{label} holds text, but ",
            *first(odd),
            ". Name it, as by fillna('none'), or drop that row.",
        )
    words = [not _looks_numeric(item) for item in items]
    if declared is None and 2 * sum(words) < len(items):
        raise InputError(
            f"{label} holds numbers as text (",
            *first(words),
            "). Convert it to numbers, or to a pandas category if they are names.",
        )
    levels = tuple(
        dict.fromkeys(
            [
                *known,
                *(
                    declared
                    if declared and {*declared} >= {*items}
                    else sorted({*items, *(declared or ())})
                ),
            ]
        )
    )
    codes = {level: code for code, level in enumerate(levels)}
    table = np.array([codes[item] for item in items], np.int32)
    return spooled(table[block] for _, block in blocks(order)), levels


def categories(column: Any) -> tuple[Any, ...] | None:
    """The values that a column declares, as a pandas category does, in their order."""
    if (coded := _arrow_dictionary(column)) is not None:
        whole = coded.combine_chunks() if hasattr(coded, "chunks") else coded
        return tuple(whole.dictionary.to_pylist())
    found = getattr(getattr(column, "dtype", column), "categories", None)
    return None if found is None else tuple(found)


def _arrow_dictionary(column: Any) -> Any:
    """Arrow's kind of category, alone or inside a pandas column; else `None`."""
    if hasattr(getattr(column, "dtype", None), "pyarrow_dtype"):
        column = getattr(column, "array", column).__arrow_array__()
    return column if hasattr(getattr(column, "type", None), "index_type") else None


def _looks_numeric(text: str) -> bool:
    try:
        float(text.replace(",", "."))
    except ValueError:
        return False
    return True


def checked_positions(given: Any, size: int, name: str) -> np.ndarray:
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


def named_codes(given: Any, table: Columns, name: str) -> tuple[np.ndarray, list[Any]]:
    """From an array or a column's name: each row's number among the distinct values, and those."""
    values = as_array(table.column(given) if isinstance(given, str) else given, name)
    if values.shape != (table.size,):
        raise InputError(
            f"{name} has the shape {values.shape}, but {table.name} has {table.size} rows."
        )
    if values.dtype.kind == "O":
        numbering: dict[Any, int] = {}
        codes = np.array([numbering.setdefault(item, len(numbering)) for item in values.tolist()])
        names = list(numbering)
    else:
        distinct, codes = np.unique(values, return_inverse=True)
        names = distinct.tolist()
    if blank := [i for i, item in enumerate(names) if _is_blank(item)]:
        raise InputError(f"{name} is blank at ", Row(first_row(np.isin(codes, blank))), ".")
    return codes, names


def _is_blank(item: Any) -> bool:
    return not isinstance(item, str) and str(item) in ("nan", "None", "<NA>", "NaT")
