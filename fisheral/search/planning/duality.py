"""The most precision that any batch could reach.

Let candidates count by weights w. Precision φ is concave in them, so with d the slopes of log φ at
any w, no batch v exceeds φ(w)·(1 + d·v − d·w). The largest d·v that the count and the budget allow
is a sum of top slopes. Other constraints only remove batches, so the bound holds under them too.

Where each label nearly settles a direction, small weights do too well and that bound is loose.
But n labels take no more from a summed variance than its n largest eigenvalues, which is a second.
"""

from typing import NamedTuple

import numpy as np

from fisheral.search.planning.constraints import Constraints
from fisheral.search.planning.problem import DesignProblem
from fisheral.search.ranking import best_positions, evenly_spaced, merged

_WORKING = 96
_DUST = 0.01
_TIGHT = 1e-3
"""A bound this close to the relaxation's own optimum is not worth improving."""

_OPERATIONS = 4e9
"""About what the relaxation may spend. A large problem gets fewer rounds, and a looser bound."""


class DualityBound(NamedTuple):
    """The bound on precision, and the fractional batch that gave it."""

    precision: float
    support: np.ndarray
    weights: np.ndarray
    is_relaxed: (
        bool  # whether the weights are near the relaxation's optimum, and not the batch's own
    )


class _Margins(NamedTuple):
    """How much each candidate's slope exceeds its price, and by how much φ could yet rise."""

    margins: np.ndarray
    gap: float


def duality_bound(
    problem: DesignProblem, limits: Constraints, members: np.ndarray
) -> DualityBound | None:
    """The lower of the two bounds, if there is one. The search starts from a batch."""
    found = _by_weights(problem, limits, members)
    if found is not None and found.precision < 1.05 * problem.precision(problem.loss(members)):
        return found
    most = limits.count or int((limits.budget or 0) / limits.offers.min() + 1e-6)
    if not (least := problem.least_loss(most)) > 0:
        return found
    found = found or DualityBound(np.inf, members[:0], np.empty(0), False)
    return found._replace(precision=min(found.precision, problem.precision(least)))


