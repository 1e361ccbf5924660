"""An upper bound on the precision that any batch can reach, which gives a batch's efficiency.

Relax the batch to an approximate design, in which candidates have fractional weights w. The
precision φ is concave in w. So if d is the sensitivity function, the gradient of log φ at any w, no
batch with counts v has a precision above

    φ(w)·(1 + d·v − d·w).

This is the inequality behind the general equivalence theorem of Kiefer and Wolfowitz, and it is
tight at the optimal w. The largest d·v for n picks is the sum of the n highest sensitivities, and
under a budget it is a fractional knapsack problem. Other constraints only remove batches, so the
bound holds under them too.

Where one label nearly determines a direction, small weights do too well and that bound is loose. A
second one then helps: n labels can lower a summed variance by at most its n largest eigenvalues.
"""

from typing import NamedTuple

import numpy as np

from fisheral.search.constraints import Constraints
from fisheral.search.problem import DesignProblem
from fisheral.search.ranking import OverPool, best_positions, evenly_spaced, merged
from fisheral.typing import Float, Positions

_WORKING_SET_SIZE = 96
"""The number of candidates whose weights are optimised at a time."""

_NEGLIGIBLE_WEIGHT = 0.01
_GAP_TOLERANCE = 1e-3
"""A bound within this relative gap of the relaxation's optimum is not worth improving."""

_MOST_OPERATIONS = 4e9
"""About how many operations the relaxation may take. A large problem gets a looser bound."""


class DualityBound(NamedTuple):
    """An upper bound on the precision, and the approximate design that gave it.

    Attributes:
        precision: the bound.
        support: the positions that have weight, ascending.
        weights: their weights.
        is_relaxed: whether the weights are near the relaxation's optimum, and not merely the counts
            of the batch that the search started from.
    """

    precision: float
    support: Positions
    weights: Float[np.ndarray, " _"]
    is_relaxed: bool


def duality_bound(
    problem: DesignProblem, constraints: Constraints, members: Positions
) -> DualityBound | None:
    """Bound the precision of every feasible batch, starting the relaxation from `members`.

    Returns:
        The lower of the relaxation's bound and the eigenvalue bound, or `None` if there is neither.
        The second is computed only if the first is missing or loose.
    """
    bound = _relaxation_bound(problem, constraints, members)
    if bound is not None and bound.precision < 1.05 * problem.precision(problem.loss(members)):
        return bound
    if not (least_loss := problem.least_loss(constraints.most_picks)) > 0:
        return bound
    bound = bound or DualityBound(np.inf, members[:0], np.empty(0), False)
    return bound._replace(precision=min(bound.precision, problem.precision(least_loss)))


