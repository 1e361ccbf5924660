"""Greedy selection and exchange on a shortlist of candidates, as one compiled loop in float64.

A batch has a slot for each pick. Both algorithms visit the slots in turn and give each to the best
candidate, with Woodbury updates of all scores. Exchange first removes the slot's occupant, as in
the modified Fedorov algorithm of Cook and Nachtsheim (1980). Greedy selection is one sweep over
slots that start empty.

The loop returns to the host when the scores must be computed again from the information factor, so
the compiled program holds no matrix decomposition.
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
from fisheral.runtime.devices import on_host
from fisheral.runtime.tuning import tuning

SLOTS = 256
"""The most picks in one call. Arrays are padded to it, so a new batch size compiles nothing."""

SWAP_TOLERANCE = 1e-8
"""The relative improvement that a swap must exceed."""

_STEPS_BETWEEN_RESTARTS = 2 * SLOTS
_LARGE_SHORTLIST_NUMBERS = 2**19
"""From this many numbers on, padding costs more time than compiling for a smaller shortlist."""


class Sweep(NamedTuple):
    """What a sweep has put in each slot. Every array has the slot as its first axis.

    Attributes:
        members: the picks, as indices into the shortlist.
        scores: their scores when they were picked.
        top_members: the candidates with the very highest score at each pick. They differ from
            `members` where a lower index won a tie.
        top_scores: those highest scores.
        steps: the picks' update vectors, each as (slot, block, row, dimension).
    """

    members: Array
    scores: Array
    top_members: Array
    top_scores: Array
    steps: UpdateVectors


class _LoopSettings(NamedTuple):
    """The settings of the loop, which makes at most `sweeps` sweeps over `count` slots.

    An occupant keeps its slot unless it trails the best score by over the share `swap_tolerance`.
    """

    count: Array
    replicates: Array
    sweeps: Array = 1
    swap_tolerance: Array = 0.0


class _LoopState(NamedTuple):
    """The state of the loop.

    Attributes:
        sweep: the slots' contents.
        present: which slots' occupants count towards the information now.
        eligible: which candidates may be picked now.
        visits: how many times a slot has been filled.
        changed_at: the value of `visits` when a slot last got another occupant.
    """

    sweep: Sweep
    present: Array
    eligible: Array
    visits: Array
    changed_at: Array

    def should_continue(self, settings: _LoopSettings) -> Array:
        """Return whether sweeps remain and some slot has not been visited since the last change."""
        most = namespace(self).minimum(
            settings.sweeps * settings.count, self.changed_at + settings.count
        )
        return self.visits < most


class Shortlist(NamedTuple):
    """A few candidates on which a search runs in one compiled loop.

    Attributes:
        positions: their positions in the pool, ascending.
        rows: their rows, padded to a fixed size, as (candidate, block, row, dimension).
    """

    positions: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, positions: np.ndarray, rows: np.ndarray, size: int) -> "Shortlist":
        """Pad `rows` to `size`, or to an eighth of it if they fit and full padding is costly."""
        short = len(rows) <= size // 8 and size * rows[0].size >= _LARGE_SHORTLIST_NUMBERS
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
        """Make the next greedy picks among the shortlisted candidates.

        Args:
            criterion: what to minimise.
            root: the information factor before these picks.
            eligible: a mask over the shortlist of the candidates that may be picked.
            count: the number of picks, at most `SLOTS`.
            replicates: whether a candidate may be picked more than once.
            whitening: the criterion's basis at `root`, if the caller already has it.

        Returns:
            `count` slots, with update vectors in the rows' original coordinates and not whitened.
        """
        settings, done, steps = _LoopSettings(count, replicates), 0, []
        for segment_basis, loop in self._segments(
            criterion, root, eligible, np.full(count, -1), settings, whitening
        ):
            new = (step[done : loop.visits].swapaxes(0, 1) for step in loop.sweep.steps)
            steps.append([_unwhitened(step, segment_basis).swapaxes(0, 1) for step in new])
            done = loop.visits
        sweep = jax.tree.map(lambda column: column[:count], loop.sweep)
        return sweep._replace(steps=tuple(map(np.concatenate, zip(*steps, strict=True))))

    def scores_of(self, criterion: Criterion, root: Array, members: Array) -> Array:
        """Return the score of each of `members`, given those before it."""
        all_eligible, settings = (
            np.ones(len(self.positions), bool),
            _LoopSettings(len(members), True, 1, 1.0),
        )
        [(_, loop)] = deque(self._segments(criterion, root, all_eligible, members, settings), 1)
        return loop.sweep.scores[: len(members)]

    def exchange(
        self,
        criterion: Criterion,
        root: Array,
        eligible: Array,
        members: Array,
        replicates: bool,
        sweeps: int,
    ) -> Array:
        """Swap members for better candidates until a whole sweep changes nothing.

        Args:
            criterion: what to minimise.
            root: the information factor without `members`.
            eligible: a mask over the shortlist of the candidates that may enter the batch.
            members: the batch, as at most `SLOTS` indices into the shortlist.
            replicates: whether a candidate may fill several slots.
            sweeps: the most sweeps to make.

        Returns:
            The new members, slot by slot.
        """
        settings = _LoopSettings(len(members), replicates, sweeps, SWAP_TOLERANCE)
        [(_, loop)] = deque(
            self._segments(criterion, root, eligible, members, settings, present=True), 1
        )
        return loop.sweep.members[: len(members)]

    def _segments(
        self,
        criterion: Criterion,
        root: Array,
        eligible: Array,
        members: Array,
        settings: _LoopSettings,
        whitening: WhiteningBasis | None = None,
        present: bool = False,
    ) -> Iterator[tuple[WhiteningBasis, _LoopState]]:
        """Run the loop, and yield the basis and the state after each stretch between restarts.

        `present` says whether `members` start in the design. A member of -1 is an empty slot.
        """
        steps = (np.zeros((SLOTS, *self.rows.shape[1:])),) * criterion.form_count
        slots = pad(members, SLOTS).astype(np.int32)
        loop = _LoopState(
            Sweep(slots, np.zeros(SLOTS), slots, np.zeros(SLOTS), steps),
            (np.arange(SLOTS) < settings.count) & present,
            np.pad(eligible, (0, len(self.rows) - len(eligible))),
            np.array(0),
            np.array(0),
        )
        while loop.should_continue(settings):
            if loop.present.any():
                whitening = criterion.whitening(
                    qr_update(root, self.rows[loop.sweep.members[loop.present]])
                )
            elif whitening is None or loop.visits:
                whitening = criterion.whitening(root)
            with on_host(not tuning().has_float64):
                loop = jax.tree.map(
                    np.asarray, _sweep(criterion, whitening, self.rows, loop, settings)
                )
            yield whitening, loop


def _unwhitened(steps: np.ndarray, whitening: WhiteningBasis) -> np.ndarray:
    """Map update vectors from the whitening basis back to the original coordinates."""
    flat = steps.reshape(len(steps), -1, steps.shape[-1])
    return (flat @ whitening.whiten.mT).reshape(steps.shape)


@jax.jit
def _sweep(
    criterion: Criterion,
    whitening: WhiteningBasis,
    rows: Array,
    loop: _LoopState,
    settings: _LoopSettings,
) -> _LoopState:
    """Fill slots until the search ends or the scores need a restart.

    Each step removes the current slot's occupant if it is present, and fills the slot otherwise.
    """
    basis, running = scored(criterion, whitening, rows.astype(whitening.whiten.dtype))
    terms, deadline = rows.shape[1] * rows.shape[2], loop.visits + _STEPS_BETWEEN_RESTARTS

    def move(state: tuple[_LoopState, Running]) -> tuple[_LoopState, Running]:
        loop, running = state
        slot = loop.visits % settings.count
        occupant, removing = loop.sweep.members[slot], loop.present[slot]
        eligible_scores = jnp.where(loop.eligible, running.scores, -1)
        best, top = winner(criterion, eligible_scores, terms), eligible_scores.max()
        stays = running.scores[occupant] >= (1 - settings.swap_tolerance) * running.scores[best]
        index = jnp.where(removing | (stays & (occupant >= 0)), occupant, best)
        eligible = loop.eligible.at[index].set(removing | settings.replicates)
        sign = jnp.where(removing, -1.0, 1.0)
        updated, steps = update(criterion, basis, running, index, sign, eligible)
        entry = Sweep(
            index, running.scores[index], first_at_least(eligible_scores, top), top, steps
        )
        sweep = jax.tree.map(lambda column, value: column.at[slot].set(value), loop.sweep, entry)
        visits = loop.visits + ~removing
        changed_at = jnp.where(index == occupant, loop.changed_at, visits)
        present = loop.present.at[slot].set(~removing)
        return _LoopState(sweep, present, eligible, visits, changed_at), updated

    def should_continue(state: tuple[_LoopState, Running]) -> Array:
        return state[0].should_continue(settings) & ~state[1].stale & (state[0].visits < deadline)

    return while_loop(should_continue, move, (loop, running))[0]
