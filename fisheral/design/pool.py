"""A pool's rows, read in chunks of one shape so that no pool size ever recompiles."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.design.arrays import Array, identity_like, pad, parts
from fisheral.design.information import stacked, triangular

SHORTLIST_ROWS = 4096
SHORTLIST_NUMBERS = 2**21
CHUNK_ROWS = 16384
CACHE_BYTES = 2**30
_ALIGNMENT = 64

Rows = slice | np.ndarray


@dataclass
class Pool:
    """Candidates' rows on demand, with the axes (candidate, block, row, dimension).

    `compute(which, size)` returns the rows at a slice or at positions, padded to `size` by
    repeating the last.
    """

    compute: Callable[[Rows, int], Array]
    size: int
    shape: tuple[int, ...]
    dtype: np.dtype
    cache: bool = False
    _kept: dict[int, Array] = field(default_factory=dict)
    _buffer: np.ndarray = field(default_factory=lambda: np.empty(0))

    @classmethod
    def of(cls, rows: np.ndarray) -> "Pool":
        """A pool over rows in memory."""
        return cls(
            lambda which, size: pad(rows[which], size), len(rows), rows.shape[1:], rows.dtype
        )

    def among(self, positions: np.ndarray) -> "Pool":
        """A part of it."""
        if len(positions) <= 4 * self.shortlist_size:
            return Pool.of(self.take(positions))
        return Pool(
            lambda which, size: self.compute(positions[which], size),
            len(positions),
            self.shape,
            self.dtype,
            self.cache,
        )

    @property
    def terms(self) -> int:
        """Blocks times rows."""
        return self.shape[0] * self.shape[1]

    @property
    def shortlist_size(self) -> int:
        return shortlist_size(int(np.prod(self.shape)) * self.shape[1])

    @property
    def chunk_size(self) -> int:
        factor = CHUNK_ROWS / SHORTLIST_ROWS
        large = int(self.shortlist_size * factor)
        return large if self.size > 4 * large else self.shortlist_size

    def chunks(self, positions: np.ndarray | None = None) -> Iterator[tuple[int, Array]]:
        """(how many rows are real, the padded rows) over the pool or over some positions."""
        size = self.chunk_size
        if positions is not None:
            for part in parts(positions, size):
                yield len(part), self.compute(part, size)
            return
        for start in range(0, self.size, size):
            rows = self._kept.get(start)
            if rows is None:
                rows = self.compute(slice(start, start + size), size)
                if self.cache and (len(self._kept) + 1) * rows.nbytes <= CACHE_BYTES:
                    rows = self._kept[start] = self._keep(rows)
            yield min(size, self.size - start), rows

    def _keep(self, rows: Array) -> Array:
        """On a CPU, use one NumPy buffer: XLA's own would fault in a small page at a time."""
        if self.size <= len(rows) or jax.default_backend() != "cpu":
            return jax.device_put(rows)
        if not self._kept:
            capacity = min(CACHE_BYTES, rows.nbytes * -(-self.size // len(rows)))
            buffer = np.empty(capacity + _ALIGNMENT, np.uint8)
            self._buffer = buffer[-buffer.ctypes.data % _ALIGNMENT :]
        place = (
            self._buffer[len(self._kept) * rows.nbytes :][: rows.nbytes]
            .view(rows.dtype)
            .reshape(rows.shape)
        )
        place[...] = rows
        return jax.device_put(place, may_alias=True)

    def check(self) -> None:
        """Compute every row once, so that a bad one is reported whether or not it is picked."""
        for _ in self.chunks():
            pass

    def take(self, positions: np.ndarray) -> np.ndarray:
        """Some candidates' rows, on the host."""
        if self.size <= self.chunk_size:
            return np.asarray(next(self.chunks())[1])[positions]
        size = self.shortlist_size
        rows = [
            np.asarray(self.compute(part, size))[: len(part)] for part in parts(positions, size)
        ]
        return np.concatenate([np.empty((0, *self.shape), self.dtype), *rows])

    def average_root(self, eligible: np.ndarray | None = None, exact: bool = True) -> np.ndarray:
        """The root of the mean of GG' over the eligible candidates.

        A Gram matrix is many times faster than QR, and as good if it is well conditioned. If it is
        not, it whitens the rows for another pass. Unless `exact`, the rows' own precision will do.
        """
        count = self.size if eligible is None else int(eligible.sum())
        if self.size <= self.shortlist_size:
            rows = self.take(np.arange(self.size) if eligible is None else np.flatnonzero(eligible))
            return triangular(stacked(rows.astype(np.float64))) / np.sqrt(count)
        whiten = undo = identity_like(np.empty((self.shape[0], self.shape[2], self.shape[2])))
        for attempt in range(3):
            dtype = np.dtype(np.float64) if exact or attempt else self.dtype
            gram = self._gram(eligible, whiten if attempt else None, dtype)
            if not np.isfinite(gram).all() and dtype != np.float64:
                return self.average_root(eligible)
            scale = np.sqrt(np.diagonal(gram, axis1=1, axis2=2))[:, None]
            scale = np.where(scale > 0, scale, 1)
            values, vectors = np.linalg.eigh(gram / scale / scale.mT)
            back = (vectors.mT * scale) @ undo
            root = np.sqrt(np.maximum(values, 0))[..., None] * back
            if values.min() > (1e-6 if dtype == np.float64 else 1e-2):
                break
            stretch = np.sqrt(np.maximum(values, 100 * np.finfo(dtype).eps))[..., None]
            whiten, undo = whiten @ (vectors.mT / scale / stretch).mT, stretch * back
        return triangular(root) / np.sqrt(count)

    def _gram(
        self, eligible: np.ndarray | None, whiten: np.ndarray | None, dtype: np.dtype
    ) -> np.ndarray:
        blocks, _, width = self.shape
        gram, start = np.zeros((blocks, width, width)), 0
        for count, rows in self.chunks():
            mask = np.arange(len(rows)) < count
            if eligible is not None:
                mask[:count] = eligible[start : start + count]
            gram, start = (
                _add_gram(gram, rows, None if mask.all() else mask, whiten, dtype),
                start + count,
            )
        return np.asarray(gram)


def shortlist_size(width: int) -> int:
    """How many candidates of `width` numbers are handled at once: a power of two."""
    return min(SHORTLIST_ROWS, max(512, 2 ** int(np.log2(max(1, SHORTLIST_NUMBERS // width)))))


@jax.jit(static_argnums=4)
def _add_gram(
    gram: Array, rows: Array, mask: Array | None, whiten: Array | None, dtype: np.dtype
) -> Array:
    rows = rows.astype(dtype)
    stack = stacked(rows if mask is None else jnp.where(mask[:, None, None, None], rows, 0))
    stack = stack if whiten is None else stack @ whiten
    if len(stack) == 1:  # XLA transposes a batch of one before it multiplies
        return gram + stack[0].T @ stack[0]
    return gram + stack.mT @ stack
