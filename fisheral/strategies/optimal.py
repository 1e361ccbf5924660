"""What the A, D and I strategies share: exact greedy on a criterion, then exchange."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp

from fisheral.arrays import Array, cond
from fisheral.errors import Status, UnidentifiedError
from fisheral.information import woodbury
from fisheral.information.criteria import Criterion, DsCriterion
from fisheral.linalg.factorization import (
    NullSpaceRegularization,
    invert,
    rank_tolerance,
    stacked,
    surely_full_rank,
    triangular,
)
from fisheral.observations.response import Measurement
from fisheral.search.planning.problem import DenseProblem
from fisheral.strategies.base import Problem, Strategy
from fisheral.strategies.request import Request


class State(NamedTuple):
    """The pool, the picks so far and the running scores."""

    criterion: Criterion
    root: Array
    rows: Array
    eligible: Array
    members: Array
    count: Array
    basis: woodbury.Basis
    running: woodbury.Running


@dataclass(frozen=True, kw_only=True)
class Optimal(Strategy):
    """A strategy that minimises a criterion. `refine=False` gives the plain greedy sequence."""

    streams = True
    aims_at_predictions: ClassVar[bool] = False

    refine: bool = True

    @abstractmethod
    def criterion(self, problem: Problem, measurement: Measurement) -> Criterion:
        """The criterion, for the core."""

    @abstractmethod
    def checked_criterion(self, request: Request) -> Criterion:
        """The same, for `select`."""

    def init(self, problem: Problem) -> tuple[State, Array]:
        measurement = problem.measure()
        return begin(
            self.criterion(problem, measurement),
            problem,
            measurement.rows,
            problem.n,
            self.aims_at_predictions,
        )

    def score(self, state: State) -> Array:
        return state.criterion.gain(state.running.scores, state.rows.shape[1] * state.rows.shape[2])

    def pick(self, state: State, mask: Array) -> tuple[Array, Array, Array]:
        """As the default, without taking the logarithm of every score."""
        scores, terms = (
            jnp.where(mask, state.running.scores, -1),
            state.rows.shape[1] * state.rows.shape[2],
        )
        index = woodbury.winner(state.criterion, scores, terms)
        return index, state.criterion.gain(scores[index], terms), jnp.isfinite(scores.max())

    def update(self, state: State, index: Array) -> State:
        return advance(state, index)

    def design_problem(self, request: Request) -> DenseProblem:
        """What `select` plans on."""
        criterion, start = self.checked_criterion(request), request.start
        blocks, _, width = request.pool.shape
        if isinstance(criterion, DsCriterion):
            rank = blocks * criterion.targets.shape[2]
        else:
            rank = blocks * width if start is None else int(start.reach.rank.sum())
        return DenseProblem(criterion, request.roots(), request.pool, max(1, rank))


def nobody_gains(request: Request) -> UnidentifiedError:
    goal = "any prediction" if request.target is None else request.target.describe()
    return UnidentifiedError(
        f"No candidate carries information about {goal}, so no batch is better than another."
    )


def starting_root(
    problem: Problem, rows: Array, targets: Array | None = None, jointly: bool = False
) -> tuple[Array, Array]:
    """The source's root, with information borrowed where it has none, and a `Status`."""
    root = jnp.asarray(problem.source.information(rows.shape[1:]), rows.dtype)
    tolerance = rank_tolerance(rows.dtype)

    def borrow(_: tuple[Array, Array]) -> tuple[Array, Array]:
        start = NullSpaceRegularization.of(root, mean_root(rows, problem.mask), tolerance)
        return start.root(), jnp.array(False) if targets is None else start.reach.not_estimable(
            targets, tolerance, jointly
        ).any()

    clear = surely_full_rank(root, invert(root), tolerance)
    start, lost = cond(~clear, borrow, (root, jnp.array(False)))
    return start, jnp.where(lost, Status.OUT_OF_REACH, Status.OK)


def begin(
    criterion: Criterion, problem: Problem, rows: Array, picks: int, jointly: bool
) -> tuple[State, Array]:
    """The state before the first of `picks` picks, and a `Status`."""
    root, status = starting_root(problem, rows, getattr(criterion, "targets", None), jointly)
    members = jnp.zeros(max(picks, 1), jnp.int32)
    scored = woodbury.restart(criterion, root, rows, members[:0], jnp.zeros(0, bool))
    return State(criterion, root, rows, problem.mask, members, jnp.int32(0), *scored), status


def advance(state: State, index: Array) -> State:
    """The state once `index` is picked."""
    members, count = state.members.at[state.count].set(index), state.count + 1
    eligible = state.eligible.at[index].set(False)
    present = jnp.arange(len(members), dtype=jnp.int32) < count
    basis, running = woodbury.follow(
        state.criterion,
        state.root,
        state.rows,
        members,
        present,
        (state.basis, state.running),
        index,
        1,
        eligible,
    )
    return state._replace(
        eligible=eligible, members=members, count=count, basis=basis, running=running
    )


def mean_root(rows: Array, mask: Array | None = None) -> Array:
    """The root of the mean of GG' over the candidates in `mask`."""
    weights = jnp.ones(len(rows), rows.dtype) if mask is None else mask.astype(rows.dtype)
    return triangular(stacked(rows * weights[:, None, None, None])) / jnp.sqrt(weights.sum())
