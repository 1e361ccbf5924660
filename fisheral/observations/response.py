"""The information that one candidate's label would give, as a pure function of the candidate."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fisheral.arrays import Array, PyTree
from fisheral.linalg.factorization import triangular
from fisheral.observations.likelihoods.base import Likelihood


class Measurement(NamedTuple):
    """The prediction for one candidate and the Fisher information of its label.

    In each block the information is g'g, where g = z / s. Blocks have separate covariances, as a
    posterior's draws do. For many candidates, every array has one more leading axis.

    Attributes:
        factors: the information factors z, as (block, row, dimension).
        noise: the standard deviation s that divides each row of z, as (block, row).
        mean: the expected label.
        gradient: the Jacobian of the expected label, as (block, output, dimension).
    """

    factors: Array
    noise: Array
    mean: Array
    gradient: Array

    @classmethod
    def of(
        cls, likelihood: Likelihood, output: Array, jacobian: Array, variance: Array
    ) -> "Measurement":
        """Compute one example's measurement, which has a single block.

        Args:
            likelihood: the distribution of the label.
            output: the model's output.
            jacobian: its Jacobian, as (output, dimension).
            variance: scatter² + error², as (output,).
        """
        flat = output.ravel()
        root = likelihood.fisher_root(flat)
        factors = root[:, None] * jacobian if root.ndim == 1 else root @ jacobian
        noise = likelihood.noise(flat, variance)[: len(factors)]
        mean, mean_derivative = jax.linearize(likelihood.mean, flat)
        gradient = jax.vmap(mean_derivative, in_axes=1, out_axes=1)(jacobian.astype(flat.dtype))
        return cls(factors[None], noise[None], mean.reshape(output.shape), gradient[None])

    @property
    def weighted(self) -> Array:
        """The factors divided by the noise, g = z / s."""
        return self.factors / self.noise[..., None]

    @property
    def rows(self) -> Array:
        """The rows g, or their triangular QR factor if they outnumber the dimensions.

        Both have the same information g'g.
        """
        rows = self.weighted
        return triangular(rows) if rows.shape[-2] > rows.shape[-1] else rows


class Response(ABC):
    """The function from a candidate to its `Measurement`.

    It is a pytree that holds only what a candidate's rows depend on. Its shapes do not change as
    labels are added, so nothing is traced again.
    """

    @abstractmethod
    def __call__(self, x: PyTree, error: Array) -> Measurement:
        """Measure one candidate. `error` is a number or has the shape of its label."""

    def over(self, x: PyTree, error: Array | None) -> Measurement:
        """Measure many candidates. `error` is `None`, one number or one entry per candidate."""
        error = jnp.asarray(0.0 if error is None else error)
        return jax.vmap(self, in_axes=(0, 0 if error.ndim else None))(x, error)
