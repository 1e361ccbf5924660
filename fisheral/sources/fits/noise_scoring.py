"""Fisher scoring for the noise parameters, on the restricted likelihood.

Let v be a likelihood's variance components, such as the squared scatter. As for the parameters of
f, the step is the inverse information times the score. The restricted likelihood (Patterson and
Thompson, 1971; for other labels Cox and Reid, 1987) corrects both for the leverage h that fitting
f gives each label. With a label's score u and its information row g about v,

    score = Σ (u + h g / √2),    information = Σ (1 − h) g g'.

For Gaussian labels without errors, one step reaches RSS / (n − p). Each output has components of
its own, and nothing here depends on which likelihood they belong to.
"""

from typing import NamedTuple, Self

import numpy as np

from fisheral.arrays import namespace
from fisheral.linalg.factorization import Inverse, triangular
from fisheral.observations.noise_parameters import NoiseParameter, Spread
from fisheral.observations.observation_model import ObservationModel
from fisheral.typing import Array, Bool, Float, Scalar

Components = Float[Array, "output component"]
"""One number for each variance component of each output."""

_LEAST_FREEDOM, _LEAST_FREEDOM_FOR_MOMENTS = 1e-3, 0.999
"""The residual degrees of freedom that an estimate needs: any at all, or one up to rounding."""


class NoiseStep(NamedTuple):
    """The scoring step for the variance components.

    Attributes:
        step: the step, which is 0 for a component that is not estimated.
        precision: one over each component's standard error, if the others are known.
        estimable: true for the open components that have enough residual degrees of freedom.
    """

    step: Components
    precision: Components
    estimable: Bool[Array, "output component"]


class NoiseScoring(NamedTuple):
    """Which variance components are estimated, and how far down they may go.

    Attributes:
        least: the lower limit of each, which is 0 for those that are not estimated.
        is_open: true for those that are estimated.
        is_quasi: true for those of a quasi-likelihood, which may stay at their starting values.
    """

    least: Components
    is_open: Bool[np.ndarray, "1 component"]
    is_quasi: Bool[np.ndarray, "1 component"]

    @classmethod
    def of(cls, point: ObservationModel, limits: dict[NoiseParameter, Spread]) -> Self:
        """Set it up for the noise parameters that `limits` gives a lower limit.

        The variance components of `point` must have the shape of f's output.
        """
        declared = point.likelihood.noise_parameters
        zero = point.with_components(namespace(point).zeros_like(point.components))
        at_limits = zero.with_noise({p.name: limit for p, limit in limits.items()})
        least = at_limits.broadcast(point.components.shape[:-1]).components
        return cls(
            least.reshape(-1, least.shape[-1]),
            np.array([[parameter in limits for parameter in declared] or [False]]),
            np.array([[parameter.quasi for parameter in declared] or [False]]),
        )

    def step(
        self,
        variance: Components,
        scores: Float[Array, "example output component"],
        rows: Float[Array, "example output component"],
        leverage: Float[Array, "example output"],
        epsilon: float,
    ) -> NoiseStep:
        """Compute the scoring step of the restricted likelihood.

        Args:
            variance: the current variance components.
            scores: each label's score u, with zeros for padding.
            rows: each label's information row g, with zeros for padding.
            leverage: each label's leverage h.
            epsilon: the machine epsilon of the precision in which f runs.
        """
        xp = namespace(variance, rows)
        scores, rows = (xp.where(self.is_open[None], part, 0) for part in (scores, rows))
        freedom = (rows > 0) * (1 - leverage[..., None])
        needed = np.where(self.is_quasi, _LEAST_FREEDOM_FOR_MOMENTS, _LEAST_FREEDOM)
        estimable = freedom.sum(axis=0) >= needed
        # Scaled by their peak, since the fourth power of the noise may leave the range of floats.
        peak = xp.maximum(xp.abs(rows).max(axis=0), xp.finfo(rows.dtype).tiny)
        score = (scores + leverage[..., None] * rows / 2**0.5).sum(axis=0) / peak
        rows = rows / peak[None] * xp.sqrt(xp.maximum(freedom, 0))
        information = xp.maximum((rows**2).sum(axis=0), epsilon)
        step = score / information
        if step.shape[1] > 1:
            # A component that heads for its limit steps on its own, and the others step jointly.
            # This is the projected Newton method of Bertsekas (1982).
            joint = estimable & (variance + step / peak > self.least)
            whiten = Inverse.of(
                triangular((rows * joint[None]).swapaxes(0, 1)), epsilon**0.5
            ).whiten
            step = xp.where(joint, (whiten @ whiten.mT @ (score * joint)[..., None])[..., 0], step)
        return NoiseStep(
            xp.where(estimable, step, 0) / peak, peak * xp.sqrt(information), estimable
        )

    def moved(self, variance: Components, step: Components) -> Components:
        """Take a step, but keep above the limit and above a millionth of the current value."""
        xp = namespace(variance, step)
        return xp.maximum(variance + step, xp.maximum(self.least, 1e-6 * variance))

    def rounded(self, variance: Components, noise: NoiseStep, distance: Scalar) -> Components:
        """Set an estimate to its limit of 0 if it is within `distance` standard errors of it."""
        negligible = variance * noise.precision < distance
        return namespace(variance).where(negligible & self.is_open & (self.least == 0), 0, variance)

    def lacks_labels(self, noise: NoiseStep) -> Bool[Array, " component"]:
        """Mark the components that must be estimated, but have no residuals to go by."""
        return (self.is_open & ~self.is_quasi & ~noise.estimable).any(axis=0)


def secant_step(change: Components, last_step: Components, noise: NoiseStep) -> Components:
    """Stretch each output's scoring step by the secant method.

    With unequal errors, or information that is only approximate, the plain step converges slowly or
    oscillates. For several components the factor is that of Barzilai and Borwein (1988).

    Args:
        change: the latest change of the variance components.
        last_step: the scoring step from before that change.
        noise: the scoring step now.
    """
    xp, change = namespace(change, noise), change * noise.precision
    length = (change**2).sum(axis=1, keepdims=True)
    curvature = (change * (last_step - noise.step) * noise.precision).sum(axis=1, keepdims=True)
    secant = xp.clip(length / xp.where(curvature > 0, curvature, 1), 0.1, 20)
    return noise.step * xp.where(length == 0, 1, xp.where(curvature > 0, secant, 3))
