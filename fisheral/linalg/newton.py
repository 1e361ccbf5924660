"""Newton's method with damping, to find where a smooth loss is least and how it curves there."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fisheral.arrays import Array, tree_where
from fisheral.linalg import lapack

_MOST_STEPS = 300


class Mode(NamedTuple):
    """`whiten` is H, with HH' the inverse curvature. `gap` is twice the loss left to gain."""

    point: Array
    loss: Array
    whiten: Array
    gap: Array


def find_mode(
    loss: Callable[[Array], Array], start: Array, widths: Array, tolerance: float
) -> Mode:
    """No direction is taken to be wider than `widths`, so flat ones do no harm."""

    def twice(point: Array) -> tuple[Array, tuple[Array, Array]]:
        value, slope = jax.value_and_grad(loss)(point)
        return slope, (value, slope)

    def examine(point: Array) -> tuple[Mode, Array, Array]:
        curvature, (value, slope) = jax.jacfwd(twice, has_aux=True)(point)
        usable = jnp.isfinite(value + slope.sum() + curvature.sum())
        curvature, slope = jnp.where(usable, curvature, 0), jnp.where(usable, slope, 0)
        scale = (jnp.abs(jnp.diag(curvature)) + widths**-2) ** -0.5
        sizes, directions = lapack.eigh(curvature * scale[:, None] * scale[None])
        directions = directions * scale[:, None]
        sizes = jnp.abs(sizes) + ((directions / widths[:, None]) ** 2).sum(axis=0)
        sizes += 4 * jnp.finfo(sizes.dtype).eps
        whiten = directions / jnp.sqrt(sizes)[None]
        pull = slope @ whiten
        return Mode(point, jnp.where(usable, value, jnp.inf), whiten, pull @ pull), pull, sizes

    State = tuple[tuple[Mode, Array, Array], Array, Array]

    def step(state: State) -> State:
        (mode, pull, sizes), damping, count = state
        found = examine(mode.point - mode.whiten @ (pull * sizes / (sizes + damping)))
        better = (found[0].loss < mode.loss) | (count == 0)
        damping = jnp.where(better, damping / 5, jnp.maximum(8 * damping, 0.01 * sizes.min()))
        return tree_where(better, found, state[0]), damping, count + 1

    def going(state: State) -> Array:
        return (state[0][0].gap > tolerance) & (state[1] < 1e12) & (state[2] < _MOST_STEPS)

    # The first step moves nothing and only examines the start, so `examine` is compiled once.
    zero, one = jnp.zeros((), start.dtype), jnp.ones_like(start)
    blank = Mode(start, zero, jnp.diag(0 * one), zero + jnp.inf), 0 * one, one
    return jax.lax.while_loop(going, step, (blank, zero + 0.05, jnp.int32(0)))[0][0]
