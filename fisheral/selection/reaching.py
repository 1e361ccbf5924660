"""The inverse question: the cheapest batch that reaches a standard error."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fisheral.design.planning.limits import Limits
from fisheral.design.planning.plan import Wishes
from fisheral.errors import InfeasibleError, InputError
from fisheral.selection.choosers import Chooser
from fisheral.selection.result import Forecast
from fisheral.sources.parameters import Layout, listing

MOST_PICKS = 100_000
_CLOSE = 0.002
"""The share to which the least budget is found."""


class _Trial(NamedTuple):
    spent: float
    forecast: Forecast


def cheapest(chooser: Chooser, limits: Limits, wishes: Wishes, until: Any) -> Limits:
    """`limits` with the least count or budget at which every standard error is within `until`.

    A count or budget that `limits` has already is the most that may be spent.
    """
    start = chooser.forecast(limits.forced[:0])
    goal = _goal(until, start)

    def reaches(forecast: Forecast) -> bool:
        return bool((forecast.after <= goal * (1 + 1e-6)).all())

    if reaches(start) and not len(limits.forced) and not any(q.least.any() for q in limits.quotas):
        return replace(limits, count=0, budget=None)
    utmost = None if limits.replicates else chooser.utmost(limits.eligible)
    if utmost is not None and not reaches(utmost) and limits.are_plain and not wishes.levels:
        raise _beyond(goal, utmost, f"all {limits.eligible.sum():,} candidates")

    prices = limits.prices(np.flatnonzero(limits.eligible))
    by_count = limits.cost is None
    if not by_count and limits.count is not None:
        raise InputError("With until and cost, cap the batch by budget and leave n out.")
    most = MOST_PICKS * prices.min() if limits.replicates else prices.sum()
    most = min(most, limits.count or np.inf, limits.budget or np.inf)

    def at(amount: float) -> Limits:
        if by_count and limits.are_plain and not wishes.levels:
            return replace(limits, count=int(amount))
        return replace(limits, count=None, budget=amount)  # "up to", which spacing may cut short

    def trial(amount: float) -> _Trial | None:
        try:
            positions = chooser.choose(at(amount), wishes).batch.positions
        except InfeasibleError:
            if amount >= most:
                raise
            return None
        return _Trial(limits.prices(positions).sum(), chooser.forecast(positions))

    low, high = 0.0, min(most, max(prices.min(), limits.prices(limits.forced).sum()))
    while not ((found := trial(high)) and reaches(found.forecast)):
        if found and (high >= most or found.spent + prices.max() <= high):
            what = f"{found.spent:,.0f} picks" if by_count else f"a cost of {found.spent:g}"
            raise _beyond(goal, found.forecast, f"{what}, which is as far as the limits allow")
        low, high = high, min(most, 2 * high)
    top = found.spent
    while top - low > (1 if by_count else _CLOSE * top):
        middle = (low + top) // 2 if by_count else (low + top) / 2
        if (found := trial(middle)) and reaches(found.forecast):
            high, top = middle, found.spent
        else:
            low = middle
    return at(high)


def _goal(until: Any, forecast: Forecast) -> np.ndarray:
    try:
        layout, goal = Layout.of(until)
    except InputError:
        layout, goal = None, np.zeros(1)
    if not (np.isfinite(goal) & (goal > 0)).all():
        raise InputError(f"until must be a positive standard error; got {until!r}.")
    if len(goal) > 1 and layout != forecast.layout:
        raise InputError(
            f"until must be one number, or be shaped like the target: {listing(forecast.names)}."
        )
    return goal


def _beyond(goal: np.ndarray, forecast: Forecast, means: str) -> InfeasibleError:
    goals = np.broadcast_to(goal, forecast.after.shape)
    misses = [
        f"{name} to {best:.3g}, not {wanted:.3g}"
        for name, best, wanted in zip(forecast.names, forecast.after, goals, strict=True)
        if not best <= wanted
    ]
    return InfeasibleError(
        f"The best that can be reached, with {means}, is a standard error that brings "
        f"{listing(misses)}."
    )
