"""A source joined to a checked pool and a strategy: it chooses batches, and forecasts them."""

from typing import Protocol

import numpy as np

from fisheral.errors import Argument, InputError
from fisheral.pools.eligible import Eligible
from fisheral.search.planning.constraints import Constraints
from fisheral.search.planning.plan import Plan, Preferences, is_simple
from fisheral.selection.result import Forecast
from fisheral.strategies.base import Strategy


class Chooser(Protocol):
    def choose(self, limits: Constraints, preferences: Preferences) -> Plan:
        """With gains that add the blocks."""

    def forecast(self, positions: np.ndarray) -> Forecast: ...

    def full_pool_forecast(self, eligible: Eligible) -> Forecast | None:
        """The forecast with every eligible candidate labelled once, if that is cheap."""


def plain_count(strategy: Strategy, limits: Constraints, preferences: Preferences) -> int:
    if not is_simple(limits, preferences) or limits.count is None:
        raise InputError(
            f"{type(strategy).__name__} takes no budget, value or constraints, since it has no "
            "criterion to trade against them. Use ",
            Argument("strategy", "DOptimal, AOptimal or IOptimal"),
            ".",
        )
    return limits.count
