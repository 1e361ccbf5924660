"""Find a good batch under constraints, from several starts and by iterated local search.

Under a budget, a quota or a spacing, one greedy start and its exchange may end far from the best
batch. Exchange also trades information for a secondary objective, in `maximise_value`. Batches are
arrays of positions in the pool, with the forced members first.
"""

from dataclasses import replace

import numpy as np

from fisheral.search.constraints import Constraints, Tracker
from fisheral.search.exchange import exchange, exchange_in_stages
from fisheral.search.greedy import filled, in_greedy_order
from fisheral.search.planning.duality import DualityBound
from fisheral.search.planning.feasibility import feasible
from fisheral.search.problem import DesignProblem
from fisheral.search.ranking import OverPool
from fisheral.search.sweep import SLOTS, Merit
from fisheral.typing import Positions

_RESTARTS, _SMALL_BATCH = 12, 12
_HALVINGS = 10


def constrained_search(problem: DesignProblem, constraints: Constraints, swap: bool) -> Positions:
    """Find a good batch that meets the constraints, or raise `InfeasibleError`.

    It takes the best of a few greedy batches, which differ in how much they weigh cost. If `swap`,
    it then improves that one by exchange and by iterated local search.
    """
    merits, first_stage = _merits(constraints), problem.stages[0]
    starts = [filled(first_stage, constraints, constraints.forced, merit) for merit in merits]
    if not (valid := [start for start in starts if constraints.are_met_by(start)]):
        valid = [filled(first_stage, constraints, feasible(constraints, starts[-1]), merits[-1])]
    members = min(valid, key=problem.loss)
    if not swap:
        return members
    members = _improved(problem, constraints, members)
    members = _iterated_local_search(problem, constraints, members, merits)
    return members if constraints.count else _lengthened(problem, constraints, members, merits)


def round_design(
    problem: DesignProblem, constraints: Constraints, design: DualityBound
) -> Positions:
    """Round an approximate design to a batch, and improve that by exchange.

    This gives a second start, since exchange alone can stall where only many swaps at once would
    help. The candidate with the most weight left is taken first. The result is empty if the batch
    breaks a constraint.
    """
    kept, forced = design.weights > 1e-3, constraints.forced
    listed, weights = design.support[kept], design.weights[kept]
    members, tracker = list(forced), Tracker.of(constraints, listed, forced, len(listed))
    remaining = weights - np.bincount(listed.searchsorted(forced), minlength=len(listed))
    while (allowed := tracker.allowed()).any():
        index = int(np.where(allowed, remaining, -np.inf).argmax())
        tracker = tracker.after(index, 1.0)
        remaining[index] -= 1
        members.append(listed[index])
    stages = problem.stages
    batch = filled(stages[0], constraints, np.array(members, np.int64), Merit())
    if not constraints.are_met_by(batch):
        return batch[:0]
    if constraints.are_plain:
        return exchange_in_stages(stages[3::3] or stages, constraints, batch)
    return _improved(stages[-1], constraints, batch)


