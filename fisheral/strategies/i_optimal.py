"""I-optimal batches."""

from dataclasses import dataclass, field

from fisheral.information.criteria import ICriterion
from fisheral.problems.problem import Setting
from fisheral.strategies.optimal import Optimal
from fisheral.typing import TableLike


@dataclass(frozen=True, eq=False)
class IOptimal(Optimal):
    """Minimise the mean variance of predictions, tr(WΣ) with W the mean of zz' over some points.

    A pick's gain is the fall in that mean. A target does not change the picks, only the forecast.

    Args:
        points: where predictions matter, in the pool's format. By default, the whole pool.
        refine: improve the greedy batch by exchange.
    """

    points: TableLike = field(default=None, repr=False)

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def criterion(self, setting: Setting) -> ICriterion:
        return ICriterion(self.points)
