"""A source joined to a checked pool and a strategy: it chooses batches, and forecasts them."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from fisheral.design.eligible import Eligible
from fisheral.design.field import Field
from fisheral.design.information import Inverse, absorb
from fisheral.design.paths import variance_path
from fisheral.design.planning.limits import Limits
from fisheral.design.planning.plan import Plan, Wishes, plan
from fisheral.errors import InputError, UnidentifiedError
from fisheral.selection.result import Forecast
from fisheral.sources.base import check_rows_fit
from fisheral.sources.bayes.process import GaussianProcess, Sites
from fisheral.sources.factors import Factors
from fisheral.strategies.adjusted_fisher import AdjustedFisher, needs_parameters
from fisheral.strategies.base import Strategy
from fisheral.strategies.on_process import OnProcess, features
from fisheral.strategies.optimal import Optimal, nobody_gains
from fisheral.strategies.process_ground import ProcessGround
from fisheral.strategies.request import Request


class Chooser(Protocol):
    def choose(self, limits: Limits, wishes: Wishes) -> Plan:
        """With gains that add the blocks."""

    def forecast(self, positions: np.ndarray) -> Forecast: ...

    def utmost(self, eligible: Eligible) -> Forecast | None:
        """The forecast with every eligible candidate labelled once, if that is cheap."""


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

    def choose(self, limits: Limits, wishes: Wishes) -> Plan:
        request, strategy = self.request, self.strategy
        if not isinstance(strategy, Optimal):
            count = _plain_count(strategy, limits, wishes)
            # A copy would compute again the rows and roots that the request has cached.
            own = request if count == request.n else replace(request, n=count)
            return Plan(strategy.choose(own), None)
        found = plan(strategy.ground(request), limits, wishes, strategy.refine)
        if not found.batch.gains.any():
            raise nobody_gains(request)
        return found

    def forecast(self, positions: np.ndarray) -> Forecast:
        return self._forecast(self.request.pool.take(positions))

    def utmost(self, eligible: Eligible) -> Forecast:
        root = self.request.pool.average_root(eligible) * np.sqrt(eligible.count)
        return self._forecast(root[None])

    @cached_property
    def _jacobian(self) -> np.ndarray:
        request, points = self.request, self.request.points
        if request.target is not None:
            return request.target.jacobian * request.source.block_weight**0.5
        if points.plain and request.has_prediction_root():
            root = request.prediction_root
        else:
            root = points.pool("gradient").average_root(exact=request.start is not None).mT
        return root / np.sqrt(np.prod(points.shapes.gradient.shape[:3]))

    def _forecast(self, rows: np.ndarray) -> Forecast:
        request, target = self.request, self.request.target

        def stderr(root: np.ndarray) -> np.ndarray:
            each = Inverse.of(root, request.tolerance).variances(
                self._jacobian, request.tolerance, target is None
            )
            each = each.sum(keepdims=True) if target is None else each
            return np.sqrt(each).astype(request.candidates.dtype)

        ends = stderr(request.root), stderr(absorb(request.root, rows))
        path = partial(
            _row_path, request.root, rows, self._jacobian, request.tolerance, target is None
        )
        return (
            Forecast(*ends, path=path)
            if target is None
            else Forecast(*ends, target.names, target.layout, path)
        )


@dataclass(frozen=True)
class ProcessChooser:
    """For a Gaussian process, which already counts the pending rows."""

    source: GaussianProcess
    sites: Sites
    strategy: Strategy
    seed: int

    def choose(self, limits: Limits, wishes: Wishes) -> Plan:
        source, strategy = self.source, self.strategy
        if (rule := OnProcess.of(strategy)) is None:
            return self._by_features(limits).choose(limits, wishes)
        if rule.rule is Field.information:
            source.require_noise(self.sites, "pool")
        points = rule.where(self.sites.x, lambda points: source.kernel.read(points, "points"))
        if isinstance(strategy, Optimal):
            if not limits.are_plain or wishes.levels:
                source.moments(self.sites.x, "pool")  # so that a bad row is named
            ground = ProcessGround(source, self.sites, points)
            return plan(ground, limits, wishes, strategy.refine)
        count = _plain_count(strategy, limits, wishes)
        batch = rule.picks(
            source, self.sites, points, limits.eligible.mask, count, limits.replicates
        )
        share = source.block_weight ** (not strategy.sums_blocks)
        return Plan(batch._replace(gains=batch.gains * share), None)

    def forecast(self, positions: np.ndarray) -> Forecast:
        (x, name, before), picked = self._now, self.sites.take(positions)
        after = np.sqrt([self.source.given(picked).moments(x, name)[1].mean()])
        return Forecast(before, after, path=partial(self.source.variance_path, picked, x))

    def utmost(self, eligible: Eligible) -> Forecast | None:
        return self.forecast(eligible.first()) if eligible.count <= 2000 else None

    @cached_property
    def _now(self) -> tuple[Any, str, np.ndarray]:
        """Where predictions matter, by which name, and their standard error before the batch."""
        points = getattr(self.strategy, "points", None)
        x = self.sites.x if points is None else self.source.kernel.read(points, "points")
        name = "pool" if points is None else "points"
        return x, name, np.sqrt([self.source.moments(x, name)[1].mean()])

    def _by_features(self, limits: Limits) -> RowChooser:
        source = self.source
        if isinstance(self.strategy, AdjustedFisher):
            raise needs_parameters(source)
        source.moments(self.sites.x, "pool")  # so that a bad row is named
        errors = source.known.error[source.known.mask], self.sites.error
        noise = [np.sqrt(source.noise(error)).T[..., None] for error in errors]
        known, rows = features(source, self.sites.x)
        linear = Factors(0.0).condition(known, noise[0]) if len(known) else Factors(0.0)
        table, nothing = linear.candidates(rows, noise[1], "pool")[1], np.empty(0, np.int64)
        request = Request(
            linear,
            table,
            table,
            limits.count or 0,
            None,
            limits.eligible,
            nothing,
            limits.replicates,
            self.seed,
        )
        return RowChooser(request, self.strategy)


def _row_path(
    root: np.ndarray, rows: np.ndarray, jacobian: np.ndarray, tolerance: float, summed: bool
) -> np.ndarray:
    path = variance_path(root, rows, jacobian, tolerance, summed)
    return path.sum(axis=1, keepdims=True) if summed else path


def _plain_count(strategy: Strategy, limits: Limits, wishes: Wishes) -> int:
    plain = limits.are_plain and not len(limits.forced)
    if not plain or limits.count is None or wishes.levels or wishes.values is not None:
        raise InputError(
            f"{type(strategy).__name__} takes no budget, value or constraints, since it has no "
            "criterion to trade against them. Use DOptimal, AOptimal or IOptimal."
        )
    return limits.count
