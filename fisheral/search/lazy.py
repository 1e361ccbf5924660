"""Exact greedy for scores that never rise, so that an old score bounds the new one."""

from typing import Protocol

import numpy as np

from fisheral.arrays import parts
from fisheral.information.woodbury import TIE, first_best
from fisheral.pools.batch import Batch
from fisheral.runtime.progress import progress_bar
from fisheral.search.ranking import best_positions


class DecreasingScores(Protocol):
    """Scores that no pick can raise."""

    def bounds(self) -> np.ndarray:
        """An upper bound on every candidate's score now, from one pass over the pool."""

    def watch(self, positions: np.ndarray) -> np.ndarray:
        """These candidates' float64 scores. `pick` keeps them current."""

    def pick(self, index: int) -> np.ndarray:
        """Pick one of the watched, and return all their new scores."""


def lazy_greedy(
    scores: DecreasingScores, eligible: np.ndarray, count: int, replicates: bool, size: int
) -> Batch:
    """Pick from the `size` highest bounds for as long as the pick beats every other bound."""
    eligible = eligible.copy()
    positions: list[int] = []
    gains: list[float] = []
    with progress_bar("selecting", count, "pick") as progress:
        while len(positions) < count:
            bounds = np.where(
                eligible, scores.bounds() if eligible.sum() > size else np.inf, -np.inf
            )
            listed, current, bar = _shortlist(scores, bounds, size)
            done = len(positions)
            while len(positions) < count:
                current = np.where(eligible[listed], current, -np.inf)
                index = int(first_best(current))
                if len(positions) > done and not current[index] * (1 - TIE) > bar:
                    break
                positions.append(listed[index])
                gains.append(current[index])
                eligible[listed[index]] = replicates
                if not gains[-1] and bar > -np.inf and not replicates:  # everyone ties at zero
                    rest = np.flatnonzero(eligible)[: count - len(positions)]
                    positions, gains = [*positions, *rest], gains + [0.0] * len(rest)
                current = scores.pick(index)
            progress.update(len(positions) - done)
    return Batch(np.array(positions, np.int64), np.array(gains))


def _shortlist(
    scores: DecreasingScores, bounds: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Candidates among whom is the next pick, their scores, and the highest bound of the rest."""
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
