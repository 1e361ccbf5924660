"""The greedy sequence over a pool of any size."""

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

_NOTHING = 1e-26
"""A relative gain that is only the square of rounding."""


def greedy(
    criterion: Criterion,
    root: np.ndarray,
    pool: Pool,
    eligible: Eligible,
    count: int,
    replicates: bool,
) -> Batch:
    """`count` picks, each the best given those before it. None at all if nobody gains anything."""
    if isinstance(criterion, DCriterion) and pool.terms == 1 and are_few(count, pool):
        variances = Variances(root, pool, pool, np.log1p)
        batch = lazy_greedy(variances, eligible.mask, count, replicates, 256)
        return batch if batch.gains[0] > _NOTHING else Batch.empty()
    criterion, unit = normalised(criterion, root)
    if count == 1:
        runs = _the_best(criterion, root, pool, eligible)
    elif eligible.count <= pool.shortlist_size:
        runs = _from_everyone(criterion, root, pool, eligible, count, replicates)
    else:
        runs = Screening(criterion, root, pool, eligible, replicates).picks(count)
    found: list[tuple[np.ndarray, np.ndarray]] = []
    with progress_bar("selecting", count, "pick") as progress:
        for run in runs:
            if not found and not run[1][0] > _NOTHING:
                return Batch.empty()
            found.append(run)
            progress.update(len(run[0]))
    positions, scores = (np.concatenate(column) for column in zip(*found, strict=True))
    return Batch(positions, unit * criterion.gain(scores, pool.terms))


def in_order(criterion: Criterion, root: np.ndarray, pool: Pool, positions: np.ndarray) -> Batch:
    """The gains of picks that are made in the given order."""
    scores = []
    for part in parts(positions, SLOTS):
        rows = pool.take(part)
        shortlist = Shortlist.of(part, rows, max(SLOTS, pool.shortlist_size))
        scores.append(shortlist.scores_of(criterion, root, np.arange(len(part))))
        root = qr_update(root, rows)
    return Batch(positions, criterion.gain(np.concatenate(scores), pool.terms))


def normalised(criterion: Criterion, root: np.ndarray) -> tuple[Criterion, float]:
    """The criterion in units in which float32 scores stay in range, and that unit."""
    if not isinstance(criterion, LCriterion):
        return criterion, 1.0
    unit = float(criterion.value(root)) or 1.0
    return LCriterion(criterion.targets / np.sqrt(unit)), unit


def _the_best(
    criterion: Criterion, root: np.ndarray, pool: Pool, eligible: Eligible
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    few = eligible.count <= pool.shortlist_size
    violators = eligible.first() if few else tie_set(criterion, root, pool, eligible)
    scores = exact_scores(criterion, root, pool, violators)
    best = [int(winner(criterion, scores, pool.terms))]
    yield violators[best], scores[best]


def _from_everyone(
    criterion: Criterion,
    root: np.ndarray,
    pool: Pool,
    eligible: Eligible,
    count: int,
    replicates: bool,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    positions = eligible.first()
    shortlist = Shortlist.of(positions, pool.take(positions), pool.shortlist_size)
    for done in range(0, count, SLOTS):
        swept = shortlist.greedy(
            criterion, root, eligible[positions], min(SLOTS, count - done), replicates
        )
        root = qr_update(root, shortlist.rows[swept.members])
        eligible = eligible.after(positions[swept.members], replicates)
        yield positions[swept.members], swept.scores
