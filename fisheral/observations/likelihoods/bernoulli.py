"""The Bernoulli likelihood, for labels that are 0 or 1."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array
from fisheral.observations.likelihoods.base import Likelihood


@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """y is 1 with probability sigmoid(f), else 0."""

    labels = "0 or 1"

    def log_prob(self, output: Array, y: Array, variance: Array) -> Array:
        return jax.nn.log_sigmoid((2 * y - 1) * output)

    def fisher_root(self, output: Array) -> Array:
        return 0.5 / jnp.cosh(output / 2)  # sqrt(p(1 - p)), exact in the tails

    def mean(self, output: Array) -> Array:
        return jax.nn.sigmoid(output)

    def sample(self, key: Array, output: Array, variance: Array) -> Array:
        return jax.random.bernoulli(key, self.mean(output)).astype(output.dtype)

    def support(self, outputs: int) -> np.ndarray | None:
        return np.array(list(np.ndindex((2,) * outputs)), np.float32) if outputs <= 6 else None

    def accepts(self, y: np.ndarray, outputs: int) -> np.ndarray:
        return np.isin(y, (0, 1))
