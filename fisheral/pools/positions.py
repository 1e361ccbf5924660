"""Sets of positions in a pool: the batch that was picked, and the candidates that still may be."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fisheral.typing import Bool, Float, Mask, Positions


class Batch(NamedTuple):
    """The picked candidates, in order.

    Attributes:
        positions: their positions in the pool.
        gains: what each pick adds, given the picks before it.
    """

    positions: Positions
    gains: Float[np.ndarray, " pick"]

    @classmethod
    def empty(cls) -> "Batch":
        return cls(np.empty(0, np.int64), np.empty(0))


@dataclass(frozen=True, eq=False)
class Eligible:
    """The positions from 0 to `size` - 1, except for the sorted positions in `excluded`.

    Only those are stored, so its size does not grow with the pool's. Indexing it with a slice or an
    array of positions gives a boolean mask for them.
    """

    size: int
    excluded: Positions = field(default_factory=lambda: np.empty(0, np.int64))

    @classmethod
    def of(cls, mask: Mask) -> "Eligible":
        """Build the set from a boolean mask that is true for eligible candidates."""
        return cls(len(mask), np.flatnonzero(~mask))

    @property
    def count(self) -> int:
        """The number of eligible candidates."""
        return self.size - len(self.excluded)

    @cached_property
    def mask(self) -> Bool[np.ndarray, " candidate"]:
        """A read-only mask of the whole pool, for searches that hold arrays of that size anyway."""
        mask = self[: self.size]
        mask.flags.writeable = False
        return mask

    def __getitem__(self, which: slice | Positions) -> Bool[np.ndarray, " _"]:
        if isinstance(which, slice):
            start, stop, _ = which.indices(self.size)
            low, high = self.excluded.searchsorted((start, stop))
            mask = np.ones(stop - start, bool)
            mask[self.excluded[low:high] - start] = False
            return mask
        if not len(self.excluded):
            return np.ones(len(which), bool)
        return self.excluded.take(self.excluded.searchsorted(which), mode="clip") != which

    def after(self, picks: Positions, replicates: bool = False) -> "Eligible":
        """Return the set without `picks`, or unchanged if `replicates` allows repeats."""
        if replicates:
            return self
        new = np.unique(picks[self[picks]])
        return Eligible(self.size, np.insert(self.excluded, self.excluded.searchsorted(new), new))

    def nth(self, ranks: Positions) -> Positions:
        """Return the pool positions of the eligible candidates with these ranks, counted from 0."""
        return ranks + (self.excluded - np.arange(len(self.excluded))).searchsorted(ranks, "right")

    def first(self, most: int | None = None) -> Positions:
        """Return the `most` lowest eligible positions in ascending order, or by default all."""
        return self.nth(np.arange(self.count if most is None else min(most, self.count)))
