"""Derivatives at points where autodiff gives NaN although f is smooth in its parameters.

A Hill curve at dose 0 is such a point: the chain rule multiplies the infinite derivative of a power
by the zero derivative of its base. A norm at distance 0 is another. Central differences replace the
derivatives there. They are not evaluated as long as every derivative is finite.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fisheral.arrays import cond
from fisheral.typing import Array, Float

Point = Float[jax.Array, " parameter"]
Loss = Callable[[Float[Array, " parameter"]], Float[Array, ""]]


def mended(
    function: Callable[[Point], Array],
    point: Point,
    value: Float[jax.Array, "*output"],
    slopes: Float[jax.Array, "*output parameter"],
) -> Float[jax.Array, "*output parameter"]:
    """Replace the derivatives that are not finite by central differences.

    A derivative stays non-finite if the value is not finite, or if the differences do not settle
    because the derivative is truly infinite.

    Args:
        function: a function of the parameter vector.
        point: where it was differentiated.
        value: its value there.
        slopes: autodiff's derivatives.
    """
    undefined = ~jnp.isfinite(slopes) & jnp.isfinite(value)[..., None]

    def mend(slopes: jax.Array) -> jax.Array:
        return jnp.where(undefined, _differences(function, point).astype(slopes.dtype), slopes)

    return cond(undefined.any(), mend, slopes)


def with_mended_slopes(loss: Loss) -> Loss:
    """Give a scalar `loss` a `mended` gradient, and central differences of that as its Hessian."""

    def evaluate(point: Point) -> tuple[jax.Array, Point]:
        value, gradient = jax.value_and_grad(loss)(point)
        return value, mended(loss, point, value, gradient)

    with_gradient = jax.custom_jvp(evaluate)
    result = jax.custom_jvp(loss)

    @with_gradient.defjvp
    def _(
        points: tuple[Point], tangents: tuple[Point]
    ) -> tuple[tuple[jax.Array, Point], tuple[jax.Array, Point]]:
        value, gradient = evaluate(*points)
        hessian = _differences(lambda point: evaluate(point)[1], *points, checked=False)
        return (value, gradient), (gradient @ tangents[0], (hessian + hessian.T) / 2 @ tangents[0])

    @result.defjvp
    def _(points: tuple[Point], tangents: tuple[Point]) -> tuple[jax.Array, jax.Array]:
        value, gradient = with_gradient(*points)
        return value, gradient @ tangents[0]

    return result


def _differences(
    function: Callable[[Point], Array], point: Point, checked: bool = True
) -> Float[jax.Array, "*output parameter"]:
    """Differentiate by central differences, with the parameter on the last axis of the result.

    If `checked`, a derivative is NaN unless a step of twice the size gives the same to about 10%.
    """
    epsilon = jnp.finfo(point.dtype).eps
    steps = epsilon ** (1 / 3) * jnp.where(point == 0, 1, jnp.abs(point))
    multiples = jnp.array([1, -1, 2, -2] if checked else [1, -1], point.dtype)

    def derivative(i: jax.Array) -> jax.Array:
        values = jax.vmap(lambda m: function(point.at[i].add(m * steps[i])))(multiples)
        change = values[0] - values[1]
        if checked:
            tolerance = 0.1 * jnp.abs(change) + epsilon**0.5 * jnp.abs(values[0])
            agree = jnp.abs((values[2] - values[3]) / 2 - change) <= tolerance
            change = jnp.where(agree, change, jnp.nan)
        return change / (2 * steps[i])

    return jnp.moveaxis(jax.lax.map(derivative, jnp.arange(len(point), dtype=jnp.int32)), 0, -1)
