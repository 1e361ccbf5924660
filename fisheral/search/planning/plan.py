"""One batch under any limits, with its proven efficiency."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fisheral.errors import InfeasibleError
from fisheral.information.woodbury import TIE
from fisheral.pools.batch import Batch
from fisheral.search.planning.constraints import Constraints
from fisheral.search.planning.duality import duality_bound
from fisheral.search.planning.local_search import rounded, searched
from fisheral.search.planning.problem import DesignProblem
from fisheral.search.planning.value import valuable

_GOOD_ENOUGH = 0.995


@dataclass(frozen=True)
class Preferences:
    """What is asked beyond `Constraints`.

    Attributes:
        levels: the name of that rule, and each candidate's level, of which a batch has one.
        values: what is to be made the most of, while the share `keep` of the information stays.
    """

    levels: tuple[str, np.ndarray] | None = None
    values: np.ndarray | None = None
    keep: float = 1.0


class Plan(NamedTuple):
    batch: Batch
    efficiency: float | None


class _Option(NamedTuple):
    """The best batch from a part of the pool, in that part's own positions."""

    positions: np.ndarray | None
    design_problem: DesignProblem
    limits: Constraints
    members: np.ndarray
    batch: Batch | None  # if its order and gains are known
    precision: float
    duality_bound: float | None = None


def plan(problem: DesignProblem, limits: Constraints, preferences: Preferences, swap: bool) -> Plan:
    """The batch is empty if nobody gains anything. `swap` asks for exchange and the bound."""
    if is_simple(limits, preferences) and limits.count:
        proven = limits.count == len(problem.stages) == 1  # the best single pick is the greedy one
        if proven or not swap:
            batch = problem.plain(
                limits.forced, limits.eligible, limits.count, limits.replicates, False
            )
            return Plan(batch, 1.0 if swap else None)
    options = _options(problem, limits, preferences, swap)
    best = max(options, key=lambda option: option.precision)
    if not len(best.members):
        return Plan(Batch.empty(), None)
    if preferences.values is not None:
        known = problem.precision(problem.loss(best.members[:0]))
        least = known + preferences.keep * (best.precision - known) * (1 - 1e-12)
        found = [
            _with_value(option, preferences.values, least)
            for option in options
            if option.precision >= least
        ]
        best = max(found, key=lambda option: preferences.values[_placed(option)].sum())  # type: ignore[index]
    ceilings = [option.duality_bound for option in options if option.duality_bound is not None]
    efficiency = min(1.0, float(best.precision / max(ceilings))) if ceilings else None
    batch = best.batch or best.design_problem.ordered(best.members)
    return Plan(Batch(_placed(best._replace(members=batch.positions)), batch.gains), efficiency)


def is_simple(limits: Constraints, preferences: Preferences) -> bool:
    """Whether nothing is asked but a number of picks."""
    return (
        limits.are_plain
        and not len(limits.forced)
        and not preferences.levels
        and preferences.values is None
    )


def _options(
    problem: DesignProblem, limits: Constraints, preferences: Preferences, swap: bool
) -> list[_Option]:
    if preferences.levels is None:
        return [_best(None, problem, limits, swap)]
    (name, codes), options, reason = (
        preferences.levels,
        [],
        "the included rows are of different levels.",
    )
    order = limits.eligible.first()
    order = order[np.argsort(codes[order], kind="stable")]
    levels = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
    for positions in sorted(levels, key=len):
        if not np.isin(limits.forced, positions).all():
            continue
        if not limits.replicates and len(positions) < (limits.count or 0):
            reason = f"the largest has {len(positions)} candidates, and n is {limits.count}."
            continue
        try:
            options.append(
                _best(positions, problem.among(positions), limits.among(positions), swap)
            )
        except InfeasibleError as error:
            reason = f"within the largest, n{str(error)[1:]}"
    if not options:
        raise InfeasibleError(f"No level of {name} can hold the batch: {reason}")
    return sorted(options, key=lambda option: option.positions[0])  # type: ignore[index]


def _best(
    positions: np.ndarray | None, problem: DesignProblem, limits: Constraints, swap: bool
) -> _Option:
    batch = None
    if limits.are_plain and limits.count is not None and limits.count > len(limits.forced):
        batch = problem.plain(
            limits.forced, limits.open, limits.count - len(limits.forced), limits.replicates, swap
        )
        members = batch.positions
        if len(limits.forced) and len(members):
            members, batch = np.append(limits.forced, members), None
    else:
        members = searched(problem, limits, swap)
    best = _Option(
        positions, problem, limits, members, batch, problem.precision(problem.loss(members))
    )
    if not swap or not len(members) or (top := duality_bound(problem, limits, members)) is None:
        return best
    if top.is_relaxed and best.precision < _GOOD_ENOUGH * top.precision:
        other = rounded(problem, limits, top.support, top.weights)
        own = 0.0 if other is None else problem.precision(problem.loss(other))
        if other is not None and own > best.precision * (1 + TIE):
            best = best._replace(members=other, batch=None, precision=own)
    return best._replace(duality_bound=top.precision)


def _with_value(option: _Option, values: np.ndarray, least: float) -> _Option:
    problem, own = (
        option.design_problem,
        values if option.positions is None else values[option.positions],
    )
    members = valuable(
        problem, replace(option.limits, count=len(option.members)), option.members, own, least
    )
    return option._replace(
        members=members, batch=None, precision=problem.precision(problem.loss(members))
    )


def _placed(option: _Option) -> np.ndarray:
    return option.members if option.positions is None else option.positions[option.members]
