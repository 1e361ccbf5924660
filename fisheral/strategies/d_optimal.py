"""D-optimal batches."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from fisheral.arrays import namespace
from fisheral.information.criteria import Criterion, DCriterion, DsCriterion
from fisheral.linalg.factorization import Inverse, column_norms
from fisheral.problems.problem import Setting
from fisheral.strategies.optimal import Optimal
from fisheral.typing import TargetJacobian


@dataclass(frozen=True)
class DOptimal(Optimal):
    """Minimise the volume of the targets' error ellipsoid, log det L'ΣL, or that of all parameters.

    No choice of units changes the picks. A pick's gain is the fall in the log determinant, which is
    twice the expected information gain in nats.

    Args:
        refine: improve the greedy batch by exchange.
    """

    def criterion(self, setting: Setting) -> Criterion:
        if (target := setting.target) is None:
            return DCriterion()
        distinct = 1 if target.columns is None else len(set(target.columns))
        may_depend = len(target.names) > distinct
        jacobian = _independent(target.jacobian, setting) if may_depend else target.jacobian
        # As many independent targets as parameters give D's gains, but a shifted value.
        is_same_as_d = target.columns is not None and distinct == jacobian.shape[1]
        return DCriterion() if is_same_as_d else DsCriterion(jacobian)


def _independent(jacobian: TargetJacobian, setting: Setting) -> TargetJacobian:
    """Replace targets that depend on each other by independent combinations of them.

    Targets such as a, b and a + b have a singular covariance. Where their rank is traced, the spare
    combinations stay as columns of zeros.
    """
    scaled = jacobian / column_norms(setting.starting_root)[..., None]
    inverse = Inverse.by_svd(scaled, 100 * setting.tolerance)
    rank, count, combinations = inverse.rank.min(), jacobian.shape[2], jacobian @ inverse.whiten
    if namespace(inverse) is np:
        return combinations[..., :rank] if 0 < rank < count else jacobian
    kept = combinations * (jnp.arange(combinations.shape[2]) < rank)[None, None]
    padded = jnp.pad(kept, ((0, 0), (0, 0), (0, count - kept.shape[2])))
    return jnp.where(rank == count, jacobian, padded)
