"""Fedorov exchange: improve a greedy batch by swapping its members for better candidates.

This is the second stage of a selection without constraints. The swaps run in `shortlist.py`, and
this module chooses which members and which outside candidates take part.
"""

from collections.abc import Sequence

import numpy as np

from fisheral.information.criteria import Criterion
from fisheral.linalg.factorization import qr_update
from fisheral.pools.batch import Batch
from fisheral.pools.eligible import Eligible
from fisheral.pools.pool import Pool
from fisheral.runtime.progress import progress_bar
from fisheral.search.greedy import greedy, normalised
from fisheral.search.passes import exact_scores, top_scorers
from fisheral.search.ranking import best_positions, evenly_spaced, merged
from fisheral.search.shortlist import SLOTS, Shortlist

_SWEEPS = 16
_ROUNDS = 3


def refine(
    criterion: Criterion,
    roots: Sequence[np.ndarray],
    pool: Pool,
    eligible: Eligible,
    batch: Batch,
    replicates: bool,
) -> Batch:
    """Improve a batch by exchange.

    Args:
        criterion: what to minimise.
        roots: information factors without the batch. The exchange runs at each in turn, so that the
            regularization of a singular start can be withdrawn in stages.
        pool: the candidates' rows.
        eligible: the candidates that may be in the batch, with its present members.
        batch: the batch to start from.
        replicates: whether a candidate may be picked more than once.

    Returns:
        `batch` itself, unless the new one is better at the last of `roots`. A new batch comes in
        greedy order, with its gains at the first of `roots`.
    """
    positions = batch.positions
    rounds = 1 if len(positions) <= SLOTS and eligible.count <= pool.shortlist_size else _ROUNDS
    with progress_bar("refining", rounds * len(roots), "round") as progress:
        for root in roots:
            scaled, _ = normalised(criterion, root)
            for _ in range(rounds):
                before, positions = (
                    positions,
                    _exchange(scaled, root, pool, eligible, positions, replicates),
                )
                progress.update()
                if np.array_equal(before, positions):
                    break
    positions = np.sort(positions)
    rows = pool.take(positions)
    old, new = (
        criterion.value(qr_update(roots[-1], r))
        for r in (pool.take(np.sort(batch.positions)), rows)
    )
    if not new < old:
        return batch
    order, gains = greedy(criterion, roots[0], Pool.of(rows), Eligible(len(rows)), len(rows), False)
    return Batch(positions[order], gains)


def _exchange(
    criterion: Criterion,
    root: np.ndarray,
    pool: Pool,
    eligible: Eligible,
    positions: np.ndarray,
    replicates: bool,
) -> np.ndarray:
    """Run one round of exchange on a shortlist, and return the batch's new positions.

    If not all fit, the shortlist holds the members with the lowest scores, the outside candidates
    with the highest, and some from all over the pool.
    """
    size = pool.shortlist_size
    rows = pool.take(positions)
    with_batch = qr_update(root, rows)
    movable = np.arange(len(positions))
    if len(positions) > min(SLOTS, size // 2):
        movable = best_positions(
            -exact_scores(criterion, with_batch, Pool.of(rows), movable), min(SLOTS, size // 2)
        )
    outside = eligible.after(positions, replicates)
    if eligible.count <= size:
        listed = eligible.first()
    else:
        best = top_scorers(criterion, with_batch, pool, outside, size - len(movable) - size // 4)[0]
        listed = merged(
            size, eligible, positions[movable], best, evenly_spaced(pool.size, size // 4)
        )
    shortlist = Shortlist.of(listed, pool.take(listed), size)
    without_movable = qr_update(root, np.delete(rows, movable, axis=0))
    members = np.searchsorted(listed, positions[movable])
    members = shortlist.exchange(
        criterion, without_movable, outside[listed], members, replicates, _SWEEPS
    )
    positions = positions.copy()
    positions[movable] = listed[members]
    return positions
