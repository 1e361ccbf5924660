"""A pool's rows, read in chunks of one shape so that no pool size ever recompiles."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.design.arrays import Array, identity_like, pad
from fisheral.design.information import stacked, triangular
from fisheral.design.recurrence import TIE

SHORTLIST_ROWS = 4096
SHORTLIST_NUMBERS = 2**21
CHUNK_ROWS = 16384
CACHE_BYTES = 2**30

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

    @classmethod
    def of(cls, rows: np.ndarray) -> "Pool":
        """A pool over rows in memory."""
        return cls(
            lambda which, size: pad(rows[which], size), len(rows), rows.shape[1:], rows.dtype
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
            for start in range(0, len(positions), size):
                part = positions[start : start + size]
                yield len(part), self.compute(part, size)
            return
        for start in range(0, self.size, size):
            rows = self._kept.get(start)
            if rows is None:
                rows = self.compute(slice(start, start + size), size)
                if self.cache and (len(self._kept) + 1) * rows.nbytes <= CACHE_BYTES:
                    self._kept[start] = rows
            yield min(size, self.size - start), rows

    def check(self) -> None:
        """Compute every row once, so that a bad one is reported whether or not it is picked."""
        for _ in self.chunks():
            pass

    def take(self, positions: np.ndarray) -> np.ndarray:
        """Some candidates' rows, on the host."""
        if self.size <= self.chunk_size:
            return np.asarray(next(self.chunks())[1])[positions]
        size = self.shortlist_size
        parts = [positions[start : start + size] for start in range(0, len(positions), size)]
        rows = [np.asarray(self.compute(part, size))[: len(part)] for part in parts]
        return np.concatenate([np.empty((0, *self.shape), self.dtype), *rows])

    def average_root(self, eligible: np.ndarray | None = None) -> np.ndarray:
        """The root of the mean of GG' over the eligible candidates.

        A Gram matrix is many times faster than QR and as exact if it is well conditioned. If not,
        it whitens the rows for another pass.
        """
        eligible = np.ones(self.size, bool) if eligible is None else eligible
        if self.size <= self.shortlist_size:
            rows = self.take(np.flatnonzero(eligible)).astype(np.float64)
            return triangular(stacked(rows)) / np.sqrt(len(rows))
        whiten = undo = None
        for _ in range(3):
            gram, start = 0, 0
            for count, rows in self.chunks():
                mask = np.pad(eligible[start : start + count], (0, len(rows) - count))
                gram, start = (
                    gram + np.asarray(_gram(rows, None if mask.all() else mask, whiten)),
                    start + count,
                )
            scale = np.sqrt(np.diagonal(gram, axis1=1, axis2=2))[:, None]
            scale = np.where(scale > 0, scale, 1)
            values, vectors = np.linalg.eigh(gram / scale / scale.mT)
            if undo is None or whiten is None:
                whiten = undo = identity_like(vectors)
            back = (vectors.mT * scale) @ undo
            root = np.sqrt(np.maximum(values, 0))[..., None] * back
            if values.min() > 1e-6:
                break
            stretch = np.sqrt(np.maximum(values, 1e-14))[..., None]
            whiten, undo = whiten @ (vectors.mT / scale / stretch).mT, stretch * back
        return triangular(root) / np.sqrt(eligible.sum())


def shortlist_size(width: int) -> int:
    """How many candidates of `width` numbers are handled at once: a power of two."""
    return min(SHORTLIST_ROWS, max(512, 2 ** int(np.log2(max(1, SHORTLIST_NUMBERS // width)))))


def best_positions(scores: np.ndarray, count: int) -> np.ndarray:
    """Where the `count` highest scores are, in order of position. Low positions win ties."""
    if count >= len(scores):
        return np.arange(len(scores))
    bar = np.partition(scores, -count)[-count]
    found = np.flatnonzero(scores >= bar)
    tied = scores[found] == bar
    return found[~tied | (np.cumsum(tied) <= count - (~tied).sum())]


def ranked(scores: np.ndarray, count: int) -> np.ndarray:
    """The positions of the `count` highest non-negative scores, best first. Low positions win ties."""
    contenders = np.flatnonzero(scores >= np.partition(scores, -count)[-count] * (1 - TIE))
    order = contenders[np.argsort(-scores[contenders], kind="stable")]
    falling = scores[order]
    groups = np.cumsum(np.concatenate([[False], falling[1:] < falling[:-1] * (1 - TIE)]))
    return order[np.lexsort((order, groups))][:count]


@jax.jit
def _gram(rows: Array, mask: Array | None, whiten: Array | None) -> Array:
    rows = rows.astype(jnp.float64)
    stack = stacked(rows if mask is None else jnp.where(mask[:, None, None, None], rows, 0))
    stack = stack if whiten is None else stack @ whiten
    return stack.mT @ stack
