"""BAIT (Ash, Goel, Krishnamurthy and Kakade, 2021)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, bucket, keep_rows, namespace, pad
from fisheral.information.criteria import LCriterion
from fisheral.information.deletion import prune
from fisheral.information.woodbury import first_best
from fisheral.linalg.factorization import join, stacked, triangular
from fisheral.pools.averaging import average_root
from fisheral.pools.batch import Batch
from fisheral.runtime.devices import on_host
from fisheral.runtime.tuning import tuning
from fisheral.search.greedy import greedy
from fisheral.sources.base import Seen
from fisheral.strategies import optimal
from fisheral.strategies.base import Problem, Strategy
from fisheral.strategies.request import Request


class State(NamedTuple):
    """The whole batch, which `init` chooses, and how much of it has been handed out."""

    batch: Batch
    places: Array
    step: Array


@dataclass(frozen=True)
class Bait(Strategy):
    """Minimise tr(ΣF), with F the mean information of the labelled rows and the pool.

    It adds 2n candidates greedily (at most the pool), then drops those that are missed least. It
    uses the errors and any likelihood, but no target. A pick's gain is the rise without it.
    """

    streams = True

    def init(self, problem: Problem) -> tuple[State, Array]:
        rows = problem.measure().rows
        criterion = _criterion(optimal.mean_root(rows), len(rows), problem.source.seen)
        count = max(1, 2 * problem.n if problem.replicates else min(2 * problem.n, len(rows)))
        state, status = optimal.begin(criterion, problem, rows, count, jointly=True)

        def add(state: optimal.State, _: None) -> tuple[optimal.State, Array]:
            eligible = problem.mask if problem.replicates else state.eligible
            index = first_best(jnp.where(eligible, state.running.scores, -1))
            return optimal.advance(state, index), eligible.any()

        state, present = jax.lax.scan(add, state, length=count)
        kept, losses = prune(criterion, state.root, rows[state.members], present, problem.n)
        return State(
            _ranked(state.members, kept, losses),
            jnp.arange(len(rows), dtype=jnp.int32),
            jnp.int32(0),
        ), status

    def score(self, state: State) -> Array:
        position, gain = (column[state.step] for column in state.batch)
        return jnp.where(state.places == position, gain, jnp.minimum(gain, 0) - 1)

    def update(self, state: State, index: Array) -> State:
        return state._replace(step=state.step + 1)

    def choose(self, request: Request) -> Batch:
        pool, root = request.pool, request.roots()[0]
        criterion = _criterion(average_root(pool), pool.size, request.seen())
        count = 2 * request.n if request.replicates else min(2 * request.n, request.eligible.count)
        members = greedy(
            criterion, root, pool, request.eligible, count, request.replicates
        ).positions
        if not len(members):
            raise optimal.nobody_gains(request)
        size = bucket(count, 128)
        rows = pad(pool.take(members).astype(np.float64), size)
        with on_host(not tuning().has_float64):
            pruned = prune(criterion, root, rows, np.arange(size) < count, request.n)
        kept, losses = (np.asarray(part)[:count] for part in pruned)
        return Batch(*(column[: request.n] for column in _ranked(members, kept, losses)))


def _criterion(average: Array, size: int, seen: Seen | None) -> LCriterion:
    """From the root of the pool's mean information."""
    if seen is None or not len(seen.mask):
        return LCriterion(average.mT)
    labelled = keep_rows(seen.mask, seen.factors / keep_rows(seen.mask, seen.noise, 1)[..., None])
    root = join(average * size**0.5, triangular(stacked(labelled)).astype(average.dtype))
    return LCriterion(root.mT / (size + seen.mask.sum()).astype(root.dtype) ** 0.5)


def _ranked(members: Array, kept: Array, losses: Array) -> Batch:
    xp = namespace(members)
    order = xp.argsort(xp.where(kept, -losses, xp.inf), stable=True)
    return Batch(members[order], losses[order])
