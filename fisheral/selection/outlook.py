"""What a batch is forecast to achieve if the model is right, and if it is only roughly right."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fisheral.problems.request import DenseRequest, Forecast, Request
from fisheral.problems.working_set import WorkingSet, capacity, is_insurable
from fisheral.search.planning.plan import Plan
from fisheral.strategies.base import Strategy
from fisheral.strategies.robust import InsuredPlan, Robust
from fisheral.typing import Float

ByTarget = Float[np.ndarray, " target"]


class Outlook(NamedTuple):
    """A batch's forecasts.

    Attributes:
        forecast: the standard errors, which take the model to be right.
        rmse: computes the root mean squared errors, which allow for the model's own.
        is_insured: whether the strategy aims at those.
        classical: if so, the standard errors that the classical batch would have given.
    """

    forecast: Forecast
    rmse: Callable[[], ByTarget]
    is_insured: bool = False
    classical: ByTarget | None = None

    @classmethod
    def of(cls, request: Request, strategy: Strategy, plan: Plan) -> "Outlook":
        """Forecast for the plan's batch. The costly part of `rmse` waits until it is called."""
        positions = plan.batch.positions.astype(np.int64)
        forecast = request.forecast(positions)
        if isinstance(plan, InsuredPlan):
            rmse = plan.working.rmse(positions, forecast.after)
            return cls(forecast, partial(np.copy, rmse), True, request.forecast(plan.rival).after)
        allowance = strategy.allowance if isinstance(strategy, Robust) else None
        if allowance == 0 or not is_insurable(request) or not request.eligible.count:
            return cls(forecast, partial(np.copy, forecast.after))
        assert isinstance(request, DenseRequest)
        working = WorkingSet.of(request, positions, capacity(request), allowance)
        later = partial(working.rmse, positions, forecast.after)
        return cls(forecast, later, isinstance(strategy, Robust))

    @property
    def aim(self) -> Forecast:
        """The forecast with the errors that `until` refers to."""
        return self.forecast._replace(after=self.rmse()) if self.is_insured else self.forecast
