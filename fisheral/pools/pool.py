"""A pool's rows, read in chunks of one shape so that no pool size ever recompiles."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from fisheral.arrays import Array, PyTree, pad, parts
from fisheral.runtime.devices import Devices, device_memory, on_cpu
from fisheral.runtime.resources import NEGLIGIBLE_BYTES, cache_room

SHORTLIST_ROWS = 4096
SHORTLIST_NUMBERS = 2**21
CHUNK_ROWS = 16384
CACHE_BYTES = 2**30
_ALIGNMENT = 64

_CHUNKS_IN_MEMORY = 256
"""An accelerator's chunk is this small a part of its memory, which leaves room to replay it."""

Places = slice | np.ndarray
Launch = Callable[[Places, int, Devices], Callable[[], Array]]


class Chunk(NamedTuple):
    """The `used` candidates at `where`, and their rows with padding."""

    where: Places
    used: int
    rows: Array

    @property
    def span(self) -> range:
        """`where`, for a chunk of a pass over everyone."""
        assert isinstance(self.where, slice)
        return range(self.where.start, self.where.stop)

    def positions(self, members: np.ndarray) -> np.ndarray:
        """Where some of its rows lie in the pool."""
        where = self.where
        return where.start + members if isinstance(where, slice) else where[members]

    def before(self, positions: np.ndarray) -> np.ndarray:
        """How many of its rows come before each of `positions`."""
        if isinstance(self.where, slice):
            return np.clip(positions - self.where.start, 0, self.used)
        return self.where.searchsorted(positions)


