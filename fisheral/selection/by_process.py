"""Choosing and forecasting for a Gaussian process."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fisheral.information.kernel import KernelCovariance
from fisheral.pools.eligible import Eligible
from fisheral.search.planning.constraints import Constraints
from fisheral.search.planning.plan import Plan, Preferences, plan
from fisheral.selection.by_rows import RowChooser
from fisheral.selection.chooser import plain_count
from fisheral.selection.result import Forecast
from fisheral.sources.bayes.process import CandidateInputs, GaussianProcess
from fisheral.sources.factors import Factors
from fisheral.strategies.adjusted_fisher import AdjustedFisher, needs_parameters
from fisheral.strategies.base import Strategy
from fisheral.strategies.kernel_problem import KernelProblem
from fisheral.strategies.on_process import OnProcess, features
from fisheral.strategies.optimal import Optimal
from fisheral.strategies.request import Request


@dataclass(frozen=True)
class ProcessChooser:
    """For a Gaussian process, which already counts the pending rows."""

    source: GaussianProcess
    sites: CandidateInputs
    strategy: Strategy
    seed: int

    def choose(self, limits: Constraints, preferences: Preferences) -> Plan:
        source, strategy = self.source, self.strategy
        if (rule := OnProcess.of(strategy)) is None:
            return self._by_features(limits).choose(limits, preferences)
        if rule.rule is KernelCovariance.information:
            source.require_noise(self.sites, "pool")
        points = rule.where(self.sites.x, lambda points: source.kernel.read(points, "points"))
        if isinstance(strategy, Optimal):
            if not limits.are_plain or preferences.levels:
                source.moments(self.sites.x, "pool")  # so that a bad row is named
            problem = KernelProblem(source, self.sites, points)
            return plan(problem, limits, preferences, strategy.refine)
        count = plain_count(strategy, limits, preferences)
        batch = rule.picks(
            source, self.sites, points, limits.eligible.mask, count, limits.replicates
        )
        share = source.block_weight ** (not strategy.sums_blocks)
        return Plan(batch._replace(gains=batch.gains * share), None)

    def forecast(self, positions: np.ndarray) -> Forecast:
        (x, name, before, inflation), picked = self._now, self.sites.take(positions)
        process = self.source.forecaster
        after = np.sqrt([inflation * process.given(picked).moments(x, name)[1].mean()])
        return Forecast(before, after, path=lambda: inflation * process.variance_path(picked, x))

    def full_pool_forecast(self, eligible: Eligible) -> Forecast | None:
        return self.forecast(eligible.first()) if eligible.count <= 2000 else None

    @cached_property
    def _now(self) -> tuple[Any, str, np.ndarray, float]:
        """The predictions before the batch.

        Returns:
            The points where predictions matter, their name in error messages, the root of their
            mean variance, and the factor by which uncertain hyperparameters raise that variance.
            Forecasts assume that the batch leaves this factor unchanged.
        """
        points = getattr(self.strategy, "points", None)
        x = self.sites.x if points is None else self.source.kernel.read(points, "points")
        name = "pool" if points is None else "points"
        given, added = (part.mean() for part in self.source.error_parts(x, name))
        inflation = 1.0 if self.source.plausible is None or not given else 1 + added / given
        return x, name, np.sqrt([inflation * given]), inflation

    def _by_features(self, limits: Constraints) -> RowChooser:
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
