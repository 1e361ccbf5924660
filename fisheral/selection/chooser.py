"""A source joined to a checked pool and a strategy: it chooses batches, and forecasts them."""

from typing import Protocol

import numpy as np

from fisheral.design.eligible import Eligible
from fisheral.design.planning.limits import Limits
from fisheral.design.planning.plan import Plan, Wishes, is_simple
from fisheral.errors import InputError
from fisheral.selection.result import Forecast
from fisheral.strategies.base import Strategy


class Chooser(Protocol):
    def choose(self, limits: Limits, wishes: Wishes) -> Plan:
        """With gains that add the blocks."""

    def forecast(self, positions: np.ndarray) -> Forecast: ...

    def utmost(self, eligible: Eligible) -> Forecast | None:
        """The forecast with every eligible candidate labelled once, if that is cheap."""


def plain_count(strategy: Strategy, limits: Limits, wishes: Wishes) -> int:
    if not is_simple(limits, wishes) or limits.count is None:
        raise InputError(
            f"{type(strategy).__name__} takes no budget, value or constraints, since it has no "
            "criterion to trade against them. Use DOptimal, AOptimal or IOptimal."
        )
    return limits.count
