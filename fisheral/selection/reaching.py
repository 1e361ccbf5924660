"""The inverse question: the cheapest batch that reaches a standard error."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fisheral.errors import InfeasibleError, InputError, UnidentifiedError
from fisheral.messages import listing
from fisheral.models.parameters import Layout
from fisheral.pools.positions import Batch
from fisheral.problems.request import Forecast, Request
from fisheral.runtime.progress import progress_bar
from fisheral.search.constraints import Constraints
from fisheral.search.planning.plan import Plan, Preferences
from fisheral.selection.outlook import Outlook
from fisheral.strategies.base import Strategy
from fisheral.typing import Float, PyTree

MOST_PICKS = 1_000_000
_MOST_SOUGHT = 100_000
_CLOSE = 0.002
"""The relative accuracy to which the least budget is found."""


class _Trial(NamedTuple):
    """A batch, its cost and forecast, and the least share of a goal's precision that it reaches."""

    plan: Plan
    spent: float
    forecast: Forecast
    share: float


def cheapest(
    request: Request,
    strategy: Strategy,
    constraints: Constraints,
    preferences: Preferences,
    until: PyTree,
) -> Plan:
    """Find the batch of the least count or budget whose errors are all within `until`.

    Those are the root mean squared errors under `Robust`, and otherwise the standard errors.
    The amount grows until a batch reaches the goal, and the bracket then narrows by false position.
    A count or budget that `constraints` has already is the most that may be spent.
    """

    def forecast_for(plan: Plan) -> Forecast:
        return Outlook.of(request, strategy, plan).aim

    start = forecast_for(Plan(Batch.empty(), None))
    goal = _goal(until, start)

    def reaches(forecast: Forecast) -> bool:
        return bool((forecast.after <= goal * (1 + 1e-6)).all())

    if (
        reaches(start)
        and not len(constraints.forced)
        and not any(q.least.any() for q in constraints.quotas)
    ):
        return Plan(Batch.empty(), None)
    is_unconstrained = constraints.are_plain and not preferences.levels
    with_all = (
        None if constraints.replicates or not is_unconstrained else request.full_pool_forecast()
    )
    if with_all and not reaches(with_all):
        raise _beyond(goal, with_all, f"all {constraints.eligible.count:,} candidates")

    costs = constraints.eligible_costs
    least_cost, most_cost = costs.min(), costs.max()
    by_count = constraints.cost is None
    if not by_count and constraints.count is not None:
        raise InputError("With until and cost, cap the batch by budget and leave n out.")
    most = _MOST_SOUGHT * least_cost if constraints.replicates else costs.sum()
    most = min(most, constraints.count or np.inf, constraints.budget or np.inf)

    def trial(amount: float) -> _Trial | None:
        """Plan for this many picks, or this much of a budget."""
        # Under constraints even a count is a budget, since a spacing may allow fewer picks.
        limits = replace(constraints, count=None, budget=amount)
        if by_count and is_unconstrained:
            limits = replace(constraints, count=int(amount))
        try:
            result = strategy.plan(request, limits, preferences)
        except (InfeasibleError, UnidentifiedError):  # too little to buy anything of use
            if amount >= most:
                raise
            return None
        forecast, positions = forecast_for(result), result.batch.positions
        progress.update()
        return _Trial(
            result,
            constraints.costs_of(positions).sum(),
            forecast,
            ((goal / np.maximum(forecast.after, 1e-3 * goal)) ** 2).min(),
        )

    low, share, high = (
        0.0,
        0.0,
        min(most, max(least_cost, constraints.costs_of(constraints.forced).sum())),
    )
    with progress_bar("seeking the cheapest batch", None, "trial") as progress:
        while not ((best := trial(high)) and reaches(best.forecast)):
            if best and (high >= most or best.spent + most_cost <= high):
                what = f"{best.spent:,.0f} picks" if by_count else f"a cost of {best.spent:g}"
                raise _beyond(goal, best.forecast, f"{what}, which is as far as the limits allow")
            low, share = high, best.share if best else 0.0
            growth = np.clip(1.1 / share, 1.2, 8) if share else 2
            high = min(most, np.ceil(high * growth) if by_count else high * growth)
        while (span := best.spent - low) > (1 if by_count else _CLOSE * best.spent):
            # Precision is nearly linear in what is spent.
            step = span * np.clip((1 - share) / max(best.share - share, 1e-9), 0.1, 0.9)
            middle = low + (np.clip(np.ceil(step), 1, span - 1) if by_count else step)
            if (result := trial(middle)) and reaches(result.forecast):
                best = result
            else:
                low, share = middle, result.share if result else 0.0
    if len(start.names) == 1:
        return best.plan

    # A criterion for several targets is not their worst standard error, so picks may be spare.
    batch, unsized = best.plan.batch, replace(constraints, count=None)
    for i in reversed(range(len(batch.positions))):
        fewer = Batch(*(np.delete(column, i) for column in batch))
        allowed = np.isin(constraints.forced, fewer.positions).all() and unsized.are_met_by(
            fewer.positions
        )
        if allowed and reaches(forecast_for(replace(best.plan, batch=fewer))):
            batch = fewer
    return (
        best.plan if batch is best.plan.batch else replace(best.plan, batch=batch, efficiency=None)
    )


def _goal(until: PyTree, forecast: Forecast) -> Float[np.ndarray, " _"]:
    """Check `until`, and return one standard error for all targets or one for each."""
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


def _beyond(goal: Float[np.ndarray, " _"], forecast: Forecast, means: str) -> InfeasibleError:
    """Build the error for a goal that `forecast`, the best to be had with `means`, misses."""
    goals = np.broadcast_to(goal, forecast.after.shape)
    misses = [
        f"{best:.3g} for {name}, not {wanted:.3g}"
        for name, best, wanted in zip(forecast.names, forecast.after, goals, strict=True)
        if not best <= wanted
    ]
    return InfeasibleError(
        f"The best that was found, with {means}, is an error of {listing(misses)}."
    )
