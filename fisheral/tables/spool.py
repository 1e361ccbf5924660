"""Columns that are larger than memory: temporary files, read through memory maps."""

import errno
import math
import mmap
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fisheral.errors import InputError, Row

BYTES_IN_MEMORY = 2**25
"""What a spool holds before it goes to a file."""

RESIDENT_BYTES = 2**29
"""A larger memory map does not keep the pages that have been read."""


class Spool:
    """Arrays that are appended one by one, and read again as one."""

    def __init__(self) -> None:
        self.held: list[np.ndarray] = []
        self.file: IO[bytes] | None = None
        self.forms: list[tuple[tuple[int, ...], np.dtype]] = []
        self.bytes = 0

    def append(self, part: np.ndarray) -> None:
        if self.forms and part.shape[1:] != self.forms[0][0][1:]:
            row = sum(shape[0] for shape, _ in self.forms)
            raise InputError(
                f"A column's rows have the shape {self.forms[0][0][1:]}, but from ",
                Row(row),
                f" on {part.shape[1:]}.",
            )
        self.forms.append((part.shape, part.dtype))
        self.held.append(np.array(part, order="C"))  # a generator may fill one buffer again
        self.bytes += part.nbytes
        if self.bytes <= BYTES_IN_MEMORY:
            return
        with _room():
            self.file = self.file or tempfile.TemporaryFile()  # noqa: SIM115
            for each in self.held:
                self.file.write(each.data if _is_number(each.dtype) else pickle.dumps(each))
            self.file.flush()
        self.held = []

    def parts(self) -> Iterator[np.ndarray]:
        if self.file is None:
            yield from self.held
            return
        self.file.seek(0)
        for shape, dtype in self.forms:
            if _is_number(dtype):
                self.file.readinto((part := np.empty(shape, dtype)).data)  # type: ignore[attr-defined]
                yield part
            else:
                yield pickle.load(self.file)

    def array(self) -> np.ndarray:
        """In the type that holds every part."""
        dtypes = {dtype for _, dtype in self.forms}
        if not all(map(_is_number, dtypes)):
            return np.concatenate(
                [p.astype(object) if dtypes != {p.dtype} else p for p in self.parts()]
            )
        if self.file is None:
            return np.concatenate(self.held)
        if len(dtypes) > 1:
            return spooled(part.astype(np.result_type(*dtypes)) for part in self.parts())
        shape = sum(shape[0] for shape, _ in self.forms), *self.forms[0][0][1:]
        return np.memmap(self.file, dtypes.pop(), "r", shape=shape)

    def __del__(self) -> None:
        if self.file is not None:
            self.file.close()


def spooled(parts: Iterable[np.ndarray]) -> np.ndarray:
    """`np.concatenate`, into a temporary file if the result is large."""
    spool = Spool()
    for part in parts:
        spool.append(part)
    return spool.array()


@dataclass(frozen=True, eq=False)
class Lazy:
    """A column that is not read until the model needs it. `read(span)` yields those rows."""

    span: range
    first: np.ndarray
    read: Callable[[range], Iterable[np.ndarray]]
    categories: tuple[Any, ...] | None = None
    whole: Callable[[], np.ndarray] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.span), *self.first.shape[1:]

    def __len__(self) -> int:
        return len(self.span)

    def head(self, _: int) -> np.ndarray:
        return self.first

    def parts(self) -> Iterable[np.ndarray]:
        return self.read(self.span)

    def __getitem__(self, rows: slice) -> "Lazy":
        return Lazy(self.span[rows], self.first, self.read, self.categories)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self._array, dtype)

    @cached_property
    def _array(self) -> np.ndarray:
        return spooled(self.parts()) if self.whole is None else self.whole()


def scratch(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array to fill, in a temporary file."""
    with _room(), tempfile.TemporaryFile() as file:
        if shutil.disk_usage(tempfile.gettempdir()).free < math.prod(shape) * dtype.itemsize:
            raise OSError(
                errno.ENOSPC, f"{math.prod(shape) * dtype.itemsize / 1e9:,.0f} GB are needed"
            )
        return np.memmap(file, dtype, "w+", shape=shape)


def is_large_map(array: np.ndarray) -> bool:
    return _large_map(array) is not None


def release(rows: np.ndarray) -> None:
    """Give back the pages behind some rows of a large memory map. They stay in the file's cache."""
    if rows.size and (base := _large_map(rows)) is not None:
        origin = np.frombuffer(base, np.uint8).ctypes.data
        low, high = (address - origin for address in byte_bounds(rows))
        low -= low % 2**21  # the kernel maps whole runs of pages
        base.madvise(mmap.MADV_DONTNEED, low, high - low)


def _large_map(array: Any) -> Any:
    shared = False
    while isinstance(array, np.ndarray):
        shared = getattr(array, "mode", None) in ("r", "r+", "w+")  # "c" would lose its changes
        array = array.base
    large = shared and len(array) > RESIDENT_BYTES
    return array if large and hasattr(mmap, "MADV_DONTNEED") else None


def _is_number(dtype: np.dtype) -> bool:
    return dtype.kind in "fiub"


@contextmanager
def _room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"The pool's columns could not be kept in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a folder with room for them."
        ) from error