def maximise_value(
    problem: DesignProblem,
    constraints: Constraints,
    members: Positions,
    values: OverPool,
    least_precision: float,
) -> Positions:
    """Find a batch of higher total value whose precision is still at least `least_precision`.

    Exchange maximises gain + rate·value, and bisection on the logarithm of the rate seeks the
    highest one that keeps the precision. A last exchange then spends any remaining margin on value
    alone.

    Args:
        problem, constraints: the design problem and what a batch must satisfy.
        members: the positions of a batch that has the required precision.
        values: each candidate's value.
        least_precision: the precision to keep, on the scale of `DesignProblem.precision`.

    Returns:
        The positions of the best batch found, which may be `members`.
    """
    if not (spread := np.ptp(values[constraints.eligible.mask])):
        return members
    values, best = (values - values[constraints.eligible.mask].max()) / spread, members
    most_loss = problem.loss_at(least_precision)

    log_typical_gain = np.log(
        np.median(in_greedy_order(problem, members).gains[len(members) // 2 :]) or 1.0
    )
    low, high = log_typical_gain - 7, log_typical_gain + 11
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        trial = exchange(problem, constraints, best, Merit(bonus=np.exp(middle) * values))
        is_precise = problem.loss(trial) <= most_loss
        low, high = (middle, high) if is_precise else (low, middle)
        if is_precise and values[trial].sum() > values[best].sum():
            best = trial
    trial = exchange(problem, constraints, best, Merit(scale=0.0, bonus=values), most_loss)
    return trial if problem.loss(trial) <= most_loss else best


def _merits(constraints: Constraints) -> list[Merit]:
    """Return the rankings to try: by gain, and if costs matter, by forms of gain per cost.

    Gain alone can spend a budget on a few dear picks, and gain per cost on many useless ones.
    Adding a typical cost to each price gives a ranking between the two. A budget that buys only a
    few picks also tries a high power of the cost, which takes the cheapest candidates that gain
    anything.
    """
    costs, cost = constraints.eligible_costs, constraints.cost
    if constraints.budget is None or cost is None or not np.ptp(costs):
        return [Merit()]
    typical = constraints.budget / constraints.count if constraints.count else np.median(costs) / 4
    is_tight = constraints.budget < _SMALL_BATCH * costs.max()
    cheapest_of_any_use = [Merit((costs.min() / cost.clip(costs.min())) ** 10)] if is_tight else []
    return [Merit(), *cheapest_of_any_use, Merit(1 / cost), Merit(1 / (cost + typical))]


def _improved(problem: DesignProblem, constraints: Constraints, members: Positions) -> Positions:
    """Improve a batch by exchange, at some of the stages or for a large batch only at the last.

    If the batch has no fixed size, swaps keep their number while cheaper picks could be more. So
    the members are also swapped by their gain per cost, and the money that this saves is spent.
    """
    stages = problem.stages[::3] if len(members) <= SLOTS else problem.stages[-1:]
    members = exchange_in_stages(stages, constraints, members)
    if constraints.count is not None or constraints.cost is None:
        return members
    per_cost = Merit(1 / constraints.cost)
    cheaper = exchange(stages[-1], constraints, members, per_cost)
    trials = [members]
    for start in (members, cheaper):
        if len(longer := filled(stages[-1], constraints, start, per_cost)) > len(start):
            trials.append(exchange(stages[-1], constraints, longer))
    return min(trials, key=problem.loss)


def _iterated_local_search(
    problem: DesignProblem, constraints: Constraints, members: Positions, merits: list[Merit]
) -> Positions:
    """Repeatedly drop some members at random, refill the batch and exchange, keeping the best.

    A small batch under tight constraints has poor local optima, and is cheap to search again.
    """
    rng, restarts = np.random.default_rng(0), min(_RESTARTS, 10 * _RESTARTS // len(members))
    for restart in range(restarts if constraints.eligible.count <= problem.shortlist_size else 0):
        spare = rng.permutation(members[len(constraints.forced) :])
        kept, dropped = np.split(spare, [len(spare) * (restart % 3) // 3])
        others = constraints.eligible.after(dropped[: 1 + 2 * restart // _RESTARTS])
        start = filled(
            problem.stages[0],
            replace(constraints, eligible=others),
            np.append(constraints.forced, kept),
            merits[restart % len(merits)],
        )
        if constraints.are_met_by(start):
            members = min(members, _improved(problem, constraints, start), key=problem.loss)
    return members


def _lengthened(
    problem: DesignProblem, constraints: Constraints, members: Positions, merits: list[Merit]
) -> Positions:
    """Try larger batches for the budget: many cheap picks may determine what a few cannot."""
    while len(members) < _SMALL_BATCH:
        more = replace(constraints, count=len(members) + 1)
        starts = (filled(problem.stages[0], more, constraints.forced, merit) for merit in merits)
        longer = [_improved(problem, more, start) for start in starts if more.are_met_by(start)]
        if (best := min([members, *longer], key=problem.loss)) is members:
            break
        members = best
    return members
