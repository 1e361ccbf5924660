"""Uncertainty sampling."""

from dataclasses import dataclass
from typing import NamedTuple

from fisheral.arrays import Array
from fisheral.information.criteria import project
from fisheral.linalg.factorization import invert, qr_update
from fisheral.pools.batch import Batch
from fisheral.search.lazy import lazy_greedy
from fisheral.search.variances import Variances
from fisheral.strategies.base import Problem, Strategy
from fisheral.strategies.optimal import starting_root
from fisheral.strategies.request import Request


class State(NamedTuple):
    """The information so far, and the candidates' prediction gradients and weighted rows."""

    root: Array
    gradients: Array
    rows: Array

    def variances(self) -> Array:
        return (project(invert(self.root).mT, self.gradients) ** 2).sum(axis=(0, 1, 2))

    def after(self, index: Array) -> "State":
        return self._replace(root=qr_update(self.root, self.rows[index][None]))


@dataclass(frozen=True, kw_only=True)
class MaxVariance(Strategy):
    """Take the candidate whose prediction is least certain, whatever its own error or the target.

    A pick's gain is that variance, summed over outputs.

    Args:
        diverse: let each pick lower the others' variances. `False` takes the top n as they stand.
    """

    diverse: bool = True

    def init(self, problem: Problem) -> tuple[State, Array]:
        measurement = problem.measure()
        root, status = starting_root(problem, measurement.rows)
        return State(root, measurement.gradient, measurement.rows), status

    def score(self, state: State) -> Array:
        return state.variances()

    def update(self, state: State, index: Array) -> State:
        return state.after(index) if self.diverse else state

    def choose(self, request: Request) -> Batch:
        request.pool.check()
        gradients = request.candidates.pool("gradient", cache=True).squarable()
        variances = Variances(request.roots()[0], gradients, request.pool if self.diverse else None)
        size = gradients.shortlist_size // 4
        return lazy_greedy(variances, request.eligible.mask, request.n, request.replicates, size)
