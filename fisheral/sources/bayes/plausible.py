"""Hyperparameters that few labels cannot rule out, for the error bars of a fitted kernel.

They are drawn by differential-evolution Metropolis (ter Braak, 2006) from the marginal likelihood.
That often levels off, as towards a short length scale, so it is tapered: beyond the range from the
starting value to the estimate, by a normal curve on the search's nearly logarithmic scale.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from fisheral.sources.bayes.kernel import Draws, Values
from fisheral.sources.bayes.process import BLOCKS
from fisheral.typing import Array, Scalar

LABELS_A_VALUE = 30
"""With this many labels for each fitted value, their uncertainty hardly changes an error bar."""

_STEPS, _TAPER = 200, 2.0

_STUCK = 8.0
"""A chain whose log likelihood trails by this, beyond one for each value, has found no mode."""


def plausible_draws(loss: Callable[[Values], Scalar], start: Values, estimate: Values) -> Draws:
    """Draw hyperparameters, each as the end of a chain of its own.

    Args:
        loss: minus the log marginal likelihood.
        start: the user's starting values.
        estimate: the values that minimise the loss.
    """
    low, high = jnp.minimum(start, estimate), jnp.maximum(start, estimate)

    def tapered(point: Values) -> Scalar:
        beyond = (point - jnp.clip(point, low, high)) / _TAPER
        return loss(point) + beyond @ beyond / 2

    def step(state: tuple[Array, Array], key: PRNGKeyArray) -> tuple[tuple[Array, Array], None]:
        (points, losses), keys = state, jax.random.split(key, 4)
        others = points[jax.random.permutation(keys[0], BLOCKS)]
        stride = jax.random.uniform(keys[1], (BLOCKS, 1)) * 2.38 / points.shape[1] ** 0.5
        jitter = jax.random.normal(keys[2], points.shape) * (0.2 * points.std(axis=0) + 1e-3)[None]
        trials = points + stride * (others - jnp.roll(others, 1, axis=0) + jitter)
        trial_losses = jax.vmap(tapered)(trials)
        accept = trial_losses < losses + jax.random.exponential(keys[3], (BLOCKS,))
        return (
            jnp.where(accept[:, None], trials, points),
            jnp.where(accept, trial_losses, losses),
        ), None

    # Chains that all began at the estimate would seldom find another mode.
    points: Array = jnp.linspace(estimate, start, BLOCKS)
    first: tuple[Array, Array] = (
        points,
        jnp.nan_to_num(jax.vmap(tapered)(points), nan=jnp.inf, posinf=jnp.inf),
    )
    points, losses = jax.lax.scan(step, first, jax.random.split(jax.random.key(0), _STEPS))[0]
    return jnp.where(
        (losses < loss(estimate) + _STUCK + len(start))[:, None], points, estimate[None]
    )
