"""Choose the part of a large pool on which exchange, or greedy picks under constraints, run."""

import numpy as np

from fisheral.pools.eligible import Eligible
from fisheral.search.constraints import Constraints
from fisheral.search.problem import DesignProblem
from fisheral.search.ranking import best_positions, evenly_spaced, merged, ranks_within
from fisheral.search.sweep import Merit
from fisheral.typing import Positions


def shortlist(
    problem: DesignProblem,
    constraints: Constraints,
    members: Positions,
    available: Eligible,
    merit: Merit | None,
    keep: Positions,
) -> Positions:
    """List `keep`, the best candidates overall and in each group, and some from all over the pool.

    Args:
        problem, constraints: the design problem and what a batch must satisfy.
        members: the batch so far, given which candidates are judged.
        available: the candidates that may join the batch.
        merit: what they are ranked by, or `None` for their gains.
        keep: the members that must be listed, so that they can be swapped.

    Returns:
        At most `problem.shortlist_size` positions, in ascending order.
    """
    size, room = problem.shortlist_size, problem.shortlist_size - len(keep)
    if available.count <= room or constraints.eligible.count <= size:
        return np.union1d(available.first(), keep)
    if merit is None:  # this way keeps nothing for each candidate
        best = [problem.best(members, available, 3 * room // 4)]
    else:
        positions = available.first()
        gains = problem.gains(members)[positions]
        merits = np.asarray(merit.among(positions)(gains))
        rankings = [merits] + [
            -ranks_within(q.codes[positions], merits) for q in constraints.quotas
        ]
        if constraints.budget is not None:
            rankings.append(gains / constraints.costs_of(positions))
        share = max(1, 3 * room // 4 // len(rankings))
        best = [positions[best_positions(ranking, share)] for ranking in rankings]
    spread = available.nth(evenly_spaced(available.count, room // 4))
    return merged(size, constraints.eligible, keep, *best, spread)
