"""What a lab can run: the constraints that `select` takes, and their checks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fisheral.errors import Argument, InfeasibleError, InputError, Row, checked_count
from fisheral.observations.candidates import per_row
from fisheral.search.constraints import Constraints, MinimumDistance, Quota
from fisheral.search.planning.plan import Preferences
from fisheral.tables.columns import Columns, checked_positions, first_row, named_codes
from fisheral.typing import Float, PerRow, Positions, PyTree


@dataclass(frozen=True, eq=False)
class Include:
    """These positions in the pool are in the batch, and count towards `n` and the budget."""

    rows: PerRow


@dataclass(frozen=True, eq=False)
class PerGroup:
    """Each group gets at least `least` picks and at most `most`.

    Args:
        groups: each candidate's group, as an array or a column's name.
        least: a number for every group in the pool, or a dict for some of them.
        most: likewise.
    """

    groups: PerRow = field(repr=False)
    least: int | Mapping[PyTree, int] | None = 0
    most: int | Mapping[PyTree, int] | None = None


@dataclass(frozen=True, eq=False)
class SameLevel:
    """All picks share one level, which is the best one. `levels` is an array or a column's name."""

    levels: PerRow = field(repr=False)


@dataclass(frozen=True, eq=False)
class Spacing:
    """No two picks are closer than `minimum`, by Euclidean distance.

    Args:
        along: the coordinates: an array, a column's name, a list of names or a function of one
            example. By default the pool itself.
    """

    minimum: float
    along: PerRow = field(default=None, repr=False)


Constraint = Include | PerGroup | SameLevel | Spacing


def resolved(
    limits: Constraints,
    pool: Columns,
    constraints: Constraint | Sequence[Constraint],
    cost: PerRow,
    budget: float | None,
    value: PerRow,
    keep: float | None,
) -> tuple[Constraints, Preferences]:
    """Check `select`'s costs and constraints, and add them to `limits` as arrays."""
    preferences = Preferences()
    if cost is not None:
        costs = _each(cost, pool, "cost")
        if (free := (costs <= 0) & limits.eligible.mask).any():
            raise InputError(
                f"cost must be positive, but is {costs[free][0]} at ", Row(first_row(free)), "."
            )
        limits = replace(limits, cost=np.where(limits.eligible.mask, costs, 1.0))
    if budget is not None:
        if cost is None:
            raise InputError("budget needs each candidate's cost. Pass ", Argument("cost"), ".")
        limits = replace(limits, budget=positive(budget, "budget"))
    if (value is None) != (keep is None):
        raise InputError(
            "Pass ",
            Argument("value"),
            " and ",
            Argument("keep"),
            ", the share of the information to keep, together.",
        )
    if keep is not None:
        if not (np.ndim(keep) == 0 and np.isreal(keep) and 0 <= keep <= 1):
            raise InputError(f"keep must be a share from 0 to 1; got {keep!r}.")
        preferences = Preferences(None, _each(value, pool, "value"), float(keep))
    for one in constraints if isinstance(constraints, list | tuple) else [constraints]:
        if isinstance(one, Include):
            limits = _included(limits, checked_positions(one.rows, pool.size, "Include"))
        elif isinstance(one, PerGroup):
            limits = replace(limits, quotas=(*limits.quotas, _quota(one, pool)))
        elif isinstance(one, Spacing):
            limits = replace(limits, spacings=(*limits.spacings, _minimum_distance(one, pool)))
        elif isinstance(one, SameLevel):
            name: tuple[str | Argument, ...]
            name, codes = (_title(one, one.levels),), named_codes(one.levels, pool, "levels")[0]
            if preferences.levels is not None:
                name, codes = (
                    (*preferences.levels[0], " and ", *name),
                    preferences.levels[1] * pool.size + codes,
                )
            preferences = replace(preferences, levels=(name, codes))
        else:
            raise InputError(
                f"A constraint must be Include, PerGroup, SameLevel or Spacing; got {one!r}."
            )
    return limits, preferences


def positive(value: float, name: str) -> float:
    if not (np.ndim(value) == 0 and np.asarray(value).dtype.kind in "fiu" and 0 < value < np.inf):
        raise InputError(f"{name} must be a positive number; got {value!r}.")
    return float(value)


def _each(given: PerRow, pool: Columns, name: str) -> Float[np.ndarray, " candidate"]:
    """Resolve an argument that gives a number for each candidate."""
    values = per_row(given, pool, name).astype(np.float64)
    if values.ndim and values.shape not in ((pool.size,), (pool.size, 1)):
        raise InputError(f"{name} has the shape {values.shape}, but pool has {pool.size} rows.")
    return np.broadcast_to(values.ravel(), pool.size)


def _title(constraint: Constraint, column: PerRow, *settings: str) -> Argument:
    """Name a constraint for error messages, with its column if that was given by name."""
    name, words = type(constraint).__name__, [repr(column)] * isinstance(column, str)
    return Argument(name, f"{name}({', '.join([*words, *settings])})", ", ".join(settings))


def _included(limits: Constraints, rows: Positions) -> Constraints:
    forced = np.append(limits.forced, rows)
    if (excluded := ~limits.eligible[rows]).any():
        raise InfeasibleError(
            "The batch must include ",
            Row(int(rows[excluded][0])),
            ", but that is also pending or excluded.",
        )
    return replace(limits, forced=forced if limits.replicates else np.unique(forced))


def _quota(rule: PerGroup, pool: Columns) -> Quota:
    codes, names = named_codes(rule.groups, pool, "groups")

    def each(
        given: int | Mapping[PyTree, int] | None, otherwise: float, name: str
    ) -> Float[np.ndarray, " group"]:
        if not isinstance(given, Mapping):
            return np.full(len(names), otherwise if given is None else checked_count(given, name))
        if unknown := [key for key in given if key not in names]:
            raise InputError(f"{name} names the group {unknown[0]!r}, which is not in the pool.")
        return np.array(
            [checked_count(given[key], name) if key in given else otherwise for key in names]
        )

    least, most = each(rule.least, 0, "least"), each(rule.most, np.inf, "most")
    if (crossed := least > most).any():
        raise InfeasibleError(
            f"The group {names[first_row(crossed)]!r} has a least above its most."
        )
    settings = [f"least={rule.least}"] * bool(least.any()) + [f"most={rule.most}"] * (
        rule.most is not None
    )
    return Quota(_title(rule, rule.groups, *settings), codes, least, most)


def _minimum_distance(rule: Spacing, pool: Columns) -> MinimumDistance:
    along, minimum = rule.along, positive(rule.minimum, "The spacing")
    if along is None and pool.keys != ("",):
        raise InputError(f"Spacing needs along= to say which columns are meant. {pool.summary()}")
    names = isinstance(along, list) and all(isinstance(name, str) for name in along)
    columns = [
        per_row(one, pool, "along")
        for one in (along if names else [pool.leaves[0] if along is None else along])
    ]
    if any(column.shape[:1] != (pool.size,) for column in columns):
        raise InputError(f"along must have one row for each of the pool's {pool.size}.")
    points = np.hstack([column.reshape(pool.size, -1) for column in columns], dtype=np.float64)
    return MinimumDistance(_title(rule, along, f"{minimum:g}"), (points - points[0]) / minimum)
