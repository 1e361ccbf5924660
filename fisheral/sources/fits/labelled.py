"""Labelled rows, and what each of them contributes to a fit at given parameters."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import keep_rows, namespace
from fisheral.inference.forecast_scatter import Residuals
from fisheral.linalg.factorization import join
from fisheral.linalg.unrolled import matmul
from fisheral.models.model import Model
from fisheral.observations.candidates import Candidates, chunk_size, map_rows
from fisheral.observations.likelihoods.base import Label
from fisheral.observations.observation_model import ObservationModel
from fisheral.observations.response import Error, Errors, Measurement, returned
from fisheral.sources.dense import Seen
from fisheral.sources.fits.examples import Examples
from fisheral.typing import Array, Bool, Float, PyTree


class Labelled(NamedTuple):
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
        mask: false for the rows that are padding, whose other entries are zero.
        leverage: the diagonal of the hat matrix, which allows for the prior and for active bounds.
            It is 0 until a search has ended.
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
    mask: Bool[Array, " example"]
    leverage: Float[Array, "example output"]

    @property
    def rows(self) -> Float[Array, "example row free"]:
        """The factors divided by the noise, whose cross product is the Fisher information."""
        return self.factors / namespace(self).where(self.noise == 0, 1, self.noise)[..., None]

    @property
    def seen(self) -> Seen:
        """The labelled rows, in the form in which a source keeps them."""
        return Seen(self.factors[:, None], self.noise[:, None], self.mask)

    def root(self, prior_root: Float[Array, "row free"]) -> Float[Array, "free free"]:
        """The triangular R for which R'R is the information of these rows and the prior."""
        return join(self.rows.reshape(-1, self.factors.shape[-1]), prior_root)

    def leverages(self, whiten: Float[Array, "free free"]) -> Float[Array, "example output"]:
        """Each output's leverage under the covariance HH', or 0 if it has no row of its own."""
        leverage = (matmul(self.rows, whiten[None]) ** 2).sum(axis=2)
        is_paired = leverage.shape == self.output.shape
        return leverage if is_paired else namespace(self).zeros_like(self.output)

    def about_noise(self) -> Residuals:
        """Collect the statistics of the noise parameters' restricted likelihood.

        The result has a column for each variance component of each output.
        """
        xp, precision = namespace(self), 2**0.5 * self.noise_rows
        used = precision > 0
        squares = 1 + 2 * self.noise_score / xp.where(used, precision, 1)
        parts = precision, 1 - self.leverage[..., None], squares
        return Residuals(
            *(xp.where(used, xp.maximum(part, 0), 0).reshape(len(used), -1) for part in parts)
        )


class LabelledRows(NamedTuple):
    """Examples with their labels and known errors, and a mask that is false for padding."""

    x: PyTree
    y: Float[Array, " example *label"]
    error: Errors | float
    mask: Bool[Array, " example"]

    def examples(self, model: Model) -> Examples:
        """Return the inputs that `model` reads, as a source keeps them."""
        return Examples.of(self.x, model.reads, self.error, self.mask)

    @jax.jit
    def terms(self, point: ObservationModel) -> Labelled:
        """Compute what the rows contribute at `point`, as a pure function."""
        terms = map_rows(_row_terms, point, self.x, self.error, self.y)
        return jax.tree.map(lambda term: keep_rows(self.mask, term), terms)._replace(mask=self.mask)


def chunked_terms(
    candidates: Candidates, labels: Float[np.ndarray, " example *label"], point: ObservationModel
) -> Labelled:
    """Compute what a checked table's rows contribute at `point`, as float64 on the host."""
    size = chunk_size(len(labels), math.prod(candidates.shapes.gradient.shape), small=256)
    terms = candidates.each_row(_row_terms, point, (labels,), size)
    return terms._replace(mask=np.ones(len(labels), bool))


def _row_terms(point: ObservationModel, x: PyTree, error: Error, y: Label) -> Labelled:
    """Compute one row's contribution. This is the only part of Fisher scoring that runs f."""
    likelihood = point.likelihood
    output, jacobian = point.model.linearize(point.values, x)
    flat, y, variance = point.arguments(output, y, error)
    measurement = Measurement.of(likelihood, output, jacobian, variance)
    loss, slope = jax.value_and_grad(lambda at: -likelihood.log_prob(at, y, variance).sum())(flat)
    observed = returned(likelihood, "observed", jnp.ravel(likelihood.observed(flat, y)), flat.shape)
    root = likelihood.fisher_root(flat)
    return Labelled(
        loss=loss,
        output=flat,
        jacobian=jacobian,
        residuals=observed.reshape(output.shape) - measurement.mean,
        factors=measurement.factors[0],
        noise=measurement.noise[0],
        weight=root / measurement.noise[0] if root.ndim == 1 else jnp.zeros_like(flat),
        slope=slope,
        noise_score=jnp.atleast_2d(likelihood.variance_score(flat, y, variance)).T,
        noise_rows=point.noise_rows(flat, variance),
        mask=jnp.ones((), bool),
        leverage=jnp.zeros_like(flat),
    )
