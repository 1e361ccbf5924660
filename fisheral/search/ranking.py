"""Partial sorting of scores, and the heuristics that decide which candidates are shortlisted.

A shortlist is the part of a large pool on which a search works in float64. Its contents affect the
speed of an unconstrained greedy selection, but never the picks.
"""

import numpy as np

from fisheral.information.state import TIE
from fisheral.linalg.factorization import column_norms
from fisheral.pools.pool import Chunk
from fisheral.pools.positions import Batch, Eligible
from fisheral.typing import Array, Bool, Float, Int, Positions, Rows

OverPool = Float[np.ndarray, " candidate"]
"""A number for each candidate of a pool, on the host."""

Scored = tuple[Positions, Float[np.ndarray, " _"]]
"""Positions in ascending order, and their scores."""


def best_positions(scores: OverPool, count: int) -> Positions:
    """Return the indices of the `count` highest scores, ascending. Low indices win exact ties."""
    if count >= len(scores):
        return np.arange(len(scores))
    threshold = np.partition(scores, -count)[-count]
    reaching = np.flatnonzero(scores >= threshold)
    tied = scores[reaching] == threshold
    return reaching[~tied | (np.cumsum(tied) <= count - (~tied).sum())]


def ranked(scores: OverPool, eligible: Eligible, picks: int, replicates: bool) -> Batch:
    """Return the greedy batch for scores that no pick changes: the highest, best first.

    No score may be negative. Scores within `TIE` of each other are ordered by position.
    """
    scores, count = np.where(eligible.mask, scores, -1), 1 if replicates else picks
    tie_set = np.flatnonzero(scores >= np.partition(scores, -count)[-count] * (1 - TIE))
    order = tie_set[np.argsort(-scores[tie_set], kind="stable")]
    descending = scores[order]
    tie_groups = np.cumsum(np.concatenate([[False], descending[1:] < descending[:-1] * (1 - TIE)]))
    positions = np.resize(order[np.lexsort((order, tie_groups))][:count], picks)
    return Batch(positions, scores[positions])


def ranks_within(
    codes: Int[np.ndarray, " candidate"], scores: OverPool
) -> Int[np.ndarray, " candidate"]:
    """Rank each candidate among those with the same group code, from 0 for the highest score."""
    order = np.lexsort((-scores, codes))
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order)) - codes[order].searchsorted(codes[order])
    return ranks


class TopK:
    """Collects the `count` highest-scoring eligible candidates during a pass over a pool.

    Scores below `floor` are ignored. The memory that it takes does not grow with the pool.
    """

    def __init__(self, count: int, eligible: Eligible, floor: float = -np.inf) -> None:
        self.count, self.eligible, self.threshold = count, eligible, floor
        self.positions, self.scores, self.held = [np.empty(0, np.int64)], [np.empty(0)], 0

    def offer(self, chunk: Chunk, scores: OverPool) -> None:
        """Consider a chunk's scores. Chunks must arrive in order of position.

        A score that has overflowed to NaN counts as infinite.
        """
        members = np.flatnonzero(~(scores[: chunk.used] < self.threshold))
        members = members[self.eligible[chunk.positions(members)]]
        self.positions.append(chunk.positions(members))
        self.scores.append(np.fmin(scores[members], np.inf))
        self.held += len(members)
        if self.held > 2 * self.count:
            positions, scores = self.result()
            self.positions, self.scores, self.held = [positions], [scores], len(scores)
            self.threshold = float(scores.min())

    def result(self) -> Scored:
        """Return the best candidates that this process has seen, in order of position."""
        return top_k((np.concatenate(self.positions), np.concatenate(self.scores)), self.count)


def top_k(scored: Scored, count: int) -> Scored:
    """Keep the `count` candidates with the highest scores, still in order of position."""
    positions, scores = scored
    best = best_positions(scores, count)
    return positions[best], scores[best]


def evenly_spaced(size: int, count: int) -> Positions:
    """Return `count` positions spread evenly over a pool of `size`.

    Shortlists include them because on a dense grid the best scores all lie in one neighbourhood.
    """
    return np.linspace(0, size - 1, count).astype(np.int64)


def merged(size: int, eligible: Eligible, *groups: Positions) -> Positions:
    """Merge groups of positions into at most `size` distinct eligible ones, in ascending order.

    If there are too many, earlier groups and earlier entries take precedence.
    """
    positions = np.concatenate(groups)
    positions = positions[eligible[positions]]
    return np.sort(positions[np.sort(np.unique(positions, return_index=True)[1])[:size]])


def has_earlier_duplicate(
    rows: Rows,
    positions: Positions,
    others: Float[Array, "other block row dimension"],
    other_positions: Positions,
) -> Bool[np.ndarray, " candidate"]:
    """Find the candidates whose rows exactly duplicate those of one at a lower position.

    Such a candidate loses every tie to the earlier one. Rows are matched by a random projection and
    then compared in full.

    Args:
        rows, positions: the candidates to test.
        others, other_positions: the candidates to compare with, in order of position.

    Returns:
        A boolean for each of `rows`.
    """
    if not len(others):
        return np.zeros(len(rows), bool)
    rows, others = rows.reshape(len(rows), -1), others.reshape(len(others), -1)
    hash_weights = np.random.default_rng(0).normal(size=rows.shape[1]) / column_norms(others[:64])
    hash_weights = hash_weights.astype(rows.dtype)
    keys, first = np.unique(np.einsum("ij,j->i", others, hash_weights), return_index=True)
    match = first[
        np.searchsorted(keys, np.einsum("ij,j->i", rows, hash_weights)).clip(max=len(keys) - 1)
    ]
    return (other_positions[match] < positions) & (others[match] == rows).all(axis=1)
