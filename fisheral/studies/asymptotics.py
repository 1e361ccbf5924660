"""The information in a strategy's picks, for the gain ratio of Eq. 12."""

from typing import Any

import numpy as np

from fisheral.arrays import precision
from fisheral.linalg.factorization import Inverse, rank_tolerance, triangular
from fisheral.models.binding import DOUBLE
from fisheral.observations.candidates import Candidates
from fisheral.sources.fits.fit import Fit


def variance_shares(source: Fit, target: Any, picks: Candidates, realizations: int) -> np.ndarray:
    """Per realization, a term whose mean is the targets' variance at the picks' mean information.

    The terms expand tr(L'M⁻¹L) to first order in each realization's information, so their spread
    gives its sampling error.
    """
    rows = picks.collect("rows").astype(np.float64)
    width, tolerance = rows.shape[-1], rank_tolerance(picks.dtype)
    with precision():
        targets = np.eye(width)[None] if target is None else source.target(target, DOUBLE).jacobian
    inverse = Inverse.of(triangular(rows.reshape(1, -1, width)), tolerance)
    total = realizations * inverse.variances(targets, tolerance).sum()
    sensitivity = realizations * inverse.whiten[0] @ (inverse.whiten[0].T @ targets[0])
    return 2 * total - ((rows.reshape(realizations, -1, width) @ sensitivity) ** 2).sum(axis=(1, 2))
