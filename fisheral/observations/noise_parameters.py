"""The parameters that a likelihood has besides those of f, such as a scatter or a dispersion.

Each is a variance component: a label is noisier the larger it is. A fit and a sampler know a noise
parameter only through the class `NoiseParameter`, so they treat them all alike.
"""

from dataclasses import dataclass
from typing import ClassVar

from fisheral.arrays import keep_rows, namespace
from fisheral.typing import Array, Bool, Float

Spread = Float[Array, "..."] | float
"""The size of some noise, as one number or with one entry for each output."""


@dataclass(frozen=True)
class NoiseParameter:
    """Declares that a field of a likelihood is a parameter, which is estimated if it is `None`.

    The likelihood's methods receive its value, one for each output, as their argument `variance`.
    The likelihood's `noise` must rise with it, so write a shape or a precision as its reciprocal.

    Args:
        name: the name of the field.
        start: where the search for it starts. It is also the scale of its half-Cauchy prior in
            `sample_posterior`.
        least: the smallest estimate allowed. The log probability must be accurate down to it.
    """

    name: str
    start: float = 1.0
    least: float = 1e-8

    quasi: ClassVar[bool] = False
    """Whether it belongs to a quasi-likelihood, which gives it no density.

    It is then estimated by moments and never sampled, and it stays at `start` without residuals.
    """

    power: ClassVar[int] = 1
    """The power of it that is a variance."""

    def to_variance(self, value: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Convert the parameter to the variance component that the likelihood's methods receive."""
        return value**self.power - (self.least if self.quasi else 0)

    def from_variance(self, variance: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Convert a variance component back to the parameter."""
        return (variance + (self.least if self.quasi else 0)) ** (1 / self.power)

    def search_range(
        self,
        y: Float[Array, " example *output"],
        error: Float[Array, "..."],
        mask: Bool[Array, " example"],
        epsilon: float,
    ) -> tuple[Spread, Spread]:
        """Return the starting value and the lower limit of the estimate.

        Args:
            y: the labels.
            error: their known standard deviations, as one number or with the example first.
            mask: false for the rows that are padding.
            epsilon: the machine epsilon of the precision in which f runs.
        """
        return self.start, self.least


@dataclass(frozen=True)
class Scatter(NoiseParameter):
    """A standard deviation in the labels' units. Its variance component is its square."""

    name: str = "scatter"

    power = 2

    def search_range(
        self,
        y: Float[Array, " example *output"],
        error: Float[Array, "..."],
        mask: Bool[Array, " example"],
        epsilon: float,
    ) -> tuple[Spread, Spread]:
        """Start at the labels' standard deviation, or at their size if they are all equal.

        The limit is 0 if every row has an error, and otherwise the least that rounding can resolve.
        """
        xp = namespace(y, error, mask)

        def mean(values: Float[Array, " example *output"]) -> Float[Array, "*output"]:
            return keep_rows(mask, values).sum(axis=0) / mask.sum().astype(y.dtype)

        size = xp.sqrt(mean(y**2))
        size = xp.where(size > 0, size, 1)
        deviation = xp.sqrt(mean((y - mean(y)[None]) ** 2))
        has_errors = keep_rows(mask, error > 0, True).all(axis=0) if error.ndim else error > 0
        return (
            xp.where(deviation > epsilon * size, deviation, size),
            xp.where(has_errors, 0, epsilon * size),
        )


@dataclass(frozen=True)
class QuasiDispersion(NoiseParameter):
    """The dispersion of a quasi-likelihood. Its variance component is its excess over `least`."""

    quasi = True
