"""What the strategies that minimise a criterion share: exact greedy picks, then exchange."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from fisheral.arrays import set_at
from fisheral.errors import UnidentifiedError
from fisheral.information.criteria import Criterion, ICriterion
from fisheral.information.state import InformationState, RunningScores
from fisheral.pools.positions import Batch
from fisheral.problems.problem import Problem, Setting
from fisheral.problems.request import Request
from fisheral.search.constraints import Constraints
from fisheral.search.planning.plan import Plan, Preferences, plan
from fisheral.strategies.base import Strategy
from fisheral.typing import Array, Flag, Index, Int, Mask, PerCandidate, Scalar


class Progress(NamedTuple):
    """A greedy selection in the core.

    Attributes:
        start: the information before the first pick.
        running: the candidates' scores now.
        unpicked: the eligible candidates that have not been picked.
        members: the picks, in the first `picked` places.
    """

    start: InformationState
    running: RunningScores
    unpicked: Mask
    members: Int[Array, " pick"]
    picked: Index


class Minimising(Strategy):
    """A strategy that makes greedy picks in the core by following an information state's scores."""

    streams = True

    @abstractmethod
    def state(self, problem: Problem) -> tuple[InformationState, Index]:
        """Return the state of the whole pool before the first pick, and a `Status`."""

    def init(self, problem: Problem) -> tuple[Progress, Index]:
        start, status = self.state(problem)
        members = jnp.zeros(max(problem.n, 1), jnp.int32)
        return Progress(start, start.scores(), problem.mask, members, jnp.int32(0)), status

    def score(self, state: Progress) -> PerCandidate:
        return state.running.gain(state.running.scores)

    def pick(self, state: Progress, mask: Mask) -> tuple[Index, Scalar, Flag]:
        """This compares scores, which spares a logarithm for each candidate."""
        scores = jnp.where(mask, state.running.scores, -1)
        index = state.running.winner(scores)
        return index, state.running.gain(scores[index]), jnp.isfinite(scores.max())

    def update(self, state: Progress, index: Index) -> Progress:
        members, unpicked = (
            set_at(state.members, state.picked, index),
            set_at(state.unpicked, index, False),
        )
        running = state.running.update(index, 1.0, unpicked)
        present = jnp.arange(len(members), dtype=jnp.int32) <= state.picked
        running = state.start.refreshed(running, members, present)
        return Progress(state.start, running, unpicked, members, state.picked + 1)


@dataclass(frozen=True, kw_only=True)
class Optimal(Minimising):
    """A strategy that minimises a criterion. A subclass defines `criterion`, and nothing else.

    Args:
        refine: improve the greedy batch by exchange. `False` gives the plain greedy sequence.
    """

    refine: bool = True

    @abstractmethod
    def criterion(self, setting: Setting) -> Criterion | ICriterion:
        """Return what to minimise. The core traces this, and `select` runs it in NumPy."""

    def state(self, problem: Problem) -> tuple[InformationState, Index]:
        return problem.state(self.criterion(problem))

    def plan(self, request: Request, constraints: Constraints, preferences: Preferences) -> Plan:
        problem = request.design_problem(self.criterion(request))
        result = plan(problem, constraints, preferences, self.refine)
        require_gain(result.batch, request)
        return result


def require_gain(batch: Batch, request: Request) -> None:
    """Refuse a batch that gains nothing, since any other would do as well."""
    if not batch.gains.any():
        goal = "any prediction" if request.target is None else request.target.describe()
        raise UnidentifiedError(
            f"No candidate carries information about {goal}, so no batch is better than another."
        )
