"""Greedy picks and exchange that keep every limit.

A large pool is searched through shortlists, so unlike the plain greedy sequence this is not exact.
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
from fisheral.search.shortlist import WORTH_A_SWAP

_SWEEPS, _ROUNDS, _KICKS = 8, 3, 12
_FEW, _MOVABLE = 12, 256


class Merit(Protocol):
    def __call__(self, gains: np.ndarray, listed: np.ndarray) -> np.ndarray:
        """What the listed candidates are ranked by."""


def by_gain(gains: np.ndarray, listed: np.ndarray) -> np.ndarray:
    return gains


def searched(problem: DesignProblem, limits: Constraints, swap: bool) -> np.ndarray:
    """The best of a few starts, which differ in how much they care about cost."""
    merits, first = _merits(limits), problem.stages[0]
    starts = [_filled(first, limits, limits.forced, merit) for merit in merits]
    if not (sound := [own for own in starts if limits.hold(own)]):
        sound = [_filled(first, limits, feasible(limits, starts[-1]), merits[-1])]
    members = min(sound, key=problem.loss)
    if not swap:
        return members
    members = _iterated_local_search(problem, limits, improved(problem, limits, members), merits)
    return members if limits.count else _lengthened(problem, limits, members, merits)


def _merits(limits: Constraints) -> list[Merit]:
    costs = limits.offers
    if limits.budget is None or not np.ptp(costs):
        return [by_gain]

    def cheapest_of_any_use(gains: np.ndarray, listed: np.ndarray) -> np.ndarray:
        return gains**0.1 / limits.prices(listed)

    floor = limits.budget / limits.count if limits.count else np.median(costs) / 4
    tight = [cheapest_of_any_use] if limits.budget < _FEW * costs.max() else []
    return [by_gain, *tight, _per_cost(limits, 0.0), _per_cost(limits, floor)]


def _iterated_local_search(
    problem: DesignProblem, limits: Constraints, members: np.ndarray, merits: list[Merit]
) -> np.ndarray:
    """A small batch under tight limits has poor local optima, and is cheap to start again."""
    rng, kicks = np.random.default_rng(0), min(_KICKS, 10 * _KICKS // len(members))
    for kick in range(kicks if limits.eligible.count <= problem.size else 0):
        spare = rng.permutation(_without(members, limits.forced))
        kept, dropped = np.split(spare, [len(spare) * (kick % 3) // 3])
        others = replace(limits, eligible=limits.eligible.after(dropped[: 1 + 2 * kick // _KICKS]))
        start = _filled(
            problem.stages[0], others, np.append(limits.forced, kept), merits[kick % len(merits)]
        )
        if limits.hold(start):
            members = min(members, improved(problem, limits, start), key=problem.loss)
    return members


def _lengthened(
    problem: DesignProblem, limits: Constraints, members: np.ndarray, merits: list[Merit]
) -> np.ndarray:
    """More and cheaper picks may determine what a few dear ones cannot."""
    while len(members) < _FEW:
        more = replace(limits, count=len(members) + 1)
        starts = (_filled(problem.stages[0], more, limits.forced, merit) for merit in merits)
        found = [improved(problem, more, own) for own in starts if more.hold(own)]
        if (best := min([members, *found], key=problem.loss)) is members:
            break
        members = best
    return members


def improved(problem: DesignProblem, limits: Constraints, members: np.ndarray) -> np.ndarray:
    """A batch that is no worse, by exchange at each stage."""
    found = members
    for stage in problem.stages[0 if len(members) <= _MOVABLE else -1 :]:
        found = exchanged(stage, limits, found)
    return min(members, found, key=problem.loss)


def rounded(
    problem: DesignProblem, limits: Constraints, support: np.ndarray, weights: np.ndarray
) -> np.ndarray | None:
    """A batch from fractional weights, improved by exchange; `None` if it breaks a limit.

    Exchange alone can stall far from the best batch, where only many swaps at once would help.
    """
    listed, weights = support[weights > 1e-3], weights[weights > 1e-3]
    members, tracker = list(limits.forced), Tracker(limits, listed, limits.forced)
    left = weights - np.bincount(listed.searchsorted(limits.forced), minlength=len(listed))
    while (allowed := tracker.allowed()).any():
        tracker.move(index := int(np.where(allowed, left, -np.inf).argmax()), 1)
        left[index] -= 1
        members.append(listed[index])
    found = _filled(problem.stages[0], limits, np.array(members, np.int64), by_gain)
    if not limits.hold(found):
        return None
    if limits.are_plain and len(free := found[len(limits.forced) :]):
        swapped = problem.polished(limits.forced, limits.open, free, limits.replicates)
        if swapped is not None:
            return np.append(limits.forced, swapped)
    return exchanged(problem.stages[-1], limits, found)


def exchanged(
    problem: DesignProblem,
    limits: Constraints,
    members: np.ndarray,
    merit: Merit = by_gain,
    admit: Callable[[np.ndarray], np.ndarray] | None = None,
    note: Callable[[float], None] | None = None,
) -> np.ndarray:
    """Give each member's place to the candidate of most merit, until nothing changes.

    `admit` says which rises in the loss a swap may bring, and `note` hears of each that it does.
    """
    large = limits.eligible.count > problem.size or len(members) > _MOVABLE
    for _ in range((_ROUNDS + len(members) // _MOVABLE * (merit is not by_gain)) if large else 1):
        movable = _without(members, limits.forced)
        held = _strongest(problem, limits, members, movable, merit)
        movable = _without(movable, held)
        open_ = limits.eligible.after(members, limits.replicates).mask
        listed = _shortlist(problem, limits, members, open_, merit, movable)
        table, places = (
            _Table(problem, limits, listed, members),
            listed.searchsorted(movable).tolist(),
        )
        start = sorted(places)
        for _ in range(_SWEEPS):
            before = list(places)
            for index in before:
                places.remove(index)
                places += table.replace(index, merit, admit, note)
            if sorted(before) == sorted(places):
                break
        members = np.concatenate([limits.forced, held, listed[places]]).astype(np.int64)
        if start == sorted(places):
            break
    return members


class _Table:
    """A board and its tracker, which move together."""

    def __init__(
        self, problem: DesignProblem, limits: Constraints, listed: np.ndarray, members: np.ndarray
    ):
        self.limits, self.listed = limits, listed
        self.incremental, self.tracker = (
            problem.incremental(listed, members),
            Tracker(limits, listed, members),
        )

    def move(self, index: int, sign: int) -> None:
        self.incremental.move(index, sign)
        self.tracker.move(index, sign)

    def fill(self, merit: Merit, most: float = np.inf) -> tuple[list[int], float]:
        """Greedy picks for as long as any is allowed, and their summed gain."""
        picks: list[int] = []
        total = 0.0
        while len(picks) < most and (allowed := self.tracker.allowed()).any():
            gains = self.incremental.gains()
            if self.limits.count is None and not gains[allowed].any() and not self.tracker.lacks():
                break  # the rest of the budget would buy nothing
            picks.append(int(first_best(np.where(allowed, merit(gains, self.listed), -np.inf))))
            total += gains[picks[-1]]
            self.move(picks[-1], 1)
        return picks, total

    def replace(
        self,
        index: int,
        merit: Merit,
        admit: Callable[[np.ndarray], np.ndarray] | None,
        note: Callable[[float], None] | None,
    ) -> list[int]:
        """Take a member out, and put in itself, a better one or several cheap ones."""
        self.move(index, -1)
        gains, allowed = self.incremental.gains(), self.tracker.allowed()
        merits = merit(gains, self.listed)
        if admit is not None:
            allowed &= admit(gains[index] - gains)
        best = int(first_best(np.where(allowed, merits, -np.inf)))
        if not (allowed[best] and merits[best] > merits[index] + WORTH_A_SWAP * abs(merits[index])):
            best = index
        if self.limits.count is not None:
            self.move(best, 1)
            if note is not None:
                note(gains[index] - gains[best])
            return [best]
        thrifty = _per_cost(self.limits, 0.0)
        if (
            allowed.any()
            and first_best(np.where(allowed, thrifty(gains, self.listed), -np.inf)) != best
        ):
            picks, total = self.fill(thrifty)
            if total > gains[best] * (1 + WORTH_A_SWAP):
                return picks
            for pick in picks[::-1]:
                self.move(pick, -1)
        self.move(best, 1)
        return [best, *self.fill(thrifty)[0]]


def _without(members: np.ndarray, some: np.ndarray) -> np.ndarray:
    """One replicate fewer for each of `some`."""
    left = list(members)
    for position in some:
        left.remove(position)
    return np.array(left, np.int64)


def _strongest(
    problem: DesignProblem,
    limits: Constraints,
    members: np.ndarray,
    movable: np.ndarray,
    merit: Merit,
) -> np.ndarray:
    """The members that sit out a round, in a batch too large to visit them all."""
    if len(movable) <= (most := min(_MOVABLE, problem.size // 2)):
        return movable[:0]
    merits = merit(problem.score_all(members)[movable], movable)
    return movable[np.argsort(merits / limits.prices(movable) ** (limits.count is None))[most:]]


def _per_cost(limits: Constraints, floor: float) -> Merit:
    return lambda gains, listed: gains / (limits.prices(listed) + floor)


def _filled(
    problem: DesignProblem, limits: Constraints, members: np.ndarray, merit: Merit
) -> np.ndarray:
    if len(members) == limits.count:
        return members
    everyone = np.arange(limits.eligible.size)
    with progress_bar("selecting", limits.count, "pick") as progress:
        while (allowed := Tracker(limits, everyone, members).allowed()).any():
            listed = _shortlist(problem, limits, members, allowed, merit, members[:0])
            # A shortlist goes stale as the batch grows.
            most = 512 if allowed.sum() <= problem.size else max(4, len(members) // 2)
            if not (picks := _Table(problem, limits, listed, members).fill(merit, most)[0]):
                break
            members = np.append(members, listed[picks])
            progress.update(len(picks))
    return members


def _shortlist(
    problem: DesignProblem,
    limits: Constraints,
    members: np.ndarray,
    open_: np.ndarray,
    merit: Merit,
    keep: np.ndarray,
) -> np.ndarray:
    """`keep`, the best overall, the best of each group, and some from all over the pool."""
    positions = np.flatnonzero(open_)
    if len(everyone := np.union1d(positions, keep)) <= problem.size:
        return everyone
    gains, room = problem.score_all(members)[positions], problem.size - len(keep)
    merits, usable = merit(gains, positions), Eligible(len(open_))
    scores = [merits] + [-ranks_within(quota.codes[positions], merits) for quota in limits.quotas]
    if limits.budget is not None:
        scores.append(gains / limits.prices(positions))
    best = [positions[best_positions(own, max(1, 3 * room // 4 // len(scores)))] for own in scores]
    return merged(
        problem.size, usable, keep, *best, positions[evenly_spaced(len(positions), room // 4)]
    )
