"""Sequential greedy selection: each pick is the best candidate given the earlier ones.

This is the first step of a selection. Without constraints the picks are exact on a pool of any
size. Under constraints a large pool is searched through shortlists, which may miss the best pick.
"""

from collections.abc import Iterable

import numpy as np

from fisheral.arrays import pad
from fisheral.pools.positions import Batch, Eligible
from fisheral.runtime.progress import progress_bar
from fisheral.search.constraints import Constraints, Tracker
from fisheral.search.problem import DesignProblem
from fisheral.search.sweep import SLOTS, Merit
from fisheral.typing import Positions


def greedy(problem: DesignProblem, constraints: Constraints) -> Batch:
    """Make the exact greedy picks beyond the forced members, under constraints that are plain.

    Returns:
        The picks in order, each with its fall in the criterion. The batch is empty if no candidate
        gains anything.
    """
    return collected(problem.greedy_runs(constraints), constraints.picks_to_make)


def collected(runs: Iterable[Batch], count: int) -> Batch:
    """Join runs of picks into a batch, and show the progress towards `count` picks."""
    finished = [Batch.empty()]
    with progress_bar("selecting", count, "pick") as progress:
        for run in runs:
            finished.append(run)
            progress.update(len(run.positions))
    return Batch(*map(np.concatenate, zip(*finished, strict=True)))


def in_greedy_order(problem: DesignProblem, members: Positions) -> Batch:
    """Return `members` in greedy order, most useful first, with their gains."""
    members, count = np.sort(members), len(members)
    order, gains = greedy(problem.among(members), Constraints(count, Eligible(count)))
    return Batch(members[order], gains) if len(order) else Batch(members, np.zeros(count))


def filled(
    problem: DesignProblem, constraints: Constraints, members: Positions, merit: Merit
) -> Positions:
    """Extend `members` by the picks of most merit, for as long as the constraints allow any.

    If the batch has no fixed size, it ends once the rest of the budget would buy nothing.
    """
    if len(members) == constraints.count:
        return members
    everyone = np.arange(constraints.eligible.size)
    floor = 0.0 if constraints.count is None else -np.inf
    with progress_bar("selecting", constraints.count, "pick") as progress:
        while (
            allowed := Tracker.of(constraints, everyone, members, len(everyone)).allowed()
        ).any():
            available = Eligible.of(allowed)
            listed = problem.shortlist(constraints, members, available, merit, members[:0])
            # A shortlist that leaves candidates out goes stale as the batch grows.
            most = SLOTS if len(listed) == available.count else max(4, len(members) // 2)
            sweep = problem.sweep(constraints, listed, members, members)
            picks = sweep.greedy(most, merit.among(pad(listed, sweep.size)), floor).members
            if not len(picks):
                break
            members = np.append(members, listed[picks])
            progress.update(len(picks))
    return members
