"""A way out where greedy picks ran into a dead end, or else the limits that clash."""

from dataclasses import replace
from typing import Any

import numpy as np

from fisheral.errors import InfeasibleError
from fisheral.search.planning.constraints import SLACK, Constraints
from fisheral.search.ranking import ranks_within

_SECONDS = 10.0
_MOST_SPACED = 2000
_MOST_PAIRS = 200_000


def feasible(limits: Constraints, near: np.ndarray) -> np.ndarray:
    """A batch that shares as much as it can with `near`, by integer programming."""
    found, proven = _solve(limits, near)
    if found is not None:
        return found
    nothing, names = np.empty(0, np.int64), []
    removals: list[tuple[str, Any]] = [
        (f"the budget of {limits.budget or 0:g}", lambda own: replace(own, budget=None)),
        ("the included rows", lambda own: replace(own, forced=nothing)),
        *((q.name, lambda own, q=q: _without(own, "quotas", q)) for q in limits.quotas),
        *((g.name, lambda own, g=g: _without(own, "gaps", g)) for g in limits.gaps),
        (f"n = {limits.count}", lambda own: replace(own, count=None)),
    ]
    absent = [
        limits.budget is None,
        not len(limits.forced),
        *[False] * (len(removals) - 3),
        limits.count is None,
    ]
    for (name, remove), skip in zip(removals, absent, strict=True):
        if skip:
            continue
        if _solve(remove(limits), nothing)[0] is None:  # they clash without it too
            limits = remove(limits)
        else:
            names.append(name)
    start = "No batch from this pool meets" if proven else "No batch was found that meets"
    raise InfeasibleError(
        f"{start} {' together with '.join(names) or 'the limits'}. Loosen one, or widen the pool."
    )


def _without(limits: Constraints, kind: str, item: Any) -> Constraints:
    return replace(limits, **{kind: tuple(one for one in getattr(limits, kind) if one is not item)})  # type: ignore[arg-type]


def _solve(limits: Constraints, near: np.ndarray) -> tuple[np.ndarray | None, bool]:
    """The batch, or else whether it is proven that there is none."""
    from scipy import optimize, sparse

    listed, complete = _contenders(limits, near)
    if not len(listed):
        return None, True
    own, size = limits.among(listed), len(listed)
    rows: list[Any] = [(np.ones((1, size)), limits.count or 1, limits.count or np.inf)]
    if limits.budget is not None:
        rows.append(
            (limits.prices(listed)[None] / (limits.budget or 1), 0, bool(limits.budget) + SLACK)
        )
    for quota in own.quotas:
        members = sparse.coo_array(
            (np.ones(size), (quota.codes, np.arange(size))), (len(quota.least), size)
        )
        rows.append((members, quota.least, quota.most))
    for gap in own.gaps:
        sets = _cliques(gap.points)
        if len(sets) > _MOST_PAIRS:
            return None, False
        if len(sets):
            places = np.repeat(np.arange(len(sets)), list(map(len, sets))), np.concatenate(sets)
            rows.append(
                (sparse.coo_array((np.ones(len(places[0])), places), (len(sets), size)), 0, 1)
            )
    least = np.bincount(own.forced, minlength=size)
    most = np.inf if limits.replicates and not limits.gaps else 1
    result = optimize.milp(
        1.0 - np.isin(listed, near) if len(near) else np.zeros(size),
        integrality=1,
        bounds=optimize.Bounds(least, np.maximum(least, most)),
        constraints=[optimize.LinearConstraint(*row) for row in rows],
        options={"time_limit": _SECONDS, "mip_rel_gap": 0.2},
    )
    found = None if result.x is None else np.repeat(listed, np.round(result.x).astype(int))
    if found is not None and limits.hold(found):
        return found, False
    return None, complete and result.status == 2


def _contenders(limits: Constraints, near: np.ndarray) -> tuple[np.ndarray, bool]:
    """Few enough candidates to solve for, and whether leaving out the rest loses nothing."""
    positions = limits.eligible.first()
    if limits.gaps:
        kept = np.random.default_rng(0).permutation(positions)[:_MOST_SPACED]
    else:  # of those that are alike in every group, the cheapest will do
        cells = np.zeros(len(positions), np.int64)
        for quota in limits.quotas:
            cells = np.unique(
                cells * len(quota.least) + quota.codes[positions], return_inverse=True
            )[1]
        enough = limits.count or 1 + sum(int(quota.least.max()) for quota in limits.quotas)
        kept = positions[ranks_within(cells, -limits.prices(positions)) < enough]
    complete = not limits.gaps or len(kept) == len(positions)
    return np.unique(np.concatenate([kept, near, limits.forced])), complete


def _cliques(points: np.ndarray) -> Any:
    """Sets that may hold one pick at most. On a line, windows say it more strongly than pairs."""
    from scipy.spatial import KDTree

    if points.shape[1] > 1:
        return KDTree(points).query_pairs(1 - SLACK, output_type="ndarray")
    order = np.argsort(points[:, 0])
    ends = points[order, 0].searchsorted(points[order, 0] + 1 - SLACK, "right")
    return [order[start : ends[start]] for start in np.unique(ends, return_index=True)[1]]
