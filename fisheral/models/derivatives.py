"""Slopes at points where autodiff gives NaN although the function is smooth in its parameters.

A Hill curve at dose 0 is such a point: the chain rule multiplies the infinite slope of a power by
the zero slope of its base. So is a norm at distance 0. Central differences stand in there, and
cost nothing while every slope is finite.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fisheral.arrays import Array, cond


def mended(function: Callable[[Array], Array], point: Array, value: Array, slopes: Array) -> Array:
    """Autodiff's `slopes` of `function` at `point`, with differences for those that are not finite.

    A slope that is truly infinite stays so. The last axis of `slopes` is the parameter's.
    """
    lost = ~jnp.isfinite(slopes) & jnp.isfinite(value)[..., None]

    def mend(slopes: Array) -> Array:
        return jnp.where(lost, _differences(function, point).astype(slopes.dtype), slopes)

    return cond(lost.any(), mend, slopes)


def with_mended_slopes(loss: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """The scalar `loss` with a `mended` gradient, and differences of that as its Hessian."""

    def evaluate(point: Array) -> tuple[Array, Array]:
        value, slope = jax.value_and_grad(loss)(point)
        return value, mended(loss, point, value, slope)

    with_gradient, result = jax.custom_jvp(evaluate), jax.custom_jvp(loss)

    @with_gradient.defjvp
    def _(points: tuple[Array], steps: tuple[Array]) -> tuple[Array, Array]:
        value, slope = evaluate(*points)
        curvature = _differences(lambda point: evaluate(point)[1], *points, checked=False)
        return (value, slope), (slope @ steps[0], (curvature + curvature.T) / 2 @ steps[0])

    @result.defjvp
    def _(points: tuple[Array], steps: tuple[Array]) -> tuple[Array, Array]:
        value, slope = with_gradient(*points)
        return value, slope @ steps[0]

    return result


def _differences(function: Callable[[Array], Array], point: Array, checked: bool = True) -> Array:
    """Central differences, by one parameter at a time.

    If `checked`, they are NaN unless twice the step gives much the same.
    """
    epsilon = jnp.finfo(point.dtype).eps
    steps = epsilon ** (1 / 3) * jnp.where(point == 0, 1, jnp.abs(point))
    multiples = jnp.array([1, -1, 2, -2] if checked else [1, -1], point.dtype)

    def by(i: Array) -> Array:
        values = jax.vmap(lambda m: function(point.at[i].add(m * steps[i])))(multiples)
        change = values[0] - values[1]
        if checked:
            slack = 0.1 * jnp.abs(change) + epsilon**0.5 * jnp.abs(values[0])
            agree = jnp.abs((values[2] - values[3]) / 2 - change) <= slack
            change = jnp.where(agree, change, jnp.nan)
        return change / (2 * steps[i])

    return jnp.moveaxis(jax.lax.map(by, jnp.arange(len(point), dtype=jnp.int32)), 0, -1)
