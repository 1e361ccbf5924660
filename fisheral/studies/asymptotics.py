"""The information in a strategy's picks, for the gain ratio of Eq. 12 of the Fisher paper."""

import numpy as np

from fisheral.arrays import precision
from fisheral.linalg.factorization import Inverse, rank_tolerance, triangular
from fisheral.models.binding import DOUBLE
from fisheral.observations.candidates import Candidates
from fisheral.sources.fits.fit import Fit
from fisheral.typing import Float, TargetLike


def variance_shares(
    source: Fit, target: TargetLike | None, picks: Candidates, realizations: int
) -> Float[np.ndarray, " realization"]:
    """Split the targets' variance at the picks' mean information into a term per realization.

    Let Mᵢ be the information in the picks of realization i, M its mean, and L the targets'
    Jacobian. To first order, tr(L'M⁻¹L) is the mean of 2 tr(L'M⁻¹L) − tr(L'M⁻¹MᵢM⁻¹L). The spread
    of those terms gives its sampling error, by the delta method.

    Args:
        source: the model at the parameters at which the information is computed.
        target: the targets. `None` stands for all free parameters.
        picks: the picks of all realizations, one realization after another.
        realizations: their number.
    """
    rows = picks.collect("rows").astype(np.float64)
    width, tolerance = rows.shape[-1], rank_tolerance(picks.dtype)
    with precision():
        targets = np.eye(width)[None] if target is None else source.target(target, DOUBLE).jacobian
    inverse = Inverse.of(triangular(rows.reshape(1, -1, width)), tolerance)
    total = realizations * inverse.variances(targets, tolerance).sum()
    sensitivity = realizations * inverse.whiten[0] @ (inverse.whiten[0].T @ targets[0])
    return 2 * total - ((rows.reshape(realizations, -1, width) @ sensitivity) ** 2).sum(axis=(1, 2))
