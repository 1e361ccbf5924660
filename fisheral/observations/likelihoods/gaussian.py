"""The Gaussian likelihood, for labels with normal noise."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from fisheral.observations.likelihoods.base import Label, Output, Scattered, Variance, check_spread


@dataclass(frozen=True)
class Gaussian(Scattered):
    """y ~ N(f, scatter² + error² + (proportional·f)²).

    Args:
        scatter: the intrinsic standard deviation, which may be 0. `None` has `fit` estimate it.
        proportional: a known error in proportion to the mean, such as 0.05 for 5%.
    """

    proportional: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_spread(self.proportional, "proportional")

    def log_prob(self, output: Output, y: Label, variance: Variance) -> Output:
        variance = self._total_variance(output, variance)
        return -((y - output) ** 2 / variance + jnp.log(2 * jnp.pi * variance)) / 2

    def noise(self, output: Output, variance: Variance) -> Output:
        variance = self._total_variance(output, variance)
        if not self.proportional:
            return jnp.sqrt(variance)
        # The variance depends on the mean, which adds to the Fisher information about the mean.
        return jnp.sqrt(variance / (1 + 2 * self.proportional**4 * output**2 / variance))

    def sample(self, key: jax.Array, output: Output, variance: Variance) -> Label:
        return output + jnp.sqrt(self._total_variance(output, variance)) * jax.random.normal(
            key, output.shape, output.dtype
        )

    def _total_variance(self, output: Output, variance: Variance) -> Variance:
        return variance + (self.proportional * output) ** 2 if self.proportional else variance
