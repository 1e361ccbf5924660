"""Sequential greedy selection: each pick is the candidate that gains most given the earlier ones.

This is the first stage of a selection. `greedy` chooses among four algorithms that give the same
picks at different speeds: lazy greedy for a few D-optimal picks in many dimensions, one pass for a
single pick, one compiled loop for a pool that fits a shortlist, and screening for a larger pool.
"""

from collections.abc import Iterator

import numpy as np

from fisheral.arrays import parts
from fisheral.information.criteria import Criterion, DCriterion, LCriterion
from fisheral.information.woodbury import winner
from fisheral.linalg.factorization import qr_update
from fisheral.pools.batch import Batch
from fisheral.pools.eligible import Eligible
from fisheral.pools.pool import Pool
from fisheral.runtime.progress import progress_bar
from fisheral.search.lazy import lazy_greedy
from fisheral.search.passes import exact_scores, tie_set
from fisheral.search.screening.speculation import Screening
from fisheral.search.shortlist import SLOTS, Shortlist
from fisheral.search.variances import Variances, are_few

_NEGLIGIBLE_GAIN = 1e-26
"""A relative gain up to this size is only the square of a rounding error, and counts as zero."""


def greedy(
    criterion: Criterion,
    root: np.ndarray,
    pool: Pool,
    eligible: Eligible,
    count: int,
    replicates: bool,
) -> Batch:
    """Pick `count` candidates one by one, each with the largest gain given those before it.

    Args:
        criterion: what to minimise.
        root: the nonsingular information factor before the batch, as (block, dimension, dimension).
        pool: the candidates' rows.
        eligible: the candidates that may be picked.
        count: the number of picks.
        replicates: whether a candidate may be picked more than once.

    Returns:
        The picks in order, each with its fall in the criterion. The batch is empty if no candidate
        gains anything.
    """
    if isinstance(criterion, DCriterion) and pool.terms == 1 and are_few(count, pool):
        variances = Variances(root, pool, pool, np.log1p)
        batch = lazy_greedy(variances, eligible.mask, count, replicates, 256)
        return batch if batch.gains[0] > _NEGLIGIBLE_GAIN else Batch.empty()
    criterion, unit = normalised(criterion, root)
    if count == 1:
        runs = _single_pick(criterion, root, pool, eligible)
    elif eligible.count <= pool.shortlist_size:
        runs = _picks_from_small_pool(criterion, root, pool, eligible, count, replicates)
    else:
        runs = Screening(criterion, root, pool, eligible, replicates).picks(count)
    finished: list[tuple[np.ndarray, np.ndarray]] = []
    with progress_bar("selecting", count, "pick") as progress:
        for run in runs:
            if not finished and not run[1][0] > _NEGLIGIBLE_GAIN:
                return Batch.empty()
            finished.append(run)
            progress.update(len(run[0]))
    positions, scores = (np.concatenate(column) for column in zip(*finished, strict=True))
    return Batch(positions, unit * criterion.gain(scores, pool.terms))


def in_order(criterion: Criterion, root: np.ndarray, pool: Pool, positions: np.ndarray) -> Batch:
    """Return `positions` as a batch, with the gain of each given those before it."""
    scores = []
    for part in parts(positions, SLOTS):
        rows = pool.take(part)
        shortlist = Shortlist.of(part, rows, max(SLOTS, pool.shortlist_size))
        scores.append(shortlist.scores_of(criterion, root, np.arange(len(part))))
        root = qr_update(root, rows)
    return Batch(positions, criterion.gain(np.concatenate(scores), pool.terms))


def normalised(criterion: Criterion, root: np.ndarray) -> tuple[Criterion, float]:
    """Rescale an L-criterion to the value 1 at `root`, so that float32 scores stay in range.

    Returns:
        The criterion, and the factor that converts its gains back to the original units. A log
        determinant needs no scaling, and is returned unchanged with the factor 1.
    """
    if not isinstance(criterion, LCriterion):
        return criterion, 1.0
    unit = float(criterion.value(root)) or 1.0
    return LCriterion(criterion.targets / np.sqrt(unit)), unit


def _single_pick(
    criterion: Criterion, root: np.ndarray, pool: Pool, eligible: Eligible
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the position and score of the single best candidate, decided in float64."""
    is_small = eligible.count <= pool.shortlist_size
    contenders = eligible.first() if is_small else tie_set(criterion, root, pool, eligible)
    scores = exact_scores(criterion, root, pool, contenders)
    best = [int(winner(criterion, scores, pool.terms))]
    yield contenders[best], scores[best]


def _picks_from_small_pool(
    criterion: Criterion,
    root: np.ndarray,
    pool: Pool,
    eligible: Eligible,
    count: int,
    replicates: bool,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield positions and scores, `SLOTS` at a time, if all eligible candidates fit a shortlist."""
    positions = eligible.first()
    shortlist = Shortlist.of(positions, pool.take(positions), pool.shortlist_size)
    for done in range(0, count, SLOTS):
        sweep = shortlist.greedy(
            criterion, root, eligible[positions], min(SLOTS, count - done), replicates
        )
        root = qr_update(root, shortlist.rows[sweep.members])
        eligible = eligible.after(positions[sweep.members], replicates)
        yield positions[sweep.members], sweep.scores
