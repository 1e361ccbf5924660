"""Minoux's lazy greedy algorithm, for scores that no pick can raise.

An old score is then an upper bound on the current one. Only the candidates with the highest bounds
are kept up to date, and the picks are still exactly the greedy ones. This serves the D-criterion
for all parameters, and the strategies that rank by variance or by distance.
"""

from typing import Protocol

import numpy as np

from fisheral.arrays import parts
from fisheral.information.woodbury import TIE, first_best
from fisheral.pools.batch import Batch
from fisheral.runtime.progress import progress_bar
from fisheral.search.ranking import best_positions


class DecreasingScores(Protocol):
    """The scores of a pool's candidates, none of which any pick can raise."""

    def bounds(self) -> np.ndarray:
        """Return an upper bound on every candidate's current score, as (candidate,)."""

    def watch(self, positions: np.ndarray) -> np.ndarray:
        """Return these candidates' scores in float64, and make them the ones that `pick` tracks."""

    def pick(self, index: int) -> np.ndarray:
        """Pick the tracked candidate with this index, and return the new scores of all tracked."""


def lazy_greedy(
    scores: DecreasingScores, eligible: np.ndarray, count: int, replicates: bool, size: int
) -> Batch:
    """Make `count` greedy picks, while keeping only a shortlist's scores up to date.

    Picks come from the shortlist for as long as its best score beats the bound of every candidate
    outside it. Then the bounds are renewed and another shortlist is drawn.

    Args:
        scores: the scores, which the picks modify.
        eligible: a mask over the pool of the candidates that may be picked.
        count: the number of picks.
        replicates: whether a candidate may be picked more than once.
        size: the length of the shortlist.

    Returns:
        The picks, each with its score when it was picked.
    """
    eligible = eligible.copy()
    positions: list[int] = []
    gains: list[float] = []
    with progress_bar("selecting", count, "pick") as progress:
        while len(positions) < count:
            bounds = np.where(
                eligible, scores.bounds() if eligible.sum() > size else np.inf, -np.inf
            )
            listed, current, best_outside = _shortlist(scores, bounds, size)
            done = len(positions)
            while len(positions) < count:
                current = np.where(eligible[listed], current, -np.inf)
                index = int(first_best(current))
                if len(positions) > done and not current[index] * (1 - TIE) > best_outside:
                    break
                positions.append(listed[index])
                gains.append(current[index])
                eligible[listed[index]] = replicates
                if (
                    not gains[-1] and best_outside > -np.inf and not replicates
                ):  # all scores are zero
                    rest = np.flatnonzero(eligible)[: count - len(positions)]
                    positions, gains = [*positions, *rest], gains + [0.0] * len(rest)
                current = scores.pick(index)
            progress.update(len(positions) - done)
    return Batch(np.array(positions, np.int64), np.array(gains))


def _shortlist(
    scores: DecreasingScores, bounds: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return a shortlist that holds the next pick, its scores, and the highest bound outside it.

    This overwrites `bounds`.
    """
    listed = best_positions(bounds, size)
    listed = listed[bounds[listed] > -np.inf]
    current = scores.watch(listed)
    bounds[listed] = current
    close = np.flatnonzero(bounds >= current.max() * (1 - TIE))
    if len(unseen := np.setdiff1d(close, listed, assume_unique=True)):
        for part in parts(unseen, size):
            bounds[part] = scores.watch(part)
        listed = np.union1d(best_positions(bounds, size - 1), [first_best(bounds)])
        current = scores.watch(listed)
    bounds[listed] = -np.inf
    return listed, current, float(bounds.max())
