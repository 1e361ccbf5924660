"""The baseline that every other strategy must beat."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array
from fisheral.errors import Status
from fisheral.pools.batch import Batch
from fisheral.search.greedy import in_order
from fisheral.strategies.base import Problem, Strategy
from fisheral.strategies.d_optimal import DOptimal
from fisheral.strategies.request import Request


@dataclass(frozen=True)
class Random(Strategy):
    """Pick uniformly at random, by `seed`.

    `select` reports the gains that `DOptimal` would credit these picks with.
    """

    streams = True

    def init(self, problem: Problem) -> tuple[tuple[Array, Array], Array]:
        return (problem.key, problem.mask), jnp.int32(Status.OK)

    def score(self, state: tuple[Array, Array]) -> Array:
        return jax.random.uniform(state[0], state[1].shape, jnp.float32)

    def update(self, state: tuple[Array, Array], index: Array) -> tuple[Array, Array]:
        return jax.random.split(state[0])[0], state[1]

    def choose(self, request: Request) -> Batch:
        request.pool.check()
        rng = np.random.default_rng(request.seed)
        positions = request.eligible.nth(
            rng.choice(request.eligible.count, request.n, request.replicates)
        )
        return in_order(
            DOptimal().checked_criterion(request), request.roots()[0], request.pool, positions
        )
