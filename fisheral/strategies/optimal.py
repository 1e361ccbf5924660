"""What the A, D and I strategies share: exact greedy on a criterion, then exchange."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from fisheral.design import recurrence
from fisheral.design.arrays import Array, when
from fisheral.design.criteria import Criterion
from fisheral.design.exchange import refine
from fisheral.design.greedy import Batch, greedy
from fisheral.design.information import (
    Start,
    conditioning,
    invert,
    rank_tolerance,
    stacked,
    triangular,
)
from fisheral.errors import Status, UnidentifiedError
from fisheral.sources.response import Measurement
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
    basis: recurrence.Basis
    running: recurrence.Running


@dataclass(frozen=True, kw_only=True)
class Optimal(Strategy):
    """A strategy that minimises a criterion. `refine=False` gives the plain greedy sequence."""

    refine: bool = True

    @abstractmethod
    def criterion(self, problem: Problem, measurement: Measurement) -> Criterion:
        """The criterion, for the core."""

    @abstractmethod
    def checked_criterion(self, request: Request) -> Criterion:
        """The same, for `select`."""

    def init(self, problem: Problem) -> tuple[State, Array]:
        measurement = problem.measure()
        rows, criterion = measurement.rows, self.criterion(problem, measurement)
        root = jnp.asarray(problem.source.information(rows.shape[1:]), rows.dtype)
        tolerance = rank_tolerance(rows.dtype)

        def borrow(_: tuple[Array, Array]) -> tuple[Array, Array]:
            start = Start.of(root, mean_root(rows, problem.mask), tolerance)
            targets = getattr(criterion, "targets", root[..., :0])
            return start.root(), start.reach.unreached(targets, tolerance).any()

        doubtful = ~(conditioning(root, invert(root)) < 1 / (len(root[0]) * tolerance))
        start, lost = when(doubtful, borrow, (root, jnp.array(False)))
        members = jnp.zeros(max(problem.n, 1), jnp.int32)
        scored = recurrence.restart(criterion, start, rows, members[:0], jnp.zeros(0, bool))
        state = State(criterion, start, rows, problem.mask, members, jnp.int32(0), *scored)
        finite = jnp.isfinite(rows).all()
        return state, jnp.where(
            finite, jnp.where(lost, Status.OUT_OF_REACH, Status.OK), Status.NOT_FINITE
        )

    def score(self, state: State) -> Array:
        return state.criterion.gain(state.running.scores, state.rows.shape[1] * state.rows.shape[2])

    def update(self, state: State, index: Array) -> State:
        members, count = state.members.at[state.count].set(index), state.count + 1
        eligible = state.eligible.at[index].set(False)
        running, _ = recurrence.update(
            state.criterion, state.basis, state.running, index, 1, eligible
        )
        present = jnp.arange(len(members), dtype=jnp.int32) < count
        basis, running = when(
            running.stale,
            lambda _: recurrence.restart(state.criterion, state.root, state.rows, members, present),
            (state.basis, running),
        )
        return state._replace(
            eligible=eligible, members=members, count=count, basis=basis, running=running
        )

    def choose(self, request: Request) -> Batch:
        criterion, roots = self.checked_criterion(request), request.roots()
        pool, eligible = request.pool, request.eligible
        batch = greedy(criterion, roots[0], pool, eligible, request.n, request.replicates)
        if not len(batch.positions):
            goal = "any prediction" if request.target is None else request.target.describe()
            raise UnidentifiedError(
                f"No candidate carries information about {goal}, so no batch is better than "
                "another."
            )
        return (
            refine(criterion, roots, pool, eligible, batch, request.replicates)
            if self.refine
            else batch
        )


def mean_root(rows: Array, mask: Array | None = None) -> Array:
    """The root of the mean of GG' over the candidates in `mask`."""
    weights = jnp.ones(len(rows), rows.dtype) if mask is None else mask.astype(rows.dtype)
    return triangular(stacked(rows * weights[:, None, None, None])) / jnp.sqrt(weights.sum())
