"""Who may be picked, without an entry for each of a billion candidates."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class Eligible:
    """All of `size` positions but the `barred`, which are sorted."""

    size: int
    barred: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    @classmethod
    def of(cls, mask: np.ndarray) -> "Eligible":
        return cls(len(mask), np.flatnonzero(~mask))

    @property
    def count(self) -> int:
        return self.size - len(self.barred)

    @cached_property
    def mask(self) -> np.ndarray:
        """One entry for each candidate, for rules that hold such arrays anyway."""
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
        """Who is left once these are taken."""
        if replicates:
            return self
        new = np.unique(picks[self[picks]])
        return Eligible(self.size, np.insert(self.barred, self.barred.searchsorted(new), new))

    def nth(self, ranks: np.ndarray) -> np.ndarray:
        """The positions of the eligible with these ranks, from 0."""
        return ranks + (self.barred - np.arange(len(self.barred))).searchsorted(ranks, "right")

    def first(self, most: int | None = None) -> np.ndarray:
        """The lowest positions; by default all."""
        return self.nth(np.arange(self.count if most is None else min(most, self.count)))
