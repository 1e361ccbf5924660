"""The protocol of a strategy, and the plain loop that runs one in the core."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import precision, set_at
from fisheral.errors import Argument, FisheralError, InputError, Status
from fisheral.information.state import RunningScores, first_best
from fisheral.pools.positions import Batch
from fisheral.problems.problem import Problem
from fisheral.problems.request import Request
from fisheral.search.constraints import Constraints
from fisheral.search.planning.plan import Plan, Preferences, is_simple
from fisheral.typing import Flag, Float, Index, Int, Mask, PerCandidate, PyTree, Scalar


class Picks(NamedTuple):
    """The core's result. It is void unless `status` is `Status.OK`."""

    indices: Int[jax.Array, " pick"]
    gains: Float[jax.Array, " pick"]
    status: Int[jax.Array, ""]


class Strategy(ABC):
    """A rule for choosing. Subclass it as a frozen dataclass.

    `init`, `score` and `update` are pure and keep their shapes, so they run inside `jit`, `vmap`
    and `scan`. The caller applies the mask and takes the highest score.
    """

    sums_blocks: ClassVar[bool] = True
    """Whether its gains add the blocks, so that a posterior's are yet to be averaged."""

    streams: ClassVar[bool] = False
    """Whether `select` keeps nothing for each candidate, so that a pool may be of any size."""

    uses_draws: ClassVar[bool] = False
    """Whether it reads a posterior's draws, and so does not rely on the model's gradients."""

    @abstractmethod
    def init(self, problem: Problem) -> tuple[PyTree, Index]:
        """Return the state before the first pick, and a `Status`."""

    @abstractmethod
    def score(self, state: PyTree) -> PerCandidate:
        """Return each candidate's gain if it is picked next."""

    def update(self, state: PyTree, index: Index) -> PyTree:
        """Return the state once `index` is picked. By default the scores stay as they are."""
        return state

    def pick(self, state: PyTree, mask: Mask) -> tuple[Index, Scalar, Flag]:
        """Return the winner among `mask`, its gain, and whether the scores were finite."""
        scores = self.score(state)
        try:
            chex.assert_equal_shape([jnp.asarray(scores), mask])
        except AssertionError:
            raise InputError(
                f"{type(self).__name__}.score must return one number for each of the "
                f"{len(mask)} padded candidates; it has the shape {jnp.shape(scores)}."
            ) from None
        scores = jnp.where(mask, scores, -jnp.inf)
        index = first_best(scores)
        return index, scores[index], jnp.isfinite(scores.max())

    def plan(self, request: Request, constraints: Constraints, preferences: Preferences) -> Plan:
        """Choose a batch for `select`. Only a strategy with a criterion takes constraints."""
        if not is_simple(constraints, preferences) or constraints.count is None:
            raise InputError(
                f"{type(self).__name__} takes no budget, value or constraints, since it has no "
                "criterion to trade against them. Use ",
                Argument("strategy", "DOptimal, AOptimal or IOptimal"),
                ".",
            )
        return Plan(self.choose(request, constraints.count), None)

    def choose(self, request: Request, n: int) -> Batch:
        """Make `n` picks as `run` does, with the whole pool in memory.

        A strategy overrides this to reach the same picks on a pool that is read in chunks.
        """
        problem, dtype = request.core_problem(n)
        try:
            with precision(dtype):
                indices, gains, status = map(np.asarray, _compiled_run(self, problem))
        except FisheralError:
            raise
        except Exception as cause:
            raise InputError(
                f"{type(self).__name__} failed. Its methods are traced, so write them with "
                f"jax.numpy; init returns a state and a status. {type(cause).__name__}: {cause}"
            ) from cause
        if status != Status.OK:
            raise InputError(
                f"{type(self).__name__} could not select: its status is {Status(int(status)).name}."
            )
        return Batch(indices.astype(np.int64), gains)


class FollowsScores(Strategy):
    """A strategy whose state is a `RunningScores`, which the loop of `select` can run too."""

    def score(self, state: RunningScores) -> PerCandidate:
        return state.scores

    def update(self, state: RunningScores, index: Index) -> RunningScores:
        return state.update(index)


def run(strategy: Strategy, problem: Problem) -> Picks:
    """Make `problem.n` greedy picks in one `scan`. Of gains within 1e-9, the lowest index wins."""
    state, status = strategy.init(problem)

    def turn(
        carry: tuple[PyTree, Mask], _: None
    ) -> tuple[tuple[PyTree, Mask], tuple[Index, Scalar, Flag]]:
        state, mask = carry
        index, gain, is_finite = strategy.pick(state, mask)
        if problem.n > 1:
            carry = strategy.update(state, index), set_at(mask, index, problem.replicates)
        return carry, (index, gain, is_finite)

    picks = jax.lax.scan(turn, (state, problem.mask), length=problem.n, unroll=problem.n == 1)[1]
    indices, gains, is_finite = map(jnp.asarray, picks)
    status = jnp.where((status == Status.OK) & ~is_finite.all(), Status.NOT_FINITE, status)
    return Picks(indices, gains, jnp.asarray(status, jnp.int32))


_compiled_run = jax.jit(run, static_argnums=0)
