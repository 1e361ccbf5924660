"""Forecast the standard errors that a batch of information rows would leave.

By the delta method, the targets' variances are the diagonal of L'M⁻¹L for the information M. With
no target, L stands for the predictions, and the forecast is the root of their mean variance.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float

from fisheral.information.variance_paths import variance_path
from fisheral.linalg.factorization import Inverse, qr_update
from fisheral.observations.candidates import Candidates
from fisheral.pools.averaging import average_root
from fisheral.problems.request import Forecast
from fisheral.search.variances import are_few, narrowed
from fisheral.sources.dense import DenseSource
from fisheral.sources.targets import Target
from fisheral.typing import Array, InformationFactor, Rows, TargetJacobian


@dataclass(frozen=True)
class Forecaster:
    """What a forecast starts from.

    Attributes:
        source: what is known.
        root: the information factor before the batch.
        target: the quantities of interest, or `None` for the predictions.
        points: where the predictions are made.
        prediction_root: the L of the I-criterion for these points, if it is already known.
        tolerance: the relative singular value below which a direction is not estimable.
        is_singular, is_identity: whether `root` is.
        dtype: the precision of the result.
    """

    source: DenseSource
    root: InformationFactor
    target: Target | None
    points: Candidates
    prediction_root: TargetJacobian | None
    tolerance: float
    is_singular: bool
    is_identity: bool
    dtype: np.dtype

    def after(self, rows: Rows) -> Forecast:
        """Forecast the standard errors once candidates with these rows are labelled."""
        gradients = self.points.pool("gradient")
        if self.is_identity and len(rows) and are_few(len(rows), rows.shape[1:]):
            # A few picks in many dimensions change the variances only within their own span.
            points, inside = narrowed(gradients.in_safe_precision(), rows)
            jacobian = self._per_output(average_root(points, exact=False).mT)
            forecast = self._forecast(self.source.information(points.shape), inside, jacobian)
            if forecast.after > 1e4 * np.finfo(points.dtype).eps * forecast.before:
                return forecast
        return self._forecast(self.root, rows, self._jacobian)

    @cached_property
    def _jacobian(self) -> TargetJacobian:
        if self.target is not None:
            return self.target.jacobian * self.source.block_weight**0.5
        if self.points.plain and self.prediction_root is not None:
            return self._per_output(self.prediction_root)
        gradients = self.points.pool("gradient")
        return self._per_output(average_root(gradients, exact=self.is_singular).mT)

    def _per_output(self, jacobian: TargetJacobian) -> TargetJacobian:
        """Turn a sum of variances over a prediction's blocks and outputs into their mean."""
        return jacobian / np.sqrt(np.prod(self.points.shapes.gradient.shape[:3]))

    def _forecast(self, root: InformationFactor, rows: Rows, jacobian: TargetJacobian) -> Forecast:
        target, tolerance, is_summed = self.target, self.tolerance, self.target is None

        def reported(variances: Float[Array, "... column"]) -> Float[np.ndarray, "... target"]:
            if target is None:
                return np.sum(variances, axis=-1, keepdims=True)
            return self.source.calibrated(target, np.asarray(variances))

        def stderr(root: InformationFactor) -> Float[np.ndarray, " target"]:
            variances = Inverse.of(root, tolerance).variances(jacobian, tolerance, is_summed)
            return np.sqrt(reported(variances)).astype(self.dtype)

        def path() -> Float[np.ndarray, "pick+1 target"]:
            return reported(variance_path(root, rows, jacobian, tolerance, is_summed))

        forecast = Forecast(stderr(root), stderr(qr_update(root, rows)), path)
        return forecast._replace(names=target.names, layout=target.layout) if target else forecast
