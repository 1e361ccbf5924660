"""The protocol of a likelihood."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.compat import is_traced
from fisheral.errors import Argument, InputError
from fisheral.observations.noise_parameters import NoiseParameter, Scatter, Spread
from fisheral.typing import Array, Bool, Float, Real

Output = Float[Array, " output"]
"""What f returns for one example, flattened to a vector."""

Label = Float[Array, "*label"]
"""One example's label. It is flattened like `Output` if it has the shape that f returns."""

Variance = Float[Array, "*component output"]
"""One example's variance components. The first axis exists only if there are several."""


class Likelihood(ABC):
    """The distribution of one label. Subclass it as a frozen dataclass.

    `output` is f's result for one example, flattened to a vector. `variance` has the same shape. It
    holds the likelihood's noise parameter, or scatter² + error² if the class derives from
    `Scattered`. With several noise parameters it has a row for each. One label's Fisher information
    about `output` is A'A, where A is `fisher_root` with its rows divided by `noise`.
    """

    labels: ClassVar[str] = "finite numbers"
    """What `accepts` lets through, for the error message."""

    @property
    def noise_parameters(self) -> tuple[NoiseParameter, ...]:
        """The fields that are parameters. A subclass may set this as a class attribute."""
        return ()

    @abstractmethod
    def log_prob(self, output: Output, y: Label, variance: Variance) -> Float[Array, "..."]:
        """The log probability of `y`. An array is summed."""

    def variance_score(self, output: Output, y: Label, variance: Variance) -> Variance:
        """The derivative of `log_prob` with respect to `variance`."""
        return jax.grad(lambda trial: self.log_prob(output, y, trial).sum())(variance)

    def fisher_root(self, output: Output) -> Float[Array, "*row output"]:
        """The root of the Fisher weight: a vector for independent outputs, else a matrix."""
        return jnp.ones_like(output)

    def noise(self, output: Output, variance: Variance) -> Output:
        """The standard deviation that divides each row of `fisher_root`."""
        return jnp.ones_like(output)

    def mean(self, output: Output) -> Output:
        """The expected label, which `predict` returns."""
        return output

    def sample(self, key: jax.Array, output: Output, variance: Variance) -> Label:
        """Draw a label. Only `simulate` and `Bald` need this."""
        raise InputError(
            f"{type(self).__name__} needs a sample(key, output, variance) method for this."
        )

    def support(self, outputs: int) -> Real[np.ndarray, " outcome *label"] | None:
        """Every possible label, if there are few. `Bald` then needs no `sample`."""
        return None

    def label_shape(self, output_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of one label."""
        return output_shape

    def observed(self, output: Output, y: Label) -> Output:
        """The label on the scale of `mean`."""
        return y

    def accepts(self, y: Float[np.ndarray, "*shape"], outputs: int) -> Bool[np.ndarray, "*shape"]:
        """Mark the labels in `y` that are possible, for a model with this number of outputs."""
        return np.ones(y.shape, bool)

    @property
    def is_plain(self) -> bool:
        """Whether f returns the mean itself, with unit Fisher weights."""
        cls = type(self)
        return (cls.fisher_root, cls.mean) == (Likelihood.fisher_root, Likelihood.mean)

    @property
    def open_parameters(self) -> tuple[NoiseParameter, ...]:
        """The noise parameters whose fields are `None`, and which are therefore to be estimated."""
        return tuple(p for p in self.noise_parameters if getattr(self, p.name) is None)

    @property
    def estimates_dispersion(self) -> bool:
        """Whether the dispersion of a quasi-likelihood is to be estimated."""
        return any(parameter.quasi for parameter in self.open_parameters)

    @property
    def scatter_efficiency(self) -> float:
        """One label's information about its variance, relative to a Gaussian label's."""
        return 1.0

    def split(self) -> tuple[Self, Spread | None]:
        """Return this likelihood with its noise parameters left open, and its scatter.

        The likelihood is static under `jit` while `variance` is traced, so a new value of a noise
        parameter needs no new compilation. A stated quasi-dispersion stays in the likelihood. The
        scatter is `None` if it is to be estimated, and 0 if there is none.
        """
        blanks = {p.name: None for p in self.noise_parameters if not p.quasi}
        # Subclasses are dataclasses, which the type checker cannot know.
        opened = replace(self, **blanks) if blanks else self  # type: ignore[type-var]
        return opened, self.scatter if isinstance(self, Scattered) else 0.0


@dataclass(frozen=True)
class Scattered(Likelihood):
    """A likelihood that takes each row's known `error` and an intrinsic `scatter` on top of it.

    `scatter` is a standard deviation, or one per output. `None` has `fit` estimate it. A subclass
    that declares further noise parameters lists them after this one.
    """

    scatter: Spread | None = None

    noise_parameters = (Scatter(),)

    def __post_init__(self) -> None:
        if self.scatter is not None:
            check_spread(self.scatter, "scatter")


def check_likelihood(likelihood: object, *, parametric: bool = False) -> None:
    """Refuse anything but a `Likelihood` that defines its Fisher information.

    Args:
        likelihood: what the user passed.
        parametric: whether it is for a fit or a posterior. Those take any noise parameters, while
            a network takes only a scatter or a quasi-dispersion.
    """
    if not isinstance(likelihood, Likelihood):
        raise InputError(
            f"likelihood must be an instance such as Gaussian() or Bernoulli(); got {likelihood!r}."
        )
    cls = type(likelihood)
    if (cls.fisher_root, cls.noise) == (Likelihood.fisher_root, Likelihood.noise):
        raise InputError(
            f"{cls.__name__} must define fisher_root or noise, which set the error bars."
        )
    for parameter in likelihood.noise_parameters:
        if not (isinstance(parameter, NoiseParameter) and hasattr(likelihood, parameter.name)):
            raise InputError(
                f"Each of {cls.__name__}.noise_parameters must be a NoiseParameter that names one "
                f"of its fields; got {parameter!r}."
            )
        if not (parametric or parameter.quasi or parameter == Scatter()):
            raise InputError(
                f"A network cannot take the noise parameter {parameter.name!r} of {cls.__name__}. "
                "Make it a fixed setting of the likelihood, or use fit or sample_posterior."
            )
        if (value := getattr(likelihood, parameter.name)) is not None:
            check_spread(value, parameter.name)


def require_stated(likelihood: Likelihood, has_scatter: bool = False, or_else: str = "") -> None:
    """Refuse a noise parameter that is left open where there are no labels to estimate it from.

    Args:
        likelihood: the user's likelihood.
        has_scatter: whether the scatter comes from another argument.
        or_else: how to pass that argument, for the message.
    """
    for parameter in likelihood.open_parameters:
        if not (parameter.quasi or (has_scatter and parameter == Scatter())):
            raise InputError(
                f"With no labels the {parameter.name} cannot be estimated. Pass ",
                stating(likelihood, parameter),
                f"{or_else if parameter == Scatter() else ''}.",
            )


def stating(likelihood: Likelihood, parameter: NoiseParameter, within: str = "{}") -> Argument:
    """The part of an error message that shows how to state a noise parameter, inside `within`."""
    call = f"{type(likelihood).__name__}({parameter.name}=...)"
    return Argument(parameter.name, within.format(call))


def check_spread(value: object, name: str) -> None:
    """Refuse anything that is not a standard deviation. Traced values cannot be checked."""
    if is_traced(value):
        return
    array = np.asarray(value)
    if array.dtype.kind not in "fiu" or not (np.isfinite(array) & (array >= 0)).all():
        raise InputError(f"{name} must be a finite number, zero or more; got {value!r}.")
