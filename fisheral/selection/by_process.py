"""Choosing and forecasting for a Gaussian process."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from fisheral.design.eligible import Eligible
from fisheral.design.field import Field
from fisheral.design.planning.limits import Limits
from fisheral.design.planning.plan import Plan, Wishes, plan
from fisheral.selection.by_rows import RowChooser
from fisheral.selection.chooser import plain_count
from fisheral.selection.result import Forecast
from fisheral.sources.bayes.process import GaussianProcess, Sites
from fisheral.sources.factors import Factors
from fisheral.strategies.adjusted_fisher import AdjustedFisher, needs_parameters
from fisheral.strategies.base import Strategy
from fisheral.strategies.on_process import OnProcess, features
from fisheral.strategies.optimal import Optimal
from fisheral.strategies.process_ground import ProcessGround
from fisheral.strategies.request import Request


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
        count = plain_count(strategy, limits, wishes)
        batch = rule.picks(
            source, self.sites, points, limits.eligible.mask, count, limits.replicates
        )
        share = source.block_weight ** (not strategy.sums_blocks)
        return Plan(batch._replace(gains=batch.gains * share), None)

    def forecast(self, positions: np.ndarray) -> Forecast:
        (x, name, before), picked = self._now, self.sites.take(positions)
        process = self.source.forecaster
        after = np.sqrt([process.given(picked).moments(x, name)[1].mean()])
        return Forecast(before, after, path=partial(process.variance_path, picked, x))

    def utmost(self, eligible: Eligible) -> Forecast | None:
        return self.forecast(eligible.first()) if eligible.count <= 2000 else None

    @cached_property
    def _now(self) -> tuple[Any, str, np.ndarray]:
        """Where predictions matter, by which name, and their standard error before the batch."""
        points = getattr(self.strategy, "points", None)
        x = self.sites.x if points is None else self.source.kernel.read(points, "points")
        name = "pool" if points is None else "points"
        return x, name, np.sqrt([self.source.forecaster.moments(x, name)[1].mean()])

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
