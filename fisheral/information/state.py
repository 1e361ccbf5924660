"""The information state: what is known, and what each of a list of candidates would add to it.

An `InformationState` evaluates a criterion from scratch. Its `scores` method starts a recurrence,
`RunningScores`, which follows picks and removals at a small cost for each. Both are pure pytrees,
so `select`, the core and the studies all run them, on the device.

There are two kinds of state. `dense.py` stores each candidate's information rows, and `kernel.py`
computes columns of a Gaussian process's covariance on demand.

The rule for ties is here too. It makes picks independent of rounding, chunk sizes and devices.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fisheral.arrays import namespace
from fisheral.typing import Array, Bool, Flag, Float, Index, Int, Mask, PerCandidate, Scalar

TIE = 1e-9
"""Gains within this relative distance count as tied, and the lowest index among them wins."""


def first_best(scores: PerCandidate) -> Index:
    """Return the lowest index among the scores within `TIE` of the highest."""
    best = scores.max()
    return first_at_least(scores, best - TIE * abs(best))


def first_at_least(scores: PerCandidate, threshold: Scalar) -> Index:
    """Return the lowest index whose score reaches `threshold`, which must tie with the highest.

    On a CPU this is far faster than `argmax`. Float32 cannot resolve ties, and its rounding can
    lift the threshold above every score, so there `argmax` is used after all.
    """
    xp = namespace(scores)
    if scores.dtype != np.float64:
        return scores.argmax().astype(xp.int32)
    last = len(scores) - 1
    order = xp.arange(len(scores), dtype=xp.float32 if last < 2**24 else xp.int32)
    return xp.where(scores >= threshold, order, last).min().astype(xp.int32)


@dataclass(frozen=True)
class RunningScores(ABC):
    """Each candidate's score, kept up to date as candidates join or leave a design.

    Attributes:
        scores: an increasing function of each candidate's gain if it were picked next.
        stale: whether the scores can no longer be trusted, and must be computed from scratch.
        steps: the vectors of the last update, if screening can verify a pick from them.
    """

    scores: PerCandidate
    stale: Flag = field(default=False, kw_only=True)
    steps: tuple[Float[Array, "block row dimension"], ...] = field(default=(), kw_only=True)

    @abstractmethod
    def update(self, index: Index, sign: Scalar = 1.0, eligible: Mask | bool = True) -> Self:
        """Return the scores after one change to the design.

        Args:
            index: the candidate.
            sign: 1 to add it, or -1 to remove it. Only a criterion's scores allow a removal.
            eligible: the candidates whose best score must stay accurate.
        """

    def gain(self, score: Array) -> Array:
        """Convert scores to gains. By default they are the same."""
        return score

    def winner(self, scores: PerCandidate) -> Index:
        """Return the lowest index among these scores whose gain ties with the best."""
        return first_best(scores)


class InformationState(ABC):
    """A criterion, the information so far, and a list of candidates."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of candidates, including any padding."""

    @abstractmethod
    def value(self, weights: PerCandidate) -> Scalar:
        """Evaluate the criterion once each candidate has been measured `weights` times.

        The weights may be fractions, as in an approximate design. The result is summed over blocks,
        and is differentiable with respect to the weights and to the state's own arrays.
        """

    @abstractmethod
    def sensitivities(self) -> PerCandidate:
        """Return the sensitivity function: minus the derivative of `value` at weights of zero."""

    @abstractmethod
    def given(self, members: Int[Array, " pick"]) -> Self:
        """Return the state once the candidates with these indices have been measured."""

    @abstractmethod
    def scores(self) -> RunningScores:
        """Score every candidate from scratch."""

    def refreshed(
        self, running: RunningScores, members: Int[Array, " pick"], present: Bool[Array, " pick"]
    ) -> RunningScores:
        """Score again from scratch if `running`, which has followed `members[present]`, is stale.

        This is for loops that cannot return to the host. The default suits scores that a fixed
        number of picks never makes stale.
        """
        return running
