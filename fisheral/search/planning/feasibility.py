"""Find a feasible batch by integer programming, or else name the constraints that conflict.

Planning falls back on this when every greedy start has run into a dead end.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from fisheral.errors import Argument, InfeasibleError
from fisheral.search.planning.constraints import SLACK, Constraints
from fisheral.search.ranking import ranks_within

_SECONDS = 10.0
_MOST_SPACED = 2000
_MOST_PAIRS = 200_000


def feasible(constraints: Constraints, near: np.ndarray) -> np.ndarray:
    """Find a batch that meets the constraints, with few picks from outside the batch `near`.

    Raises:
        InfeasibleError: if none is found. The message names a set of conflicting constraints, found
            by dropping in turn each one without which the rest are still infeasible.
    """
    batch, proven = _solve(constraints, near)
    if batch is not None:
        return batch
    no_positions, names = np.empty(0, np.int64), []
    removals: list[tuple[str | Argument, Any]] = [
        (
            f"the budget of {constraints.budget or 0:g}",
            lambda current: replace(current, budget=None),
        ),
        ("the included rows", lambda current: replace(current, forced=no_positions)),
        *(
            (q.name, lambda current, q=q: _without(current, "quotas", q))
            for q in constraints.quotas
        ),
        *((g.name, lambda current, g=g: _without(current, "gaps", g)) for g in constraints.gaps),
        (f"n = {constraints.count}", lambda current: replace(current, count=None)),
    ]
    absent = [
        constraints.budget is None,
        not len(constraints.forced),
        *[False] * (len(removals) - 3),
        constraints.count is None,
    ]
    for (name, remove), skip in zip(removals, absent, strict=True):
        if skip:
            continue
        # The others conflict even without this constraint.
        if _solve(remove(constraints), no_positions)[0] is None:
            constraints = remove(constraints)
        else:
            names += [" together with ", name]
    start = "No batch from this pool meets" if proven else "No batch was found that meets"
    raise InfeasibleError(
        f"{start} ", *(names[1:] or ["the limits"]), ". Loosen one, or widen the pool."
    )


def _without(constraints: Constraints, kind: str, item: Any) -> Constraints:
    return replace(
        constraints,
        **{kind: tuple(one for one in getattr(constraints, kind) if one is not item)},  # type: ignore[arg-type]
    )


def _solve(constraints: Constraints, near: np.ndarray) -> tuple[np.ndarray | None, bool]:
    """Return a feasible batch or `None`, and whether it is proven that none exists."""
    from scipy import optimize, sparse

    listed, complete = _contenders(constraints, near)
    if not len(listed):
        return None, True
    local, size = constraints.among(listed), len(listed)
    rows: list[Any] = [(np.ones((1, size)), constraints.count or 1, constraints.count or np.inf)]
    if constraints.budget is not None:
        rows.append(
            (
                constraints.prices(listed)[None] / (constraints.budget or 1),
                0,
                bool(constraints.budget) + SLACK,
            )
        )
    for quota in local.quotas:
        membership = sparse.coo_array(
            (np.ones(size), (quota.codes, np.arange(size))), (len(quota.least), size)
        )
        rows.append((membership, quota.least, quota.most))
    for gap in local.gaps:
        cliques = _cliques(gap.points)
        if len(cliques) > _MOST_PAIRS:
            return None, False
        if len(cliques):
            places = (
                np.repeat(np.arange(len(cliques)), list(map(len, cliques))),
                np.concatenate(cliques),
            )
            rows.append(
                (sparse.coo_array((np.ones(len(places[0])), places), (len(cliques), size)), 0, 1)
            )
    least = np.bincount(local.forced, minlength=size)
    most = np.inf if constraints.replicates and not constraints.gaps else 1
    result = optimize.milp(
        1.0 - np.isin(listed, near) if len(near) else np.zeros(size),
        integrality=1,
        bounds=optimize.Bounds(least, np.maximum(least, most)),
        constraints=[optimize.LinearConstraint(*row) for row in rows],
        options={"time_limit": _SECONDS, "mip_rel_gap": 0.2},
    )
    batch = None if result.x is None else np.repeat(listed, np.round(result.x).astype(int))
    if batch is not None and constraints.hold(batch):
        return batch, False
    return None, complete and result.status == 2


def _contenders(constraints: Constraints, near: np.ndarray) -> tuple[np.ndarray, bool]:
    """Choose few enough candidates to solve for, and say whether they represent the whole pool.

    If they do, infeasibility among them proves infeasibility.
    """
    positions = constraints.eligible.first()
    if constraints.gaps:
        kept = np.random.default_rng(0).permutation(positions)[:_MOST_SPACED]
    else:  # among candidates that share all their groups, only the cheapest are needed
        cells = np.zeros(len(positions), np.int64)
        for quota in constraints.quotas:
            cells = np.unique(
                cells * len(quota.least) + quota.codes[positions], return_inverse=True
            )[1]
        enough = constraints.count or 1 + sum(
            int(quota.least.max()) for quota in constraints.quotas
        )
        kept = positions[ranks_within(cells, -constraints.prices(positions)) < enough]
    complete = not constraints.gaps or len(kept) == len(positions)
    return np.unique(np.concatenate([kept, near, constraints.forced])), complete


def _cliques(points: np.ndarray) -> Any:
    """Return sets of candidates that are too close together to hold more than one pick.

    On a line these are windows, which give a tighter integer program than pairs do.
    """
    from scipy.spatial import KDTree

    if points.shape[1] > 1:
        return KDTree(points).query_pairs(1 - SLACK, output_type="ndarray")
    order = np.argsort(points[:, 0])
    ends = points[order, 0].searchsorted(points[order, 0] + 1 - SLACK, "right")
    return [order[start : ends[start]] for start in np.unique(ends, return_index=True)[1]]
