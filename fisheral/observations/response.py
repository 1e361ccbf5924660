"""What one candidate would tell: the pure, per-example half of a source."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fisheral.arrays import Array, PyTree
from fisheral.linalg.factorization import triangular
from fisheral.observations.likelihoods.base import Likelihood


class Measurement(NamedTuple):
    """One candidate, or with a leading axis many."""

    factors: Array  # z: (block, row, dimension)
    noise: Array  # s: (block, row)
    mean: Array  # the expected label
    gradient: Array  # of the mean: (block, output, dimension)

    @classmethod
    def of(
        cls, likelihood: Likelihood, output: Array, jacobian: Array, variance: Array
    ) -> "Measurement":
        """From one example's output, its Jacobian, and each output's scatter² + error²."""
        flat = output.ravel()
        root = likelihood.fisher_root(flat)
        factors = root[:, None] * jacobian if root.ndim == 1 else root @ jacobian
        noise = likelihood.noise(flat, variance)[: len(factors)]
        mean, slope = jax.linearize(likelihood.mean, flat)
        gradient = jax.vmap(slope, in_axes=1, out_axes=1)(jacobian.astype(flat.dtype))
        return cls(factors[None], noise[None], mean.reshape(output.shape), gradient[None])

    @property
    def weighted(self) -> Array:
        """g = z / s."""
        return self.factors / self.noise[..., None]

    @property
    def rows(self) -> Array:
        """g, folded into no more rows than there are dimensions."""
        rows = self.weighted
        return triangular(rows) if rows.shape[-2] > rows.shape[-1] else rows


class Response(ABC):
    """A pytree of only what a candidate's rows depend on, so that more labels retrace nothing."""

    @abstractmethod
    def __call__(self, x: PyTree, error: Array) -> Measurement:
        """Measure one candidate. `error` is a number or has the shape of its label."""

    def over(self, x: PyTree, error: Array | None) -> Measurement:
        """Measure many. `error` is `None`, one number or one entry per candidate."""
        error = jnp.asarray(0.0 if error is None else error)
        return jax.vmap(self, in_axes=(0, 0 if error.ndim else None))(x, error)
