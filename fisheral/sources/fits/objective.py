"""The negative log posterior of a fit, and the quantities that a step of Fisher scoring needs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from fisheral.arrays import keep_rows, namespace
from fisheral.inference.forecast_scatter import Residuals
from fisheral.inference.priors import PriorTerms
from fisheral.linalg.factorization import Inverse, column_norms, join, rank_tolerance, triangular
from fisheral.linalg.unrolled import matmul
from fisheral.observations.candidates import map_rows
from fisheral.observations.likelihoods.base import Label
from fisheral.observations.observation_model import ObservationModel
from fisheral.observations.response import Error, Errors
from fisheral.sources.dense import Seen
from fisheral.sources.fits.fit import Fit, Labelled
from fisheral.sources.fits.noise_scoring import Components, NoiseScoring, NoiseStep
from fisheral.typing import Array, PyTree

Free = Float[Array, " free"]
"""One number for each parameter of f that is not frozen."""


class Terms(NamedTuple):
    """What each labelled row contributes. Every array has the example on its first axis.

    Attributes:
        loss: the negative log likelihood.
        output: f.
        jacobian: its Jacobian with respect to the free parameters.
        residuals: the label less its expectation, in the shape of f's output.
        factors: the information factors.
        noise: the standard deviation that divides each row of the factors.
        weight: the square root of the Fisher information about each output, or 0 if the outputs are
            not independent.
        slope: the derivative of the loss with respect to each output.
        noise_score: the derivative of the log likelihood with respect to each variance component.
        noise_rows: the information rows for the variance components.
    """

    loss: Float[Array, " example"]
    output: Float[Array, "example output"]
    jacobian: Float[Array, "example output free"]
    residuals: Float[Array, " example *output"]
    factors: Float[Array, "example row free"]
    noise: Float[Array, "example row"]
    weight: Float[Array, "example output"]
    slope: Float[Array, "example output"]
    noise_score: Float[Array, "example output component"]
    noise_rows: Float[Array, "example output component"]

    @property
    def rows(self) -> Float[Array, "example row free"]:
        """The factors divided by the noise, whose cross product is the Fisher information."""
        return self.factors / namespace(self).where(self.noise == 0, 1, self.noise)[..., None]

    def root(self, prior: PriorTerms | None) -> Float[Array, "free free"]:
        """The triangular R for which R'R is the information of these rows and the prior."""
        rows = self.rows.reshape(-1, self.factors.shape[-1])
        return triangular(rows) if prior is None else join(rows, prior.root)

    def seen(self, mask: Bool[Array, " example"]) -> Seen:
        """The labelled rows, in the form in which a source keeps them."""
        return Seen(self.factors[:, None], self.noise[:, None], mask)

    def about_noise(self, leverage: Float[Array, "example output"]) -> Residuals:
        """Collect the statistics of the noise parameters' restricted likelihood.

        The result has a column for each variance component of each output.
        """
        xp, precision = namespace(self), 2**0.5 * self.noise_rows
        used = precision > 0
        squares = 1 + 2 * self.noise_score / xp.where(used, precision, 1)
        parts = precision, 1 - leverage[..., None], squares
        return Residuals(
            *(xp.where(used, xp.maximum(part, 0), 0).reshape(len(used), -1) for part in parts)
        )

    def fit(
        self,
        point: ObservationModel,
        root: Float[Array, "free free"],
        mask: Bool[Array, " example"],
        leverage: Float[Array, "example output"] | None = None,
    ) -> Fit:
        """Build the `Fit` at the `point` where these terms were computed."""
        labelled = Labelled(
            self.output, self.jacobian, self.residuals, self.slope, self.weight, leverage, mask
        )
        return Fit(point, labelled, root=root[None], seen=self.seen(mask))


