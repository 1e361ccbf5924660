"""Per-candidate scores, without a selection."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fisheral.design.arrays import Array
from fisheral.selection import check_source
from fisheral.sources.base import Source
from fisheral.sources.binding import DOUBLE, checked_dtype
from fisheral.sources.response import Measurement
from fisheral.strategies.adjusted_fisher import target_columns


def fisher_scores(
    source: Source, pool: Any, target: Any = None, error: Any = None, *, dtype: Any = None
) -> np.ndarray:
    """Each candidate's own Fisher information, summed over the targets.

    For Gaussian labels this is the adjusted Fisher information of Eq. 10,
    Σ (∂f/∂θ)² / (scatter² + error²). It is not centred, and it ignores the nuisances and what is
    already known; `select` accounts for those. The arguments are those of `select`.
    """
    check_source(source)
    source, candidates = source.candidates(pool, error, "pool", checked_dtype(dtype))
    columns = None if target is None else target_columns(source, source.target(target, DOUBLE))
    return candidates.collect(_Information(columns))


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Information:
    columns: tuple[int, ...] | None

    def __call__(self, measurement: Measurement) -> Array:
        rows = measurement.weighted
        return ((rows if self.columns is None else rows[..., np.array(self.columns)]) ** 2).sum(
            axis=(1, 2, 3)
        )
