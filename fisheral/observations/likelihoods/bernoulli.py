"""The Bernoulli likelihood, for labels that are 0 or 1."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.observations.likelihoods.base import Label, Likelihood, Output, Variance
from fisheral.typing import Bool, Float


@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """y is 1 with probability sigmoid(f), else 0."""

    labels = "0 or 1"

    def log_prob(self, output: Output, y: Label, variance: Variance) -> Output:
        return jax.nn.log_sigmoid((2 * y - 1) * output)

    def fisher_root(self, output: Output) -> Output:
        return 0.5 / jnp.cosh(output / 2)  # sqrt(p(1 - p)), exact in the tails

    def mean(self, output: Output) -> Output:
        return jax.nn.sigmoid(output)

    def sample(self, key: jax.Array, output: Output, variance: Variance) -> Label:
        return jax.random.bernoulli(key, self.mean(output)).astype(output.dtype)

    def support(self, outputs: int) -> Float[np.ndarray, "outcome output"] | None:
        return np.array(list(np.ndindex((2,) * outputs)), np.float32) if outputs <= 6 else None

    def accepts(self, y: Float[np.ndarray, "*shape"], outputs: int) -> Bool[np.ndarray, "*shape"]:
        return np.isin(y, (0, 1))
