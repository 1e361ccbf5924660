"""A user's function of (parameters, one example), as a function of the flat vector."""

import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr

from fisheral.design.arrays import Array, PyTree
from fisheral.design.devices import on_cpu
from fisheral.errors import InputError
from fisheral.sources.parameters import Layout
from fisheral.sources.programs import Program, Same
from fisheral.sources.rewriting import rewritten


@dataclass(frozen=True)
class Model:
    """f with its parameters' layout. Models of equal `identity` share compiled code."""

    f: Callable[[PyTree, PyTree], Array] = field(compare=False)
    layout: Layout
    identity: Hashable
    convolves: bool = False

    @classmethod
    def of(cls, f: Any, layout: Layout) -> "Model":
        """From a function, a Linen module or an NNX module."""
        if not callable(f):
            raise InputError(
                "The model must be a function f(params, x) or a Flax module; got "
                f"{type(f).__name__}."
            )
        linen, nnx = sys.modules.get("flax.linen"), sys.modules.get("flax.nnx")
        if linen and isinstance(f, linen.Module):
            return cls(partial(_apply_linen, f), layout, Same(f))
        if nnx and isinstance(f, nnx.Module):
            (settled := nnx.clone(f)).eval()  # no dropout
            graph, _, rest = nnx.split(settled, nnx.Param, ...)
            return cls(
                lambda params, x: nnx.merge(graph, params, rest, copy=True)(x), layout, Same(f)
            )
        return cls(f, layout, Same(f))

    def __call__(self, values: Array, x: PyTree) -> Array:
        return jnp.asarray(self.f(self.layout.tree(values), x))

    def linearize(self, values: Array, x: PyTree) -> tuple[Array, Array]:
        """The output for one example, and its gradient as (output, free parameter)."""
        if self.convolves and on_cpu():
            # Under `vmap`, the gradients would become one grouped convolution, which is far slower.
            plain = rewritten(replace(self, convolves=False).linearize)
            return jax.custom_batching.sequential_vmap(plain)(values, x)

        def moved(free: Array) -> tuple[Array, Array]:
            output = jnp.asarray(self.f(self.layout.merge(values, free), x))
            output = (
                output if jnp.issubdtype(output.dtype, jnp.floating) else output.astype(free.dtype)
            )
            return output.ravel(), output

        free = values[self.layout.free] if self.layout.frozen else values
        try:
            gradient, output = jax.jacrev(moved, has_aux=True)(free)
        except ValueError:
            # A loop of unknown length differentiates only forwards; most ODE solvers only
            # backwards.
            gradient, output = jax.jacfwd(moved, has_aux=True)(free)
        return output, gradient

    def is_linear(self, values: Array, example: PyTree) -> bool:
        """Whether the gradient is computed without the parameters."""
        program = jax.make_jaxpr(lambda v, x: self.linearize(v, x)[1])(values, example)
        return not dce_jaxpr(program.jaxpr, [True])[1][0]

    def trace(self, values: Array, example: PyTree) -> "Traced":
        """Run f on shapes alone.

        The identity becomes a digest of the program, so a lambda written anew compiles nothing, and
        a function whose global constant has changed is never served from a stale cache.
        """
        traced = jax.jit(lambda v, x: replace(self, convolves=False).linearize(v, x)).trace(
            values, example
        )
        reads = tuple(dce_jaxpr(traced.jaxpr.jaxpr, [True, True])[1][1:])
        program = Program.of(self.f, traced)
        model = replace(self, identity=(program, reads), convolves=program.convolves)
        return Traced(model, traced.out_info[0], reads, program.plainly_indexes)


class Traced(NamedTuple):
    """A model, its output's shape and dtype, which leaves of x it reads, and if it indexes."""

    model: Model
    output: Any
    reads: tuple[bool, ...]
    plainly_indexes: bool


def _apply_linen(module: Any, params: PyTree, x: PyTree) -> Array:
    return module.apply(params if "params" in params else {"params": params}, x)
