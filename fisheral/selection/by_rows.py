"""Choosing and forecasting for a source with factor rows."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from fisheral.errors import UnidentifiedError
from fisheral.information.variance_paths import variance_path
from fisheral.linalg.factorization import Inverse, qr_update
from fisheral.pools.averaging import average_root
from fisheral.pools.eligible import Eligible
from fisheral.search.planning.constraints import Constraints
from fisheral.search.planning.plan import Plan, Preferences, plan
from fisheral.search.variances import are_few, narrowed
from fisheral.selection.chooser import plain_count
from fisheral.selection.result import Forecast
from fisheral.sources.base import check_rows_fit
from fisheral.strategies.base import Strategy
from fisheral.strategies.optimal import Optimal, nobody_gains
from fisheral.strategies.request import Request


@dataclass(frozen=True)
class RowChooser:
    """For a source with factor rows."""

    request: Request
    strategy: Strategy

    def __post_init__(self) -> None:
        check_rows_fit(self.request.pool.shape, 1024 + self.request.n)
        if (target := self.request.target) is None:
            return
        if (constant := ~target.jacobian.any(axis=(0, 1))).any():
            raise UnidentifiedError(
                f"{target.describe(constant)} does not change with any free parameter at their "
                "current values."
            )
        self.request.require_reach(target.jacobian, target.describe)

    def choose(self, limits: Constraints, preferences: Preferences) -> Plan:
        request, strategy = self.request, self.strategy
        if not isinstance(strategy, Optimal):
            count = plain_count(strategy, limits, preferences)
            # A copy would compute again the rows and roots that the request has cached.
            own = request if count == request.n else replace(request, n=count)
            return Plan(strategy.choose(own), None)
        found = plan(strategy.design_problem(request), limits, preferences, strategy.refine)
        if not found.batch.gains.any():
            raise nobody_gains(request)
        return found

    def forecast(self, positions: np.ndarray) -> Forecast:
        request = self.request
        rows = request.pool.take(positions)
        untouched = request.source.root is None and not len(request.pending)
        if untouched and len(rows) and are_few(len(rows), request.pool):
            points, inside = narrowed(request.points.pool("gradient").squarable(), rows)
            root = request.source.information(points.shape)
            found = self._forecast(root, inside, self._spread(average_root(points, exact=False).mT))
            if found.after > 1e4 * np.finfo(points.dtype).eps * found.before:  # else it is rounding
                return found
        return self._forecast(request.root, rows, self._jacobian)

    def full_pool_forecast(self, eligible: Eligible) -> Forecast:
        root = average_root(self.request.pool, eligible) * np.sqrt(eligible.count)
        return self._forecast(self.request.root, root[None], self._jacobian)

    @cached_property
    def _jacobian(self) -> np.ndarray:
        request, points = self.request, self.request.points
        if request.target is not None:
            return request.target.jacobian * request.source.block_weight**0.5
        if points.plain and getattr(self.strategy, "aims_at_predictions", False):
            return self._spread(request.prediction_root)
        return self._spread(
            average_root(points.pool("gradient"), exact=request.start is not None).mT
        )

    def _spread(self, root: np.ndarray) -> np.ndarray:
        """From a sum over a prediction's outputs to their mean."""
        return root / np.sqrt(np.prod(self.request.points.shapes.gradient.shape[:3]))

    def _forecast(self, root: np.ndarray, rows: np.ndarray, jacobian: np.ndarray) -> Forecast:
        request, target = self.request, self.request.target
        summed, tolerance = target is None, request.tolerance
        reported = _summed if target is None else partial(request.source.calibrated, target)

        def stderr(root: np.ndarray) -> np.ndarray:
            each = Inverse.of(root, tolerance).variances(jacobian, tolerance, summed)
            return np.sqrt(reported(each)).astype(request.candidates.dtype)

        def path() -> np.ndarray:
            return reported(variance_path(root, rows, jacobian, tolerance, summed))

        found = Forecast(stderr(root), stderr(qr_update(root, rows)), path=path)
        return found if target is None else found._replace(names=target.names, layout=target.layout)


def _summed(variances: np.ndarray) -> np.ndarray:
    return variances.sum(axis=-1, keepdims=True)
