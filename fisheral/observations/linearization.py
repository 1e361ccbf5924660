"""A model at given parameter values: what it predicts of a candidate, and what that would tell."""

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
    """A model at its parameter `values`, with the squared scatter `variance`."""

    values: Array
    variance: Array
    model: Model = field(metadata=STATIC)
    likelihood: Likelihood = field(metadata=STATIC)

    def __call__(self, x: PyTree, error: Array) -> Measurement:
        return self.measure(*self.model.linearize(self.values, x), error)

    def only(self, columns: tuple[int, ...]) -> "Linearization":
        """With every free parameter but these frozen."""
        layout = self.model.layout
        frozen = np.setdiff1d(np.arange(len(self.values)), layout.free[list(columns)])
        return replace(
            self, model=replace(self.model, layout=replace(layout, frozen=tuple(frozen.tolist())))
        )

    def measure(self, output: Array, jacobian: Array, error: Array) -> Measurement:
        """From one example's output and Jacobian."""
        variance = self.total_variance(output.ravel(), error)
        return Measurement.of(self.likelihood, output, jacobian, variance)

    def log_prob(self, x: PyTree, y: Array, error: Array) -> Array:
        """Of one example's label."""
        output = self.model(self.values, x)
        y = y.ravel() if self.likelihood.label_shape(output.shape) == output.shape else y
        flat = output.ravel().astype(self.values.dtype)
        return self.likelihood.log_prob(flat, y, self.total_variance(flat, error)).sum()

    def total_variance(self, flat_output: Array, error: Array) -> Array:
        """scatter² + error² for each output."""
        return jnp.broadcast_to(jnp.ravel(self.variance) + jnp.ravel(error) ** 2, flat_output.shape)
