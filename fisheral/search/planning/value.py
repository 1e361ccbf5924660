"""The batch of most value among those that keep a share of the information."""

import numpy as np

from fisheral.search.planning.constraints import Constraints
from fisheral.search.planning.local_search import exchanged
from fisheral.search.planning.problem import DesignProblem

_HALVINGS = 10


def valuable(
    problem: DesignProblem,
    limits: Constraints,
    members: np.ndarray,
    values: np.ndarray,
    least: float,
) -> np.ndarray:
    """From an informative batch, one of more value whose precision is still `least`.

    It seeks the exchange rate between gain and value at which swaps just keep that precision, and
    then spends what is left of the margin on value alone.
    """
    if not (spread := np.ptp(values[limits.eligible.mask])):
        return members
    values, best = (values - values[limits.eligible.mask].max()) / spread, members

    def holds(loss: float) -> bool:
        return problem.precision(loss) >= least

    typical = np.log(np.median(problem.ordered(members).gains[len(members) // 2 :]) or 1.0)
    low, high = typical - 7, typical + 11
    for _ in range(_HALVINGS):
        rate = np.exp(middle := (low + high) / 2)
        found = exchanged(
            problem, limits, best, lambda gains, listed, rate=rate: gains + rate * values[listed]
        )
        kept = holds(problem.loss(found))
        low, high = (middle, high) if kept else (low, middle)
        if kept and values[found].sum() > values[best].sum():
            best = found

    loss = [problem.loss(best)]
    found = exchanged(
        problem,
        limits,
        best,
        lambda gains, listed: values[listed],
        lambda rises: problem.precision(sum(loss) + rises) >= least,
        loss.append,
    )
    return found if holds(problem.loss(found)) else best
