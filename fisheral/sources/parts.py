"""Any pool as this process's part of a table: arrays, Parquet files or an iterable of chunks."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fisheral.design.devices import Devices, active
from fisheral.errors import InputError
from fisheral.sources.base import Source
from fisheral.sources.candidates import Candidates
from fisheral.sources.columns import Columns, as_array
from fisheral.sources.parquet import Parquet
from fisheral.sources.spool import Lazy, Spool


class Parts(NamedTuple):
    """A pool as tables: this process's rows, where those lie, and all rows.

    Columns from a file or from chunks are read on demand.
    """

    own: Any
    span: range
    whole: Any

    @classmethod
    def of(cls, pool: Any, devices: Devices) -> "Parts":
        if isinstance(pool, str | os.PathLike):
            pool = Parquet.at(Path(pool))
        elif not (isinstance(pool, list | tuple | range | Mapping | set) or hasattr(pool, "shape")):
            pool = pool() if callable(pool) else pool
            if isinstance(pool, Iterable):
                return _from_chunks(pool, devices)
        table = Columns.of(pool, "pool")
        if not 1 < devices.hosts <= table.size:
            return cls(pool, range(table.size), pool)
        span = devices.share(table.size)
        rows = slice(span.start, span.stop)
        own = getattr(pool, "iloc", pool)[rows] if hasattr(pool, "columns") else table.part(rows)
        return cls(own, span, pool)

    def candidates(
        self, source: Source, error: Any, dtype: np.dtype | None, x_error: Any = None
    ) -> tuple[Source, Candidates]:
        """`Source.candidates`, with each process reading its own rows."""
        devices, span, size = active(), self.span, Columns.of(self.whole, "pool").size
        if len(span) == size:
            source, rows = source.candidates(self.own, error, "pool", dtype, x_error)
            return source, replace(rows, devices=devices.alone)

        def mine(given: Any) -> Any:
            if isinstance(given, Mapping):
                return {key: mine(value) for key, value in given.items()}
            if isinstance(given, str) or not np.ndim(given) or len(given) != size:
                return given
            return getattr(given, "iloc", given)[span.start : span.stop]

        def own() -> str:
            name = f"pool[{span.start}:{span.stop}]"
            found.extend(source.candidates(self.own, mine(error), name, dtype, mine(x_error)))
            return f"{found[1].dtype} with the text values {getattr(found[0], 'levels', {})}"

        found: list[Any] = []
        if len(readings := set(devices.gather(own))) > 1:
            raise InputError(
                f"The processes read their rows differently: {' and '.join(sorted(readings))}. "
                "Give each text column as a pandas category that lists every value."
            )
        return found[0], replace(found[1], devices=devices, place=(span.start, size))


def _from_chunks(chunks: Iterable[Any], devices: Devices) -> Parts:
    """Read once. With several processes each brings its own chunks, which follow in their order."""
    spools: list[Spool] = []
    firsts: list[Any] = []

    def own() -> tuple[int, str, list[np.ndarray]]:
        size = 0
        for number, chunk in enumerate(chunks):
            table = Columns.of(chunk, f"chunk {number} of pool")
            if not table.size:
                continue
            arrays = [as_array(leaf, table.label(i)) for i, leaf in enumerate(table.leaves)]
            if not firsts:
                firsts.extend(
                    [table.structure, _form(table, arrays), [a[:64].copy() for a in arrays]]
                )
                spools.extend(Spool() for _ in arrays)
            if _form(table, arrays) != firsts[1]:
                raise InputError(
                    f"{table.name} has {_form(table, arrays)}; the first had {firsts[1]}."
                )
            for spool, array in zip(spools, arrays, strict=True):
                spool.append(array)
            size += table.size
        if not size:
            raise InputError("pool yielded no rows. A generator is empty once it has been read.")
        return size, firsts[1], firsts[2]

    sizes, forms, heads = zip(*devices.gather(own), strict=True)
    if len(set(forms)) > 1:
        raise InputError(f"The processes' chunks differ in form: {sorted(set(forms))}.")
    if len(heads) > 1 and len({repr([a.tolist() for a in head]) for head in heads}) == 1:
        raise InputError("Every process yielded the same rows. Each must yield only its own part.")
    table = firsts[0].unflatten(map(_lazy, spools, heads[0]))
    whole = firsts[0].unflatten(
        Lazy(range(sum(sizes)), head[:1], partial(_everyone, devices, spool))
        for spool, head in zip(spools, heads[0], strict=True)
    )
    span = range(sum(sizes[: devices.host]), sum(sizes[: devices.host + 1]))
    return Parts(table, span, table if devices.hosts == 1 else whole)


def _form(table: Columns, arrays: list[np.ndarray]) -> str:
    return ", ".join(
        f"rows{key} of shape {a.shape[1:]}" for key, a in zip(table.keys, arrays, strict=True)
    )


def _lazy(spool: Spool, head: np.ndarray) -> Lazy:
    size = sum(shape[0] for shape, _ in spool.forms)
    return Lazy(range(size), head[:1], lambda _: spool.parts(), spool.array)


def _everyone(devices: Devices, spool: Spool, _: range) -> list[np.ndarray]:
    return devices.gather(lambda: np.asarray(spool.array()))
