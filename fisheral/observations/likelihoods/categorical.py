"""Labels that are one of several classes."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.errors import InputError
from fisheral.observations.likelihoods.base import Label, Likelihood, Output, Variance
from fisheral.typing import Array, Bool, Float, Int


@dataclass(frozen=True)
class Categorical(Likelihood):
    """y is the class k with probability softmax(f)[k].

    Hold one class's logit at zero, or only differences between classes are identified.
    """

    labels = "class numbers, from 0 to one less than the number of logits"

    def log_prob(self, output: Output, y: Label, variance: Variance) -> Float[Array, ""]:
        return jax.nn.log_softmax(output)[y.astype(jnp.int32)]

    def fisher_root(self, output: Output) -> Float[Array, "row output"]:
        root = jnp.exp(jax.nn.log_softmax(output) / 2)
        other_probabilities = (1 - jnp.eye(len(output), dtype=output.dtype)) * root[None] ** 2
        # diag(√p) - √p p', with 1 - p summed from the other classes to stay accurate as p → 1.
        return root[:, None] * (jnp.diag(other_probabilities.sum(axis=1)) - other_probabilities)

    def mean(self, output: Output) -> Output:
        return jax.nn.softmax(output)

    def label_shape(self, output_shape: tuple[int, ...]) -> tuple[int, ...]:
        if len(output_shape) != 1 or output_shape[0] < 2:
            raise InputError(
                "Categorical needs f to return one logit per class; it returns the shape "
                f"{output_shape}."
            )
        return ()

    def observed(self, output: Output, y: Label) -> Output:
        return (jnp.arange(len(output), dtype=y.dtype) == y).astype(output.dtype)

    def sample(self, key: jax.Array, output: Output, variance: Variance) -> Label:
        return jax.random.categorical(key, output).astype(output.dtype)

    def support(self, outputs: int) -> Int[np.ndarray, " outcome"]:
        return np.arange(outputs)

    def accepts(self, y: Float[np.ndarray, "*shape"], outputs: int) -> Bool[np.ndarray, "*shape"]:
        return np.isin(y, np.arange(outputs))
