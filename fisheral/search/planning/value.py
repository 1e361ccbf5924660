"""Trade information for a secondary objective, the sum of the candidates' values.

This runs last in planning, once the most informative batch is known.
"""

import numpy as np

from fisheral.search.planning.constraints import Constraints
from fisheral.search.planning.local_search import constrained_exchange
from fisheral.search.planning.problem import DesignProblem

_HALVINGS = 10


def maximise_value(
    problem: DesignProblem,
    constraints: Constraints,
    members: np.ndarray,
    values: np.ndarray,
    least_precision: float,
) -> np.ndarray:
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

    def precise_enough(loss: float) -> bool:
        return problem.precision(loss) >= least_precision

    log_typical_gain = np.log(np.median(problem.ordered(members).gains[len(members) // 2 :]) or 1.0)
    low, high = log_typical_gain - 7, log_typical_gain + 11
    for _ in range(_HALVINGS):
        rate = np.exp(middle := (low + high) / 2)
        trial = constrained_exchange(
            problem,
            constraints,
            best,
            lambda gains, listed, rate=rate: gains + rate * values[listed],
        )
        acceptable = precise_enough(problem.loss(trial))
        low, high = (middle, high) if acceptable else (low, middle)
        if acceptable and values[trial].sum() > values[best].sum():
            best = trial

    loss_terms = [problem.loss(best)]
    trial = constrained_exchange(
        problem,
        constraints,
        best,
        lambda gains, listed: values[listed],
        lambda rises: problem.precision(sum(loss_terms) + rises) >= least_precision,
        loss_terms.append,
    )
    return trial if precise_enough(problem.loss(trial)) else best
