"""The information that one candidate's label would give, as a pure function of the candidate."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from fisheral.errors import InputError
from fisheral.linalg.factorization import compact
from fisheral.observations.likelihoods.base import Likelihood, Variance
from fisheral.typing import Array, Float, PyTree

Error = Float[Array, "..."] | float
"""The known standard deviation of one label, as one number or in the label's shape."""

Errors = Float[Array, "..."]
"""The known standard deviations of a table's labels, as one number or with the row first."""


def returned(
    owner: object, method: str, result: Array, shape: tuple[int | set[int] | None, ...]
) -> Array:
    """Return the result of a method that a user may have written, after checking its shape.

    Args:
        owner: the object whose method it is.
        method: the method's name, for the error message.
        result: what it returned.
        shape: the expected shape, in which `None` is any length and a set is a choice of lengths.
    """
    try:
        chex.assert_shape(jnp.asarray(result), shape)
    except AssertionError:
        raise InputError(
            f"{type(owner).__name__}.{method} has the shape {jnp.shape(result)}, but must have "
            f"the shape {str(shape).replace('None', 'any')}."
        ) from None
    return result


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

    factors: Float[Array, "*candidate block row dimension"]
    noise: Float[Array, "*candidate block row"]
    mean: Float[Array, "..."]
    gradient: Float[Array, "*candidate block output dimension"]

    @classmethod
    def of(
        cls,
        likelihood: Likelihood,
        output: Float[Array, "*output"],
        jacobian: Float[Array, "output dimension"],
        variance: Variance,
    ) -> "Measurement":
        """Compute one example's measurement, which has a single block.

        Args:
            likelihood: the distribution of the label.
            output: the model's output.
            jacobian: its Jacobian.
            variance: what the likelihood's methods receive, such as scatter² + error².
        """
        flat = output.ravel()
        root = likelihood.fisher_root(flat)
        returned(likelihood, "fisher_root", root, (None,) * (jnp.ndim(root) > 1) + flat.shape)
        factors = root[:, None] * jacobian if root.ndim == 1 else root @ jacobian
        noise = likelihood.noise(flat, variance)
        noise = returned(likelihood, "noise", noise, ({len(flat), len(factors)},))[: len(factors)]
        mean, mean_derivative = jax.linearize(likelihood.mean, flat)
        mean = returned(likelihood, "mean", mean, flat.shape).reshape(output.shape)
        gradient = jax.vmap(mean_derivative, in_axes=1, out_axes=1)(jacobian.astype(flat.dtype))
        return cls(factors[None], noise[None], mean, gradient[None])

    @property
    def weighted(self) -> Float[Array, "*candidate block row dimension"]:
        """The factors divided by the noise, g = z / s."""
        return self.factors / self.noise[..., None]

    @property
    def rows(self) -> Float[Array, "*candidate block row dimension"]:
        """The rows g, or their triangular QR factor if they outnumber the dimensions.

        Both have the same information g'g.
        """
        return compact(self.weighted)


class Response(ABC):
    """The function from a candidate to its `Measurement`.

    It is a pytree that holds only what a candidate's rows depend on. Its shapes do not change as
    labels are added, so nothing is traced again.
    """

    @abstractmethod
    def __call__(self, x: PyTree, error: Error) -> Measurement:
        """Measure one candidate. `error` is a number or has the shape of its label."""

    def over(self, x: PyTree, error: Errors | float | None) -> Measurement:
        """Measure many candidates. `error` is `None`, one number or one entry per candidate."""

        def checked(x: PyTree, error: Error) -> Measurement:
            result = self(x, error)
            shape = returned(self, "__call__(...).factors", result.factors, (None,) * 3).shape
            returned(self, "__call__(...).noise", result.noise, shape[:2])
            returned(self, "__call__(...).gradient", result.gradient, (shape[0], None, shape[2]))
            return result

        errors = jnp.asarray(0.0 if error is None else error)
        return jax.vmap(checked, in_axes=(0, 0 if errors.ndim else None))(x, errors)