def _by_weights(
    problem: DesignProblem, limits: Constraints, members: np.ndarray
) -> DualityBound | None:
    """Solve the relaxation on a shortlist, and check it against the pool."""
    support, counts = np.unique(members, return_counts=True)
    best = DualityBound(np.inf, support, own := counts.astype(np.float64), False)
    for passes_left in reversed(range(problem.passes + 1)):
        field, scattered = (
            _steepest_outsiders(problem, limits, support, own),
            evenly_spaced(limits.eligible.size, problem.size),
        )
        if field is None:
            field, near, within = np.arange(limits.eligible.size), problem, limits
        else:
            field = np.unique(np.concatenate([field, support, scattered]))
            near, within = problem.among(field), limits.among(field)
        weights, places = np.zeros(len(field)), field.searchsorted(support)
        weights[places] = own
        if (found := near.slopes(weights)) is None:
            return None
        margins, gap = _price(within, weights, found[1])
        relaxed = passes_left < problem.passes and gap < 0.1
        best = min(
            best,
            DualityBound(found[0] * (1 + gap), support, own, relaxed),
            key=lambda c: c.precision,
        )
        if gap < 3 * _TIGHT or not passes_left or len(support) > 16 * problem.size:
            break
        size = min(problem.size, len(field))
        # The weakest members and the strongest outsiders, and a few from all over.
        movable = places[best_positions(-margins[places], size // 2)]
        outside = best_positions(np.where(weights > 0, -np.inf, margins), size // 3)
        listed = merged(size, within.eligible, movable, outside, field.searchsorted(scattered))
        part = np.union1d(listed, places)
        improved = _descend(near.among(part), within.among(part), weights[part], found[1][part])
        if improved is None:
            break
        support, own = field[part[improved > 0]], improved[improved > 0]
    return best


def _steepest_outsiders(
    problem: DesignProblem, limits: Constraints, support: np.ndarray, weights: np.ndarray
) -> np.ndarray | None:
    """The outsiders who can bear on the bound. Under a budget anyone may, by being cheap."""
    if limits.budget is not None or limits.count is None or not len(support):
        return None
    count = max(limits.count, problem.size // 3)
    return problem.steepest(support, weights, limits.eligible.after(support), count)


def _descend(
    problem: DesignProblem, limits: Constraints, weights: np.ndarray, slopes: np.ndarray
) -> np.ndarray | None:
    """Better weights, a few candidates at a time; `None` if no round can be afforded."""
    forced = np.bincount(limits.forced, minlength=len(weights))
    everyone, rng, spent = np.arange(len(weights)), np.random.default_rng(0), 0.0
    usage = np.array([np.ones(len(weights)), limits.prices(everyone)])
    totals = np.array([limits.count or np.nan, limits.budget or np.nan])
    usage, totals = usage[~np.isnan(totals)], totals[~np.isnan(totals)]
    most = (totals[:, None] / usage).min(axis=0) if limits.replicates else 1.0 - forced
    best, least = None, np.inf
    for _ in range(problem.rounds):
        margins, gap = _price(limits, weights, slopes)
        if gap < _TIGHT:
            return weights
        free = weights - forced
        room = np.where(limits.eligible.mask, most - free, 0)
        # What each could add to the gap by rising or falling; fractions must stay in play too.
        rising = np.where(margins > 0, margins, 0) * np.minimum(room, 1)
        falling = np.where(margins < 0, -margins, 0) * free
        inside = np.minimum(free, room) > _DUST
        queues = [
            np.argsort(-own)[: np.count_nonzero(own)] for own in (rising, falling, inside * free)
        ]
        negligible = np.flatnonzero((free > 0) & (free < _DUST))
        queues.append(negligible[np.argsort(-margins[negligible])])
        queues.append(rng.permutation(queues[0]))  # on a grid, the best are all neighbours
        places = np.concatenate(
            [
                np.arange(len(queue)) * pace
                for queue, pace in zip(queues, (3, 2, 1, 2, 3), strict=True)
            ]
        )
        working = merged(
            _WORKING, limits.eligible, np.concatenate(queues)[np.argsort(places, kind="stable")]
        )
        if not len(working):
            break
        # Dust outside the working set would skew a singular design's slopes for good.
        weights = np.where(free < _DUST, forced, weights)
        weights[working] = forced[working]
        relaxed = problem.relaxed(weights, working)
        _, blocks, height, width = relaxed.rows.shape
        rows = height * len(working)
        spent += 16 * blocks * width * (width + rows) ** 2
        if spent > _OPERATIONS:
            break
        left = totals - usage @ weights
        found = relaxed.solve(free[working], most[working], usage[:, working], left)
        weights[working] += found
        precision, slopes = problem.slopes(weights)  # type: ignore[misc]
        if (bound := precision * (1 + _price(limits, weights, slopes).gap)) < least:
            best, least = weights, bound
    return best


def _price(limits: Constraints, weights: np.ndarray, slopes: np.ndarray) -> _Margins:
    """The largest d·v, from above: any price on the budget bounds it, and the best is sought."""
    forced, positions = limits.forced, limits.open.first()
    values, costs = slopes[positions], limits.prices(positions)
    count = None if limits.count is None else limits.count - len(forced)
    budget = 0.0 if limits.budget is None else limits.budget - limits.prices(forced).sum()

    def total(price: float) -> tuple[float, float, float]:
        """The bound at this price, the price of a place, and what the best v spends."""
        net = values - price * costs
        if count is None:
            return price * budget + net[net > 0].sum(), 0.0, costs[net > 0].sum()
        top = (
            np.repeat(net.argmax(), count)
            if limits.replicates
            else np.argpartition(net, -count)[-count:]
        )
        return price * budget + net[top].sum(), net[top].min(), costs[top].sum()

    price = most = place = 0.0
    if len(positions) and count != 0:
        if limits.budget is not None:
            low, price = 0.0, float((values / costs).max())
            while (
                count is not None
                and total(price)[2] > budget
                and price < 1e6 * (values / costs).max()
            ):
                low, price = price, 4 * price
            for _ in range(0 if limits.replicates and count is None else 32):
                middle = (low + price) / 2
                low, price = (middle, price) if total(middle)[2] > budget else (low, middle)
        most, place, _ = total(price)
    charges = place + price * limits.prices(np.arange(len(slopes)))
    if limits.replicates and charges @ weights > 0:  # the top slope sets those, and none exceeds it
        charges *= slopes @ weights / (charges @ weights)
    margins = np.where(limits.eligible.mask, slopes - charges, -np.inf)
    return _Margins(margins, most + slopes[forced].sum() - slopes @ weights)
