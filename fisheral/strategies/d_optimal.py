"""D-optimal batches."""

from dataclasses import dataclass

import numpy as np

from fisheral.design.criteria import Criterion, Determinant, Marginal
from fisheral.design.information import Inverse, column_norms
from fisheral.sources.response import Measurement
from fisheral.strategies.base import Problem
from fisheral.strategies.optimal import Optimal
from fisheral.strategies.request import Request


@dataclass(frozen=True)
class DOptimal(Optimal):
    """Minimise the volume of the targets' error ellipsoid, log det L'ΣL, or that of all parameters.

    No choice of units changes the picks. A pick's gain is the fall in the log determinant, which is
    twice the expected information gain in nats.

    Args:
        refine: improve the greedy batch by exchange.
    """

    def criterion(self, problem: Problem, measurement: Measurement) -> Criterion:
        return Determinant() if problem.target is None else _about(problem.target.jacobian)

    def checked_criterion(self, request: Request) -> Criterion:
        if request.target is None:
            return Determinant()
        # Targets that depend on each other, such as a, b and a + b, have a singular covariance.
        jacobian = request.target.jacobian
        scaled = jacobian / column_norms(request.roots()[0])[..., None]
        inverse = Inverse.by_svd(scaled, 100 * request.tolerance)
        rank = int(inverse.rank.min())
        if 0 < rank < jacobian.shape[2]:
            jacobian = jacobian @ inverse.whiten[..., :rank]
        return _about(jacobian)


def _about(jacobian: np.ndarray) -> Criterion:
    return Marginal(jacobian) if jacobian.shape[2] < jacobian.shape[1] else Determinant()
