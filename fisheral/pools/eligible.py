"""The set of candidates that may still be picked.

It is stored as the list of those that may not, so its size does not grow with the pool's.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class Eligible:
    """The positions from 0 to `size` - 1, except for the sorted positions in `barred`.

    Indexing it with a slice or an array of positions gives a boolean mask for them.
    """

    size: int
    barred: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    @classmethod
    def of(cls, mask: np.ndarray) -> "Eligible":
        """Build the set from a boolean mask that is true for eligible candidates."""
        return cls(len(mask), np.flatnonzero(~mask))

    @property
    def count(self) -> int:
        """The number of eligible candidates."""
        return self.size - len(self.barred)

    @cached_property
    def mask(self) -> np.ndarray:
        """A read-only mask of the whole pool, for searches that hold arrays of that size anyway."""
        mask = self[: self.size]
        mask.flags.writeable = False
        return mask

    def __getitem__(self, which: slice | np.ndarray) -> np.ndarray:
        if isinstance(which, slice):
            start, stop, _ = which.indices(self.size)
            low, high = self.barred.searchsorted((start, stop))
            mask = np.ones(stop - start, bool)
            mask[self.barred[low:high] - start] = False
            return mask
        if not len(self.barred):
            return np.ones(len(which), bool)
        return self.barred.take(self.barred.searchsorted(which), mode="clip") != which

    def after(self, picks: np.ndarray, replicates: bool = False) -> "Eligible":
        """Return the set without `picks`, or unchanged if `replicates` allows repeats."""
        if replicates:
            return self
        new = np.unique(picks[self[picks]])
        return Eligible(self.size, np.insert(self.barred, self.barred.searchsorted(new), new))

    def nth(self, ranks: np.ndarray) -> np.ndarray:
        """Return the pool positions of the eligible candidates with these ranks, counted from 0."""
        return ranks + (self.barred - np.arange(len(self.barred))).searchsorted(ranks, "right")

    def first(self, most: int | None = None) -> np.ndarray:
        """Return the `most` lowest eligible positions in ascending order, or by default all."""
        return self.nth(np.arange(self.count if most is None else min(most, self.count)))
