"""The negative log posterior of a fit, and the quantities that a step of Fisher scoring needs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fisheral.arrays import Array, PyTree, keep_rows, namespace
from fisheral.inference.forecast_scatter import Residuals
from fisheral.inference.priors import PriorTerms
from fisheral.linalg.factorization import Inverse, column_norms, join, rank_tolerance, triangular
from fisheral.linalg.unrolled import matmul
from fisheral.observations.linearization import Linearization
from fisheral.sources.base import Seen
from fisheral.sources.fits.fit import Fit, Labelled


class Terms(NamedTuple):
    """What each labelled row contributes. Every array has the example on its first axis.

    Attributes:
        loss: the negative log likelihood.
        output: f, as (example, output).
        jacobian: its Jacobian, as (example, output, free parameter).
        residuals: the label less its expectation, in the shape of f's output.
        factors: the information factors, as (example, row, free parameter).
        noise: the standard deviation that divides each row of the factors, as (example, row).
        weight: the square root of the Fisher information about each output, or 0 if the outputs are
            not independent.
        slope: the derivative of the loss with respect to each output.
        variance_slope: the derivative of the loss with respect to each output's variance.
        noise_slope: the derivative of the log noise with respect to each output's variance.
    """

    loss: Array
    output: Array
    jacobian: Array
    residuals: Array
    factors: Array
    noise: Array
    weight: Array
    slope: Array
    variance_slope: Array
    noise_slope: Array

    @property
    def rows(self) -> Array:
        """The factors divided by the noise, whose cross product is the Fisher information."""
        return self.factors / namespace(self).where(self.noise == 0, 1, self.noise)[..., None]

    def root(self, prior: PriorTerms | None) -> Array:
        """The triangular R for which R'R is the information of these rows and the prior."""
        rows = self.rows.reshape(-1, self.factors.shape[-1])
        return triangular(rows) if prior is None else join(rows, prior.root)

    def seen(self, mask: Array) -> Seen:
        return Seen(self.factors[:, None], self.noise[:, None], mask)

    def about_scatter(self, leverage: Array) -> Residuals:
        """Collect the statistics of the scatter's restricted likelihood, given the leverages."""
        xp, used = namespace(self), self.noise_slope != 0
        squares = 1 - self.variance_slope / xp.where(used, self.noise_slope, 1)
        freedom, squares = (xp.where(used, xp.maximum(a, 0), 0) for a in (1 - leverage, squares))
        return Residuals(2 * self.noise_slope, freedom, squares)

    def fit(self, point: Linearization, root: Array, mask: Array, leverage: Array = None) -> Fit:
        """Build the `Fit` at the `point` where these terms were computed."""
        labelled = Labelled(
            self.output, self.jacobian, self.residuals, self.slope, self.weight, leverage, mask
        )
        return Fit(point, labelled, root=root[None], seen=self.seen(mask))


@jax.jit
def row_terms(linearization: Linearization, x: PyTree, error: Array, y: Array) -> Terms:
    """Compute each labelled row's `Terms`, the only part of Fisher scoring that runs f."""
    likelihood = linearization.likelihood

    def of_row(x: PyTree, error: Array, y: Array) -> Terms:
        output, jacobian = linearization.model.linearize(linearization.values, x)
        measurement = linearization.measure(output, jacobian, error)
        flat = output.ravel()
        y = y.ravel() if likelihood.label_shape(output.shape) == output.shape else y
        variance = linearization.total_variance(flat, error)
        loss, slope = jax.value_and_grad(lambda o: -likelihood.log_prob(o, y, variance).sum())(flat)
        noise_slope = jax.grad(lambda v: jnp.log(likelihood.noise(flat, v)).sum())(variance)
        residuals = likelihood.observed(flat, y).reshape(output.shape) - measurement.mean
        root = likelihood.fisher_root(flat)
        weight = root / measurement.noise[0] if root.ndim == 1 else jnp.zeros_like(flat)
        return Terms(
            loss,
            flat,
            jacobian,
            residuals,
            measurement.factors[0],
            measurement.noise[0],
            weight,
            slope,
            -likelihood.variance_score(flat, y, variance),
            noise_slope,
        )

    return jax.vmap(of_row, in_axes=(0, 0 if error.ndim else None, 0))(x, error, y)


def masked_terms(point: Linearization, x: PyTree, error: Array, y: Array, mask: Array) -> Terms:
    """`row_terms`, with zeros for the rows that are padding."""
    return jax.tree.map(lambda term: keep_rows(mask, term), row_terms(point, x, error, y))


