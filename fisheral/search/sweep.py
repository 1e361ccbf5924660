"""The one loop of greedy selection and exchange, with or without constraints.

A batch has a slot for each pick. A sweep visits the slots in turn, and gives each to the best
candidate that the constraints allow. Greedy selection is one sweep over slots that start empty.
Exchange first removes the slot's occupant, as in the modified Fedorov algorithm of Cook and
Nachtsheim (1980), and sweeps until nothing changes.

The loop is compiled if the scores are JAX arrays. It returns to the host when they have gone stale,
so the compiled program holds no matrix decomposition.
"""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import namespace, pad, set_at, while_loop
from fisheral.information.state import TIE, RunningScores, first_best
from fisheral.runtime.devices import on_host
from fisheral.runtime.tuning import tuning
from fisheral.search.constraints import Tracker
from fisheral.typing import Array, Bool, Flag, Float, Index, Int, PerCandidate, Positions, Scalar

SLOTS = 256
"""The most slots in one call. Arrays are padded to it, so a new batch size compiles nothing."""

_SWAP_TOLERANCE = 1e-8
"""The relative improvement that a swap must exceed."""


class Merit(NamedTuple):
    """Ranks candidates by scale·gain + bonus. A scale of 1 / cost gives the gain per cost."""

    scale: PerCandidate | float = 1.0
    bonus: PerCandidate | float = 0.0

    def __call__(self, gains: PerCandidate) -> PerCandidate:
        return self.scale * gains + self.bonus

    def among(self, positions: Positions) -> "Merit":
        """Return the same rule for only the candidates at these positions."""
        return Merit._make(
            np.asarray(term)[positions] if np.ndim(term) else np.full(len(positions), term)
            for term in self
        )


class Slots(NamedTuple):
    """What a sweep has put in each slot.

    Attributes:
        members: the picks, as indices into the list of candidates. An empty slot has -1.
        scores: their scores when they were picked.
        top_scores: the very highest merit at each pick, which without a `Merit` is a score. It
            exceeds the pick's own where a lower index won a tie.
        steps: the picks' update vectors, if the scores have any.
    """

    members: Int[Array, " *slot"]
    scores: Float[Array, " *slot"]
    top_scores: Float[Array, " *slot"]
    steps: tuple[Float[Array, "*slot block row dimension"], ...] = ()


class _Rules(NamedTuple):
    """The settings of the loop.

    Attributes:
        slots: how many slots a sweep visits.
        sweeps: the most sweeps to make.
        merit: what candidates are ranked by, or `None` for their scores.
        swap_tolerance: an occupant keeps its slot unless it trails the best by over this share.
        floor: an empty slot is filled only if the pick's score is above this, or a quota is unmet.
    """

    slots: Index
    sweeps: Index = 1
    merit: Merit | None = None
    swap_tolerance: Scalar = _SWAP_TOLERANCE
    floor: Scalar = -np.inf


class _Loop(NamedTuple):
    """The state of the loop.

    Attributes:
        slots: the slots' contents.
        present: which slots' occupants count towards the information now.
        tracker: which candidates may be picked now.
        slack: by how much swaps may still raise the criterion in all.
        visits: how many times a slot has been filled.
        changed_at: the value of `visits` when a slot last got another occupant.
        is_blocked: whether an empty slot could not be filled, which ends the search for good.
    """

    slots: Slots
    present: Bool[Array, " slot"]
    tracker: Tracker
    slack: Scalar
    visits: Index = 0
    changed_at: Index = 0
    is_blocked: Flag = False

    def is_unfinished(self, rules: _Rules) -> Flag:
        """Return whether sweeps remain and some slot has not been visited since the last change."""
        xp = namespace(self.present)
        most_visits = xp.minimum(rules.sweeps * rules.slots, self.changed_at + rules.slots)
        return (self.visits < most_visits) & xp.logical_not(self.is_blocked)


