"""Counts."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.design.arrays import Array
from fisheral.sources.likelihoods.base import Likelihood


@dataclass(frozen=True)
class Poisson(Likelihood):
    """y is a count with the mean exp(f)."""

    labels = "whole numbers, zero or more"

    def log_prob(self, output: Array, y: Array, variance: Array) -> Array:
        return y * output - jnp.exp(output) - jax.lax.lgamma(y + 1)

    def fisher_root(self, output: Array) -> Array:
        return jnp.exp(output / 2)

    def mean(self, output: Array) -> Array:
        return jnp.exp(output)

    def sample(self, key: Array, output: Array, variance: Array) -> Array:
        return jax.random.poisson(key, self.mean(output)).astype(output.dtype)

    def accepts(self, y: np.ndarray, outputs: int) -> np.ndarray:
        return (y >= 0) & (y == np.round(y))
