"""Read an iterable of chunks once, and present it as one table."""

import hashlib
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from fisheral.errors import InputError
from fisheral.runtime.devices import Devices
from fisheral.tables.columns import Columns, as_array, categories
from fisheral.tables.spool import Lazy, Spool, spooled
from fisheral.typing import TableLike

_COMPARED_ROWS = 64
"""Processes compare this many rows at each end of their chunks, to see that they differ."""


@dataclass(frozen=True)
class LazyFrame:
    """Chunks that were data frames. Like a frame, it has named columns and is also one matrix."""

    columns: dict[Hashable, Lazy]

    def __getitem__(self, name: Hashable) -> Lazy:
        return self.columns[name]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        columns = (column.parts() for column in self.columns.values())
        return spooled(np.column_stack(parts) for parts in zip(*columns, strict=True))


def from_chunks(
    chunks: Iterable[TableLike], devices: Devices
) -> tuple[TableLike, range, TableLike]:
    """Read this process's chunks, and check them against those of the other processes.

    Returns:
        This process's rows as a table in the form of a chunk, their positions in the whole pool,
        and the table of all processes' rows in turn.
    """
    table, names, columns, digest = devices.together(partial(_read, chunks))

    def like_a_chunk(leaves: list[Lazy]) -> TableLike:
        tree = table.structure.unflatten(leaves)
        if names is None or {*names} != {*tree}:
            return tree
        return LazyFrame({name: tree[name] for name in names})

    def gathered(column: Lazy, _: range) -> list[np.ndarray]:
        return devices.gather(lambda: np.asarray(column))

    summary = len(columns[0]), _form(table, [column.first for column in columns]), digest
    sizes, forms, digests = zip(*devices.gather(lambda: summary), strict=True)
    if len(set(forms)) > 1:
        raise InputError(f"The processes' chunks differ in form: {sorted(set(forms))}.")
    if len(set(digests)) == 1 < devices.hosts:
        raise InputError("Every process yielded the same rows. Each must yield only its own part.")
    whole = [
        replace(column, span=range(sum(sizes)), read=partial(gathered, column), whole=None)
        for column in columns
    ]
    span = range(sum(sizes[: devices.host]), sum(sizes[: devices.host + 1]))
    return like_a_chunk(columns), span, like_a_chunk(columns if devices.hosts == 1 else whole)


def _read(
    chunks: Iterable[TableLike],
) -> tuple[Columns, Collection[Hashable] | None, list[Lazy], bytes]:
    """Copy each column of the chunks to a spool.

    Returns:
        The first chunk that has rows, the names of its columns if it is a data frame, the joined
        columns, and a digest of their first and last rows.
    """
    size = 0
    for number, chunk in enumerate(chunks):
        if not (table := Columns.of(chunk, f"chunk {number} of pool")).size:
            continue
        arrays = [as_array(leaf, table.label(i)) for i, leaf in enumerate(table.leaves)]
        if not size:
            first = table
            names = getattr(chunk, "columns", None)
            heads = [array[:_COMPARED_ROWS].copy() for array in arrays]
            spools = [Spool() for _ in arrays]
        if (form := _form(table, arrays)) != _form(first, heads):
            raise InputError(f"{table.name} has {form}; the first had {_form(first, heads)}.")
        for spool, array in zip(spools, arrays, strict=True):
            spool.append(array)
        size += table.size
    if not size:
        raise InputError("pool yielded no rows. A generator is empty once it has been read.")
    columns = [
        Lazy(range(size), head[:1], spool.parts, categories(leaf), spool.array)
        for spool, head, leaf in zip(spools, heads, first.leaves, strict=True)
    ]
    ends = [array[-_COMPARED_ROWS:].tolist() for array in heads + arrays]
    return first, names, columns, hashlib.blake2b(repr((size, ends)).encode()).digest()


def _form(table: Columns, arrays: list[np.ndarray]) -> str:
    """Describe the names of a table's columns, and the shape of a row in each."""
    return ", ".join(
        f"rows{key} of shape {a.shape[1:]}" for key, a in zip(table.keys, arrays, strict=True)
    )
