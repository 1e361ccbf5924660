"""Who gets on a shortlist. These choices affect a greedy selection's speed, never its picks."""

import numpy as np

from fisheral.information.woodbury import TIE
from fisheral.linalg.factorization import column_norms
from fisheral.pools.eligible import Eligible
from fisheral.pools.pool import Chunk

Scored = tuple[np.ndarray, np.ndarray]
"""Positions in ascending order, and their scores."""


def best_positions(scores: np.ndarray, count: int) -> np.ndarray:
    """Where the `count` highest scores are, in order of position. Low positions win ties."""
    if count >= len(scores):
        return np.arange(len(scores))
    bar = np.partition(scores, -count)[-count]
    found = np.flatnonzero(scores >= bar)
    tied = scores[found] == bar
    return found[~tied | (np.cumsum(tied) <= count - (~tied).sum())]


def ranked(scores: np.ndarray, count: int) -> np.ndarray:
    """Where the `count` highest non-negative scores are, best first, by the rule for ties."""
    tie_set = np.flatnonzero(scores >= np.partition(scores, -count)[-count] * (1 - TIE))
    order = tie_set[np.argsort(-scores[tie_set], kind="stable")]
    falling = scores[order]
    groups = np.cumsum(np.concatenate([[False], falling[1:] < falling[:-1] * (1 - TIE)]))
    return order[np.lexsort((order, groups))][:count]


def ranks_within(codes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Each candidate's place among those with its code, from 0 for the highest score."""
    order = np.lexsort((-scores, codes))
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order)) - codes[order].searchsorted(codes[order])
    return ranks


class TopK:
    """The `count` eligible candidates with the highest scores from `floor` up, over a pass."""

    def __init__(self, count: int, eligible: Eligible, floor: float = -np.inf) -> None:
        self.count, self.eligible, self.bar = count, eligible, floor
        self.positions, self.scores, self.held = [np.empty(0, np.int64)], [np.empty(0)], 0

    def offer(self, chunk: Chunk, scores: np.ndarray) -> None:
        """Chunks come in order of position. A score that overflowed to NaN is a high one."""
        members = np.flatnonzero(~(scores[: chunk.used] < self.bar))
        members = members[self.eligible[chunk.positions(members)]]
        self.positions.append(chunk.positions(members))
        self.scores.append(np.fmin(scores[members], np.inf))
        self.held += len(members)
        if self.held > 2 * self.count:
            positions, scores = self.own()
            self.positions, self.scores, self.held = [positions], [scores], len(scores)
            self.bar = float(scores.min())

    def own(self) -> Scored:
        """This process's leaders, in order of position."""
        return top_k((np.concatenate(self.positions), np.concatenate(self.scores)), self.count)


def top_k(scored: Scored, count: int) -> Scored:
    positions, scores = scored
    best = best_positions(scores, count)
    return positions[best], scores[best]


def evenly_spaced(size: int, count: int) -> np.ndarray:
    """Positions from all over a pool. On a dense grid the best scores share one neighbourhood."""
    return np.linspace(0, size - 1, count).astype(np.int64)


def around(positions: np.ndarray, size: int, count: int) -> np.ndarray:
    """`positions` and about `count` neighbours, ever farther apart with the distance."""
    steps = np.geomspace(1, max(1, size // 256), max(1, count // 2 // len(positions))).astype(
        np.int64
    )
    offsets = np.concatenate([[0], steps, -steps])
    return np.clip(offsets[:, None] + positions, 0, size - 1).ravel()


def merged(size: int, eligible: Eligible, *groups: np.ndarray) -> np.ndarray:
    """Up to `size` distinct eligible positions in ascending order. Earlier groups get in first."""
    positions = np.concatenate(groups)
    positions = positions[eligible[positions]]
    return np.sort(positions[np.sort(np.unique(positions, return_index=True)[1])[:size]])


def earlier_twins(
    rows: np.ndarray, positions: np.ndarray, others: np.ndarray, other_positions: np.ndarray
) -> np.ndarray:
    """Which rows equal one of `others`, in order of position, that lies before them."""
    if not len(others):
        return np.zeros(len(rows), bool)
    rows, others = rows.reshape(len(rows), -1), others.reshape(len(others), -1)
    mix = np.random.default_rng(0).normal(size=rows.shape[1]) / column_norms(others[:64])
    mix = mix.astype(rows.dtype)
    keys, first = np.unique(np.einsum("ij,j->i", others, mix), return_index=True)
    match = first[np.searchsorted(keys, np.einsum("ij,j->i", rows, mix)).clip(max=len(keys) - 1)]
    return (other_positions[match] < positions) & (others[match] == rows).all(axis=1)