@dataclass
class Pool:
    """Candidates' rows on demand, with the axes (candidate, block, row, dimension).

    `launch(which, size, devices)` starts on the rows at a slice or at positions, padded to `size`
    by repeating the last, and returns what waits for them. This process has only the rows in
    `own`, and all processes must make the same calls.
    """

    launch: Launch
    size: int
    shape: tuple[int, ...]
    dtype: np.dtype
    own: range
    devices: Devices = field(default_factory=Devices)
    cache: bool = False
    compiles: bool = True  # if not, `launch` takes any size at no cost
    _kept: list[Chunk] = field(default_factory=list, init=False)

    @classmethod
    def of(cls, rows: np.ndarray) -> "Pool":
        """A pool over rows in memory."""
        return cls(
            lambda which, size, _: lambda: pad(rows[which], size),
            len(rows),
            rows.shape[1:],
            rows.dtype,
            range(len(rows)),
            compiles=False,
        )

    def among(self, positions: np.ndarray) -> "Pool":
        """A part of it, in ascending order."""
        if len(positions) <= 4 * self.shortlist_size:
            return Pool.of(self.take(positions))
        return replace(
            self,
            launch=lambda which, *rest: self.launch(positions[which], *rest),
            size=len(positions),
            own=range(*positions.searchsorted((self.own.start, self.own.stop))),
        )

    def squarable(self) -> "Pool":
        """In float64, if the squares of its rows would leave the range of float32."""
        if self.dtype == np.float64:
            return self
        peak = np.abs(self.take(np.arange(0, self.size, max(1, self.size // 64)))).max()
        if 1e-10 < peak < 1e10:
            return self

        def launch(*arguments: Any) -> Callable[[], Array]:
            rows = self.launch(*arguments)
            return lambda: rows().astype(np.float64)

        return replace(self, launch=launch, dtype=np.dtype(np.float64))

    @property
    def terms(self) -> int:
        """Blocks times rows."""
        return self.shape[0] * self.shape[1]

    @property
    def shortlist_size(self) -> int:
        return shortlist_size(math.prod(self.shape) * self.shape[1])

    @cached_property
    def chunk_size(self) -> int:
        """A cache's worth for each core, or on an accelerator a share of its memory."""
        count, small = self.devices.count, self.shortlist_size
        size = small * CHUNK_ROWS // SHORTLIST_ROWS
        rows = self.size // self.devices.hosts // count
        if not on_cpu():
            # A replay holds some 64 numbers for each pair of a candidate's rows.
            row_bytes = 8 * self.terms * (self.shape[2] + 64 * self.shape[1])
            while 8 * size <= min(rows, device_memory() // _CHUNKS_IN_MEMORY // row_bytes):
                size *= 8
            return count * (size if rows > size else small)
        cached = size * math.prod(self.shape) <= SHORTLIST_NUMBERS
        return count * (size if rows > 4 * size and cached else small)

    def chunks(self, positions: Iterable[np.ndarray] | None = None) -> Iterator[Chunk]:
        """This process's rows: all, or those at some runs of ascending positions."""
        size, own = self.chunk_size, self.own
        if positions is not None:
            return read_ahead(self.launch, _regrouped(positions, size), size, self.devices)
        if self._kept:
            return iter(self._kept)
        chunks = read_ahead(self.launch, slices(own, size), size, self.devices)
        needed = -(-len(own) // size) * size * math.prod(self.shape) * self.dtype.itemsize
        return self._keeping(chunks, needed) if self.cache and self._has_room(needed) else chunks

    def scan(
        self, work: Callable[[Chunk], PyTree], positions: Iterable[np.ndarray] | None = None
    ) -> Iterator[tuple[Chunk, PyTree]]:
        """Each of `chunks` with its result, which is fetched while later ones are computed."""
        waiting: deque[tuple[Chunk, PyTree]] = deque()
        for chunk in self.chunks(positions):
            waiting.append((chunk, work(chunk)))
            if len(waiting) > 2:
                yield _fetched(*waiting.popleft())
        yield from (_fetched(*each) for each in waiting)

    def each(self, work: Callable[[Chunk], PyTree]) -> PyTree:
        """A result for every candidate, in every process."""

        def own() -> list[PyTree]:
            return [
                jax.tree.map(lambda leaf, count=chunk.used: leaf[:count], found)
                for chunk, found in self.scan(work)
            ]

        found = (part for host in self.devices.gather(own) for part in host)
        return jax.tree.map(lambda *pieces: np.concatenate(pieces), *found)

    def check(self) -> None:
        """Compute every row once, so that a bad one is reported whether or not it is picked."""
        self.devices.gather(lambda: deque(self.chunks(), 0))

    def take(self, positions: np.ndarray) -> np.ndarray:
        """Some candidates' rows, on the host of every process."""
        if self.compiles and self.size <= self.chunk_size and self.devices == Devices():
            return np.asarray(next(self.chunks()).rows)[positions]
        size = self.shortlist_size

        def rows(mine: np.ndarray) -> np.ndarray:
            found = [
                np.asarray(self.launch(part, size if self.compiles else len(part), Devices())())[
                    : len(part)
                ]
                for part in parts(mine, size)
            ]
            nothing = np.empty((0, *self.shape), self.dtype)
            return found[0] if len(found) == 1 else np.concatenate([nothing, *found])

        return self.devices.fetch(positions, self.own, rows)

    def _has_room(self, needed: int) -> bool:
        """Whether rows of `needed` bytes may be kept from one pass to the next."""
        if not on_cpu():
            return needed <= 0.6 * self.devices.count * device_memory(free=True)
        return needed <= min(CACHE_BYTES, NEGLIGIBLE_BYTES) or needed <= cache_room(CACHE_BYTES)

    def _keeping(self, chunks: Iterator[Chunk], capacity: int) -> Iterator[Chunk]:
        """On a CPU, use one NumPy buffer: XLA's own would fault in a small page at a time."""
        buffered = self.devices.is_host and len(self.own) > self.chunk_size
        buffer = np.empty(capacity * buffered + _ALIGNMENT, np.uint8)
        buffer, kept = buffer[-buffer.ctypes.data % _ALIGNMENT :], []
        for chunk in chunks:
            rows = chunk.rows
            if buffered:
                place, buffer = np.split(buffer, [rows.nbytes])
                place = place.view(rows.dtype).reshape(rows.shape)
                place[...] = rows
                kept.append(chunk._replace(rows=jax.device_put(place, may_alias=True)))
            else:
                kept.append(chunk._replace(rows=self.devices.shard(rows)))
            if chunk.span.stop == self.own.stop:
                self._kept = kept
            yield kept[-1]


def shortlist_size(width: int) -> int:
    """How many candidates of `width` numbers are handled at once: a power of two."""
    return min(SHORTLIST_ROWS, max(512, 2 ** int(np.log2(max(1, SHORTLIST_NUMBERS // width)))))


def slices(span: range, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, span.stop)) for start in span[::size])


def read_ahead(
    launch: Launch, places: Iterable[Places], size: int, devices: Devices
) -> Iterator[Chunk]:
    """The host reads the next chunk while the devices work on this one."""
    ahead = None
    for where in places:
        count = where.stop - where.start if isinstance(where, slice) else len(where)
        current, ahead = ahead, Chunk(where, count, launch(where, size, devices))
        if current is not None:
            yield current._replace(rows=current.rows())
    if ahead is not None:
        yield ahead._replace(rows=ahead.rows())


def _fetched(chunk: Chunk, found: PyTree) -> tuple[Chunk, PyTree]:
    return chunk, jax.tree.map(np.asarray, found)


def _regrouped(runs: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    waiting = np.empty(0, np.int64)
    for run in runs:
        waiting = np.append(waiting, run)
        while len(waiting) >= size:
            yield waiting[:size]
            waiting = waiting[size:]
    if len(waiting):
        yield waiting
