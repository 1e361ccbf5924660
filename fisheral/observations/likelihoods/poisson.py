"""The Poisson likelihood for counts, with optional overdispersion."""

import math
from dataclasses import dataclass
from numbers import Real

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array
from fisheral.errors import InputError
from fisheral.observations.likelihoods.base import Likelihood

LEAST_FREEDOM_FOR_DISPERSION = 0.999
"""A dispersion is estimated only with one residual degree of freedom or more, up to rounding."""


@dataclass(frozen=True)
class Poisson(Likelihood):
    """y is a count with the mean exp(f), and `dispersion` times that as its variance.

    This is the quasi-Poisson model of Wedderburn (1974). The `variance` that its methods receive is
    the estimated dispersion less 1.

    Args:
        dispersion: 1 or more, where 1 is Poisson's own law. `None` has it estimated as Pearson's χ²
            over the residual degrees of freedom. It is then at least 1, and 1 without residuals.
    """

    dispersion: float | None = None

    labels = "whole numbers, zero or more"

    def __post_init__(self) -> None:
        given = self.dispersion
        if given is not None and not (isinstance(given, Real) and 1 <= given < math.inf):
            raise InputError(f"dispersion must be a finite number, 1 or more; got {given!r}.")

    @property
    def estimates_dispersion(self) -> bool:
        return self.dispersion is None

    def dispersion_at(self, variance: Array) -> Array:
        """The dispersion φ = Var(y) / E(y), given the estimated excess `variance`."""
        return float(self.dispersion or 1) + variance

    def log_prob(self, output: Array, y: Array, variance: Array) -> Array:
        return (y * output - jnp.exp(output) - jax.lax.lgamma(y + 1)) / self.dispersion_at(variance)

    def variance_score(self, output: Array, y: Array, variance: Array) -> Array:
        """The score of the dispersion φ, with the Pearson residual r treated as N(0, φ).

        A quasi-likelihood has no score for φ, so this is (r² / φ − 1) / 2φ.
        """
        pearson = y * jnp.exp(-jnp.where(y > 0, output, 0) / 2) - jnp.exp(output / 2)
        dispersion = self.dispersion_at(variance)
        return (pearson**2 / dispersion - 1) / (2 * dispersion)

    def fisher_root(self, output: Array) -> Array:
        return jnp.exp(output / 2)

    def noise(self, output: Array, variance: Array) -> Array:
        return jnp.broadcast_to(jnp.sqrt(self.dispersion_at(variance)), output.shape)

    def mean(self, output: Array) -> Array:
        return jnp.exp(output)

    def sample(self, key: Array, output: Array, variance: Array) -> Array:
        """Draw φ · Poisson(rate / φ) for the dispersion φ, rounded at random to a whole count."""
        dispersion = self.dispersion_at(variance)
        count = dispersion * jax.random.poisson(key, self.mean(output) / dispersion).astype(
            output.dtype
        )
        uniform = jax.random.uniform(jax.random.fold_in(key, 1), output.shape, output.dtype)
        return jnp.floor(count) + (uniform < count % 1).astype(output.dtype)

    def accepts(self, y: np.ndarray, outputs: int) -> np.ndarray:
        return (y >= 0) & (y == np.round(y))
