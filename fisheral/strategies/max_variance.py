"""Uncertainty sampling."""

from dataclasses import dataclass

from fisheral.information.state import RunningScores
from fisheral.pools.positions import Batch
from fisheral.problems.problem import Problem
from fisheral.problems.request import Request
from fisheral.strategies.base import FollowsScores
from fisheral.typing import Index


@dataclass(frozen=True, kw_only=True)
class MaxVariance(FollowsScores):
    """Take the candidate whose prediction is least certain, whatever its own error or the target.

    A pick's gain is that variance, summed over outputs.

    Args:
        diverse: let each pick lower the others' variances. `False` takes the top n as they stand.
    """

    diverse: bool = True

    def init(self, problem: Problem) -> tuple[RunningScores, Index]:
        return problem.variances()

    def update(self, state: RunningScores, index: Index) -> RunningScores:
        return state.update(index) if self.diverse else state

    def choose(self, request: Request, n: int) -> Batch:
        return request.most_uncertain(n, self.diverse)