class Sweep:
    """A search on one list of candidates, as the host drives it.

    Args:
        score: computes the scores from scratch, given the indices of the picks so far.
        tracker: which candidates may be picked.
    """

    def __init__(self, score: Callable[[Positions], RunningScores], tracker: Tracker) -> None:
        self.score, self.tracker = score, tracker
        self.size = len(tracker.eligible)
        self.picked = np.empty(0, np.int64)
        self.running: RunningScores | None = None

    def greedy(self, count: int, merit: Merit | None = None, floor: float = -np.inf) -> Slots:
        """Make up to `count` more greedy picks, and at most `SLOTS`.

        There are fewer if no candidate is allowed, or if the best one's score is not above `floor`.
        The search cannot go on after that.
        """
        empty = np.full(min(count, SLOTS), -1)
        return self._run(empty, False, _Rules(len(empty), merit=merit, floor=float(floor)))

    def in_order(self, members: Positions) -> Slots:
        """Pick `members` whatever their scores, to find each one's score given those before it."""
        return self._run(members, False, _Rules(len(members), swap_tolerance=1.0))

    def exchange(
        self, members: Positions, merit: Merit | None, slack: float, sweeps: int
    ) -> Positions:
        """Swap members for better candidates until a whole sweep changes nothing.

        Args:
            members: at most `SLOTS` indices, which the tracker counts and `score` is told of.
            merit: what candidates are ranked by, or `None` for their gains.
            slack: the most by which swaps for a higher merit may raise the criterion in all.
            sweeps: the most sweeps to make.

        Returns:
            The new members, slot by slot.
        """
        rules = _Rules(len(members), sweeps, merit)
        return np.asarray(self._run(members, True, rules, slack).members)

    def _run(
        self, members: Positions, present: bool, rules: _Rules, slack: float = np.inf
    ) -> Slots:
        """Run the loop to its end, and score from scratch whenever the scores go stale."""
        occupants, blank = pad(members, SLOTS).astype(np.int32), np.zeros(SLOTS)
        with on_host(not tuning().has_float64):
            counted = np.append(self.picked, members) if present else self.picked
            running = self.running or self.score(counted)
            chex.assert_equal_shape([running.scores, self.tracker.eligible])
            steps = tuple(np.zeros((SLOTS, *step.shape)) for step in running.steps)
            slots = Slots(occupants, blank, blank, steps)
            loop = _Loop(slots, (np.arange(SLOTS) < len(members)) & present, self.tracker, slack)
            sweep = _compiled_sweep if namespace(running) is jnp else _sweep
            while True:
                # Weak and strong types would each be compiled for.
                running, loop = sweep(running, *jax.tree.map(np.asarray, (loop, rules)))
                loop, is_stale = jax.tree.map(np.asarray, (loop, running.stale))
                current = np.append(self.picked, loop.slots.members[loop.present])
                if not (is_stale and loop.is_unfinished(rules)):
                    break
                running = self.score(current)
        self.picked, self.tracker = current, loop.tracker
        self.running = None if is_stale else running
        return jax.tree.map(lambda column: column[: loop.present.sum()], loop.slots)


def _sweep(running: RunningScores, loop: _Loop, rules: _Rules) -> tuple[RunningScores, _Loop]:
    """Make moves until the search ends or the scores go stale."""

    def should_continue(carry: tuple[RunningScores, _Loop]) -> Flag:
        running, loop = carry
        return loop.is_unfinished(rules) & namespace(loop.present).logical_not(running.stale)

    return while_loop(should_continue, lambda carry: _move(*carry, rules), (running, loop))


def _move(running: RunningScores, loop: _Loop, rules: _Rules) -> tuple[RunningScores, _Loop]:
    """Remove the current slot's occupant if it is present, and otherwise fill the slot."""
    xp, scores = namespace(loop.present), running.scores
    slot = xp.mod(loop.visits, rules.slots)
    occupant, is_removal = loop.slots.members[slot], loop.present[slot]

    # Find the best candidate that is allowed, and let it in unless the occupant is as good.
    allowed = loop.tracker.allowed()
    if rules.merit is None:
        # Scores rank as gains do, and without a merit no slack is spent, so they can stand in.
        merits = gains = xp.where(allowed, scores, -1)
        best = running.winner(merits)
        kept_merit = scores[occupant]
    else:
        gains = running.gain(xp.maximum(scores, 0))
        allowed &= gains >= gains[occupant] - loop.slack
        merits = xp.where(allowed, rules.merit(gains), -xp.inf)
        best = first_best(merits)
        kept_merit = rules.merit(gains)[occupant]
    is_better = allowed[best] & (
        merits[best] - rules.swap_tolerance * abs(merits[best]) > kept_merit
    )
    index = xp.where((occupant < 0) | (is_better & ~is_removal), best, occupant)
    is_worthwhile = (scores[index] * (1 - TIE) > rules.floor) | loop.tracker.has_unmet_quota()
    is_blocked = (occupant < 0) & ~(allowed[index] & is_worthwhile)

    sign, is_filled = xp.where(is_removal, -1.0, 1.0), ~is_removal & ~is_blocked
    tracker = loop.tracker.after(index, sign)
    updated = running.update(index, sign, tracker.eligible)
    entry = Slots(index, scores[index], merits.max(), updated.steps)
    visits = loop.visits + is_filled
    return updated, _Loop(
        jax.tree.map(lambda column, value: set_at(column, slot, value), loop.slots, entry),
        set_at(loop.present, slot, is_filled),
        tracker,
        loop.slack - (gains[occupant] - gains[index]),
        visits,
        xp.where(index == occupant, loop.changed_at, visits),
        is_blocked,
    )


_compiled_sweep = jax.jit(_sweep, donate_argnums=0)
