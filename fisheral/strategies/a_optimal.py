"""A-optimal batches."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from fisheral.arrays import identity_like
from fisheral.information.criteria import Criterion, LCriterion
from fisheral.observations.response import Measurement
from fisheral.strategies.base import Problem
from fisheral.strategies.optimal import Optimal
from fisheral.strategies.request import Request


@dataclass(frozen=True)
class AOptimal(Optimal):
    """Minimise the summed variances of the targets, tr(L'ΣL), or of all parameters.

    The sum depends on the targets' units. A pick's gain is the fall in it.

    Args:
        refine: improve the greedy batch by exchange.
    """

    def criterion(self, problem: Problem, measurement: Measurement) -> Criterion:
        if problem.target is not None:
            return LCriterion.of(problem.target.jacobian)
        root = problem.source.information(measurement.factors.shape[1:])
        return LCriterion(identity_like(jnp.asarray(root, measurement.factors.dtype)))

    def checked_criterion(self, request: Request) -> Criterion:
        if request.target is not None:
            return LCriterion.of(request.target.jacobian)
        everything = np.array(identity_like(request.root))
        request.require_reach(everything, request.source.describe)
        return LCriterion(everything)
