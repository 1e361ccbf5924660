"""The Poisson likelihood for counts, with optional overdispersion."""

import math
from dataclasses import dataclass
from numbers import Real

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.errors import InputError
from fisheral.observations.likelihoods.base import Label, Likelihood, Output, Variance
from fisheral.observations.noise_parameters import NoiseParameter, QuasiDispersion
from fisheral.typing import Bool, Float


@dataclass(frozen=True)
class Poisson(Likelihood):
    """y is a count with the mean exp(f), and `dispersion` times that as its variance.

    This is the quasi-Poisson model of Wedderburn (1974). The `variance` that its methods receive is
    the estimated dispersion less 1, and 0 if the dispersion is stated.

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
    def noise_parameters(self) -> tuple[NoiseParameter, ...]:
        least = float(self.dispersion or 1)
        return (QuasiDispersion("dispersion", start=least, least=least),)

    def dispersion_at(self, variance: Variance) -> Variance:
        """The dispersion φ = Var(y) / E(y), given its variance component."""
        return self.noise_parameters[0].from_variance(variance)

    def log_prob(self, output: Output, y: Label, variance: Variance) -> Output:
        return (y * output - jnp.exp(output) - jax.lax.lgamma(y + 1)) / self.dispersion_at(variance)

    def variance_score(self, output: Output, y: Label, variance: Variance) -> Variance:
        """The score of the dispersion φ, with the Pearson residual r treated as N(0, φ).

        A quasi-likelihood has no score for φ, so this is (r² / φ − 1) / 2φ.
        """
        pearson = y * jnp.exp(-jnp.where(y > 0, output, 0) / 2) - jnp.exp(output / 2)
        dispersion = self.dispersion_at(variance)
        return (pearson**2 / dispersion - 1) / (2 * dispersion)

    def fisher_root(self, output: Output) -> Output:
        return jnp.exp(output / 2)

    def noise(self, output: Output, variance: Variance) -> Output:
        return jnp.broadcast_to(jnp.sqrt(self.dispersion_at(variance)), output.shape)

    def mean(self, output: Output) -> Output:
        return jnp.exp(output)

    def sample(self, key: jax.Array, output: Output, variance: Variance) -> Label:
        """Draw φ · Poisson(rate / φ) for the dispersion φ, rounded at random to a whole count."""
        dispersion = self.dispersion_at(variance)
        count = dispersion * jax.random.poisson(key, self.mean(output) / dispersion).astype(
            output.dtype
        )
        uniform = jax.random.uniform(jax.random.fold_in(key, 1), output.shape, output.dtype)
        return jnp.floor(count) + (uniform < count % 1).astype(output.dtype)

    def accepts(self, y: Float[np.ndarray, "*shape"], outputs: int) -> Bool[np.ndarray, "*shape"]:
        return (y >= 0) & (y == np.round(y))
