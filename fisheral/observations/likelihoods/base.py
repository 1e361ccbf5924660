"""The protocol of a likelihood."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array
from fisheral.compat import is_traced
from fisheral.errors import InputError


class Likelihood(ABC):
    """The distribution of one label. Subclass it as a frozen dataclass.

    `output` is f's result for one example, flattened to a vector. `variance` has the same shape
    and holds scatter² + error² if the class derives from `Scattered`. One label's
    Fisher information about `output` is A'A, where A is `fisher_root` with its rows divided by
    `noise`.
    """

    labels: ClassVar[str] = "finite numbers"
    """What `accepts` lets through, for the error message."""

    @abstractmethod
    def log_prob(self, output: Array, y: Array, variance: Array) -> Array:
        """The log probability of `y`. An array is summed."""

    def variance_score(self, output: Array, y: Array, variance: Array) -> Array:
        """The derivative of `log_prob` with respect to each output's `variance`."""
        return jax.grad(lambda trial_variance: self.log_prob(output, y, trial_variance).sum())(
            variance
        )

    def fisher_root(self, output: Array) -> Array:
        """The root of the Fisher weight: a vector for independent outputs, else a matrix."""
        return jnp.ones_like(output)

    def noise(self, output: Array, variance: Array) -> Array:
        """The standard deviation that divides each row of `fisher_root`."""
        return jnp.ones_like(output)

    def mean(self, output: Array) -> Array:
        """The expected label, which `predict` returns."""
        return output

    def sample(self, key: Array, output: Array, variance: Array) -> Array:
        """Draw a label. Only `simulate` and `Bald` need this."""
        raise InputError(
            f"{type(self).__name__} needs a sample(key, output, variance) method for this."
        )

    def support(self, outputs: int) -> np.ndarray | None:
        """Every possible label, if there are few. `Bald` then needs no `sample`."""
        return None

    def label_shape(self, output_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of one label."""
        return output_shape

    def observed(self, output: Array, y: Array) -> Array:
        """The label on the scale of `mean`."""
        return y

    def accepts(self, y: np.ndarray, outputs: int) -> np.ndarray:
        """Mark the labels in `y` that are possible, for a model with this number of outputs."""
        return np.ones(y.shape, bool)

    @property
    def is_plain(self) -> bool:
        """Whether f returns the mean itself, with unit Fisher weights."""
        cls = type(self)
        return (cls.fisher_root, cls.mean) == (Likelihood.fisher_root, Likelihood.mean)

    @property
    def estimates_dispersion(self) -> bool:
        """Whether `variance` is estimated, although the likelihood has no scatter."""
        return False

    @property
    def scatter_efficiency(self) -> float:
        """One label's information about its variance, relative to a Gaussian label's."""
        return 1.0

    def split(self) -> tuple[Self, Any]:
        """Return this likelihood without its scatter, and the scatter itself.

        The likelihood is static under `jit` while the scatter is traced, so a new scatter needs no
        new compilation. The scatter is `None` if it is to be estimated, and 0 if there is none.
        """
        return self, 0.0


@dataclass(frozen=True)
class Scattered(Likelihood):
    """A likelihood that takes each row's known `error` and an intrinsic `scatter` on top of it.

    `scatter` is a standard deviation, or one per output. `None` has `fit` estimate it.
    """

    scatter: Any = None

    def __post_init__(self) -> None:
        if self.scatter is not None:
            check_spread(self.scatter, "scatter")

    def split(self) -> tuple[Self, Any]:
        return replace(self, scatter=None), self.scatter


def check_likelihood(likelihood: Any) -> None:
    """Refuse anything but a `Likelihood` that defines its Fisher information."""
    if not isinstance(likelihood, Likelihood):
        raise InputError(
            f"likelihood must be an instance such as Gaussian() or Bernoulli(); got {likelihood!r}."
        )
    cls = type(likelihood)
    if (cls.fisher_root, cls.noise) == (Likelihood.fisher_root, Likelihood.noise):
        raise InputError(
            f"{cls.__name__} must define fisher_root or noise, which set the error bars."
        )


def check_spread(value: Any, name: str) -> None:
    """Refuse anything that is not a standard deviation. Traced values cannot be checked."""
    if is_traced(value):
        return
    array = np.asarray(value)
    if array.dtype.kind not in "fiu" or not (np.isfinite(array) & (array >= 0)).all():
        raise InputError(f"{name} must be a finite number, zero or more; got {value!r}.")
