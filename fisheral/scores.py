"""Per-candidate scores, without a selection."""

from dataclasses import replace
from functools import partial

import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial
from numpy.typing import DTypeLike

from fisheral.errors import InputError
from fisheral.models.binding import DOUBLE, checked_dtype
from fisheral.observations.response import Measurement
from fisheral.runtime.agreement import check_same_arguments
from fisheral.runtime.devices import Devices, using
from fisheral.selection.call import check_source
from fisheral.sources.base import Source
from fisheral.sources.dense import DenseSource
from fisheral.sources.fits.fit import Fit
from fisheral.sources.parts import Parts
from fisheral.strategies.adjusted_fisher import target_columns
from fisheral.typing import Array, Float, Int, PerCandidate, PerRow, TableLike, TargetLike


def fisher_scores(
    source: Source,
    pool: TableLike,
    target: TargetLike | None = None,
    error: PerRow = None,
    *,
    x_error: PerRow = None,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
) -> Float[np.ndarray, " candidate"]:
    """Each candidate's own Fisher information, summed over the targets.

    For Gaussian labels this is the adjusted Fisher information of Eq. 10,
    Σ (∂f/∂θ)² / (scatter² + error²). It is not centred, and it ignores the nuisances and what is
    already known; `select` accounts for those. The arguments are those of `select`.
    """
    check_source(source)
    if not isinstance(source, DenseSource):
        raise InputError(
            f"fisher_scores needs information rows, and {type(source).__name__} has none."
        )
    columns = None if target is None else target_columns(source.target(target, DOUBLE))
    if isinstance(source, Fit):
        source = source.at_estimate()
    if isinstance(source, Fit) and columns is not None:  # then no other derivative is computed
        source, columns = replace(source, linearization=source.linearization.only(columns)), None
    with using(Devices.of(mesh)) as devices:
        check_same_arguments(lambda: (source, columns))
        source, candidates = Parts.of(pool, devices).candidates(
            source, error, checked_dtype(dtype), x_error
        )
        devices.together(partial(source.check_slopes, candidates))
        scores = candidates.collect(
            Partial(_information, None if columns is None else np.array(columns))
        )
    return scores if source.block_weight == 1 else scores * source.block_weight


def _information(columns: Int[Array, " target"] | None, measurement: Measurement) -> PerCandidate:
    rows = measurement.weighted
    return ((rows if columns is None else rows[..., columns]) ** 2).sum(axis=(1, 2, 3))
