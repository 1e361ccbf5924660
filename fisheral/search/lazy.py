"""Minoux's lazy greedy algorithm, for scores that no pick can raise.

An old score is then an upper bound on the current one. The greedy loop runs only on the candidates
with the highest bounds, and the picks are still exactly those of the whole pool. This serves the
D-criterion for all parameters, and the strategies that rank by variance or by distance. It is five
times as fast as scoring everyone, for `CoreSet` and for D in 1,000 dimensions.
"""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from fisheral.arrays import parts
from fisheral.information.state import TIE, RunningScores, first_best
from fisheral.pools.positions import Batch
from fisheral.search.constraints import Tracker
from fisheral.search.ranking import OverPool, best_positions
from fisheral.search.sweep import Sweep
from fisheral.typing import Mask, PerCandidate, Positions


class DecreasingScores(Protocol):
    """The scores of a pool's candidates, none of which any pick can raise."""

    def bounds(self) -> OverPool:
        """Return an upper bound on every candidate's current score."""

    def among(self, positions: Positions) -> RunningScores:
        """Score these candidates in float64."""

    def add(self, picks: Batch) -> None:
        """Take note of picks, which come with their scores."""


def lazy_greedy(
    scores: DecreasingScores, eligible: Mask, count: int, replicates: bool, size: int
) -> Iterator[Batch]:
    """Make `count` greedy picks, while keeping only a shortlist's scores up to date.

    Picks come from the shortlist for as long as its best score beats the bound of every candidate
    outside it. Then the bounds are renewed and another shortlist is drawn.

    Args:
        scores: the scores, which the picks modify.
        eligible: a mask over the pool of the candidates that may be picked.
        count: the number of picks.
        replicates: whether a candidate may be picked more than once.
        size: the length of the shortlist.

    Yields:
        Runs of picks, each pick with its score when it was made.
    """
    eligible = np.array(eligible)
    while count:
        bounds = np.where(eligible, scores.bounds() if eligible.sum() > size else np.inf, -np.inf)
        listed, running, best_outside = _shortlist(scores, bounds, size)
        if not (best := running.scores.max()) and not replicates:  # then all candidates tie
            yield Batch(np.flatnonzero(eligible)[:count], np.zeros(count))
            return
        # The next pick is on the shortlist even if a candidate outside it ties.
        is_clear = best * (1 - 2 * TIE) > best_outside
        sweep = Sweep(lambda _: running, Tracker(eligible[listed], replicates))  # noqa: B023
        slots = sweep.greedy(count, floor=best_outside) if is_clear else sweep.greedy(1)
        yield (picks := Batch(listed[slots.members], np.asarray(slots.scores)))
        scores.add(picks)
        eligible[picks.positions] = replicates
        count -= len(picks.positions)


def tighten(
    bounds: OverPool, score: Callable[[Positions], PerCandidate], size: int, best: float
) -> None:
    """Replace bounds by true scores, `size` at a time, until the highest is a true score.

    This works in place, from the highest bound down. `best` is a score that is known to be reached.
    """
    close = np.flatnonzero((bounds >= best * (1 - TIE)) & (bounds > -np.inf))
    for part in parts(close[np.argsort(-bounds[close], kind="stable")], size):
        if bounds[part[0]] < best * (1 - TIE):
            break
        bounds[part] = score(part)
        best = max(best, bounds[part].max())


def _shortlist(
    scores: DecreasingScores, bounds: OverPool, size: int
) -> tuple[Positions, RunningScores, float]:
    """Return a shortlist that holds the next pick, its scores, and the highest bound outside it.

    This overwrites `bounds`.
    """
    listed = best_positions(bounds, size)
    listed = listed[bounds[listed] > -np.inf]
    running = scores.among(listed)
    bounds[listed] = -np.inf
    if bounds.max() >= (best := float(running.scores.max())) * (1 - TIE):
        tighten(bounds, lambda part: scores.among(part).scores, size, best)
        bounds[listed] = running.scores
        listed = np.union1d(best_positions(bounds, size - 1), [first_best(bounds)])
        running = scores.among(listed)
        bounds[listed] = -np.inf
    return listed, running, float(bounds.max())
