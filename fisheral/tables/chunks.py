"""An iterable of chunks as a table. It is read once, into spools."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fisheral.errors import InputError
from fisheral.runtime.devices import Devices
from fisheral.tables.columns import Columns, as_array, categories
from fisheral.tables.spool import Lazy, Spool, spooled


class WhiteningBasis:
    """Chunks that were data frames: columns by name, which are also one matrix."""

    def __init__(self, lazy: dict[Any, Lazy]) -> None:
        self.lazy, self.columns = lazy, list(lazy)

    def __getitem__(self, name: Any) -> Lazy:
        return self.lazy[name]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        columns = (column.parts() for column in self.lazy.values())
        return spooled(np.column_stack(parts) for parts in zip(*columns, strict=True))


class _Summary(NamedTuple):
    size: int
    form: str
    digest: bytes  # of the first and the last rows


def from_chunks(chunks: Iterable[Any], devices: Devices) -> tuple[Any, range, Any]:
    """This process's table, where its rows lie, and the table of all processes' rows in turn."""
    columns, rebuild, summary = devices.together(partial(_spooled, chunks))
    sizes, forms, digests = zip(*devices.gather(lambda: summary), strict=True)
    if len(set(forms)) > 1:
        raise InputError(f"The processes' chunks differ in form: {sorted(set(forms))}.")
    if len(set(digests)) == 1 < devices.hosts:
        raise InputError("Every process yielded the same rows. Each must yield only its own part.")
    everyone = [
        replace(own, span=range(sum(sizes)), read=partial(_gathered, devices, own), whole=None)
        for own in columns
    ]
    span = range(sum(sizes[: devices.host]), sum(sizes[: devices.host + 1]))
    return rebuild(columns), span, rebuild(columns if devices.hosts == 1 else everyone)


def _spooled(chunks: Iterable[Any]) -> tuple[list[Lazy], Any, _Summary]:
    spools: list[Spool] = []
    size = 0
    for number, chunk in enumerate(chunks):
        if not (table := Columns.of(chunk, f"chunk {number} of pool")).size:
            continue
        arrays = [as_array(leaf, table.label(i)) for i, leaf in enumerate(table.leaves)]
        form = ", ".join(
            f"rows{key} of shape {a.shape[1:]}" for key, a in zip(table.keys, arrays, strict=True)
        )
        if not size:
            first, first_form, heads = table, form, [array[:64].copy() for array in arrays]
            names, spools = getattr(chunk, "columns", None), [Spool() for _ in arrays]
        if form != first_form:
            raise InputError(f"{table.name} has {form}; the first had {first_form}.")
        for spool, array in zip(spools, arrays, strict=True):
            spool.append(array)
        size += table.size
    if not size:
        raise InputError("pool yielded no rows. A generator is empty once it has been read.")

    def rebuild(leaves: list[Lazy]) -> Any:
        tree = first.structure.unflatten(leaves)
        return (
            tree
            if names is None or {*names} != {*tree}
            else WhiteningBasis({n: tree[n] for n in names})
        )

    columns = [
        Lazy(range(size), head[:1], partial(_parts, spool), categories(leaf), spool.array)
        for spool, head, leaf in zip(spools, heads, first.leaves, strict=True)
    ]
    ends = [[array[-64:].tolist() for array in own] for own in (heads, arrays)]
    return (
        columns,
        rebuild,
        _Summary(size, form, hashlib.blake2b(repr((size, ends)).encode()).digest()),
    )


def _parts(spool: Spool, _: range) -> Iterable[np.ndarray]:
    """A process reads all of its own chunks, so the span is never less."""
    return spool.parts()


def _gathered(devices: Devices, own: Lazy, _: range) -> list[np.ndarray]:
    return devices.gather(lambda: np.asarray(own))
