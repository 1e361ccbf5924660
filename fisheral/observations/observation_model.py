"""The log probability and the information rows of one example's label, given its x."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import STATIC, namespace, pytree
from fisheral.models.model import Model
from fisheral.observations.likelihoods.base import Label, Likelihood, Output, Variance
from fisheral.observations.noise_parameters import Spread
from fisheral.observations.response import Error, Measurement, Response, returned
from fisheral.typing import Array, Float, PyTree

Parameters = Float[Array, " parameter"]
"""All of f's parameters as one vector, frozen ones included."""


@pytree
@dataclass(frozen=True)
class ObservationModel(Response):
    """A model f and a likelihood, at given values of f's parameters and the noise parameters.

    Calling it gives the information rows for f's parameters, and `noise_rows` gives those for the
    noise parameters. The two sets are taken to be orthogonal, as they are for normal labels and in
    any exponential dispersion model.

    Attributes:
        values: all parameters of f.
        variance: the noise parameters as variance components, such as the squared scatter. It is
            one number or has the shape of f's output. If the likelihood has several noise
            parameters, a further last axis runs over them. If it has none, this is 0.
        model: the model f.
        likelihood: the distribution of a label, with its noise parameters left open.
    """

    values: Parameters
    variance: Float[Array, "..."]
    model: Model = field(metadata=STATIC)
    likelihood: Likelihood = field(metadata=STATIC)

    @classmethod
    def of(cls, values: Parameters, model: Model, likelihood: Likelihood) -> Self:
        """Build it from a user's likelihood. A noise parameter that is open is at its `start`."""
        declared = likelihood.noise_parameters
        stated = {p.name: getattr(likelihood, p.name) for p in declared}
        zeros = namespace(values).zeros(len(declared) if len(declared) > 1 else (), values.dtype)
        return cls(values, zeros, model, likelihood.split()[0]).with_noise(
            stated | {p.name: p.start for p in likelihood.open_parameters}
        )

    def __call__(self, x: PyTree, error: Error) -> Measurement:
        return self.measure(*self.model.linearize(self.values, x), error)

    def measure(
        self, output: Float[Array, "*output"], jacobian: Float[Array, "output free"], error: Error
    ) -> Measurement:
        """Compute one example's measurement from its output and its Jacobian."""
        variance = self.total_variance(output.ravel(), error)
        return Measurement.of(self.likelihood, output, jacobian, variance)

    def noise_rows(self, output: Output, variance: Variance) -> Float[Array, "output component"]:
        """The information rows for the variance components v, which are √2 ∂ log(noise) / ∂v.

        For a normal label with the variance V this is (∂V / ∂v) / (√2 V), which is exact. Other
        labels have about `scatter_efficiency` times the information that these rows give.
        """
        slope = jax.grad(lambda trial: jnp.log(self.likelihood.noise(output, trial)).sum())
        return 2**0.5 * jnp.atleast_2d(slope(variance)).T

    def log_prob(self, x: PyTree, y: Label, error: Error) -> Float[Array, ""]:
        """The log likelihood of the label `y` of one example."""
        output = self.model(self.values, x).astype(self.values.dtype)
        return self.likelihood.log_prob(*self.arguments(output, y, error)).sum()

    def sample(self, key: jax.Array, x: PyTree, error: Error) -> Label:
        """Draw the label of one example."""
        output = self.model(self.values, x).astype(self.values.dtype)
        flat = output.ravel()
        y = jnp.ravel(self.likelihood.sample(key, flat, self.total_variance(flat, error)))
        shape = self.likelihood.label_shape(output.shape)
        return returned(self.likelihood, "sample", y, (math.prod(shape),)).reshape(shape)

    def total_variance(self, output: Output, error: Error) -> Variance:
        """The `variance` that the likelihood's methods receive. error² adds to its first row."""
        first, *others = (
            jnp.broadcast_to(jnp.ravel(component), output.shape)
            for component in jnp.moveaxis(self.components, -1, 0)
        )
        first = first + jnp.ravel(error) ** 2
        return jnp.stack([first, *others]) if others else first

    @property
    def components(self) -> Float[Array, "*output component"]:
        """`variance`, with the axis of the components even if there is only one."""
        several = len(self.likelihood.noise_parameters) > 1
        return self.variance if several else self.variance[..., None]

    @property
    def noise_params(self) -> dict[str, Float[Array, "*output"]]:
        """The value of each noise parameter, by name."""
        return {
            parameter.name: parameter.from_variance(self.components[..., i])
            for i, parameter in enumerate(self.likelihood.noise_parameters)
        }

    def with_noise(self, values: Mapping[str, Spread]) -> Self:
        """Return the model with new values for the noise parameters that are named."""
        xp = namespace(self, dict(values))
        components = list(xp.moveaxis(self.components, -1, 0))
        for i, parameter in enumerate(self.likelihood.noise_parameters):
            if parameter.name in values:
                value = xp.asarray(values[parameter.name], self.variance.dtype)
                components[i] = parameter.to_variance(value)
        return self.with_components(xp.stack(xp.broadcast_arrays(*components), axis=-1))

    def with_components(self, components: Float[Array, "*output component"]) -> Self:
        """Return the model with these variance components."""
        several = components.shape[-1] > 1
        return replace(self, variance=components if several else components[..., 0])

    def broadcast(self, shape: tuple[int, ...]) -> Self:
        """Give each noise parameter this shape, which is usually that of f's output."""
        full_shape = *shape, self.components.shape[-1]
        return self.with_components(namespace(self).broadcast_to(self.components, full_shape))

    def only(self, columns: tuple[int, ...]) -> Self:
        """Freeze all parameters except those at these positions among the free ones."""
        layout = self.model.layout
        frozen = np.setdiff1d(np.arange(len(self.values)), layout.free[list(columns)])
        return replace(
            self, model=replace(self.model, layout=replace(layout, frozen=tuple(frozen.tolist())))
        )

    def arguments(
        self, output: Float[Array, "*output"], y: Label, error: Error
    ) -> tuple[Output, Label, Variance]:
        """Put one example's output, label and variance into the form that a likelihood takes."""
        y = y.ravel() if self.likelihood.label_shape(output.shape) == output.shape else y
        return output.ravel(), y, self.total_variance(output.ravel(), error)
