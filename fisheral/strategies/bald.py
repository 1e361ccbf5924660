"""Bayesian active learning by disagreement (Houlsby, Huszár, Ghahramani and Lengyel, 2011)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, PyTree, cond, parts, precision
from fisheral.information.mixtures import Scenarios
from fisheral.information.woodbury import TIE, first_best
from fisheral.linalg.factorization import qr_update
from fisheral.observations.candidates import cast
from fisheral.pools.batch import Batch
from fisheral.pools.eligible import Eligible
from fisheral.search.greedy import in_order
from fisheral.search.passes import top_scorers
from fisheral.search.ranking import evenly_spaced
from fisheral.strategies import optimal
from fisheral.strategies.base import Problem, Strategy
from fisheral.strategies.d_optimal import DOptimal
from fisheral.strategies.outcomes import Outcomes
from fisheral.strategies.request import Request

_MOST_OUTCOMES = 2**17
"""How many candidates, times the outcomes of a label, are judged by the draws."""

_CHUNK = 128
_LOG_DETERMINANT = DOptimal(refine=False)


class Sampled(NamedTuple):
    """The estimate from draws. `gains` is (candidate, 2), and `so_far` the batch's own."""

    outcomes: Outcomes
    pool: PyTree
    error: Array
    scenarios: Scenarios
    gains: Array
    so_far: Array
    trusted: Array


class State(NamedTuple):
    linear: optimal.State
    weight: Array
    sampled: Sampled | None


