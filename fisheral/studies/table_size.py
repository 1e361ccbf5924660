"""Whether a table is large enough for a replay to measure a gain.

A replay measures errors from the fit to the whole table, so a campaign's error comes only from the
rows that it leaves unlabelled. If those are few, or say little about the targets, the error is near
zero by construction and nearly the same in every realization. A ratio of such errors means nothing.
"""

import numpy as np

from fisheral.arrays import precision
from fisheral.linalg.factorization import Inverse, rank_tolerance
from fisheral.models.binding import DOUBLE
from fisheral.observations.candidates import Candidates
from fisheral.sources.fits.fit import Fit
from fisheral.typing import Bool, Float, Int, TargetLike

ROWS_LEFT, SHARE_LEFT = 50, 0.1
"""A gain needs this many unlabelled rows, which hold this share of the information on average."""


def row_information(
    fit: Fit, target: TargetLike | None, table: Candidates
) -> Float[np.ndarray, " example"]:
    """Return each row's part in the table's information about the targets.

    It is what the row's noise adds to the variance of the whole table's estimates. That is ‖GΣL‖²,
    for the row's information rows G, the fit's covariance Σ and the targets' Jacobian L.
    """
    rows = table.collect("rows").astype(np.float64)
    width = rows.shape[-1]
    with precision():
        targets = np.eye(width) if target is None else fit.target(target, DOUBLE).jacobian[0]
    whiten = Inverse.of(np.asarray(fit.root, np.float64), rank_tolerance(table.dtype)).whiten[0]
    influence = rows.reshape(table.size, -1, width) @ (whiten @ (whiten.T @ targets))
    return (influence**2).sum(axis=(1, 2))


def leaves_too_little(
    information: Float[np.ndarray, " example"],
    labelled: Int[np.ndarray, "realization pick"],
    labels: Int[np.ndarray, " round"],
) -> Bool[np.ndarray, " round"]:
    """Mark the rounds in which a strategy leaves too little of the table for a gain.

    Args:
        information: each row's part in the information about the targets.
        labelled: the rows that each realization labels, in order and with the initial ones first.
        labels: the number of labels in each round.
    """
    held = information[labelled].mean(axis=0).cumsum()[labels - 1]
    return (len(information) - labels < ROWS_LEFT) | (held > (1 - SHARE_LEFT) * information.sum())


def advice(labels: Int[np.ndarray, " round"], too_small: Bool[np.ndarray, " round"]) -> str:
    """Say that the table is too small for the last round's gain, and what would do."""
    last, usable = labels[-1], labels[1:][~too_small[1:]]
    fewer = f" On this one, stop at {usable[-1]} labels." if len(usable) else ""
    return (
        f"The table is too small to measure a gain at {last} labels. Errors are measured from the "
        f"fit to all its rows,\nso a campaign must leave {ROWS_LEFT} rows unlabelled, with "
        f"{SHARE_LEFT:.0%} of the information about the target.\n"
        f"A table of {max(5 * last, last + ROWS_LEFT):,} rows or more usually does, unless a few "
        f"rows hold most of the information.{fewer}"
    )
