"""Columns that are larger than memory: temporary files, read through memory maps."""

import errno
import math
import mmap
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import DTypeLike

from fisheral.errors import InputError, Row

BYTES_IN_MEMORY = 2**25
"""A spool that grows beyond this moves to a temporary file."""

RESIDENT_BYTES = 2**29
"""A memory map that is larger than this gives back its pages once they have been read."""


class Spool:
    """Arrays that are appended one by one, and read again in parts or as one array.

    Attributes:
        file: holds the parts, in memory until they exceed `BYTES_IN_MEMORY`. Numbers are stored
            raw, so that the file can be mapped, and anything else is pickled.
        forms: the shape and the type of each part.
    """

    def __init__(self) -> None:
        self.file = tempfile.SpooledTemporaryFile(BYTES_IN_MEMORY)  # noqa: SIM115
        self.forms: list[tuple[tuple[int, ...], np.dtype]] = []

    def append(self, part: np.ndarray) -> None:
        """Add a copy of some rows."""
        if self.forms and part.shape[1:] != self.forms[0][0][1:]:
            row = sum(shape[0] for shape, _ in self.forms)
            raise InputError(
                f"A column's rows have the shape {self.forms[0][0][1:]}, but from ",
                Row(row),
                f" on {part.shape[1:]}.",
            )
        self.forms.append((part.shape, part.dtype))
        with _explaining_a_full_disk():
            self.file.write(
                np.ascontiguousarray(part).data if _is_number(part.dtype) else pickle.dumps(part)
            )
            self.file.flush()

    def parts(self, span: range | None = None) -> Iterator[np.ndarray]:
        """Yield all the parts. This serves as `Lazy.read` for a column that is never sliced."""
        self.file.seek(0)
        for shape, dtype in self.forms:
            yield self._read_numbers(shape, dtype) if _is_number(dtype) else pickle.load(self.file)

    def _read_numbers(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        array = np.empty(shape, dtype)
        self.file.readinto(array.data)
        return array

    def array(self) -> np.ndarray:
        """Join the parts, in a type that holds them all. Numbers in a file are mapped, not read."""
        dtypes = {dtype for _, dtype in self.forms}
        if not all(map(_is_number, dtypes)):
            return np.concatenate(
                [p.astype(object) if dtypes != {p.dtype} else p for p in self.parts()]
            )
        if len(dtypes) > 1:
            return spooled(part.astype(np.result_type(*dtypes)) for part in self.parts())
        shape = sum(shape[0] for shape, _ in self.forms), *self.forms[0][0][1:]
        if self.file.seek(0, os.SEEK_END) > BYTES_IN_MEMORY:
            return np.memmap(self.file, dtypes.pop(), "r", shape=shape)
        self.file.seek(0)
        return self._read_numbers(shape, dtypes.pop())

    def __del__(self) -> None:
        self.file.close()


def spooled(parts: Iterable[np.ndarray]) -> np.ndarray:
    """Concatenate arrays, into a temporary file if the result is large."""
    spool = Spool()
    for part in parts:
        spool.append(part)
    return spool.array()


@dataclass(frozen=True, eq=False)
class Lazy:
    """A column that is not read until the model needs it. NumPy can convert it like an array.

    Attributes:
        span: the rows of the source that this column covers.
        first: one row, which gives the shape and tells numbers from text.
        read: yields the rows of a span, in parts.
        categories: the values that the source declares, if it is a categorical column.
        whole: returns all the rows at once, if that is cheaper than joining the parts.
    """

    span: range
    first: np.ndarray
    read: Callable[[range], Iterable[np.ndarray]]
    categories: tuple[Hashable, ...] | None = None
    whole: Callable[[], np.ndarray] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.span), *self.first.shape[1:]

    def __len__(self) -> int:
        return len(self.span)

    def head(self, _: int) -> np.ndarray:
        """Return `first`. A pandas column has the same method."""
        return self.first

    def parts(self) -> Iterable[np.ndarray]:
        """Read the column's rows, a part at a time."""
        return self.read(self.span)

    def __getitem__(self, rows: slice) -> "Lazy":
        return Lazy(self.span[rows], self.first, self.read, self.categories)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._array, dtype)

    @cached_property
    def _array(self) -> np.ndarray:
        return spooled(self.parts()) if self.whole is None else self.whole()


def scratch(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an array to fill that is kept in a temporary file."""
    with _explaining_a_full_disk(), tempfile.TemporaryFile() as file:
        if shutil.disk_usage(tempfile.gettempdir()).free < math.prod(shape) * dtype.itemsize:
            raise OSError(
                errno.ENOSPC, f"{math.prod(shape) * dtype.itemsize / 1e9:,.0f} GB are needed"
            )
        return np.memmap(file, dtype, "w+", shape=shape)


def release(rows: np.ndarray) -> None:
    """Give back the pages behind some rows of a large memory map. They stay in the file's cache."""
    if rows.size and (base := large_map(rows)) is not None:
        origin = np.frombuffer(base, np.uint8).ctypes.data
        low, high = (address - origin for address in byte_bounds(rows))
        low -= low % 2**21  # the kernel maps whole runs of pages
        base.madvise(mmap.MADV_DONTNEED, low, high - low)


def large_map(array: object) -> mmap.mmap | None:
    """Return the memory map behind an array, if it is large and its pages can be given back."""
    shared = False
    while isinstance(array, np.ndarray):
        shared = getattr(array, "mode", None) in ("r", "r+", "w+")  # "c" would lose its changes
        array = array.base
    releasable = shared and hasattr(mmap, "MADV_DONTNEED")
    if releasable and isinstance(array, mmap.mmap) and len(array) > RESIDENT_BYTES:
        return array
    return None


def _is_number(dtype: np.dtype) -> bool:
    return dtype.kind in "fiub"


@contextmanager
def _explaining_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"The pool's columns could not be kept in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a folder with room for them."
        ) from error
