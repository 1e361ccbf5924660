"""The candidates' rows, computed on demand and read in chunks.

A source describes each candidate by rows G, such that labelling it adds G'G to the information
matrix. Searches read them through a `Pool`, either in a pass over all chunks or by position for a
shortlist. Chunks are padded to one shape, so that a new pool size needs no new compilation.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from fisheral.arrays import pad, parts
from fisheral.runtime.devices import Devices, device_memory
from fisheral.runtime.resources import NEGLIGIBLE_BYTES, cache_room
from fisheral.runtime.tuning import tuning
from fisheral.typing import Float, Int, Positions, PyTree, Rows

SHORTLIST_ROWS = 4096
SHORTLIST_NUMBERS = 2**21
CHUNK_ROWS = 16384
CACHE_BYTES = 2**30

_COSTLY_PADDING = 2**19
"""From this many numbers on, padding costs more time than compiling for a smaller shortlist."""

_CHUNKS_IN_MEMORY = 256
"""How many chunks must fit an accelerator's memory. This leaves room to verify picks on one."""

Item = TypeVar("Item")
Places = slice | Positions
Launch = Callable[[Places, int, Devices], Callable[[], Rows]]


class Chunk(NamedTuple):
    """A part of a pool, padded to a fixed number of candidates.

    Attributes:
        where: the candidates' positions in the pool, as a slice or an ascending array.
        used: how many candidates there are before the padding.
        rows: their rows with the padding.
    """

    where: Places
    used: int
    rows: Rows

    @property
    def span(self) -> range:
        """The positions as a range. Only a chunk from a pass over the whole pool has one."""
        assert isinstance(self.where, slice)
        return range(self.where.start, self.where.stop)

    def positions(self, members: Positions) -> Positions:
        """Convert indices within the chunk to positions in the pool."""
        where = self.where
        return where.start + members if isinstance(where, slice) else where[members]

    def before(self, positions: Positions) -> Int[np.ndarray, " _"]:
        """Count the chunk's candidates that come before each of `positions` in the pool."""
        if isinstance(self.where, slice):
            return np.clip(positions - self.where.start, 0, self.used)
        return self.where.searchsorted(positions)


