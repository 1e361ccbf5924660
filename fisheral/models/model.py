"""A user's function of (parameters, one example), as a function of the flat vector."""

import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fisheral.arrays import Array, PyTree, namespace
from fisheral.compat import dce_jaxpr, sequential_vmap
from fisheral.errors import InputError
from fisheral.models.derivatives import mended
from fisheral.models.parameters import Layout
from fisheral.models.pinning import Pinned
from fisheral.models.programs import Program, Same
from fisheral.models.rewriting import rewritten
from fisheral.models.traits import Traits
from fisheral.runtime.devices import on_cpu


@dataclass(frozen=True)
class Model:
    """f with its parameters' layout. Models of equal `identity` share compiled code.

    A complex output becomes its real and imaginary parts, on a last axis of length 2.
    """

    f: Callable[[PyTree, PyTree], Array] = field(compare=False)
    layout: Layout
    identity: Hashable
    convolves: bool = False
    traits: Traits = field(default_factory=Traits)
    is_complex: bool = False
    calls_back: bool = False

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
        return cls(f, layout, f if isinstance(f, Pinned) else Same(f))

    def __call__(self, values: Array, x: PyTree) -> Array:
        return as_real(jnp.asarray(self.f(self.layout.tree(values), x)))

    def linearize(self, values: Array, x: PyTree) -> tuple[Array, Array]:
        """The output for one example, and its gradient as (output, free parameter)."""
        if self.convolves and on_cpu():
            # Under `vmap`, the gradients would become one grouped convolution, which is far slower.
            plain = rewritten(self._plain.linearize)
            return sequential_vmap(plain)(values, x)

        def moved(free: Array) -> tuple[Array, Array]:
            output = as_real(jnp.asarray(self.f(self.layout.merge(values, free), x)))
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
        if self.traits.singular:
            gradient = mended(
                lambda free: moved(free)[0], jnp.asarray(free), output.ravel(), gradient
            )
        return output, gradient

    def with_traits(self, values: Array, example: PyTree) -> "Model":
        """The part of `trace` that the pure core needs."""
        program = jax.make_jaxpr(self._plain.linearize)(values, example)
        return replace(self, traits=Traits.of(program.jaxpr))

    def trace(self, values: Array, example: PyTree) -> "Traced":
        """Run f on shapes alone.

        The identity becomes a digest of the program, so a lambda written anew compiles nothing, and
        a function whose global constant has changed is never served from a stale cache.
        """
        kinds = set()

        def watched(params: PyTree, x: PyTree) -> Array:
            output = jnp.asarray(self.f(params, x))
            kinds.add(output.dtype.kind)
            return output

        plain = replace(self._plain, f=watched)
        traced = jax.jit(lambda v, x: plain.linearize(v, x)).trace(values, example)
        reads = tuple(dce_jaxpr(traced.jaxpr.jaxpr, [True, True])[1][1:])
        program = Program.of(traced)
        model = replace(
            self,
            identity=(program, reads),
            convolves=program.convolves,
            traits=Traits.of(traced.jaxpr.jaxpr),
            is_complex="c" in kinds,
            calls_back=bool(program.callbacks),
        )
        return Traced(model, traced.out_info[0], reads, program.plainly_indexes)

    def as_given(self, outputs: Array) -> Array:
        """Outputs in the type that f returns."""
        return outputs[..., 0] + 1j * outputs[..., 1] if self.is_complex else outputs

    @property
    def _plain(self) -> "Model":
        return replace(self, convolves=False, traits=Traits())


class Traced(NamedTuple):
    """A model, its output's shape and dtype, which leaves of x it reads, and if it indexes."""

    model: Model
    output: Any
    reads: tuple[bool, ...]
    plainly_indexes: bool


def as_real(array: Array) -> Array:
    """A complex array as its two parts, on a new last axis."""
    if array.dtype.kind != "c":
        return array
    return namespace(array).stack([array.real, array.imag], axis=-1)


def _apply_linen(module: Any, params: PyTree, x: PyTree) -> Array:
    return module.apply(params if "params" in params else {"params": params}, x)
