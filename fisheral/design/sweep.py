"""Greedy and exchange on a shortlist, as one compiled loop.

Both visit the slots of a batch in turn and give each to the best candidate. Exchange first takes
the slot's occupant out; greedy is one sweep over slots that start empty.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.design.arrays import Array, iterate, pad
from fisheral.design.criteria import Criterion, Steps
from fisheral.design.devices import lacks_float64, on_host
from fisheral.design.recurrence import Running, restart, update, winner

SLOTS = 256
"""The most picks of one call. Shapes never depend on the batch's size, so nothing recompiles."""

_WORTH_A_SWAP = 1e-8
_STEPS_BETWEEN_RESTARTS = 2 * SLOTS


class Swept(NamedTuple):
    """Per slot: its row of the shortlist, and that row's score and steps (not whitened)."""

    members: Array
    scores: Array
    steps: Steps


class _Walk(NamedTuple):
    swept: Swept
    present: Array
    eligible: Array
    visits: Array
    changed_at: Array


class Shortlist(NamedTuple):
    """Candidates in order of position, with their float64 rows padded to a fixed size."""

    positions: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, positions: np.ndarray, rows: np.ndarray, size: int) -> "Shortlist":
        return cls(positions, pad(rows, size))

    def greedy(
        self, criterion: Criterion, root: Array, eligible: Array, count: int, replicates: bool
    ) -> Swept:
        """The next `count` greedy picks."""
        return self._run(criterion, root, eligible, np.full(count, -1), False, replicates, 1, 0.0)

    def follow(self, criterion: Criterion, root: Array, members: Array) -> Swept:
        """The scores of `members`, taken in the given order."""
        everyone = np.ones(len(self.positions), bool)
        return self._run(criterion, root, everyone, members, False, True, 1, 1.0)

    def exchange(
        self,
        criterion: Criterion,
        root: Array,
        eligible: Array,
        members: Array,
        replicates: bool,
        sweeps: int,
    ) -> Swept:
        """Swap members for better candidates until a whole sweep changes nothing."""
        return self._run(
            criterion, root, eligible, members, True, replicates, sweeps, _WORTH_A_SWAP
        )

    def _run(
        self,
        criterion: Criterion,
        root: Array,
        eligible: Array,
        members: Array,
        present: bool,
        replicates: bool,
        sweeps: int,
        loyalty: float,
    ) -> Swept:
        count = len(members)
        swept = on_host(lacks_float64())(_sweep)(
            criterion,
            root,
            self.rows,
            np.pad(eligible, (0, len(self.rows) - len(eligible))),
            pad(members, SLOTS).astype(np.int32),
            (np.arange(SLOTS) < count) & present,
            count,
            replicates,
            sweeps,
            loyalty,
        )
        return jax.tree.map(lambda leaf: np.asarray(leaf)[:count], swept)


@jax.jit
def _sweep(
    criterion: Criterion,
    root: Array,
    rows: Array,
    eligible: Array,
    members: Array,
    present: Array,
    count: Array,
    replicates: Array,
    sweeps: Array,
    loyalty: Array,
) -> Swept:
    """An occupant keeps its slot unless it trails the best by more than the share `loyalty`."""
    rows = rows.astype(root.dtype)
    terms = rows.shape[1] * rows.shape[2]

    def going(walk: _Walk) -> Array:
        return walk.visits < jnp.minimum(sweeps * count, walk.changed_at + count)

    def from_fresh_scores(walk: _Walk) -> _Walk:
        basis, running = restart(criterion, root, rows, walk.swept.members, walk.present)
        deadline = walk.visits + _STEPS_BETWEEN_RESTARTS

        def move(state: tuple[_Walk, Running]) -> tuple[_Walk, Running]:
            walk, running = state
            slot = walk.visits % count
            occupant, lifting = walk.swept.members[slot], walk.present[slot]
            best = winner(criterion, jnp.where(walk.eligible, running.scores, -1), terms)
            stays = (occupant >= 0) & (
                running.scores[occupant] >= (1 - loyalty) * running.scores[best]
            )
            index = jnp.where(lifting | stays, occupant, best)
            eligible = walk.eligible.at[index].set(lifting | replicates)
            moved, steps = update(
                criterion, basis, running, index, jnp.where(lifting, -1.0, 1.0), eligible
            )
            entry = Swept(
                index, running.scores[index], tuple(s @ basis.frame.whiten.mT for s in steps)
            )
            swept = jax.tree.map(
                lambda column, value: column.at[slot].set(value), walk.swept, entry
            )
            visits = walk.visits + ~lifting
            changed_at = jnp.where(index == occupant, walk.changed_at, visits)
            return _Walk(
                swept, walk.present.at[slot].set(~lifting), eligible, visits, changed_at
            ), moved

        return iterate(
            lambda s: going(s[0]) & ~s[1].stale & (s[0].visits < deadline), move, (walk, running)
        )[0]

    empty = Swept(
        members,
        jnp.zeros(SLOTS, rows.dtype),
        (jnp.zeros((SLOTS, *rows.shape[1:]), rows.dtype),) * criterion.form_count,
    )
    return iterate(
        going, from_fresh_scores, _Walk(empty, present, eligible, jnp.array(0), jnp.array(0))
    ).swept
