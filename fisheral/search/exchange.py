"""Fedorov exchange: improve a batch by swapping its members for better candidates.

This is the second step of a selection, with or without constraints. The swaps run in `sweep.py`,
and this module chooses which members and which outside candidates take part.
"""

from collections.abc import Sequence

import numpy as np

from fisheral.arrays import pad
from fisheral.runtime.progress import progress_bar
from fisheral.search.constraints import Constraints
from fisheral.search.problem import DesignProblem
from fisheral.search.ranking import best_positions
from fisheral.search.sweep import SLOTS, Merit
from fisheral.typing import Positions

_ROUNDS = 3
"""How many shortlists are tried, if one cannot hold the pool or the batch."""


def exchange(
    problem: DesignProblem,
    constraints: Constraints,
    members: Positions,
    merit: Merit | None = None,
    most_loss: float = np.inf,
) -> Positions:
    """Replace each member in turn by the best allowed candidate, until nothing changes.

    Args:
        problem, constraints: the design problem and what a batch must satisfy.
        members: a batch that meets the constraints, with the forced members first.
        merit: what candidates are ranked by. By default it is their gain.
        most_loss: how high swaps for a higher merit may take the criterion.

    Returns:
        The new batch, slot by slot.
    """
    is_large = constraints.eligible.count > problem.shortlist_size or len(members) > SLOTS
    # Another merit than the gain may have to move every member.
    rounds = _ROUNDS + (len(members) // SLOTS if merit else 0) if is_large else 1
    merit = merit or (None if constraints.are_plain else Merit())
    with progress_bar("refining", rounds, "round") as progress:
        for _ in range(rounds if len(members) > len(constraints.forced) else 0):
            slots = _movable_slots(problem, constraints, members, merit or Merit())
            outside = constraints.eligible.after(members, constraints.replicates)
            listed = problem.shortlist(constraints, members, outside, merit, members[slots])
            sweep = problem.sweep(constraints, listed, np.delete(members, slots), members)
            chosen = sweep.exchange(
                listed.searchsorted(members[slots]),
                merit and merit.among(pad(listed, sweep.size)),
                most_loss - problem.loss(members) if most_loss < np.inf else np.inf,
                problem.sweeps,
            )
            if np.array_equal(members[slots], listed[chosen]):
                break
            members = members.copy()
            members[slots] = listed[chosen]
            progress.update()
    return members


def exchange_in_stages(
    stages: Sequence[DesignProblem], constraints: Constraints, members: Positions
) -> Positions:
    """Run the exchange at each stage, and return `members` itself unless the result is better."""
    current = members
    for stage in stages:
        current = exchange(stage, constraints, current)
    return members if current is members else min(members, current, key=stages[-1].loss)


def _movable_slots(
    problem: DesignProblem, constraints: Constraints, members: Positions, merit: Merit
) -> Positions:
    """Return the slots to visit in a round: those not forced, or as many of the weakest as fit."""
    slots = np.arange(len(constraints.forced), len(members))
    if len(slots) <= (most := min(SLOTS, problem.shortlist_size // 2)):
        return slots
    merits = np.asarray(merit.among(members[slots])(problem.gains(members, members[slots])))
    if constraints.count is None:
        merits = merits / constraints.costs_of(members[slots])
    return slots[best_positions(-merits, most)]
