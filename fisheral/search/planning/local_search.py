"""Greedy selection and Fedorov exchange under constraints.

This is how planning finds a batch when there is a budget, a quota or a spacing. It is a heuristic:
a large pool is searched through shortlists, so unlike unconstrained greedy selection it may miss
the best next pick. Batches are arrays of positions in the pool.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np

from fisheral.information.woodbury import first_best
from fisheral.pools.eligible import Eligible
from fisheral.runtime.progress import progress_bar
from fisheral.search.planning.constraints import Constraints, Tracker
from fisheral.search.planning.feasibility import feasible
from fisheral.search.planning.problem import DesignProblem
from fisheral.search.ranking import best_positions, evenly_spaced, merged, ranks_within
from fisheral.search.shortlist import SWAP_TOLERANCE

_SWEEPS, _ROUNDS, _RESTARTS = 8, 3, 12
_SMALL_BATCH, _MOST_MOVABLE = 12, 256


class Merit(Protocol):
    """A rule that ranks candidates, such as their gain or their gain per cost."""

    def __call__(self, gains: np.ndarray, listed: np.ndarray) -> np.ndarray:
        """Return the values by which to rank the candidates at `listed`, given their gains."""


def by_gain(gains: np.ndarray, listed: np.ndarray) -> np.ndarray:
    return gains


def constrained_search(problem: DesignProblem, constraints: Constraints, swap: bool) -> np.ndarray:
    """Find a good batch that meets the constraints, or raise `InfeasibleError`.

    It takes the best of a few greedy batches, which differ in how much they weigh cost. If `swap`,
    it then improves that one by exchange and by iterated local search.
    """
    merits, first_stage = _merits(constraints), problem.stages[0]
    starts = [_filled(first_stage, constraints, constraints.forced, merit) for merit in merits]
    if not (valid := [start for start in starts if constraints.hold(start)]):
        valid = [_filled(first_stage, constraints, feasible(constraints, starts[-1]), merits[-1])]
    members = min(valid, key=problem.loss)
    if not swap:
        return members
    members = _iterated_local_search(
        problem, constraints, improved(problem, constraints, members), merits
    )
    return members if constraints.count else _lengthened(problem, constraints, members, merits)


def _merits(constraints: Constraints) -> list[Merit]:
    """Return the rankings to try: by gain, and if costs matter, by forms of gain per cost."""
    costs = constraints.offers
    if constraints.budget is None or not np.ptp(costs):
        return [by_gain]

    def cheapest_of_any_use(gains: np.ndarray, listed: np.ndarray) -> np.ndarray:
        return gains**0.1 / constraints.prices(listed)

    floor = constraints.budget / constraints.count if constraints.count else np.median(costs) / 4
    tight = [cheapest_of_any_use] if constraints.budget < _SMALL_BATCH * costs.max() else []
    return [by_gain, *tight, _per_cost(constraints, 0.0), _per_cost(constraints, floor)]


def _iterated_local_search(
    problem: DesignProblem, constraints: Constraints, members: np.ndarray, merits: list[Merit]
) -> np.ndarray:
    """Repeatedly drop some members at random, refill the batch and exchange, keeping the best.

    A small batch under tight constraints has poor local optima, and is cheap to search again.
    """
    rng, restarts = np.random.default_rng(0), min(_RESTARTS, 10 * _RESTARTS // len(members))
    for restart in range(restarts if constraints.eligible.count <= problem.size else 0):
        spare = rng.permutation(_without(members, constraints.forced))
        kept, dropped = np.split(spare, [len(spare) * (restart % 3) // 3])
        others = replace(
            constraints,
            eligible=constraints.eligible.after(dropped[: 1 + 2 * restart // _RESTARTS]),
        )
        start = _filled(
            problem.stages[0],
            others,
            np.append(constraints.forced, kept),
            merits[restart % len(merits)],
        )
        if constraints.hold(start):
            members = min(members, improved(problem, constraints, start), key=problem.loss)
    return members


def _lengthened(
    problem: DesignProblem, constraints: Constraints, members: np.ndarray, merits: list[Merit]
) -> np.ndarray:
    """Try larger batches for the budget: many cheap picks may determine what a few cannot."""
    while len(members) < _SMALL_BATCH:
        more = replace(constraints, count=len(members) + 1)
        starts = (_filled(problem.stages[0], more, constraints.forced, merit) for merit in merits)
        longer = [improved(problem, more, start) for start in starts if more.hold(start)]
        if (best := min([members, *longer], key=problem.loss)) is members:
            break
        members = best
    return members


def improved(problem: DesignProblem, constraints: Constraints, members: np.ndarray) -> np.ndarray:
    """Improve a batch by exchange, or return `members` itself if no better one is found.

    The exchange runs at each stage of the problem, or for a large batch only at the last.
    """
    current = members
    for stage in problem.stages[0 if len(members) <= _MOST_MOVABLE else -1 :]:
        current = constrained_exchange(stage, constraints, current)
    return min(members, current, key=problem.loss)


def rounded(
    problem: DesignProblem, constraints: Constraints, support: np.ndarray, weights: np.ndarray
) -> np.ndarray | None:
    """Round an approximate design to a batch, and improve that by exchange.

    This gives a second start, since exchange alone can stall where only many swaps at once would
    help. The design has `weights` at the ascending positions `support`, and the candidate with the
    most weight left is taken first. Returns `None` if the batch breaks a constraint.
    """
    listed, weights = support[weights > 1e-3], weights[weights > 1e-3]
    members, tracker = list(constraints.forced), Tracker(constraints, listed, constraints.forced)
    remaining = weights - np.bincount(
        listed.searchsorted(constraints.forced), minlength=len(listed)
    )
    while (allowed := tracker.allowed()).any():
        tracker.move(index := int(np.where(allowed, remaining, -np.inf).argmax()), 1)
        remaining[index] -= 1
        members.append(listed[index])
    batch = _filled(problem.stages[0], constraints, np.array(members, np.int64), by_gain)
    if not constraints.hold(batch):
        return None
    if constraints.are_plain and len(free := batch[len(constraints.forced) :]):
        swapped = problem.polished(
            constraints.forced, constraints.open, free, constraints.replicates
        )
        if swapped is not None:
            return np.append(constraints.forced, swapped)
    return constrained_exchange(problem.stages[-1], constraints, batch)


def constrained_exchange(
    problem: DesignProblem,
    constraints: Constraints,
    members: np.ndarray,
    merit: Merit = by_gain,
    accepts: Callable[[np.ndarray], np.ndarray] | None = None,
    on_swap: Callable[[float], None] | None = None,
) -> np.ndarray:
    """Replace each member in turn by the allowed candidate of most merit, until nothing changes.

    Args:
        problem, constraints: the design problem and what a batch must satisfy.
        members: a batch that meets the constraints.
        merit: what candidates are ranked by.
        accepts: maps the rises in the loss that swaps would bring to a mask of those permitted.
        on_swap: is called with the rise in the loss after each visit, if the batch's size is fixed.

    Returns:
        The new batch, forced members first. The number of sweeps is capped.
    """
    large = constraints.eligible.count > problem.size or len(members) > _MOST_MOVABLE
    for _ in range(
        (_ROUNDS + len(members) // _MOST_MOVABLE * (merit is not by_gain)) if large else 1
    ):
        movable = _without(members, constraints.forced)
        fixed = _strongest(problem, constraints, members, movable, merit)
        movable = _without(movable, fixed)
        available = constraints.eligible.after(members, constraints.replicates).mask
        listed = _shortlist(problem, constraints, members, available, merit, movable)
        state, places = (
            _SearchState(problem, constraints, listed, members),
            listed.searchsorted(movable).tolist(),
        )
        start = sorted(places)
        for _ in range(_SWEEPS):
            before = list(places)
            for index in before:
                places.remove(index)
                places += state.replace(index, merit, accepts, on_swap)
            if sorted(before) == sorted(places):
                break
        members = np.concatenate([constraints.forced, fixed, listed[places]]).astype(np.int64)
        if start == sorted(places):
            break
    return members


class _SearchState:
    """The gains and the constraint tracker of one shortlist, which are updated together."""

    def __init__(
        self,
        problem: DesignProblem,
        constraints: Constraints,
        listed: np.ndarray,
        members: np.ndarray,
    ):
        self.constraints, self.listed = constraints, listed
        self.incremental, self.tracker = (
            problem.incremental(listed, members),
            Tracker(constraints, listed, members),
        )

    def move(self, index: int, sign: int) -> None:
        self.incremental.move(index, sign)
        self.tracker.move(index, sign)

    def fill(self, merit: Merit, most: float = np.inf) -> tuple[list[int], float]:
        """Add greedy picks while any is allowed, and return their indices and summed gain."""
        picks: list[int] = []
        total = 0.0
        while len(picks) < most and (allowed := self.tracker.allowed()).any():
            gains = self.incremental.gains()
            if (
                self.constraints.count is None
                and not gains[allowed].any()
                and not self.tracker.has_unmet_quota()
            ):
                break  # the rest of the budget would buy nothing
            picks.append(int(first_best(np.where(allowed, merit(gains, self.listed), -np.inf))))
            total += gains[picks[-1]]
            self.move(picks[-1], 1)
        return picks, total

    def replace(
        self,
        index: int,
        merit: Merit,
        accepts: Callable[[np.ndarray], np.ndarray] | None,
        on_swap: Callable[[float], None] | None,
    ) -> list[int]:
        """Remove a member, and return what replaces it: itself, a better one or cheaper ones."""
        self.move(index, -1)
        gains, allowed = self.incremental.gains(), self.tracker.allowed()
        merits = merit(gains, self.listed)
        if accepts is not None:
            allowed &= accepts(gains[index] - gains)
        best = int(first_best(np.where(allowed, merits, -np.inf)))
        if not (
            allowed[best] and merits[best] > merits[index] + SWAP_TOLERANCE * abs(merits[index])
        ):
            best = index
        if self.constraints.count is not None:
            self.move(best, 1)
            if on_swap is not None:
                on_swap(gains[index] - gains[best])
            return [best]
        gain_per_cost = _per_cost(self.constraints, 0.0)
        if (
            allowed.any()
            and first_best(np.where(allowed, gain_per_cost(gains, self.listed), -np.inf)) != best
        ):
            picks, total = self.fill(gain_per_cost)
            if total > gains[best] * (1 + SWAP_TOLERANCE):
                return picks
            for pick in picks[::-1]:
                self.move(pick, -1)
        self.move(best, 1)
        return [best, *self.fill(gain_per_cost)[0]]


def _without(members: np.ndarray, some: np.ndarray) -> np.ndarray:
    """Return `members` with one copy removed for each entry of `some`."""
    left = list(members)
    for position in some:
        left.remove(position)
    return np.array(left, np.int64)


def _strongest(
    problem: DesignProblem,
    constraints: Constraints,
    members: np.ndarray,
    movable: np.ndarray,
    merit: Merit,
) -> np.ndarray:
    """Return the members that stay fixed for a round, if there are too many to visit them all."""
    if len(movable) <= (most := min(_MOST_MOVABLE, problem.size // 2)):
        return movable[:0]
    merits = merit(problem.score_all(members)[movable], movable)
    return movable[
        np.argsort(merits / constraints.prices(movable) ** (constraints.count is None))[most:]
    ]


def _per_cost(constraints: Constraints, floor: float) -> Merit:
    return lambda gains, listed: gains / (constraints.prices(listed) + floor)


def _filled(
    problem: DesignProblem, constraints: Constraints, members: np.ndarray, merit: Merit
) -> np.ndarray:
    """Extend `members` by greedy picks for as long as the constraints allow any."""
    if len(members) == constraints.count:
        return members
    all_positions = np.arange(constraints.eligible.size)
    with progress_bar("selecting", constraints.count, "pick") as progress:
        while (allowed := Tracker(constraints, all_positions, members).allowed()).any():
            listed = _shortlist(problem, constraints, members, allowed, merit, members[:0])
            # A shortlist goes stale as the batch grows.
            most = 512 if allowed.sum() <= problem.size else max(4, len(members) // 2)
            if not (
                picks := _SearchState(problem, constraints, listed, members).fill(merit, most)[0]
            ):
                break
            members = np.append(members, listed[picks])
            progress.update(len(picks))
    return members


def _shortlist(
    problem: DesignProblem,
    constraints: Constraints,
    members: np.ndarray,
    available: np.ndarray,
    merit: Merit,
    keep: np.ndarray,
) -> np.ndarray:
    """List `keep`, the best overall, the best of each group, and some from all over the pool."""
    positions = np.flatnonzero(available)
    if len(union := np.union1d(positions, keep)) <= problem.size:
        return union
    gains, room = problem.score_all(members)[positions], problem.size - len(keep)
    merits, usable = merit(gains, positions), Eligible(len(available))
    scores = [merits] + [
        -ranks_within(quota.codes[positions], merits) for quota in constraints.quotas
    ]
    if constraints.budget is not None:
        scores.append(gains / constraints.prices(positions))
    best = [
        positions[best_positions(score, max(1, 3 * room // 4 // len(scores)))] for score in scores
    ]
    return merged(
        problem.size, usable, keep, *best, positions[evenly_spaced(len(positions), room // 4)]
    )
