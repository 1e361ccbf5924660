"""Find a feasible batch by integer programming, or else name the constraints that conflict.

Planning falls back on this when every greedy start has run into a dead end.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fisheral.errors import Argument, InfeasibleError
from fisheral.search.constraints import SLACK, Constraints
from fisheral.search.ranking import ranks_within
from fisheral.typing import Float, Positions

_SECONDS = 10.0
_MOST_SPACED = 2000
_MOST_PAIRS = 200_000


def feasible(constraints: Constraints, near: Positions) -> Positions:
    """Find a batch that meets the constraints, with few picks from outside the batch `near`.

    The forced members come first.

    Raises:
        InfeasibleError: if none is found. The message names a set of conflicting constraints, found
            by dropping in turn each one without which the rest are still infeasible.
    """
    batch, proven = _solve(constraints, near)
    if batch is not None:
        return batch
    conflicting: list[str | Argument] = []
    for name in list(_relaxations(constraints)):
        without = _relaxations(constraints)[name]
        if _solve(without, near[:0])[0] is None:  # the others conflict even without this one
            constraints = without
        else:
            conflicting += [" together with ", name[1]]
    start = "No batch from this pool meets" if proven else "No batch was found that meets"
    raise InfeasibleError(
        f"{start} ", *(conflicting[1:] or ["the limits"]), ". Loosen one, or widen the pool."
    )


def _relaxations(whole: Constraints) -> dict[tuple[int, str | Argument], Constraints]:
    """Return the constraints without each one of them, by that one's identity and name."""
    without: dict[tuple[int, str | Argument], Constraints] = {}
    if whole.budget is not None:
        without[0, f"the budget of {whole.budget:g}"] = replace(whole, budget=None)
    if len(whole.forced):
        without[0, "the included rows"] = replace(whole, forced=whole.forced[:0])
    for quota in whole.quotas:
        quotas = tuple(other for other in whole.quotas if other is not quota)
        without[id(quota), quota.name] = replace(whole, quotas=quotas)
    for spacing in whole.spacings:
        spacings = tuple(other for other in whole.spacings if other is not spacing)
        without[id(spacing), spacing.name] = replace(whole, spacings=spacings)
    if whole.count is not None:
        without[0, f"n = {whole.count}"] = replace(whole, count=None)
    return without


def _solve(constraints: Constraints, near: Positions) -> tuple[Positions | None, bool]:
    """Return a feasible batch or `None`, and whether it is proven that none exists."""
    from scipy import optimize, sparse

    listed, complete = _contenders(constraints, near)
    if not len(listed):
        return None, True
    local, size = constraints.among(listed), len(listed)
    rows: list[tuple[object, object, object]] = [
        (np.ones((1, size)), constraints.count or 1, constraints.count or np.inf)
    ]
    if constraints.budget is not None:
        rows.append(
            (
                constraints.costs_of(listed)[None] / (constraints.budget or 1),
                0,
                bool(constraints.budget) + SLACK,
            )
        )
    for quota in local.quotas:
        membership = sparse.coo_array(
            (np.ones(size), (quota.codes, np.arange(size))), (len(quota.least), size)
        )
        rows.append((membership, quota.least, quota.most))
    for spacing in local.spacings:
        cliques = _cliques(spacing.points)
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
    most = np.inf if constraints.replicates and not constraints.spacings else 1
    result = optimize.milp(
        1.0 - np.isin(listed, near) if len(near) else np.zeros(size),
        integrality=1,
        bounds=optimize.Bounds(least, np.maximum(least, most)),
        constraints=[optimize.LinearConstraint(*row) for row in rows],
        options={"time_limit": _SECONDS, "mip_rel_gap": 0.2},
    )
    if result.x is not None:
        others = np.repeat(listed, np.round(result.x).astype(int) - least)
        if constraints.are_met_by(batch := np.append(constraints.forced, others)):
            return batch, False
    return None, complete and result.status == 2


def _contenders(constraints: Constraints, near: Positions) -> tuple[Positions, bool]:
    """Choose few enough candidates to solve for, and say whether they represent the whole pool.

    If they do, infeasibility among them proves infeasibility.
    """
    positions = constraints.eligible.first()
    if constraints.spacings:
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
        kept = positions[ranks_within(cells, -constraints.costs_of(positions)) < enough]
    complete = not constraints.spacings or len(kept) == len(positions)
    return np.unique(np.concatenate([kept, near, constraints.forced])), complete


def _cliques(points: Float[np.ndarray, "candidate axis"]) -> Sequence[Positions]:
    """Return sets of candidates that are too close together to hold more than one pick.

    On a line these are windows, which give a tighter integer program than pairs do.
    """
    from scipy.spatial import KDTree

    if points.shape[1] > 1:
        return KDTree(points).query_pairs(1 - SLACK, output_type="ndarray")
    order = np.argsort(points[:, 0])
    ends = points[order, 0].searchsorted(points[order, 0] + 1 - SLACK, "right")
    return [order[start : ends[start]] for start in np.unique(ends, return_index=True)[1]]
