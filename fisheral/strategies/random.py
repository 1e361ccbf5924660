"""The baseline that every other strategy must beat."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.errors import Status
from fisheral.pools.positions import Batch
from fisheral.problems.problem import Problem
from fisheral.problems.request import Request
from fisheral.strategies.base import Strategy
from fisheral.strategies.d_optimal import DOptimal
from fisheral.typing import Index, Mask, PerCandidate, PRNGKeyArray

State = tuple[PRNGKeyArray, Mask]


@dataclass(frozen=True)
class Random(Strategy):
    """Pick uniformly at random, by `seed`.

    `select` reports the gains that `DOptimal` would credit these picks with.
    """

    streams = True

    def init(self, problem: Problem) -> tuple[State, Index]:
        return (problem.key, problem.mask), Status.OK

    def score(self, state: State) -> PerCandidate:
        return jax.random.uniform(state[0], state[1].shape, jnp.float32)

    def update(self, state: State, index: Index) -> State:
        return jax.random.split(state[0])[0], state[1]

    def choose(self, request: Request, n: int) -> Batch:
        """This draws n positions and no scores, so a seed gives other picks than in the core."""
        rows, eligible = request.dense, request.eligible
        rows.pool.check()
        ranks = np.random.default_rng(request.seed).choice(eligible.count, n, request.replicates)
        problem = rows.design_problem(DOptimal().criterion(rows))
        return problem.in_order(eligible.nth(ranks), ranks[:0])
