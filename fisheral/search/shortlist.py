"""Greedy and exchange on a shortlist, as one compiled loop.

Both visit the slots of a batch in turn and give each to the best candidate. Exchange first takes
the slot's occupant out; greedy is one sweep over slots that start empty. The loop returns to the
host only when its scores must start afresh, so it holds no decomposition to compile.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, namespace, pad, while_loop
from fisheral.information.criteria import Criterion, UpdateVectors, WhiteningBasis
from fisheral.information.woodbury import Running, first_at_least, scored, update, winner
from fisheral.linalg.factorization import qr_update
from fisheral.runtime.devices import lacks_float64, on_host

SLOTS = 256
"""The most picks of one call. Shapes never depend on the batch's size, so nothing recompiles."""

WORTH_A_SWAP = 1e-8
_STEPS_BETWEEN_RESTARTS = 2 * SLOTS
_WORTH_A_SIZE = 2**19
"""From this many numbers on, padding costs more than compiling for a smaller shortlist."""


class Sweep(NamedTuple):
    """Per slot: its row of the shortlist, and that row's score and steps.

    A member may have won by a tie. `peaks` are the rows of the very highest scores, the `tops`.
    """

    members: Array
    scores: Array
    peaks: Array
    tops: Array
    steps: UpdateVectors


class _Rules(NamedTuple):
    """An occupant keeps its slot unless it trails the best by over the share `swap_tolerance`."""

    count: Array
    replicates: Array
    sweeps: Array = 1
    swap_tolerance: Array = 0.0


class _Walk(NamedTuple):
    swept: Sweep
    present: Array
    eligible: Array
    visits: Array
    changed_at: Array

    def going(self, rules: _Rules) -> Array:
        most = namespace(self).minimum(rules.sweeps * rules.count, self.changed_at + rules.count)
        return self.visits < most


class Shortlist(NamedTuple):
    """Candidates in order of position, with their rows padded to a fixed size."""

    positions: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, positions: np.ndarray, rows: np.ndarray, size: int) -> "Shortlist":
        short = len(rows) <= size // 8 and size * rows[0].size >= _WORTH_A_SIZE
        return cls(positions, pad(rows, size // 8 if short else size))

    def greedy(
        self,
        criterion: Criterion,
        root: Array,
        eligible: Array,
        count: int,
        replicates: bool,
        whitening: WhiteningBasis | None = None,
    ) -> Sweep:
        """The next `count` greedy picks, with steps in the rows' own coordinates.

        `whitening` is the criterion's at `root`, if that is known.
        """
        rules, done, steps = _Rules(count, replicates), 0, []
        for own, walk in self._segments(
            criterion, root, eligible, np.full(count, -1), rules, whitening
        ):
            new = (step[done : walk.visits].swapaxes(0, 1) for step in walk.swept.steps)
            steps.append([_unwhitened(step, own).swapaxes(0, 1) for step in new])
            done = walk.visits
        swept = jax.tree.map(lambda column: column[:count], walk.swept)
        return swept._replace(steps=tuple(map(np.concatenate, zip(*steps, strict=True))))

    def scores_of(self, criterion: Criterion, root: Array, members: Array) -> Array:
        """The scores of `members`, taken in the given order."""
        everyone, rules = np.ones(len(self.positions), bool), _Rules(len(members), True, 1, 1.0)
        [(_, walk)] = deque(self._segments(criterion, root, everyone, members, rules), 1)
        return walk.swept.scores[: len(members)]

    def exchange(
        self,
        criterion: Criterion,
        root: Array,
        eligible: Array,
        members: Array,
        replicates: bool,
        sweeps: int,
    ) -> Array:
        """`members`, swapped for better candidates until a whole sweep changes nothing."""
        rules = _Rules(len(members), replicates, sweeps, WORTH_A_SWAP)
        [(_, walk)] = deque(
            self._segments(criterion, root, eligible, members, rules, present=True), 1
        )
        return walk.swept.members[: len(members)]

    def _segments(
        self,
        criterion: Criterion,
        root: Array,
        eligible: Array,
        members: Array,
        rules: _Rules,
        whitening: WhiteningBasis | None = None,
        present: bool = False,
    ) -> Iterator[tuple[WhiteningBasis, _Walk]]:
        """The walk after each stretch between two fresh starts, with that stretch's frame."""
        steps = (np.zeros((SLOTS, *self.rows.shape[1:])),) * criterion.form_count
        slots = pad(members, SLOTS).astype(np.int32)
        walk = _Walk(
            Sweep(slots, np.zeros(SLOTS), slots, np.zeros(SLOTS), steps),
            (np.arange(SLOTS) < rules.count) & present,
            np.pad(eligible, (0, len(self.rows) - len(eligible))),
            np.array(0),
            np.array(0),
        )
        while walk.going(rules):
            if walk.present.any():
                whitening = criterion.whitening(
                    qr_update(root, self.rows[walk.swept.members[walk.present]])
                )
            elif whitening is None or walk.visits:
                whitening = criterion.whitening(root)
            with on_host(lacks_float64()):
                walk = jax.tree.map(
                    np.asarray, _sweep(criterion, whitening, self.rows, walk, rules)
                )
            yield whitening, walk


def _unwhitened(steps: np.ndarray, whitening: WhiteningBasis) -> np.ndarray:
    flat = steps.reshape(len(steps), -1, steps.shape[-1])
    return (flat @ whitening.whiten.mT).reshape(steps.shape)


@jax.jit
def _sweep(
    criterion: Criterion, whitening: WhiteningBasis, rows: Array, walk: _Walk, rules: _Rules
) -> _Walk:
    basis, running = scored(criterion, whitening, rows.astype(whitening.whiten.dtype))
    terms, deadline = rows.shape[1] * rows.shape[2], walk.visits + _STEPS_BETWEEN_RESTARTS

    def move(state: tuple[_Walk, Running]) -> tuple[_Walk, Running]:
        walk, running = state
        slot = walk.visits % rules.count
        occupant, lifting = walk.swept.members[slot], walk.present[slot]
        open_ = jnp.where(walk.eligible, running.scores, -1)
        best, top = winner(criterion, open_, terms), open_.max()
        stays = running.scores[occupant] >= (1 - rules.swap_tolerance) * running.scores[best]
        index = jnp.where(lifting | (stays & (occupant >= 0)), occupant, best)
        eligible = walk.eligible.at[index].set(lifting | rules.replicates)
        sign = jnp.where(lifting, -1.0, 1.0)
        moved, steps = update(criterion, basis, running, index, sign, eligible)
        entry = Sweep(index, running.scores[index], first_at_least(open_, top), top, steps)
        swept = jax.tree.map(lambda column, value: column.at[slot].set(value), walk.swept, entry)
        visits = walk.visits + ~lifting
        changed_at = jnp.where(index == occupant, walk.changed_at, visits)
        present = walk.present.at[slot].set(~lifting)
        return _Walk(swept, present, eligible, visits, changed_at), moved

    def going(state: tuple[_Walk, Running]) -> Array:
        return state[0].going(rules) & ~state[1].stale & (state[0].visits < deadline)

    return while_loop(going, move, (walk, running))[0]
