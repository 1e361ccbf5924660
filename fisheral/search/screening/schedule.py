"""A cost model for screening: when to score the pool again, and how many picks to verify at once.

Its decisions affect the speed of a selection, and never the picks.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fisheral.pools.pool import Pool
from fisheral.search.screening.cached_scores import Cutoff
from fisheral.search.screening.verification import STRIDE
from fisheral.search.sweep import SLOTS
from fisheral.typing import Int

# Costs in multiply-adds, fitted on a CPU. In order, they are per shortlisted candidate in a run,
# per cubed dimension for the bound, per verified candidate, and per number read by position.
PER_LISTED = 2.5e5
PER_BOUND_CUBED = 800
_PER_CANDIDATE = 600
_PER_GATHERED_NUMBER = 80

_CACHED_NUMBERS = 2**16


class Check(NamedTuple):
    """One way to verify a run of speculative picks.

    Attributes:
        length: how many of the run's picks to verify.
        cutoff: the bound that screens out candidates, or `None` to verify against the whole pool.
        cost: the estimated multiply-adds.
    """

    length: int
    cutoff: Cutoff | None
    cost: float


@dataclass
class Schedule:
    """The costs of one selection since the pool was last scored in full.

    Attributes:
        pool: the candidates.
        forms: the number of quadratic forms that the criterion has.
        spent: the cost of verification since then.
        picked: the number of picks since then.
    """

    pool: Pool
    forms: int
    spent: float = 0.0
    picked: int = 0

    def shortlist_size(self) -> int:
        """Choose the length of the shortlist.

        A longer one makes more speculative picks correct, but each slower. That pays only if passes
        over the pool are expensive.
        """
        size = self.pool.shortlist_size
        cheap_passes = (
            self.pool.size <= 16 * size and size * np.prod(self.pool.shape) > _CACHED_NUMBERS
        )
        return size // (4 if self.pool.terms == 1 else 2) if cheap_passes else size

    def first_length(self) -> int:
        """Choose the number of picks in the first run.

        In many dimensions picks hardly affect each other, so a longer run is likely to be correct.
        """
        usual = STRIDE if self.bound_pays(STRIDE) else 4 * STRIDE
        return max(usual, min(SLOTS, self.pool.shape[2] // 8 // STRIDE * STRIDE))

    def done(self, check: Check, picked: int) -> None:
        """Record that `check` was carried out and gave `picked` picks."""
        self.spent, self.picked = self.spent + check.cost - self._overhead, self.picked + picked

    def full_check(self, count: int) -> Check:
        """Return the check of `count` picks against the whole pool, without screening."""
        return Check(count, None, self._cost(1.0, count, scored=not self.picked, gathered=False))

    def bound_pays(self, count: int) -> bool:
        """Return whether verifying against the whole pool costs enough to justify the bound."""
        blocks, _, width = self.pool.shape
        return (
            self.full_check(count).cost > 4 * self._overhead + PER_BOUND_CUBED * blocks * width**3
        )

    def best(self, ends: Int[np.ndarray, " prefix"], cutoffs: list[tuple[Cutoff, float]]) -> Check:
        """Choose the check with the lowest cost per pick, counted from the last full scoring.

        Args:
            ends: the possible numbers of picks to verify.
            cutoffs: for each, its cutoff and the share of the pool that it fails to screen out.
        """
        checks = [
            Check(int(end), cutoff, self._cost(share, end, scored=False, gathered=True))
            for end, (cutoff, share) in zip(ends, cutoffs, strict=True)
        ]
        checks.append(self.full_check(int(ends[-1])))
        overhead = self._rescoring_cost() + self.spent
        return min(checks, key=lambda check: (overhead + check.cost) / (self.picked + check.length))

    def wants_rescoring(self, check: Check, last: bool) -> bool:
        """Return whether to score the whole pool again in place of carrying out `check`.

        That is so once verification from the old scores would have paid for new ones. If this is
        the `last` check of the selection, what has been spent already does not count.
        """
        sunk = 0 if last else self.spent
        return bool(self.picked) and (
            check.cutoff is None or sunk + check.cost > 1.2 * self._rescoring_cost()
        )

    @property
    def _overhead(self) -> float:
        return PER_LISTED * self.shortlist_size()

    def _rescoring_cost(self) -> float:
        return self._cost(1.0, 0, scored=False, gathered=False)

    def _cost(self, share: float, picks: int, scored: bool, gathered: bool) -> float:
        """Estimate the cost of verifying `picks` picks against a share of the pool.

        `scored` says that the forms are cached, and `gathered` that rows are read by position.
        """
        blocks, height, width = self.pool.shape
        verification = STRIDE * -(-picks // STRIDE) * self.forms * height * (width + 32)
        row = (
            verification
            + (not scored) * width * (width + 32)
            + gathered * width * _PER_GATHERED_NUMBER
        )
        return self._overhead + share * self.pool.size * (blocks * height * row + _PER_CANDIDATE)
