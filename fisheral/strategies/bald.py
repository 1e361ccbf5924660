"""Bayesian active learning by disagreement (Houlsby, Huszár, Ghahramani and Lengyel, 2011)."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import cond
from fisheral.information.state import first_best
from fisheral.pools.positions import Batch
from fisheral.problems.outcomes import Nats, Outcomes, SampledGains
from fisheral.problems.problem import Problem
from fisheral.problems.request import Request
from fisheral.search.greedy import greedy
from fisheral.search.problem import DesignProblem
from fisheral.search.ranking import evenly_spaced
from fisheral.sources.bayes.posterior import Posterior
from fisheral.strategies.base import Strategy
from fisheral.strategies.d_optimal import DOptimal
from fisheral.strategies.optimal import Progress, require_gain
from fisheral.typing import Array, Flag, Index, Mask, PerCandidate, PyTree, Scalar

_MOST_OUTCOMES = 2**17
"""How many candidates, times the outcomes of a label, are judged by the draws."""

_LOG_DETERMINANT = DOptimal(refine=False)


class Sampled(NamedTuple):
    """The pool's gains as the draws estimate them, and whether the best one can be trusted."""

    outcomes: Outcomes
    pool: PyTree
    error: Array
    gains: Nats
    is_trusted: Flag

    @classmethod
    def of(cls, outcomes: Outcomes, pool: PyTree, error: Array, mask: Mask) -> "Sampled":
        gains = outcomes.gains(pool, error)
        best = first_best(jnp.where(mask, gains[:, 0], -jnp.inf))
        return cls(outcomes, pool, error, gains, outcomes.trusts(gains[best]))


class State(NamedTuple):
    """Both estimates: the log determinant's with the factor that gives nats, and the draws'."""

    linear: Progress
    to_nats: Scalar
    sampled: Sampled | None


@dataclass(frozen=True)
class Bald(Strategy):
    """Maximise the batch's joint expected information about the target, or about all parameters.

    Gains are in nats. They come from a posterior's draws for as long as those can resolve them,
    and from there on from the log determinant, as they do from the start for a linear Gaussian
    model or a source without draws.
    """

    sums_blocks = False
    uses_draws = True

    def init(self, problem: Problem) -> tuple[State, Index]:
        linear, status = _LOG_DETERMINANT.init(problem)
        to_nats = jnp.asarray(problem.source.block_weight / 2, linear.running.scores.dtype)
        example = jax.tree.map(lambda leaf: leaf[0], problem.pool)
        if (outcomes := Outcomes.of(problem.source, problem.target, example)) is None:
            return State(linear, to_nats, None), status
        error = jnp.asarray(0.0 if problem.error is None else problem.error, float)
        sampled = Sampled.of(outcomes.with_room(problem.n), problem.pool, error, problem.mask)
        return State(linear, to_nats, sampled), status

    def score(self, state: State) -> PerCandidate:
        linear, sampled = state.to_nats * _LOG_DETERMINANT.score(state.linear), state.sampled
        return (
            linear
            if sampled is None
            else jnp.where(sampled.is_trusted, sampled.gains[:, 0], linear)
        )

    def update(self, state: State, index: Index) -> State:
        linear = _LOG_DETERMINANT.update(state.linear, index)

        def follow(sampled: Sampled) -> Sampled:
            outcomes, pool, error, gains, _ = sampled
            outcomes = outcomes.after(pool, error, index, gains[index])
            return Sampled.of(outcomes, pool, error, linear.unpicked)

        sampled = state.sampled and cond(state.sampled.is_trusted, follow, state.sampled)
        return State(linear, state.to_nats, sampled)

    def choose(self, request: Request, n: int) -> Batch:
        problem = request.design_problem(_LOG_DETERMINANT.criterion(request))
        first = _by_draws(request, problem, n)
        if len(first.positions) == n:
            return first
        rest = greedy(problem, replace(request.constraints(n), forced=first.positions))
        require_gain(rest, request)
        nats = rest.gains * request.source.block_weight / 2
        return Batch(np.append(first.positions, rest.positions), np.append(first.gains, nats))


def _by_draws(request: Request, problem: DesignProblem, n: int) -> Batch:
    """Make up to `n` picks, for as long as a posterior's draws can resolve their gains.

    In a large pool the draws judge only the log determinant's favourites and some from all over.
    """
    if not isinstance(request.source, Posterior):
        return Batch.empty()
    request.dense.pool.check()
    sampled = SampledGains.of(request.source, request.dense.candidates, request.target)
    if sampled is None or len(list(sampled.follow(request.pending))) < len(request.pending):
        return Batch.empty()
    eligible, size = request.eligible, _MOST_OUTCOMES // sampled.outcomes.labels
    listed = eligible.mask & (eligible.count <= size)
    if eligible.count > size:
        listed[eligible.nth(evenly_spaced(eligible.count, size // 2))] = True
        listed[problem.best(request.pending[:0], eligible, size // 2)] = True
    picks: list[tuple[int, float]] = []
    while len(picks) < n and (pick := sampled.best(listed)) is not None:
        picks.append(pick)
        listed[pick[0]] = request.replicates
    return Batch(*map(np.array, zip(*picks, strict=True))) if picks else Batch.empty()
