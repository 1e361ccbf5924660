"""Student's t likelihood, for labels with outliers."""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from fisheral.errors import InputError
from fisheral.observations.likelihoods.base import Label, Output, Scattered, Variance


@dataclass(frozen=True, kw_only=True)
class StudentT(Scattered):
    """y = f + sqrt(scatter² + error²)·t, with t a Student variable of `df` degrees of freedom.

    Args:
        df: the degrees of freedom; fewer give heavier tails.
        scatter: the intrinsic scale, which may be 0. `None` has `fit` estimate it.
    """

    df: float = field(default=4.0, kw_only=False)
    scatter: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.df < math.inf:
            raise InputError(f"df must be positive and finite; got {self.df!r}.")

    @property
    def scatter_efficiency(self) -> float:
        return self.df / (self.df + 3)

    def log_prob(self, output: Output, y: Label, variance: Variance) -> Output:
        df = self.df
        constant = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(df * math.pi) / 2
        return (
            constant
            - (jnp.log(variance) + (df + 1) * jnp.log1p((y - output) ** 2 / (df * variance))) / 2
        )

    def sample(self, key: jax.Array, output: Output, variance: Variance) -> Label:
        return output + jnp.sqrt(variance) * jax.random.t(key, self.df, output.shape, output.dtype)

    def noise(self, output: Output, variance: Variance) -> Output:
        return jnp.sqrt(variance * (self.df + 3) / (self.df + 1))
