"""A parametric model linearized at given parameter values, as the response of a source."""

from dataclasses import dataclass, field, replace

import jax.numpy as jnp
import numpy as np

from fisheral.arrays import STATIC, Array, PyTree, pytree
from fisheral.models.model import Model
from fisheral.observations.likelihoods.base import Likelihood
from fisheral.observations.response import Measurement, Response


@pytree
@dataclass(frozen=True)
class Linearization(Response):
    """A model at fixed parameters, which gives each candidate's prediction and information.

    Attributes:
        values: all parameters, as one vector.
        variance: the squared scatter, as one number or one per output. For counts it is the
            estimated dispersion less 1.
        model: the model.
        likelihood: the distribution of a label, without its scatter.
    """

    values: Array
    variance: Array
    model: Model = field(metadata=STATIC)
    likelihood: Likelihood = field(metadata=STATIC)

    def __call__(self, x: PyTree, error: Array) -> Measurement:
        return self.measure(*self.model.linearize(self.values, x), error)

    def only(self, columns: tuple[int, ...]) -> "Linearization":
        """Freeze all parameters except those at these positions among the free ones."""
        layout = self.model.layout
        frozen = np.setdiff1d(np.arange(len(self.values)), layout.free[list(columns)])
        return replace(
            self, model=replace(self.model, layout=replace(layout, frozen=tuple(frozen.tolist())))
        )

    def measure(self, output: Array, jacobian: Array, error: Array) -> Measurement:
        """Compute one example's measurement from its output and its Jacobian."""
        variance = self.total_variance(output.ravel(), error)
        return Measurement.of(self.likelihood, output, jacobian, variance)

    def log_prob(self, x: PyTree, y: Array, error: Array) -> Array:
        """The log likelihood of the label `y` of one example."""
        output = self.model(self.values, x)
        y = y.ravel() if self.likelihood.label_shape(output.shape) == output.shape else y
        flat = output.ravel().astype(self.values.dtype)
        return self.likelihood.log_prob(flat, y, self.total_variance(flat, error)).sum()

    def total_variance(self, flat_output: Array, error: Array) -> Array:
        """Return scatter² + error² for each output."""
        return jnp.broadcast_to(jnp.ravel(self.variance) + jnp.ravel(error) ** 2, flat_output.shape)
