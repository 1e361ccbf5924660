"""The inverse question: the cheapest batch that reaches a standard error."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fisheral.errors import InfeasibleError, InputError
from fisheral.messages import listing
from fisheral.models.parameters import Layout
from fisheral.pools.batch import Batch
from fisheral.runtime.progress import progress_bar
from fisheral.search.planning.constraints import Constraints
from fisheral.search.planning.plan import Plan, Preferences
from fisheral.selection.chooser import Chooser
from fisheral.selection.result import Forecast

MOST_PICKS = 1_000_000
_MOST_SOUGHT = 100_000
_CLOSE = 0.002
"""The share to which the least budget is found."""


class _Trial(NamedTuple):
    plan: Plan
    spent: float
    forecast: Forecast
    progress: float  # the least share of a target's precision that is reached


def cheapest(chooser: Chooser, limits: Constraints, preferences: Preferences, until: Any) -> Plan:
    """The batch of the least count or budget at which every standard error is within `until`.

    A count or budget that `limits` has already is the most that may be spent.
    """
    start = chooser.forecast(limits.forced[:0])
    goal = _goal(until, start)

    def reaches(forecast: Forecast) -> bool:
        return bool((forecast.after <= goal * (1 + 1e-6)).all())

    if reaches(start) and not len(limits.forced) and not any(q.least.any() for q in limits.quotas):
        return Plan(Batch.empty(), None)
    full_pool_forecast = None if limits.replicates else chooser.full_pool_forecast(limits.eligible)
    if (
        full_pool_forecast is not None
        and not reaches(full_pool_forecast)
        and limits.are_plain
        and not preferences.levels
    ):
        raise _beyond(goal, full_pool_forecast, f"all {limits.eligible.count:,} candidates")

    prices = limits.offers
    cheapest, dearest = prices.min(), prices.max()
    by_count = limits.cost is None
    if not by_count and limits.count is not None:
        raise InputError("With until and cost, cap the batch by budget and leave n out.")
    most = _MOST_SOUGHT * cheapest if limits.replicates else prices.sum()
    most = min(most, limits.count or np.inf, limits.budget or np.inf)

    def at(amount: float) -> Constraints:
        if by_count and limits.are_plain and not preferences.levels:
            return replace(limits, count=int(amount))
        return replace(limits, count=None, budget=amount)  # "up to", which spacing may cut short

    def trial(amount: float) -> _Trial | None:
        try:
            found = chooser.choose(at(amount), preferences)
        except InfeasibleError:
            if amount >= most:
                raise
            return None
        forecast = chooser.forecast(positions := found.batch.positions)
        progress.update()
        return _Trial(
            found,
            limits.prices(positions).sum(),
            forecast,
            ((goal / np.maximum(forecast.after, 1e-3 * goal)) ** 2).min(),
        )

    low, share, high = 0.0, 0.0, min(most, max(cheapest, limits.prices(limits.forced).sum()))
    with progress_bar("seeking the cheapest batch", None, "trial") as progress:
        while not ((best := trial(high)) and reaches(best.forecast)):
            if best and (high >= most or best.spent + dearest <= high):
                what = f"{best.spent:,.0f} picks" if by_count else f"a cost of {best.spent:g}"
                raise _beyond(goal, best.forecast, f"{what}, which is as far as the limits allow")
            low, share = high, best.progress if best else 0.0
            growth = np.clip(1.1 / share, 1.2, 8) if share else 2
            high = min(most, np.ceil(high * growth) if by_count else high * growth)
        while (span := best.spent - low) > (1 if by_count else _CLOSE * best.spent):
            # Precision is nearly linear in what is spent.
            step = span * np.clip((1 - share) / max(best.progress - share, 1e-9), 0.1, 0.9)
            middle = low + (np.clip(np.ceil(step), 1, span - 1) if by_count else step)
            if (found := trial(middle)) and reaches(found.forecast):
                best = found
            else:
                low, share = middle, found.progress if found else 0.0
    if len(start.names) == 1:
        return best.plan

    # A criterion for several targets is not their worst standard error, so picks may be spare.
    batch = best.plan.batch
    for i in reversed(range(len(batch.positions))):
        fewer = Batch(*(np.delete(column, i) for column in batch))
        allowed = np.isin(limits.forced, fewer.positions).all() and replace(
            limits, count=None
        ).hold(fewer.positions)
        if allowed and reaches(chooser.forecast(fewer.positions)):
            batch = fewer
    return best.plan if batch is best.plan.batch else Plan(batch, None)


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
        f"{best:.3g} for {name}, not {wanted:.3g}"
        for name, best, wanted in zip(forecast.names, forecast.after, goals, strict=True)
        if not best <= wanted
    ]
    return InfeasibleError(
        f"The best that was found, with {means}, is a standard error of {listing(misses)}."
    )