@dataclass
class Pool:
    """The rows of all candidates, with the axes (candidate, block, row, dimension).

    If several processes share a pool, they must all make the same calls on it.

    Attributes:
        launch: `launch(which, size, devices)` starts to compute the rows at a slice or an array of
            positions, padded to `size` by repeating the last. It returns a function that waits for
            the rows and returns them.
        size: the number of candidates.
        shape: the shape of one candidate's rows, (block, row, dimension).
        dtype: the precision of the rows.
        local: the positions that this process can read.
        devices: where chunks are processed.
        cache: whether to keep the chunks from one pass to the next, if memory allows.
        compiles: whether `launch` compiles for each new size. If not, any size is free.
    """

    launch: Launch
    size: int
    shape: tuple[int, ...]
    dtype: np.dtype
    local: range
    devices: Devices = field(default_factory=Devices)
    cache: bool = False
    compiles: bool = True
    _kept: list[Chunk] = field(default_factory=list, init=False)

    @classmethod
    def of(cls, rows: Rows) -> "Pool":
        """Wrap an array of rows that is already in memory."""
        return cls(
            lambda which, size, _: lambda: pad(rows[which], size),
            len(rows),
            rows.shape[1:],
            rows.dtype,
            range(len(rows)),
            compiles=False,
        )

    def among(self, positions: Positions) -> "Pool":
        """Return the pool of only the candidates at `positions`, which must be ascending."""
        if len(positions) <= 4 * self.shortlist_size:
            return Pool.of(self.take(positions))
        return replace(
            self,
            launch=lambda which, *rest: self.launch(positions[which], *rest),
            size=len(positions),
            local=range(*positions.searchsorted((self.local.start, self.local.stop))),
        )

    def in_safe_precision(self) -> "Pool":
        """Return the pool in float64 if the squares of its rows would leave float32's range.

        That is judged from an evenly spaced sample of the candidates.
        """
        if self.dtype == np.float64:
            return self
        peak = np.abs(self.take(np.arange(0, self.size, max(1, self.size // 64)))).max()
        if 1e-10 < peak < 1e10:
            return self

        def launch(which: Places, size: int, devices: Devices) -> Callable[[], Rows]:
            rows = self.launch(which, size, devices)
            return lambda: rows().astype(np.float64)

        return replace(self, launch=launch, dtype=np.dtype(np.float64))

    @property
    def terms(self) -> int:
        """The number of rows that one candidate has, over all blocks."""
        return self.shape[0] * self.shape[1]

    @property
    def shortlist_size(self) -> int:
        """The number of this pool's candidates that a shortlist holds."""
        return shortlist_size(math.prod(self.shape) * self.shape[1])

    @cached_property
    def chunk_size(self) -> int:
        """The number of candidates in a chunk, over all of this process's devices.

        Each device gets what fits a CPU's cache, or a small share of an accelerator's memory.
        """
        device_count, small = self.devices.count, self.shortlist_size
        size = small * CHUNK_ROWS // SHORTLIST_ROWS
        per_device = self.size // self.devices.hosts // device_count
        if not tuning().is_host:
            # Verification holds some 64 numbers for each pair of a candidate's rows.
            row_bytes = 8 * self.terms * (self.shape[2] + 64 * self.shape[1])
            while 8 * size <= min(per_device, device_memory() // _CHUNKS_IN_MEMORY // row_bytes):
                size *= 8
            return device_count * (size if per_device > size else small)
        fits_cache = size * math.prod(self.shape) <= SHORTLIST_NUMBERS
        return device_count * (size if per_device > 4 * size and fits_cache else small)

    def chunks(self, positions: Iterable[Positions] | None = None) -> Iterator[Chunk]:
        """Iterate over this process's candidates in chunks, in order of position.

        Args:
            positions: arrays of positions that ascend throughout, to read only those candidates.
        """
        size, local = self.chunk_size, self.local
        if positions is not None:
            return read_ahead(self.launch, _regrouped(positions, size), size, self.devices)
        if self._kept:
            return iter(self._kept)
        chunks = read_ahead(self.launch, slices(local, size), size, self.devices)
        needed_bytes = -(-len(local) // size) * size * math.prod(self.shape) * self.dtype.itemsize
        return self._caching(chunks) if self.cache and self._has_room(needed_bytes) else chunks

    def scan(
        self, work: Callable[[Chunk], PyTree], positions: Iterable[Positions] | None = None
    ) -> Iterator[tuple[Chunk, PyTree]]:
        """Yield each of `chunks(positions)` together with `work(chunk)` as NumPy arrays.

        A result is fetched to the host while the devices compute the following ones.
        """
        started = ((chunk, work(chunk)) for chunk in self.chunks(positions))
        return ((chunk, jax.tree.map(np.asarray, result)) for chunk, result in _ahead(started, 2))

    def each(self, work: Callable[[Chunk], PyTree]) -> PyTree:
        """Apply `work` to every chunk, and concatenate the results without their padding.

        Every process receives the result for the whole pool, with the candidate as first axis.
        """

        def local_results() -> list[PyTree]:
            return [
                jax.tree.map(lambda leaf, count=chunk.used: leaf[:count], results)
                for chunk, results in self.scan(work)
            ]

        results = (part for host in self.devices.gather(local_results) for part in host)
        return jax.tree.map(lambda *pieces: np.concatenate(pieces), *results)

    def check(self) -> None:
        """Compute every row once, so that a bad one is reported whether or not it is picked."""
        self.devices.gather(lambda: deque(self.chunks(), 0))

    def take(self, positions: Positions) -> Float[np.ndarray, "_ block row dimension"]:
        """Return the rows at `positions` as a NumPy array, in every process."""
        if self.compiles and self.size <= self.chunk_size and self.devices == Devices():
            return np.asarray(next(self.chunks()).rows)[positions]
        size = self.shortlist_size

        def read(local_positions: Positions) -> np.ndarray:
            pieces = [
                np.asarray(self.launch(part, size if self.compiles else len(part), Devices())())[
                    : len(part)
                ]
                for part in parts(local_positions, size)
            ]
            no_rows = np.empty((0, *self.shape), self.dtype)
            return pieces[0] if len(pieces) == 1 else np.concatenate([no_rows, *pieces])

        return self.devices.fetch(positions, self.local, read)

    def take_padded(self, positions: Positions, size: int) -> Rows:
        """Read a shortlist's rows, padded to `size`, or to an eighth of it if that saves much."""
        is_short = len(positions) <= size // 8 and size * math.prod(self.shape) >= _COSTLY_PADDING
        return pad(self.take(positions), size // 8 if is_short else size)

    def _has_room(self, needed: int) -> bool:
        """Return whether rows of `needed` bytes may be kept from one pass to the next."""
        if not tuning().is_host:
            return needed <= 0.6 * self.devices.count * device_memory(free=True)
        return needed <= min(CACHE_BYTES, NEGLIGIBLE_BYTES) or needed <= cache_room(CACHE_BYTES)

    def _caching(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """Yield the chunks, and keep them on the devices once the pass is complete."""
        kept = []
        for chunk in chunks:
            kept.append(chunk._replace(rows=self.devices.shard(chunk.rows)))
            if chunk.span.stop == self.local.stop:
                self._kept = kept
            yield kept[-1]


def shortlist_size(width: int) -> int:
    """Return the power of two of candidates to handle at once, if each takes `width` numbers."""
    return min(SHORTLIST_ROWS, max(512, 2 ** int(np.log2(max(1, SHORTLIST_NUMBERS // width)))))


def slices(span: range, size: int) -> Iterator[slice]:
    """Cut a range into consecutive slices of `size`, of which the last may be shorter."""
    return (slice(start, min(start + size, span.stop)) for start in span[::size])


def read_ahead(
    launch: Launch, places: Iterable[Places], size: int, devices: Devices
) -> Iterator[Chunk]:
    """Yield a chunk for each of `places`, padded to `size`.

    Each is launched one step early, so the host reads the next while the devices work on this one.
    """
    for where, rows in _ahead(((where, launch(where, size, devices)) for where in places), 1):
        count = where.stop - where.start if isinstance(where, slice) else len(where)
        yield Chunk(where, count, rows())


def _ahead(items: Iterable[Item], count: int) -> Iterator[Item]:
    """Yield each item once `count` more have been made, so that work on those has started."""
    waiting = deque[Item]()
    for item in items:
        waiting.append(item)
        if len(waiting) > count:
            yield waiting.popleft()
    yield from waiting


def _regrouped(groups: Iterable[Positions], size: int) -> Iterator[Positions]:
    """Regroup arrays of positions into arrays of `size`, of which the last may be shorter."""
    waiting = np.empty(0, np.int64)
    for group in groups:
        waiting = np.append(waiting, group)
        while len(waiting) >= size:
            yield waiting[:size]
            waiting = waiting[size:]
    if len(waiting):
        yield waiting
