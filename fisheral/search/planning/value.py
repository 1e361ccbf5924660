"""Trade information for a secondary objective, the sum of the candidates' values.

This runs last in planning, once the most informative batch is known.
"""

import numpy as np

from fisheral.search.constraints import Constraints
from fisheral.search.exchange import exchange
from fisheral.search.greedy import ordered
from fisheral.search.problem import DesignProblem, OverPool
from fisheral.search.sweep import Merit
from fisheral.typing import Positions

_HALVINGS = 10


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
        np.median(ordered(problem, members).gains[len(members) // 2 :]) or 1.0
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
