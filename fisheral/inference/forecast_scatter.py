"""The scatter that forecasts use, which allows for the uncertainty of its estimate.

The squared scatter v has a posterior distribution: the restricted likelihood of the residuals,
times a prior that is flat in √v where the rows' errors dominate and flat in log v where they do
not. Forecasts use the s for which ±1.96 s is the 95% posterior predictive interval of a new label's
scatter. For Gaussian labels without errors, this is Student's result: the estimate times t / 1.96,
where t is the 97.5% quantile on the residual degrees of freedom. Any other noise parameter is
widened in the same way, with its variance component in the place of v.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from fisheral.arrays import namespace
from fisheral.errors import Argument, InputError
from fisheral.typing import Array, Float

_TAIL_PROBABILITY = 0.05
_QUANTILE = float(special.ndtri(1 - _TAIL_PROBABILITY / 2))

_GRID = np.linspace(-4.3, 4.3, 45)[:, None]
"""Quadrature nodes. Their hyperbolic sines are offsets of log v, in its standard errors."""

_GROUPS, _GROUP_RATIO = 16, 3.0
"""Rows are pooled in bins of precision of this ratio, so the quadrature's cost is fixed."""


class Residuals(NamedTuple):
    """The statistics on which the restricted likelihood of the scatter depends.

    An example may also be a group of rows.

    Attributes:
        precision: one over the label's variance at the estimate, or 0 for padding.
        freedom: the residual's degrees of freedom, which are one less its leverage.
        squares: the squared standardised residual.
    """

    precision: Float[Array, "example output"]
    freedom: Float[Array, "example output"]
    squares: Float[Array, "example output"]

    def pooled(self) -> "Residuals":
        """Pool the rows by precision, keeping the score and the information about the variance."""
        xp, outputs = namespace(self), self.precision.shape[1]
        tiny = xp.finfo(self.precision.dtype).tiny
        peak = xp.maximum(self.precision.max(axis=0, keepdims=True), tiny)
        relative_precision = self.precision / peak
        level = -xp.log(xp.fmax(relative_precision, tiny)) / np.log(_GROUP_RATIO)
        group = xp.clip(level, 0, _GROUPS - 1).astype(np.int32)
        cell = (group * outputs + xp.arange(outputs, dtype=np.int32)[None]).ravel()

        def total(values: Float[Array, "example output"]) -> Float[Array, "group output"]:
            length = {"length" if xp is jnp else "minlength": _GROUPS * outputs}
            return xp.bincount(cell, values.ravel(), **length).reshape(_GROUPS, outputs)

        first_moment = total(self.freedom * relative_precision)
        typical = total(self.freedom * relative_precision**2) / xp.maximum(first_moment, tiny)
        divisor = xp.where(typical > 0, typical, np.inf)
        return Residuals(
            typical * peak,
            first_moment / divisor,
            total(self.squares * relative_precision) / divisor,
        )


def forecast_variance(
    residuals: Residuals, estimate: Float[Array, " output"], efficiency: float
) -> Float[Array, " output"]:
    """Compute the squared scatter s² that forecasts use, by quadrature over its posterior.

    Args:
        residuals: the labelled rows' statistics at the estimate.
        estimate: the restricted maximum likelihood estimate of the squared scatter.
        efficiency: a label's information about its variance, relative to a Gaussian label's.

    Returns:
        The squared scatter for each output, which is never below `estimate`.
    """
    xp, (precision, freedom, squares) = namespace(residuals), residuals.pooled()
    grid = _GRID.astype(precision.dtype)
    peak = xp.where(precision.max(axis=0) > 0, precision.max(axis=0), 1)
    information = efficiency * (freedom * (precision / peak[None]) ** 2).sum(axis=0) / 2
    stderr = 1 / (peak * xp.sqrt(xp.where(information > 0, information, 1)))
    unit = estimate + stderr

    # From here on, axes are (group, node, output) and variances are in that unit.
    log_variance = xp.sinh(grid) * (stderr / unit)[None]
    from_errors = xp.maximum(1 - precision * estimate[None], 0)[:, None]
    from_scatter = (precision * unit[None])[:, None] * xp.exp(log_variance)[None]
    ratio = from_errors + from_scatter  # of a label's variance to that at the estimate
    freedom, squares = freedom[:, None], squares[:, None]
    log_likelihood = -efficiency / 2 * (freedom * xp.log(ratio) + squares / ratio).sum(axis=0)
    prior = (freedom * (from_scatter / ratio) ** 2).sum(axis=0) ** 0.25  # as a density of log v
    mass = xp.exp(log_likelihood - log_likelihood.max(axis=0)[None]) * prior * xp.cosh(grid)
    variance = unit * _predictive_limit(log_variance, mass / mass.sum(axis=0)[None])
    return xp.where(information > 0, xp.maximum(variance, estimate), estimate)


def require_freedom(freedom: float, name: str) -> None:
    """Refuse `until` on two degrees of freedom or fewer, where a variance has no posterior mean."""
    if freedom < 2.001:
        raise InputError(
            Argument("until", "until"),
            f" needs to know the noise, and the {name} rests on {freedom:.2g} degree(s) of "
            "freedom. Label a few more rows first, or state it with ",
            Argument(name),
            ".",
        )


def _predictive_limit(
    log_variance: Float[Array, "node output"], mass: Float[Array, "node output"]
) -> Float[Array, " output"]:
    """Find the variance of the normal that has the same 95% interval as a mixture of normals.

    The components have mean 0, these log variances, and the weights `mass`.
    Newton's method solves for the logarithm of the result.
    """
    xp = namespace(log_variance, mass)
    normal_cdf = jax.scipy.special.ndtr if xp is jnp else special.ndtr
    log_limit = xp.log((mass * xp.exp(xp.minimum(log_variance, 1))).sum(axis=0))
    for _ in range(5):
        z = _QUANTILE * xp.exp((log_limit[None] - log_variance) / 2)
        tail_probability = 2 * (mass * normal_cdf(-z)).sum(axis=0)
        tail_decrease = (mass * z * xp.exp(-(z**2) / 2)).sum(axis=0) / (2 * np.pi) ** 0.5
        log_limit += xp.clip(
            xp.log(tail_probability / _TAIL_PROBABILITY) * tail_probability / tail_decrease, -4, 4
        )
    return xp.exp(log_limit)