@dataclass(frozen=True)
class Bald(Strategy):
    """Maximise the batch's joint expected information about the target, or about all parameters.

    Gains are in nats. They come from a posterior's draws for as long as those can resolve them,
    and from there on from the log determinant, as they do from the start for a linear Gaussian
    model or a source without draws.
    """

    sums_blocks = False

    def init(self, problem: Problem) -> tuple[State, Array]:
        linear, status = _LOG_DETERMINANT.init(problem)
        state = State(linear, jnp.asarray(problem.source.block_weight / 2, linear.root.dtype), None)
        example = jax.tree.map(lambda leaf: leaf[0], problem.pool)
        if (outcomes := Outcomes.of(problem.source, problem.target, example)) is None:
            return state, status
        error = jnp.asarray(0.0 if problem.error is None else problem.error, float)
        error = error if error.ndim else jnp.broadcast_to(error, len(problem.mask))
        start = outcomes.start(problem.n), None, jnp.zeros(2), jnp.array(True)
        sampled = Sampled(outcomes, problem.pool, error, *start)
        return state._replace(sampled=_scored(sampled, problem.mask)), status

    def score(self, state: State) -> Array:
        linear, sampled = state.weight * _LOG_DETERMINANT.score(state.linear), state.sampled
        return (
            linear if sampled is None else jnp.where(sampled.trusted, sampled.gains[:, 0], linear)
        )

    def update(self, state: State, index: Array) -> State:
        linear = optimal.advance(state.linear, index)

        def follow(sampled: Sampled) -> Sampled:
            row = jax.tree.map(lambda leaf: leaf[index], (sampled.pool, sampled.error))
            scenarios = sampled.scenarios.after(sampled.outcomes.channel(*row))
            later = sampled._replace(
                scenarios=scenarios, so_far=sampled.so_far + sampled.gains[index]
            )
            return _scored(later, linear.eligible)

        sampled = state.sampled and cond(state.sampled.trusted, follow, state.sampled)
        return state._replace(linear=linear, sampled=sampled)

    def choose(self, request: Request) -> Batch:
        request.pool.check()
        eligible = request.eligible.mask.copy()
        found: list[tuple[int, float]] = []
        walk = _Walk(request)
        if walk.outcomes and len(list(walk.follow(request.pending))) == len(request.pending):
            listed = _shortlist(request, _MOST_OUTCOMES // walk.outcomes.labels)
            while len(found) < request.n and (pick := walk.best(eligible & listed)) is not None:
                found.append(pick)
                eligible[pick[0]] = request.replicates
        positions = np.array([position for position, _ in found], np.int64)
        gains = np.array([gain for _, gain in found])
        if len(found) == request.n:
            return Batch(positions, gains)
        later = request
        if found:  # a copy computes the rows and roots again
            waiting = np.append(request.pending, positions)
            later = replace(
                request, n=request.n - len(found), eligible=Eligible.of(eligible), pending=waiting
            )
        problem = _LOG_DETERMINANT.design_problem(later)
        rest = problem.plain(positions[:0], later.eligible, later.n, later.replicates, False)
        if not len(rest.positions):
            raise optimal.nobody_gains(request)
        halves = rest.gains * request.source.block_weight / 2
        return Batch(np.append(positions, rest.positions), np.append(gains, halves))


def joint_gain(request: Request) -> float:
    """The information in all the candidates together, by the chain rule."""
    positions = np.arange(request.candidates.size)
    gains = list(_Walk(request).follow(positions))
    if len(gains) < len(positions):
        root = qr_update(request.roots()[0], request.pool.take(positions[: len(gains)]))
        criterion = _LOG_DETERMINANT.checked_criterion(request)
        rest = in_order(criterion, root, request.pool, positions[len(gains) :])
        gains += list(rest.gains * request.source.block_weight / 2)
    return float(sum(gains))


def _shortlist(request: Request, size: int) -> np.ndarray:
    """Whom the draws judge: all, or the log determinant's favourites and some from all over."""
    if (eligible := request.eligible).count <= size:
        return eligible.mask
    criterion, root = _LOG_DETERMINANT.checked_criterion(request), request.roots()[0]
    listed = np.zeros(eligible.size, bool)
    listed[eligible.nth(evenly_spaced(eligible.count, size // 2))] = True
    listed[top_scorers(criterion, root, request.pool, eligible, size // 2)[0]] = True
    return listed


def _scored(sampled: Sampled, mask: Array) -> Sampled:
    gains = sampled.outcomes.gains(sampled.scenarios, sampled.pool, sampled.error)
    best = gains[first_best(jnp.where(mask, gains[:, 0], -jnp.inf))]
    return sampled._replace(gains=gains, trusted=sampled.outcomes.trusts(sampled.so_far, best))


class _Walk:
    """The estimate from draws on a pool of any size, until it saturates.

    What a label tells of all the parameters never rises as the batch grows, and bounds what it
    tells of a target. So a candidate is scored again only while its old bound could win.
    """

    def __init__(self, request: Request) -> None:
        self.candidates, self.so_far, self.fresh = request.candidates.whole(), np.zeros(2), True
        self.bounds = np.full(self.candidates.size, np.inf)
        example = self.candidates.example()
        with precision(self.candidates.dtype):
            source, target = cast((request.source, request.target), self.candidates.dtype)
            self.outcomes = Outcomes.of(source, target, example)
            if self.outcomes is not None:
                self.before, self.scenarios = self.outcomes.start(1), self.outcomes.start(9)

    def follow(self, positions: np.ndarray) -> Iterator[float]:
        """Take these picks, and yield their gains for as long as they can be trusted."""
        for position in positions if self.outcomes is not None else ():
            if not self._take(position, gains := self._gains(np.array([position]), 1)[0]):
                return
            yield gains[0]

    def best(self, eligible: np.ndarray) -> tuple[int, float] | None:
        """Take the next pick, if its gain can be trusted."""
        if not len(order := np.flatnonzero(eligible)):
            return None
        gains = np.full((len(eligible), 2), -np.inf)
        top = -np.inf
        for part in parts(order[np.argsort(-self.bounds[order], kind="stable")], _CHUNK):
            if self.bounds[part[0]] < top * (1 - TIE):
                break
            gains[part] = self._gains(part, _CHUNK)
            self.bounds[part], top = gains[part, 1], max(top, gains[part, 0].max())
        index = int(first_best(gains[:, 0]))
        return (index, gains[index, 0]) if self._take(index, gains[index]) else None

    def _gains(self, positions: np.ndarray, size: int) -> np.ndarray:
        scenarios = self.before if self.fresh else self.scenarios
        with precision(self.candidates.dtype):
            found = _gains(self.outcomes, scenarios, *self.candidates.inputs(positions, size))
        return np.asarray(found)[: len(positions)]

    def _take(self, position: int, gains: np.ndarray) -> bool:
        assert self.outcomes is not None
        if not self.outcomes.trusts(self.so_far, gains):
            return False
        row = self.candidates.inputs(np.array([position]), 1)
        with precision(self.candidates.dtype):
            self.scenarios = _after(self.outcomes, self.scenarios, *row)
        self.so_far, self.fresh = self.so_far + gains, False
        return True


_gains = jax.jit(Outcomes.gains)


@jax.jit
def _after(outcomes: Outcomes, scenarios: Scenarios, x: PyTree, error: Array) -> Scenarios:
    row = jax.tree.map(lambda leaf: leaf[0] if leaf.ndim else leaf, (x, error))
    return scenarios.after(outcomes.channel(*row))