def row_terms(point: ObservationModel, x: PyTree, error: Error, y: Label) -> Terms:
    """Compute one labelled row's `Terms`. This is the only part of Fisher scoring that runs f."""
    output, jacobian = point.model.linearize(point.values, x)
    measurement = point.measure(output, jacobian, error)
    log_prob, score = jax.value_and_grad(point.log_prob_at)(output, y, error)
    flat = output.ravel()
    root = point.likelihood.fisher_root(flat)
    return Terms(
        loss=-log_prob,
        output=flat,
        jacobian=jacobian,
        residuals=point.observed(output, y) - measurement.mean,
        factors=measurement.factors[0],
        noise=measurement.noise[0],
        weight=root / measurement.noise[0] if root.ndim == 1 else jnp.zeros_like(flat),
        slope=-score.ravel(),
        noise_score=point.noise_score(output, y, error),
        noise_rows=point.noise_rows(flat, error),
    )


def masked_terms(
    point: ObservationModel,
    x: PyTree,
    error: Errors,
    y: Float[Array, " example *label"],
    mask: Bool[Array, " example"],
) -> Terms:
    """Compute the `Terms` of all rows by a pure function, with zeros for padding."""
    return jax.tree.map(lambda term: keep_rows(mask, term), map_rows(row_terms, point, x, error, y))


class Settings(NamedTuple):
    """What stays fixed during a search.

    Attributes:
        lower: the lower bound of each free parameter.
        upper: the upper bound of each free parameter.
        noise: which noise parameters are estimated, and their limits.
        epsilon: the machine epsilon of the precision in which f runs.
        unit_outputs: whether the outputs have a natural unit, as logits and log rates do, so that a
            change of 1 is material.
        initial_radius: the first trust region's radius, relative to the scaled parameters' norm.
    """

    lower: Free
    upper: Free
    noise: NoiseScoring
    epsilon: float
    unit_outputs: bool = False
    initial_radius: float = 100.0

    @property
    def rank_tolerance(self) -> float:
        """The relative singular value under which a direction is not estimable."""
        return rank_tolerance("f8" if self.epsilon < 1e-10 else "f4")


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
        noise: the scoring step for the noise parameters.
        leverage: the diagonal of the hat matrix.
    """

    loss: Float[Array, ""]
    gradient: Free
    root: Float[Array, "free free"]
    movable: Bool[Array, " free"]
    newton: Free
    distance: Float[Array, ""]
    rank: Int[Array, ""]
    reach: Free
    loss_rounding: Float[Array, ""]
    distance_rounding: Float[Array, ""]
    noise: NoiseStep
    leverage: Float[Array, "example output"]


def examine(
    terms: Terms, prior: PriorTerms | None, free: Free, variance: Components, settings: Settings
) -> Local:
    """Sum the rows and the prior into the quadratic approximation of the objective.

    A bound is active if the parameter lies on it and the descent direction points outward.

    Args:
        terms: the labelled rows' terms, with zeros for padding.
        prior: the prior's terms, if there is a prior.
        free: the free parameters at which both were computed.
        variance: the variance components at which the terms were computed.
        settings: the bounds and the other constants of the search.
    """
    xp, width, epsilon = namespace(terms), len(free), settings.epsilon
    rows, jacobian = terms.rows.reshape(-1, width), terms.jacobian.reshape(-1, width)
    loss, gradient, root = terms.loss.sum(), terms.slope.ravel() @ jacobian, terms.root(prior)
    if prior is not None:
        loss, gradient = loss + prior.loss, gradient + prior.gradient
    finite = xp.isfinite(loss) & xp.isfinite(gradient).all() & xp.isfinite(root).all()
    movable = ~(
        ((free <= settings.lower) & (gradient > 0)) | ((free >= settings.upper) & (gradient < 0))
    )
    root, gradient = xp.where(finite, root, 0), xp.where(finite & movable, gradient, 0)

    inverse = Inverse.of(root * movable[None], settings.rank_tolerance)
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
    if leverage.shape != terms.output.shape:
        leverage = xp.zeros_like(terms.output)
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
        settings.noise.step(variance, terms.noise_score, terms.noise_rows, leverage, epsilon),
        leverage,
    )
