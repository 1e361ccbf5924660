"""A damped Newton method that finds the minimum of a smooth loss and the curvature there.

For a negative log density, these are the mode and the Laplace approximation around it. They are
used for priors, for a Gaussian process's hyperparameters and to start a sampler.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fisheral.arrays import tree_where
from fisheral.linalg import lapack
from fisheral.typing import Array, Float, Square

Vector = Float[Array, " dimension"]

_MOST_STEPS = 300


class Mode(NamedTuple):
    """A local minimum of a loss.

    Attributes:
        point: the minimiser.
        loss: the loss there, or infinity if it or its derivatives are not finite.
        whiten: H such that HH' is the inverse of the Hessian, made positive definite.
        gap: the squared Newton decrement, which is about twice the loss that is left to gain.
    """

    point: Vector
    loss: Float[Array, ""]
    whiten: Square
    gap: Float[Array, ""]


def find_mode(
    loss: Callable[[Vector], Float[Array, ""]], start: Vector, widths: Vector, tolerance: float
) -> Mode:
    """Minimise `loss` by Newton steps with Levenberg-Marquardt damping.

    Negative eigenvalues of the Hessian are replaced by their absolute values.

    Args:
        loss: a twice differentiable function of a vector.
        start: the first point.
        widths: the largest standard deviation to assume for each coordinate. It sets a least
            curvature, so that flat directions do no harm.
        tolerance: the `Mode.gap` at which to stop.

    Returns:
        The best point reached. Its `gap` exceeds `tolerance` if the search did not converge.
    """

    def gradient_with_value(point: Array) -> tuple[Array, tuple[Array, Array]]:
        value, gradient = jax.value_and_grad(loss)(point)
        return gradient, (value, gradient)

    def examine(point: Array) -> tuple[Mode, Array, Array]:
        hessian, (value, gradient) = jax.jacfwd(gradient_with_value, has_aux=True)(point)
        finite = jnp.isfinite(value + gradient.sum() + hessian.sum())
        hessian, gradient = jnp.where(finite, hessian, 0), jnp.where(finite, gradient, 0)
        scale = (jnp.abs(jnp.diag(hessian)) + widths**-2) ** -0.5
        eigenvalues, directions = lapack.eigh(hessian * scale[:, None] * scale[None])
        directions = directions * scale[:, None]
        eigenvalues = jnp.abs(eigenvalues) + ((directions / widths[:, None]) ** 2).sum(axis=0)
        eigenvalues += 4 * jnp.finfo(eigenvalues.dtype).eps
        whiten = directions / jnp.sqrt(eigenvalues)[None]
        whitened_gradient = gradient @ whiten
        return (
            Mode(
                point,
                jnp.where(finite, value, jnp.inf),
                whiten,
                whitened_gradient @ whitened_gradient,
            ),
            whitened_gradient,
            eigenvalues,
        )

    State = tuple[tuple[Mode, Array, Array], Array, Array]

    def step(state: State) -> State:
        (mode, whitened_gradient, eigenvalues), damping, count = state
        trial = examine(
            mode.point - mode.whiten @ (whitened_gradient * eigenvalues / (eigenvalues + damping))
        )
        better = (trial[0].loss < mode.loss) | (count == 0)
        damping = jnp.where(better, damping / 5, jnp.maximum(8 * damping, 0.01 * eigenvalues.min()))
        return tree_where(better, trial, state[0]), damping, count + 1

    def should_continue(state: State) -> Array:
        return (state[0][0].gap > tolerance) & (state[1] < 1e12) & (state[2] < _MOST_STEPS)

    # The first step moves nothing and only examines the start, so `examine` is compiled once.
    zero, one = jnp.zeros((), start.dtype), jnp.ones_like(start)
    unexamined = Mode(start, zero, jnp.diag(0 * one), zero + jnp.inf), 0 * one, one
    first: State = unexamined, zero + 0.05, jnp.int32(0)
    return jax.lax.while_loop(should_continue, step, first)[0][0]
