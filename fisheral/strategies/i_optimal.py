"""I-optimal batches."""

from dataclasses import dataclass, field
from typing import Any

from fisheral.errors import InputError
from fisheral.information.criteria import Criterion, LCriterion
from fisheral.observations.response import Measurement
from fisheral.strategies.base import Problem
from fisheral.strategies.optimal import Optimal, mean_root
from fisheral.strategies.request import Request


@dataclass(frozen=True, eq=False)
class IOptimal(Optimal):
    """Minimise the mean variance of predictions, tr(WΣ) with W the mean of zz' over some points.

    A pick's gain is the fall in that mean. A target does not change the picks, only the forecast.

    Args:
        points: where predictions matter, in the pool's format. By default, the whole pool.
        refine: improve the greedy batch by exchange.
    """

    points: Any = field(default=None, repr=False)

    aims_at_predictions = True

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def criterion(self, problem: Problem, measurement: Measurement) -> Criterion:
        if self.points is not None:
            measurement = problem.source.response.over(self.points, None)
        return LCriterion(mean_root(measurement.factors).mT)

    def checked_criterion(self, request: Request) -> Criterion:
        if request.points.pool("factors").shape[::2] != request.pool.shape[::2]:
            raise InputError("IOptimal's points must have the same columns as the pool.")
        request.require_reach(
            request.prediction_root, lambda _: "the predictions at every point", jointly=True
        )
        return LCriterion(request.prediction_root)
