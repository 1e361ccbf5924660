"""Divide a pool among processes, whether it is arrays, Parquet files or an iterable of chunks."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fisheral.errors import InputError
from fisheral.observations.candidates import Candidates
from fisheral.runtime.devices import Devices, active
from fisheral.sources.dense import DenseSource
from fisheral.tables.chunks import from_chunks
from fisheral.tables.columns import Columns
from fisheral.tables.parquet import Parquet
from fisheral.typing import PerRow, TableLike


class Parts(NamedTuple):
    """A pool as a table, with the part of it that this process reads.

    Columns from a file or from chunks are read on demand.

    Attributes:
        local: the rows of this process.
        span: their positions in the whole pool.
        whole: all rows.
        name: what error messages call it.
    """

    local: TableLike
    span: range
    whole: TableLike
    name: str = "pool"

    @classmethod
    def of(cls, pool: TableLike, devices: Devices) -> "Parts":
        """Open a user's pool, and find this process's share of its rows."""
        if isinstance(pool, str | os.PathLike):
            pool = devices.together(partial(Parquet.at, Path(pool)))
        elif isinstance(pool, list) and pool and hasattr(pool[0], "columns"):
            return cls(*from_chunks(pool, devices))
        elif not (isinstance(pool, list | tuple | range | Mapping | set) or hasattr(pool, "shape")):
            pool = pool() if callable(pool) else pool
            if isinstance(pool, Iterable):
                return cls(*from_chunks(pool, devices))
        table = Columns.of(pool, "pool")
        if not 1 < devices.hosts <= table.size:
            return cls(pool, range(table.size), pool)
        span = devices.share(table.size)
        rows = slice(span.start, span.stop)
        local_rows = _rows(pool, rows) if hasattr(pool, "columns") else table.part(rows)
        return cls(local_rows, span, pool)

    def candidates(
        self, source: DenseSource, error: PerRow, dtype: np.dtype | None, x_error: PerRow = None
    ) -> tuple[DenseSource, Candidates]:
        """Have the source read each process's rows, and check that all read them alike."""
        devices, span, size = active(), self.span, Columns.of(self.whole, self.name).size
        if len(span) == size:
            source, rows = source.candidates(self.local, error, self.name, dtype, x_error)
            return source, replace(rows, devices=devices.alone)

        def local_part(given: PerRow) -> PerRow:
            if isinstance(given, Mapping):
                return {key: local_part(value) for key, value in given.items()}
            if isinstance(given, str) or not np.ndim(given) or len(given) != size:
                return given
            return _rows(given, slice(span.start, span.stop))

        name = f"pool[{span.start}:{span.stop}]"
        source, rows = devices.together(
            partial(
                source.candidates, self.local, local_part(error), name, dtype, local_part(x_error)
            )
        )
        reading = f"{rows.dtype} with the text values {dict(source.codes)}"
        if len(readings := set(devices.gather(lambda: reading))) > 1:
            raise InputError(
                f"The processes read their rows differently: {' and '.join(sorted(readings))}. "
                "Give each text column as a pandas category that lists every value."
            )
        return source, replace(rows, devices=devices, place=(span.start, size))


def _rows(table: TableLike, rows: slice) -> TableLike:
    """Take rows by position, whatever a data frame's index is."""
    return table.iloc[rows] if hasattr(table, "iloc") else table[rows]
