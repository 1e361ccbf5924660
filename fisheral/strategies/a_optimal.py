"""A-optimal batches."""

from dataclasses import dataclass

from fisheral.arrays import identity_like
from fisheral.information.criteria import LCriterion
from fisheral.problems.problem import Setting
from fisheral.strategies.optimal import Optimal


@dataclass(frozen=True)
class AOptimal(Optimal):
    """Minimise the summed variances of the targets, tr(L'ΣL), or of all parameters.

    The sum depends on the targets' units. A pick's gain is the fall in it.

    Args:
        refine: improve the greedy batch by exchange.
    """

    def criterion(self, setting: Setting) -> LCriterion:
        return LCriterion(
            setting.target.jacobian if setting.target else identity_like(setting.root)
        )
