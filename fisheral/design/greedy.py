"""The greedy sequence over a pool of any size."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fisheral.design.arrays import parts
from fisheral.design.criteria import Criterion, Trace
from fisheral.design.eligible import Eligible
from fisheral.design.information import absorb
from fisheral.design.pool import Pool
from fisheral.design.progress import progress_bar
from fisheral.design.screening import Screening
from fisheral.design.sweep import SLOTS, Shortlist

_NOTHING = 1e-26
"""A relative gain that is only the square of rounding."""


class Batch(NamedTuple):
    """Positions in a pool, and what each adds to those before it."""

    positions: np.ndarray
    gains: np.ndarray


def greedy(
    criterion: Criterion,
    root: np.ndarray,
    pool: Pool,
    eligible: Eligible,
    count: int,
    replicates: bool,
) -> Batch:
    """`count` picks, each the best given those before it. None at all if nobody gains anything."""
    criterion, unit = normalised(criterion, root)
    if eligible.count <= pool.shortlist_size:
        runs = _from_everyone(criterion, root, pool, eligible, count, replicates)
    else:
        runs = Screening(criterion, root, pool, eligible, replicates).picks(count)
    found: list[tuple[np.ndarray, np.ndarray]] = []
    with progress_bar("selecting", count, "pick") as progress:
        for run in runs:
            if not found and not run[1][0] > _NOTHING:
                return Batch(run[0][:0], run[1][:0])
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
        scores.append(shortlist.follow(criterion, root, np.arange(len(part))).scores)
        root = absorb(root, rows)
    return Batch(positions, criterion.gain(np.concatenate(scores), pool.terms))


def normalised(criterion: Criterion, root: np.ndarray) -> tuple[Criterion, float]:
    """The criterion in units in which float32 scores stay in range, and that unit."""
    if not isinstance(criterion, Trace):
        return criterion, 1.0
    unit = float(criterion.value(root)) or 1.0
    return Trace(criterion.targets / np.sqrt(unit)), unit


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
        root = absorb(root, shortlist.rows[swept.members])
        eligible = eligible.after(positions[swept.members], replicates)
        yield positions[swept.members], swept.scores
