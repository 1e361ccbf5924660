"""The negative log posterior of a fit, and all that one step of Fisher scoring needs of it."""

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
    """What each labelled row contributes. All have the example on the first axis."""

    loss: Array
    output: Array
    jacobian: Array
    residuals: Array
    factors: Array
    noise: Array
    weight: Array  # the root of the information about each output, if outputs are independent
    slope: Array  # of the loss, by the output
    variance_slope: Array  # of the loss, by the variance
    noise_slope: Array  # of the log noise, by the variance

    @property
    def rows(self) -> Array:
        return self.factors / namespace(self).where(self.noise == 0, 1, self.noise)[..., None]

    def root(self, prior: PriorTerms | None) -> Array:
        """The root of the information in these rows and the prior."""
        rows = self.rows.reshape(-1, self.factors.shape[-1])
        return triangular(rows) if prior is None else join(rows, prior.root)

    def seen(self, mask: Array) -> Seen:
        return Seen(self.factors[:, None], self.noise[:, None], mask)

    def about_scatter(self, leverage: Array) -> Residuals:
        """What the rows tell of the scatter."""
        xp, used = namespace(self), self.noise_slope != 0
        squares = 1 - self.variance_slope / xp.where(used, self.noise_slope, 1)
        freedom, squares = (xp.where(used, xp.maximum(a, 0), 0) for a in (1 - leverage, squares))
        return Residuals(2 * self.noise_slope, freedom, squares)

    def fit(self, point: Linearization, root: Array, mask: Array, leverage: Array = None) -> Fit:
        """The fit at the point where these terms were taken."""
        labelled = Labelled(
            self.output, self.jacobian, self.residuals, self.slope, self.weight, leverage, mask
        )
        return Fit(point, labelled, root=root[None], seen=self.seen(mask))


@jax.jit
def row_terms(linearization: Linearization, x: PyTree, error: Array, y: Array) -> Terms:
    """The only part of a fit that runs the model."""
    likelihood = linearization.likelihood

    def one(x: PyTree, error: Array, y: Array) -> Terms:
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

    return jax.vmap(one, in_axes=(0, 0 if error.ndim else None, 0))(x, error, y)


def masked_terms(point: Linearization, x: PyTree, error: Array, y: Array, mask: Array) -> Terms:
    """`row_terms`, with zeros for the rows that are padding."""
    return jax.tree.map(lambda term: keep_rows(mask, term), row_terms(point, x, error, y))


class Local(NamedTuple):
    """The objective around one point. A distance "in errors" is measured in standard errors."""

    loss: Array
    gradient: Array  # zero where a bound holds
    root: Array  # of the information
    movable: Array  # false where a bound holds
    newton: Array  # the full scoring step
    distance: Array  # its length, in errors
    rank: Array
    reach: Array  # how far each parameter moves the outputs
    loss_rounding: Array
    distance_rounding: Array
    variance_step: Array  # the scoring step of the restricted likelihood, per output
    variance_precision: Array  # one over its standard error
    freedom: Array  # the residual degrees of freedom, per output
    leverage: Array  # (example, output)


def examine(
    terms: Terms,
    prior: PriorTerms | None,
    free: Array,
    at_lower: Array,
    at_upper: Array,
    epsilon: float,
) -> Local:
    """Sum the rows. Padding must be zeroed, and `epsilon` is the precision that f ran in."""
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
    reach = column_norms(jacobian, 0.0)
    weight = (column_norms(rows, 0.0) / xp.where(reach > 0, reach, 1)).max()
    distance_rounding = epsilon * weight * xp.sqrt((sizes**2).mean() * width)

    leverage = (matmul(terms.rows, whiten[None]) ** 2).sum(axis=2)
    if leverage.shape != terms.noise_slope.shape:
        leverage = xp.zeros_like(terms.noise_slope)
    spare = (terms.noise_slope != 0) * (1 - leverage)
    # Scaled by its peak, since the fourth power of the noise may leave the range of floats.
    peak = xp.maximum(xp.abs(terms.noise_slope).max(axis=0), xp.finfo(root.dtype).tiny)
    curvature = xp.maximum(2 * ((terms.noise_slope / peak[None]) ** 2 * spare).sum(axis=0), epsilon)
    score = (leverage * terms.noise_slope - terms.variance_slope).sum(axis=0) / peak
    return Local(
        xp.where(finite, loss, xp.inf),
        gradient,
        root,
        movable,
        -whiten @ whitened,
        xp.linalg.norm(whitened),
        inverse.rank,
        reach,
        loss_rounding,
        distance_rounding,
        score / curvature / peak,
        peak * xp.sqrt(curvature),
        spare.sum(axis=0),
        leverage,
    )
