"""D-optimal batches."""

from dataclasses import dataclass

import numpy as np

from fisheral.arrays import Array, namespace
from fisheral.information.criteria import Criterion, DCriterion, DsCriterion
from fisheral.linalg.factorization import Inverse, column_norms, rank_tolerance
from fisheral.observations.response import Measurement
from fisheral.sources.targets import Target
from fisheral.strategies.base import Problem
from fisheral.strategies.optimal import Optimal, starting_root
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
        if problem.target is None:
            return DCriterion()
        root = starting_root(problem, measurement.rows)[0]
        return _about(problem.target, root, rank_tolerance(measurement.factors.dtype))

    def checked_criterion(self, request: Request) -> Criterion:
        if request.target is None:
            return DCriterion()
        return _about(request.target, request.roots()[0], request.tolerance)


def _about(target: Target, root: Array, tolerance: float) -> Criterion:
    """The criterion for independent combinations of the targets.

    Targets that depend on each other, such as a, b and a + b, have a singular covariance. Where
    their rank is traced, the spare combinations stay as zero columns.
    """
    jacobian = target.jacobian
    if target.may_depend:
        inverse = Inverse.by_svd(jacobian / column_norms(root)[..., None], 100 * tolerance)
        rank, xp = inverse.rank.min(), namespace(inverse)
        if xp is not np:
            kept = xp.arange(inverse.whiten.shape[2]) < rank
            return DsCriterion(jacobian @ inverse.whiten * kept[None, None])
        if 0 < rank < jacobian.shape[2]:
            jacobian = jacobian @ inverse.whiten[..., :rank]
    return DsCriterion(jacobian) if jacobian.shape[2] < jacobian.shape[1] else DCriterion()