def _relaxation_bound(
    problem: DesignProblem, constraints: Constraints, members: Positions
) -> DualityBound | None:
    """Alternate between solving the relaxation on a shortlist and checking it against the pool."""
    support, counts = np.unique(members, return_counts=True)
    best = DualityBound(np.inf, support, support_weights := counts.astype(np.float64), False)
    scattered = evenly_spaced(constraints.eligible.size, problem.shortlist_size)
    for passes_left in reversed(range(problem.passes + 1)):
        # Only the most sensitive candidates affect the bound, but under a budget any cheap one can.
        considered = None
        if constraints.budget is None:
            count = max(constraints.most_picks, problem.shortlist_size // 3)
            outsiders = constraints.eligible.after(support)
            considered = problem.most_sensitive(support, support_weights, outsiders, count)
        if considered is None:
            considered = np.arange(constraints.eligible.size)
            subproblem, subconstraints = problem, constraints
        else:
            considered = np.unique(np.concatenate([considered, support, scattered]))
            subproblem, subconstraints = problem.among(considered), constraints.among(considered)
        weights, places = np.zeros(len(considered)), considered.searchsorted(support)
        weights[places] = support_weights
        if (evaluated := subproblem.sensitivities(weights)) is None:
            return None
        margins, gap = _duality_gap(subconstraints, weights, evaluated[1])
        relaxed = passes_left < problem.passes and gap < 0.1
        best = min(
            best,
            DualityBound(evaluated[0] * (1 + gap), support, support_weights, relaxed),
            key=lambda bound: bound.precision,
        )
        if (
            gap < 3 * _GAP_TOLERANCE
            or not passes_left
            or len(support) > 16 * problem.shortlist_size
        ):
            break
        size = min(problem.shortlist_size, len(considered))
        # Shortlist the support points with the lowest margins, the other candidates with the
        # highest, and a few from all over the pool.
        movable = places[best_positions(-margins[places], size // 2)]
        outside = best_positions(np.where(weights > 0, -np.inf, margins), size // 3)
        listed = merged(
            size, subconstraints.eligible, movable, outside, considered.searchsorted(scattered)
        )
        part = np.union1d(listed, places)
        improved = _improve_weights(
            subproblem.among(part), subconstraints.among(part), weights[part], evaluated[1][part]
        )
        if improved is None:
            break
        support, support_weights = considered[part[improved > 0]], improved[improved > 0]
    return best


def _improve_weights(
    problem: DesignProblem, constraints: Constraints, weights: OverPool, sensitivities: OverPool
) -> OverPool | None:
    """Improve the weights by solving the relaxation on one small working set after another.

    Returns the weights with the lowest bound, or `None` if not even one round was affordable.
    """
    forced = np.bincount(constraints.forced, minlength=len(weights))
    rng, spent = np.random.default_rng(0), 0.0
    usage = np.array([np.ones(len(weights)), constraints.costs_of(np.arange(len(weights)))])
    totals = np.array([constraints.count or np.nan, constraints.budget or np.nan])
    usage, totals = usage[~np.isnan(totals)], totals[~np.isnan(totals)]
    most = (totals[:, None] / usage).min(axis=0) if constraints.replicates else 1.0 - forced
    best, best_bound = None, np.inf
    for _ in range(problem.rounds):
        margins, gap = _duality_gap(constraints, weights, sensitivities)
        if gap < _GAP_TOLERANCE:
            return weights
        free = weights - forced
        room = np.where(constraints.eligible.mask, most - free, 0)
        # The working set draws on those that add most to the gap by being too low or too high, and
        # on the fractional weights, which must stay free to adjust.
        rising = np.where(margins > 0, margins, 0) * np.minimum(room, 1)
        falling = np.where(margins < 0, -margins, 0) * free
        fractional = np.minimum(free, room) > _NEGLIGIBLE_WEIGHT
        queues = [
            np.argsort(-priority)[: np.count_nonzero(priority)]
            for priority in (rising, falling, fractional * free)
        ]
        negligible = np.flatnonzero((free > 0) & (free < _NEGLIGIBLE_WEIGHT))
        queues.append(negligible[np.argsort(-margins[negligible])])
        queues.append(rng.permutation(queues[0]))  # on a grid, the best are all neighbours
        turns = np.concatenate(
            [
                np.arange(len(queue)) * pace
                for queue, pace in zip(queues, (3, 2, 1, 2, 3), strict=True)
            ]
        )
        working = merged(
            _WORKING_SET_SIZE,
            constraints.eligible,
            np.concatenate(queues)[np.argsort(turns, kind="stable")],
        )
        if not len(working):
            break
        # Drop negligible weights. Outside the working set they are never updated, and would bias
        # the sensitivities of a singular design.
        weights = np.where(free < _NEGLIGIBLE_WEIGHT, forced, weights)
        weights[working] = forced[working]
        relaxed = problem.relaxed(weights, working)
        _, blocks, height, width = relaxed.rows.shape
        rows = height * len(working)
        spent += 16 * blocks * width * (width + rows) ** 2
        if spent > _MOST_OPERATIONS:
            break
        remaining = totals - usage @ weights
        added = relaxed.solve(free[working], most[working], usage[:, working], remaining)
        weights[working] += added
        precision, sensitivities = problem.sensitivities(weights) or (np.inf, sensitivities)
        bound = precision * (1 + _duality_gap(constraints, weights, sensitivities)[1])
        if bound < best_bound:
            best, best_bound = weights, bound
    return best


def _duality_gap(
    constraints: Constraints, weights: OverPool, sensitivities: OverPool
) -> tuple[OverPool, float]:
    """Evaluate the optimality conditions of the relaxation at `weights`.

    Any Lagrange multiplier on the budget, its price, gives an upper bound on the largest d·v.
    Bisection seeks the price that gives the lowest.

    Returns:
        The margins, by which each candidate's sensitivity exceeds the shadow price of its place in
        the batch and of its cost. Weight should move to where they are positive. Then the duality
        gap, max d·v − d·w, which bounds the relative rise that is left in φ.
    """
    forced, positions = constraints.forced, constraints.open.first()
    values, costs = sensitivities[positions], constraints.costs_of(positions)
    count = None if constraints.count is None else constraints.count - len(forced)
    budget = (
        0.0
        if constraints.budget is None
        else constraints.budget - constraints.costs_of(forced).sum()
    )

    def lagrangian(price: float) -> tuple[float, float, float]:
        """Return the bound at this price, the shadow price of a pick, and what the best v costs."""
        net = values - price * costs
        if count is None:
            return price * budget + net[net > 0].sum(), 0.0, costs[net > 0].sum()
        top = (
            np.repeat(net.argmax(), count)
            if constraints.replicates
            else np.argpartition(net, -count)[-count:]
        )
        return price * budget + net[top].sum(), net[top].min(), costs[top].sum()

    price = upper_bound = slot_price = 0.0
    if len(positions) and count != 0:
        if constraints.budget is not None:
            low, price = 0.0, float((values / costs).max())
            while (
                count is not None
                and lagrangian(price)[2] > budget
                and price < 1e6 * (values / costs).max()
            ):
                low, price = price, 4 * price
            for _ in range(0 if constraints.replicates and count is None else 32):
                middle = (low + price) / 2
                low, price = (middle, price) if lagrangian(middle)[2] > budget else (low, middle)
        upper_bound, slot_price, _ = lagrangian(price)
    shadow_costs = slot_price + price * constraints.costs_of(np.arange(len(sensitivities)))
    # With replicates the highest sensitivity sets the prices and no margin would be positive, so
    # scale them to the design's own sensitivities.
    if constraints.replicates and shadow_costs @ weights > 0:
        shadow_costs *= sensitivities @ weights / (shadow_costs @ weights)
    margins = np.where(constraints.eligible.mask, sensitivities - shadow_costs, -np.inf)
    return margins, upper_bound + sensitivities[forced].sum() - sensitivities @ weights
