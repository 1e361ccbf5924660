"""Hyperparameters that few labels cannot rule out, for the error bars of a fitted kernel.

They are drawn by differential-evolution Metropolis (ter Braak, 2006) from the marginal likelihood.
That often levels off, as towards a short length scale, so it is tapered: beyond the range from the
starting value to the estimate, by a normal curve on the search's nearly logarithmic scale.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fisheral.arrays import Array
from fisheral.sources.bayes.process import BLOCKS

LABELS_A_VALUE = 30
"""With this many labels for each fitted value, their doubt hardly changes an error bar."""

_STEPS, _TAPER = 200, 2.0

_STUCK = 8.0
"""A chain whose log likelihood trails by this, beyond one for each value, has found no mode."""


def plausible_draws(loss: Callable[[Array], Array], start: Array, estimate: Array) -> Array:
    """(draw, value), for minus the log marginal likelihood. Each draw ends a chain of its own."""
    low, high = jnp.minimum(start, estimate), jnp.maximum(start, estimate)

    def tapered(point: Array) -> Array:
        beyond = (point - jnp.clip(point, low, high)) / _TAPER
        return loss(point) + beyond @ beyond / 2

    def step(state: tuple[Array, Array], key: Array) -> tuple[tuple[Array, Array], None]:
        (points, losses), keys = state, jax.random.split(key, 4)
        others = points[jax.random.permutation(keys[0], BLOCKS)]
        stride = jax.random.uniform(keys[1], (BLOCKS, 1)) * 2.38 / points.shape[1] ** 0.5
        shake = jax.random.normal(keys[2], points.shape) * (0.2 * points.std(axis=0) + 1e-3)[None]
        trials = points + stride * (others - jnp.roll(others, 1, axis=0) + shake)
        found = jax.vmap(tapered)(trials)
        accept = found < losses + jax.random.exponential(keys[3], (BLOCKS,))
        return (jnp.where(accept[:, None], trials, points), jnp.where(accept, found, losses)), None

    # Chains that all began at the estimate would seldom find another mode.
    points = jnp.linspace(estimate, start, BLOCKS)
    first = points, jnp.nan_to_num(jax.vmap(tapered)(points), nan=jnp.inf, posinf=jnp.inf)
    points, losses = jax.lax.scan(step, first, jax.random.split(jax.random.key(0), _STEPS))[0]
    return jnp.where(
        (losses < loss(estimate) + _STUCK + len(start))[:, None], points, estimate[None]
    )
