"""BAIT (Ash, Goel, Krishnamurthy and Kakade, 2021)."""

from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import bucket, keep_rows, namespace, pad, set_at
from fisheral.information.criteria import LCriterion, deletion_losses
from fisheral.information.dense import DenseState, WoodburyScores
from fisheral.information.state import first_best
from fisheral.linalg.factorization import join, stacked, triangular
from fisheral.pools.averaging import average_root
from fisheral.pools.positions import Batch
from fisheral.problems.problem import Problem, Setting, mean_root
from fisheral.problems.request import Request
from fisheral.runtime.devices import on_host
from fisheral.runtime.tuning import tuning
from fisheral.search.dense import DenseDesignProblem
from fisheral.search.greedy import greedy
from fisheral.sources.dense import Seen
from fisheral.strategies.base import Strategy, run
from fisheral.strategies.optimal import Optimal, require_gain
from fisheral.typing import (
    Array,
    Float,
    Index,
    InformationRoot,
    Int,
    Mask,
    PerCandidate,
    Rows,
)


class Queue(NamedTuple):
    """The batch, which `init` chooses whole and the core's loop takes one pick at a time.

    Attributes:
        members, gains: the picks, most useful first.
        indices: the index of every candidate.
        taken: how many picks have been handed out.
    """

    members: Int[Array, " pick"]
    gains: Float[Array, " pick"]
    indices: Int[Array, " candidate"]
    taken: Index


@dataclass(frozen=True)
class Bait(Strategy):
    """Minimise tr(ΣF), with F the mean information of the labelled rows and the pool.

    It adds 2n candidates greedily (at most the pool), then drops those that are missed least. It
    uses the errors and any likelihood, but no target. A pick's gain is the rise without it.
    """

    streams = True

    def init(self, problem: Problem) -> tuple[Queue, Index]:
        rows = problem.measure().rows
        average = mean_root(rows, jnp.ones(len(rows), bool))
        criterion = _criterion(average, len(rows), problem.seen)
        count = max(1, 2 * problem.n if problem.replicates else min(2 * problem.n, len(rows)))
        members, _, status = run(_Forward(criterion), replace(problem, n=count))
        present = problem.replicates | (jnp.arange(count) < problem.mask.sum())
        kept, losses = _prune(criterion, problem.starting_root, rows[members], present, problem.n)
        indices = jnp.arange(len(rows), dtype=jnp.int32)
        return Queue(*_by_loss(members, kept, losses), indices, jnp.int32(0)), status

    def score(self, state: Queue) -> PerCandidate:
        member, gain = state.members[state.taken], state.gains[state.taken]
        return jnp.where(state.indices == member, gain, jnp.minimum(gain, 0) - 1)

    def update(self, state: Queue, index: Index) -> Queue:
        return state._replace(taken=state.taken + 1)

    def choose(self, request: Request, n: int) -> Batch:
        pool, root = request.dense.pool, request.starting_root
        criterion = _criterion(average_root(pool), pool.size, request.dense.seen).compact()
        count = 2 * n if request.replicates else min(2 * n, request.eligible.count)
        forward = greedy(DenseDesignProblem(criterion, [root], pool), request.constraints(count))
        require_gain(forward, request)
        size = bucket(count, 128)
        rows = pad(pool.take(forward.positions).astype(np.float64), size)
        with on_host(not tuning().has_float64):
            pruned = _prune(criterion, root, rows, np.arange(size) < count, n)
        kept, losses = (np.asarray(part)[:count] for part in pruned)
        return Batch(*(np.asarray(part[:n]) for part in _by_loss(forward.positions, kept, losses)))


@dataclass(frozen=True)
class _Forward(Optimal):
    """BAIT's forward stage in the core: greedy picks under a criterion that is already built."""

    built: LCriterion

    def criterion(self, setting: Setting) -> LCriterion:
        return self.built


def _criterion(average: InformationRoot, size: int, seen: Seen | None) -> LCriterion:
    """Build tr(ΣF) from the labelled rows and the mean information of a pool of `size`."""
    if seen is None or not len(seen.mask):
        return LCriterion(average.mT, jointly=True)
    labelled = keep_rows(seen.mask, seen.factors / keep_rows(seen.mask, seen.noise, 1)[..., None])
    root = join(average * size**0.5, triangular(stacked(labelled)).astype(average.dtype))
    return LCriterion(root.mT / (size + seen.mask.sum()).astype(root.dtype) ** 0.5, jointly=True)


@jax.jit
def _prune(
    criterion: LCriterion, root: InformationRoot, rows: Rows, present: Mask, keep: Index
) -> tuple[Mask, PerCandidate]:
    """Remove the candidate whose loss raises the criterion least, until `keep` remain.

    Args:
        criterion: what to keep low.
        root: the information root without the batch.
        rows: the batch's rows.
        present: a mask of the candidates that are in the batch at the start.
        keep: how many to keep.

    Returns:
        A mask of the remaining candidates, and for each of those the rise in the criterion if it
        were removed too.
    """
    state, members = DenseState(criterion, root, rows), jnp.arange(len(rows), dtype=jnp.int32)

    def drop(_: Index, carry: tuple[Mask, WoodburyScores]) -> tuple[Mask, WoodburyScores]:
        present, running = carry
        index = first_best(jnp.where(present, -deletion_losses(running.forms), -jnp.inf))
        present = set_at(present, index, False)
        running = running.update(index, -1.0, present)
        return present, cast(WoodburyScores, state.refreshed(running, members, present))

    start = present, state.given(members, present).scores()
    present, running = jax.lax.fori_loop(0, present.sum() - keep, drop, start)
    return present, deletion_losses(running.forms)


def _by_loss(
    members: Int[Array, " candidate"], kept: Mask, losses: PerCandidate
) -> tuple[Int[Array, " candidate"], PerCandidate]:
    """Sort the members and their losses: those kept first, and the most missed first among them."""
    xp = namespace(members)
    order = xp.argsort(xp.where(kept, -losses, xp.inf), stable=True)
    return members[order], losses[order]
