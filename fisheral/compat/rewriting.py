"""Rewrite convolutions and max pooling into the forms that XLA runs fast on a CPU.

Inside a loop, XLA runs a convolution fast only if the channels are on the last axis. Those that
autodiff produces have other layouts. For the CIFAR-10 network of the experiments, rewriting makes a
training step 20 times as fast. The gradient of max pooling contributes a factor of 1.25 to that.
"""

import itertools
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Literal

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")


def rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` with its calls inlined and its convolutions and pooling rewritten.

    Differentiate before rewriting, since it is the operations of the gradient that are slow.
    """

    def run(*arguments: Any) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        return jax.tree.unflatten(
            jax.tree.structure(shapes), _run(program, jax.tree.leaves(arguments))
        )

    return run


def _run(closed: ClosedJaxpr, arguments: list[jax.Array]) -> list[jax.Array]:
    """Evaluate a jaxpr one equation at a time, with fast forms in place of the slow ones."""
    program = closed.jaxpr
    environment = dict(
        zip([*program.constvars, *program.invars], [*closed.consts, *arguments], strict=True)
    )

    def read(variables: Any) -> list[jax.Array]:
        return [v.val if isinstance(v, Literal) else environment[v] for v in variables]

    for equation in program.eqns:
        primitive, options, inputs = equation.primitive, equation.params, read(equation.invars)
        if primitive.name in _CALLS:
            outputs = _run(options.get("jaxpr") or options["call_jaxpr"], inputs)
        elif primitive is lax.conv_general_dilated_p:
            outputs = [_channels_last(*inputs, **options)]
        elif primitive is lax.select_and_scatter_add_p and _is_plain_pooling(**options):
            outputs = [_unpool(inputs[0], inputs[1], options["window_dimensions"])]
        else:
            result = primitive.bind(*inputs, **primitive.get_bind_params(options))
            outputs = result if primitive.multiple_results else [result]
        environment.update(zip(equation.outvars, outputs, strict=True))
    return read(program.outvars)


def _channels_last(image: jax.Array, kernel: jax.Array, **options: Any) -> jax.Array:
    """Compute the same convolution with its operands transposed to put the channels last."""
    given, last = options.pop("dimension_numbers"), image.ndim - 1

    def order(spec: tuple[int, ...]) -> tuple[int, ...]:
        return spec[0], *spec[2:], spec[1]

    channels_last_spec = (0, last, *range(1, last))
    result = lax.conv_general_dilated_p.bind(
        image.transpose(order(given.lhs_spec)),
        kernel.transpose(*given.rhs_spec[2:], *given.rhs_spec[1::-1]),
        dimension_numbers=lax.ConvDimensionNumbers(
            channels_last_spec, (last, last - 1, *range(last - 1)), channels_last_spec
        ),
        **options,
    )
    return result.transpose(np.argsort(order(given.out_spec)))


def _is_plain_pooling(
    select_prim: Any, window_dimensions: Any, window_strides: Any, padding: Any
) -> bool:
    """Whether this is max pooling without padding, over adjacent windows of at most 16 entries."""
    return (
        select_prim is lax.ge_p
        and window_dimensions == window_strides
        and np.prod(window_dimensions) <= 16
        and not np.any(padding)
    )


def _unpool(cotangent: jax.Array, image: jax.Array, window: tuple[int, ...]) -> jax.Array:
    """The gradient of max pooling: each window's cotangent goes to its first maximum."""
    covered = [count * size for count, size in zip(cotangent.shape, window, strict=True)]
    tiles = image[tuple(map(slice, covered))].reshape(np.ravel([cotangent.shape, window], "F"))
    inner = tuple(range(1, tiles.ndim, 2))
    parts = [
        tiles[tuple(part for i in corner for part in (slice(None), slice(i, i + 1)))]
        for corner in itertools.product(*map(range, window))
    ]
    peak = reduce(jnp.maximum, parts)
    first_peak = jnp.int8(0)
    for i in reversed(range(len(parts))):
        first_peak = jnp.where(parts[i] == peak, np.int8(i), first_peak)
    places = np.arange(len(parts), dtype=np.int8).reshape([n for w in window for n in (1, w)])
    gradient = jnp.where(first_peak == places, jnp.expand_dims(cotangent, inner), 0).reshape(
        covered
    )
    return jnp.pad(gradient, [(0, a - b) for a, b in zip(image.shape, covered, strict=True)])
