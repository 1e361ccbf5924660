"""The entry point of planning: find one batch under any constraints, and bound its efficiency.

A batch comes from greedy selection and exchange, with or without constraints. The continuous
relaxation then bounds the precision of all batches. If the batch falls short of that bound, the
rounded relaxation is tried as well. Any secondary objective is pursued last.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fisheral.errors import Argument, InfeasibleError
from fisheral.information.state import TIE
from fisheral.pools.positions import Batch
from fisheral.search.constraints import Constraints
from fisheral.search.exchange import exchange_in_stages
from fisheral.search.greedy import greedy, in_greedy_order
from fisheral.search.planning.duality import duality_bound
from fisheral.search.planning.local_search import constrained_search, maximise_value, round_design
from fisheral.search.problem import DesignProblem
from fisheral.search.ranking import OverPool
from fisheral.typing import Int, Positions

_GOOD_ENOUGH = 0.995
"""From this proven efficiency on, rounding the relaxation is not tried."""


@dataclass(frozen=True)
class Preferences:
    """What is asked of a batch beyond its `Constraints`.

    Attributes:
        levels: if all picks must share one level of a factor, its name and each candidate's level.
        values: each candidate's value, if the batch's total value is to be maximised.
        keep: the share of the best batch's gain in precision that must remain when doing so.
    """

    levels: tuple[tuple[str | Argument, ...], Int[np.ndarray, " candidate"]] | None = None
    values: OverPool | None = None
    keep: float = 1.0

    def among(self, positions: Positions) -> "Preferences":
        """Restrict the preferences to the candidates at these positions."""
        levels = self.levels and (self.levels[0], self.levels[1][positions])
        return Preferences(
            levels, None if self.values is None else self.values[positions], self.keep
        )


@dataclass(frozen=True)
class Plan:
    """A batch, and a lower bound on its precision relative to the best batch's, if one is known."""

    batch: Batch
    efficiency: float | None


@dataclass
class _Option:
    """The best batch found so far in one part of the pool, such as one level of a factor.

    Attributes:
        problem, constraints: those of that part.
        members: the batch, numbered within the part.
        batch: the same in greedy order and with its gains, if those are known.
        bound: an upper bound on the precision of any batch from the part, if one is known.
        positions: where the part's candidates are in the pool, or `None` if it is the whole pool.
    """

    problem: DesignProblem
    constraints: Constraints
    members: Positions
    batch: Batch | None = None
    bound: float | None = None
    positions: Positions | None = None

    @cached_property
    def precision(self) -> float:
        return self.problem.precision(self.problem.loss(self.members)) if len(self.members) else 0.0

    def in_pool(self, members: Positions) -> Positions:
        """Convert numbers within the part to positions in the whole pool."""
        return members if self.positions is None else self.positions[members]


def plan(
    problem: DesignProblem, constraints: Constraints, preferences: Preferences, swap: bool
) -> Plan:
    """Choose a batch.

    Args:
        problem: the criterion and the pool.
        constraints: what the batch must satisfy.
        preferences: a common level and a secondary objective, if any.
        swap: whether to improve the greedy batch by exchange and to bound its efficiency.

    Returns:
        The batch, which is empty if no candidate gains anything, and its efficiency bound.

    Raises:
        InfeasibleError: if no batch is found that meets the constraints.
    """
    if is_simple(constraints, preferences) and constraints.count:
        # With a single pick and no regularization, the greedy batch is optimal.
        proven = constraints.count == len(problem.stages) == 1
        if proven or not swap:
            return Plan(greedy(problem, constraints), 1.0 if swap else None)
    options = _options(problem, constraints, preferences, swap)
    best = max(options, key=lambda option: option.precision)
    if not len(best.members):
        return Plan(Batch.empty(), None)
    if (values := preferences.values) is not None:
        without_batch = problem.precision(problem.loss(best.members[:0]))
        kept_gain = preferences.keep * (best.precision - without_batch) * (1 - 1e-12)
        least_precision = without_batch + kept_gain
        valued = [
            _with_value(option, values, least_precision)
            for option in options
            if option.precision >= least_precision
        ]
        best = max(valued, key=lambda option: values[option.in_pool(option.members)].sum())
    bounds = [option.bound for option in options if option.bound is not None]
    efficiency = min(1.0, float(best.precision / max(bounds))) if bounds else None
    members, gains = best.batch or in_greedy_order(best.problem, best.members)
    return Plan(Batch(best.in_pool(members), gains), efficiency)


def is_simple(constraints: Constraints, preferences: Preferences) -> bool:
    """Return whether the request is only for a number of picks, with no other condition."""
    return (
        constraints.are_plain
        and not len(constraints.forced)
        and not preferences.levels
        and preferences.values is None
    )


def _options(
    problem: DesignProblem, constraints: Constraints, preferences: Preferences, swap: bool
) -> list[_Option]:
    """Find the best batch within each level that can hold one, or else in the whole pool."""
    if preferences.levels is None:
        return [_best(problem, constraints, swap)]
    (name, codes), options = preferences.levels, {}
    reason = InfeasibleError("The included rows are of different levels.")
    order = constraints.eligible.first()
    order = order[np.argsort(codes[order], kind="stable")]
    levels = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
    for positions in sorted(levels, key=len):
        if not np.isin(constraints.forced, positions).all():
            continue
        if not constraints.replicates and len(positions) < (constraints.count or 0):
            reason = InfeasibleError(
                f"The largest has {len(positions)} candidates, and n is {constraints.count}."
            )
            continue
        try:
            option = _best(problem.among(positions), constraints.among(positions), swap)
            options[positions[0]] = replace(option, positions=positions)
        except InfeasibleError as error:
            reason = InfeasibleError("Within the largest: ", *error.args)
    if not options:
        raise InfeasibleError("No level of ", *name, " can hold the batch. ", *reason.args)
    return [options[first] for first in sorted(options)]


def _best(problem: DesignProblem, constraints: Constraints, swap: bool) -> _Option:
    """Search one part of the pool and, if `swap`, bound the precision of its batches."""
    if constraints.are_plain and constraints.count and constraints.picks_to_make > 0:
        picks = greedy(problem, constraints)
        if not len(picks.positions):
            return _Option(problem, constraints, picks.positions)
        start = np.append(constraints.forced, picks.positions)
        members = exchange_in_stages(problem.stages, constraints, start) if swap else start
        is_greedy = members is start and not len(constraints.forced)
        best = _Option(problem, constraints, members, picks if is_greedy else None)
    else:
        best = _Option(problem, constraints, constrained_search(problem, constraints, swap))
    if not swap or (bound := duality_bound(problem, constraints, best.members)) is None:
        return best
    if bound.is_relaxed and best.precision < _GOOD_ENOUGH * bound.precision:
        other = _Option(problem, constraints, round_design(problem, constraints, bound))
        best = other if other.precision > best.precision * (1 + TIE) else best
    best.bound = bound.precision
    return best


def _with_value(option: _Option, values: OverPool, least_precision: float) -> _Option:
    """Trade the option's precision for value, down to `least_precision`."""
    values = values if option.positions is None else values[option.positions]
    members = maximise_value(
        option.problem, option.constraints, option.members, values, least_precision
    )
    return replace(option, members=members, batch=None)
