"""A Parquet file or folder as a table whose columns are read on demand."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

import numpy as np
from numpy.typing import DTypeLike

from fisheral.errors import InputError, optional
from fisheral.tables.columns import categories
from fisheral.tables.spool import Lazy, spooled

if TYPE_CHECKING:
    import pyarrow as pa
    from pyarrow.dataset import Dataset, ParquetFileFragment

_BATCH_NUMBERS = 2**21


def dataset(path: Path, keep_zeros: bool = False) -> "Dataset":
    """Open a Parquet file, or all the files under a folder, as one Arrow dataset.

    Its types hold every file's values, whereas Arrow alone would go by the first file. A folder
    below `path` with a name such as plate=7 adds a column. The folders above `path` add nothing.
    With `keep_zeros`, a name such as plate=007 gives text.
    """
    arrow, datasets = optional("pyarrow", "parquet"), optional("pyarrow.dataset", "parquet")
    base = path.resolve().as_posix()
    try:
        files = datasets.dataset(base, format="parquet")
        schemas = [fragment.physical_schema for fragment in files.get_fragments()]
        if not schemas:
            raise InputError(f"{path} holds no Parquet files.")
        schema = arrow.unify_schemas(schemas, promote_options="permissive")
        if keys := _partition_keys(base, files.files, schema.names, keep_zeros):
            folders = datasets.partitioning(arrow.schema(keys), flavor="hive")
            files = datasets.dataset(
                base, format="parquet", partitioning=folders, partition_base_dir=base
            )
            schema = arrow.schema([*schema, *folders.schema], schema.metadata)
    except (OSError, arrow.ArrowException) as error:
        reason = "It does not exist." if isinstance(error, FileNotFoundError) else error
        raise InputError(f"{path} is not a Parquet file or a folder of them. {reason}") from error
    return datasets.FileSystemDataset(
        list(files.get_fragments()), schema, files.format, files.filesystem
    )


def _partition_keys(
    base: str, files: list[str], stored: list[str], keep_zeros: bool
) -> list[tuple[str, str]]:
    """Return the name and the Arrow type of each column that only the folders' names hold."""
    values: dict[str, set[str]] = {}
    for file in files:
        for key, value in re.findall(r"([^/=]+)=([^/]*)/", file.removeprefix(base)):
            values.setdefault(unquote(key), set()).add(value)
    digits = r"0|-?[1-9]\d{0,17}" if keep_zeros else r"-?\d{1,18}"
    whole = re.compile(f"{digits}|__HIVE_DEFAULT_PARTITION__")  # the second stands for null
    return [
        (key, "int64" if all(map(whole.fullmatch, texts)) else "string")
        for key, texts in values.items()
        if key not in stored
    ]


class Parquet:
    """Some rows of a file, or of a folder's files in the order of their paths.

    Like a data frame, it gives a column for a name, rows for a slice, and a matrix to NumPy.

    Attributes:
        groups: the row groups of all the files.
        schema: the columns' names and types.
        starts: the first row of each group, and then the number of rows.
        span: the rows that this table covers. By default that is all.
    """

    def __init__(
        self, groups: "list[ParquetFileFragment]", schema: "pa.Schema", span: range | None = None
    ) -> None:
        self.groups, self.schema = groups, schema
        self.columns = schema.names
        self.starts = np.cumsum([0, *(group.row_groups[0].num_rows for group in groups)]).tolist()
        self.span = range(self.starts[-1]) if span is None else span
        self._opened: dict[str, Lazy] = {}

    @classmethod
    def at(cls, path: Path) -> "Parquet":
        """Open a file or a folder, without the index that pandas may have stored in it."""
        files = dataset(path)
        index = (files.schema.pandas_metadata or {}).get("index_columns", [])
        schema = optional("pyarrow", "parquet").schema(
            f for f in files.schema if f.name not in index
        )
        fragments = sorted(files.get_fragments(), key=lambda fragment: fragment.path)
        return cls(
            [group for fragment in fragments for group in fragment.split_by_row_group()], schema
        )

    def __getitem__(self, key: str | slice) -> "Lazy | Parquet":
        if isinstance(key, slice):
            return Parquet(self.groups, self.schema, self.span[key])
        return self._column(key)

    def _column(self, name: str) -> Lazy:
        """Open a column. Only one of lists or of categories has its first row read."""
        if name not in self._opened:
            kind = self.schema.field(name).type
            first, declared = np.zeros(1), None
            with suppress(InputError, StopIteration):  # a column that is unused may hold anything
                if self.groups and (kind.num_fields or hasattr(kind, "index_type")):
                    head = next(self._batches([name], range(1))).column(0)
                    declared = categories(head)
                first = _values(head, name) if kind.num_fields and self.groups else _example(kind)
            self._opened[name] = Lazy(self.span, first, partial(self._read, name), declared)
        return self._opened[name]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        """Return the columns side by side, or the one column of lists that the files store."""
        stored = {name for group in self.groups for name in group.physical_schema.names}
        names = [name for name in self.columns if name in stored]
        if len(names) == 1 and self._column(names[0]).first.ndim > 1:
            return np.asarray(self._column(names[0]))
        batches = self._batches(self.columns, self.span)
        return spooled(np.stack(list(map(_values, b.columns, self.columns))).T for b in batches)

    def _read(self, name: str, span: range) -> Iterator[np.ndarray]:
        return (_values(batch.column(0), name) for batch in self._batches([name], span))

    def _batches(self, names: list[str], span: range) -> "Iterator[pa.RecordBatch]":
        """Yield some columns of the rows in `span`, in batches of a bounded size."""
        arrow = optional("pyarrow", "parquet")
        size = max(1024, _BATCH_NUMBERS // len(names))
        for group, start, stop in zip(self.groups, self.starts, self.starts[1:], strict=False):
            if stop <= span.start or start >= span.stop:
                continue
            try:
                batches = group.to_batches(
                    self.schema, columns=names, batch_size=size, batch_readahead=2
                )
                for batch in batches:
                    part = batch[max(0, span.start - start) : max(0, span.stop - start)]
                    start += len(batch)
                    if len(part):
                        yield part
            except (OSError, arrow.ArrowException) as error:
                raise InputError(f"{group.path} could not be read: {error}") from error


def _example(kind: "pa.DataType") -> np.ndarray:
    """Return a row of this Arrow type, which tells numbers from text."""
    row = _values(optional("pyarrow", "parquet").array([], kind), "")
    return np.array([""], object) if row.dtype == object else np.zeros(1, row.dtype)


def _values(column: "pa.Array", name: str) -> np.ndarray:
    """Convert an Arrow column to NumPy. Lists of equal length become further axes."""
    arrow = optional("pyarrow", "parquet")
    if arrow.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if arrow.types.is_decimal(column.type):
        column = column.cast("float64")
    if not hasattr(column.type, "value_type") or not len(column):
        return column.to_numpy(zero_copy_only=False)
    if np.ptp(column.value_lengths().fill_null(-1).to_numpy()) or column.null_count:
        raise InputError(f"The column {name!r} of the pool has rows of different lengths.")
    flat = _values(column.flatten(), name)
    return flat.reshape(len(column), len(flat) // len(column), *flat.shape[1:])