class Local(NamedTuple):
    """The quadratic approximation of the objective at one point, and the steps that it implies.

    Attributes:
        loss: the negative log posterior, or infinity if it or its derivatives are not finite.
        gradient: its gradient, with zeros for the parameters at an active bound.
        root: the triangular R for which R'R is the information, the prior's included.
        movable: false for the parameters at an active bound.
        newton: the full Fisher scoring step.
        distance: the length of that step in standard errors, which is the Newton decrement.
        rank: the rank of the information about the movable parameters.
        reach: the norm of each column of the Jacobian, or how far a parameter moves the outputs.
        loss_rounding: the rounding error to expect in `loss`.
        distance_rounding: the rounding error to expect in `distance`.
        variance_step: the scoring step of the restricted likelihood for each output's variance.
        variance_precision: one over the standard error of that variance.
        freedom: the residual degrees of freedom of each output.
        leverage: the diagonal of the hat matrix, as (example, output).
    """

    loss: Array
    gradient: Array
    root: Array
    movable: Array
    newton: Array
    distance: Array
    rank: Array
    reach: Array
    loss_rounding: Array
    distance_rounding: Array
    variance_step: Array
    variance_precision: Array
    freedom: Array
    leverage: Array


def examine(
    terms: Terms,
    prior: PriorTerms | None,
    free: Array,
    at_lower: Array,
    at_upper: Array,
    epsilon: float,
) -> Local:
    """Sum the rows and the prior into the quadratic approximation of the objective.

    A bound is active if the parameter lies on it and the descent direction points outward.

    Args:
        terms: the labelled rows' terms, with zeros for padding.
        prior: the prior's terms, if there is a prior.
        free: the free parameters at which both were computed.
        at_lower: which of them lie on their lower bound.
        at_upper: which of them lie on their upper bound.
        epsilon: the machine epsilon of the precision in which f ran.
    """
    xp = namespace(terms)
    width = len(free)
    rows, jacobian = terms.rows.reshape(-1, width), terms.jacobian.reshape(-1, width)
    loss, gradient, root = terms.loss.sum(), terms.slope.ravel() @ jacobian, terms.root(prior)
    if prior is not None:
        loss, gradient = loss + prior.loss, gradient + prior.gradient
    finite = xp.isfinite(loss) & xp.isfinite(gradient).all() & xp.isfinite(root).all()
    movable = ~((at_lower & (gradient > 0)) | (at_upper & (gradient < 0)))
    root, gradient = xp.where(finite, root, 0), xp.where(finite & movable, gradient, 0)

    inverse = Inverse.of(root * movable[None], rank_tolerance("f8" if epsilon < 1e-10 else "f4"))
    whiten = inverse.whiten * movable[:, None]
    whitened = gradient @ whiten

    # An output is rounded at its own size, or at that of the terms which cancelled in it.
    sizes = xp.abs(terms.output).ravel() + xp.abs(jacobian) @ xp.abs(free)
    loss_rounding = (
        8
        * epsilon
        * (xp.abs(terms.loss).sum() + xp.abs(terms.slope).ravel() @ sizes + xp.abs(loss))
    )
    sensitivity = column_norms(jacobian, 0.0)
    weight = (column_norms(rows, 0.0) / xp.where(sensitivity > 0, sensitivity, 1)).max()
    distance_rounding = epsilon * weight * xp.sqrt((sizes**2).mean() * width)

    leverage = (matmul(terms.rows, whiten[None]) ** 2).sum(axis=2)
    if leverage.shape != terms.noise_slope.shape:
        leverage = xp.zeros_like(terms.noise_slope)
    residual_freedom = (terms.noise_slope != 0) * (1 - leverage)
    # Scaled by its peak, since the fourth power of the noise may leave the range of floats.
    peak = xp.maximum(xp.abs(terms.noise_slope).max(axis=0), xp.finfo(root.dtype).tiny)
    curvature = xp.maximum(
        2 * ((terms.noise_slope / peak[None]) ** 2 * residual_freedom).sum(axis=0), epsilon
    )
    score = (leverage * terms.noise_slope - terms.variance_slope).sum(axis=0) / peak
    return Local(
        xp.where(finite, loss, xp.inf),
        gradient,
        root,
        movable,
        -whiten @ whitened,
        xp.linalg.norm(whitened),
        inverse.rank,
        sensitivity,
        loss_rounding,
        distance_rounding,
        score / curvature / peak,
        peak * xp.sqrt(curvature),
        residual_freedom.sum(axis=0),
        leverage,
    )
