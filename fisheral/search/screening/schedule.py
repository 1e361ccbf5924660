"""When to score the whole pool again, and how many picks to check at once."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fisheral.pools.pool import Pool
from fisheral.search.screening.cached_scores import Cutoff
from fisheral.search.screening.verification import STRIDE
from fisheral.search.shortlist import SLOTS

# Costs in multiply-adds, fitted on a CPU.
PER_LISTED = 2.5e5
PER_BOUND_CUBED = 800
_PER_CANDIDATE = 600
_PER_GATHERED_NUMBER = 80

_CACHED_NUMBERS = 2**16


class Check(NamedTuple):
    """Check `length` picks against those who pass `limit`, or with none against everyone."""

    length: int
    limit: Cutoff | None
    cost: float


@dataclass
class Schedule:
    """What has been spent on replays, and how many picks made, since the last anchor."""

    pool: Pool
    forms: int
    spent: float = 0.0
    picked: int = 0

    def shortlist_size(self) -> int:
        """A long shortlist makes runs stand. That is worth its slower picks if passes are dear."""
        size = self.pool.shortlist_size
        cheap_passes = (
            self.pool.size <= 16 * size and size * np.prod(self.pool.shape) > _CACHED_NUMBERS
        )
        return size // (4 if self.pool.terms == 1 else 2) if cheap_passes else size

    def first_length(self) -> int:
        """Of the first run. In many dimensions picks hardly affect each other, so runs stand."""
        usual = STRIDE if self.bound_pays(STRIDE) else 4 * STRIDE
        return max(usual, min(SLOTS, self.pool.shape[2] // 8 // STRIDE * STRIDE))

    def rescored(self) -> None:
        self.spent, self.picked = 0.0, 0

    def done(self, plan: Check, picked: int) -> None:
        self.spent, self.picked = self.spent + plan.cost - self._overhead, self.picked + picked

    def everyone(self, count: int) -> Check:
        return Check(count, None, self._cost(1.0, count, scored=not self.picked, gathered=False))

    def bound_pays(self, count: int) -> bool:
        blocks, _, width = self.pool.shape
        return self.everyone(count).cost > 4 * self._overhead + PER_BOUND_CUBED * blocks * width**3

    def best(self, ends: np.ndarray, limits: list[tuple[Cutoff, float]]) -> Check:
        plans = [
            Check(int(end), limit, self._cost(share, end, scored=False, gathered=True))
            for end, (limit, share) in zip(ends, limits, strict=True)
        ]
        plans.append(self.everyone(int(ends[-1])))
        overhead = self._rescoring_cost() + self.spent
        return min(plans, key=lambda plan: (overhead + plan.cost) / (self.picked + plan.length))

    def wants_rescoring(self, plan: Check, last: bool) -> bool:
        """Anchor again once replays from the old anchor would have paid for a new one."""
        sunk = 0 if last else self.spent
        return bool(self.picked) and (
            plan.limit is None or sunk + plan.cost > 1.2 * self._rescoring_cost()
        )

    @property
    def _overhead(self) -> float:
        return PER_LISTED * self.shortlist_size()

    def _rescoring_cost(self) -> float:
        return self._cost(1.0, 0, scored=False, gathered=False)

    def _cost(self, share: float, picks: int, scored: bool, gathered: bool) -> float:
        blocks, height, width = self.pool.shape
        verify = STRIDE * -(-picks // STRIDE) * self.forms * height * (width + 32)
        row = verify + (not scored) * width * (width + 32) + gathered * width * _PER_GATHERED_NUMBER
        return self._overhead + share * self.pool.size * (blocks * height * row + _PER_CANDIDATE)
