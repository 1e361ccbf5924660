"""A user's function f(params, x) as a function of the flat parameter vector, with its Jacobian."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp

from fisheral.arrays import namespace
from fisheral.compat import sequential_vmap
from fisheral.compat.flax_modules import is_linen, is_nnx
from fisheral.compat.jaxprs import used_inputs
from fisheral.compat.rewriting import rewritten
from fisheral.compat.traits import Traits
from fisheral.errors import InputError
from fisheral.models.derivatives import mended
from fisheral.models.parameters import Layout, SameArray
from fisheral.models.pinning import Pinned
from fisheral.models.programs import Program, Same
from fisheral.runtime.tuning import tuning
from fisheral.typing import Array, Float, ModelFn, PyTree


@dataclass(frozen=True)
class Model:
    """The function f for one example, together with the layout of its parameters.

    A complex output is split into its real and imaginary parts, on a last axis of length 2.

    Attributes:
        f: the function of a pytree of parameters and one example.
        layout: where each parameter lies in the flat vector.
        identity: what stands for f when models are compared. Equal models share compiled code.
        program: the fingerprint of f and its Jacobian, once they are traced.
        traits: what the traced program shows of f's derivatives.
        is_complex: whether f returns complex numbers.
        reads: for each leaf of x, whether the output or the Jacobian depends on it.
    """

    f: ModelFn = field(compare=False)
    layout: Layout
    identity: Hashable
    program: Program = field(default_factory=Program)
    traits: Traits = field(default_factory=Traits)
    is_complex: bool = False
    reads: tuple[bool, ...] = ()

    @classmethod
    def of(cls, f: ModelFn, layout: Layout) -> "Model":
        """Wrap a function, a Flax Linen module or a Flax NNX module."""
        if not callable(f):
            raise InputError(
                "The model must be a function f(params, x) or a Flax module; got "
                f"{type(f).__name__}."
            )
        if is_linen(f):
            return cls(partial(_apply_linen, f.apply), layout, Same(f))
        if is_nnx(f):
            from flax import nnx

            (for_evaluation := nnx.clone(f)).eval()  # no dropout
            graph, _, *other_state = nnx.split(for_evaluation, nnx.Param, ...)
            return cls(
                lambda params, x: nnx.merge(graph, params, *other_state, copy=True)(x),
                layout,
                Same(f),
            )
        return cls(f, layout, f if isinstance(f, Pinned) else Same(f))

    def __call__(self, values: Float[Array, " parameter"], x: PyTree) -> Float[jax.Array, "..."]:
        return as_real(jnp.asarray(self.f(self.layout.tree(values), x)))

    def linearize(
        self, values: Float[Array, " parameter"], x: PyTree
    ) -> tuple[Float[jax.Array, "..."], Float[jax.Array, "output free"]]:
        """Evaluate f and its Jacobian with respect to the free parameters, for one example.

        Args:
            values: all parameters, frozen ones included, as one vector.
            x: one example.

        Returns:
            The output in its own shape, and the Jacobian of the flattened output.
        """
        if self.program.convolves and tuning().rewrites_convolutions:
            # Under `vmap`, the gradients would become one grouped convolution, which is far slower.
            unbatched = rewritten(self._plain.linearize)
            return sequential_vmap(unbatched)(values, x)

        def output_at(free: Float[Array, " free"]) -> tuple[jax.Array, jax.Array]:
            output = as_real(jnp.asarray(self.f(self.layout.merge(values, free), x)))
            output = (
                output if jnp.issubdtype(output.dtype, jnp.floating) else output.astype(free.dtype)
            )
            return output.ravel(), output

        free = values[self.layout.free] if self.layout.frozen else values
        try:
            gradient, output = jax.jacrev(output_at, has_aux=True)(free)
        except ValueError:
            # Most ODE solvers need reverse mode, but a loop of unknown length needs forward mode.
            gradient, output = jax.jacfwd(output_at, has_aux=True)(free)
        if self.traits.singular:
            gradient = mended(
                lambda free: output_at(free)[0], jnp.asarray(free), output.ravel(), gradient
            )
        return output, gradient

    def with_traits(
        self, values: Float[Array, " parameter"] | jax.ShapeDtypeStruct, example: PyTree
    ) -> "Model":
        """Return the model with its `traits` and `reads`, which are what the pure core needs."""
        program = jax.make_jaxpr(self._plain.linearize)(values, example)
        return replace(self, traits=Traits.of(program), reads=tuple(used_inputs(program)[1:]))

    def trace(
        self, values: Float[Array, " parameter"], example: PyTree
    ) -> tuple["Model", jax.ShapeDtypeStruct]:
        """Trace f and its Jacobian on shapes alone, and record what the program does.

        The model's identity becomes a digest of the program. A lambda that is written anew
        therefore needs no new compilation, and a function whose global constant has changed is
        never served from a stale cache.

        Returns:
            The traced model, and the shape and dtype of one example's output.
        """
        output_kinds = set()

        def recording_kind(params: PyTree, x: PyTree) -> jax.Array:
            output = jnp.asarray(self.f(params, x))
            output_kinds.add(output.dtype.kind)
            return output

        plain = replace(self._plain, f=recording_kind)
        traced = jax.jit(lambda v, x: plain.linearize(v, x)).trace(values, example)
        reads = tuple(used_inputs(traced.jaxpr)[1:])
        program = Program.of(traced)
        model = replace(
            self,
            identity=(program, reads),
            program=program,
            traits=Traits.of(traced.jaxpr),
            is_complex="c" in output_kinds,
            reads=reads,
        )
        return model, traced.out_info[0]

    def as_given(self, outputs: Array) -> Array:
        """Undo `as_real` if f is complex, so that outputs have the type that f returns."""
        return outputs[..., 0] + 1j * outputs[..., 1] if self.is_complex else outputs

    @property
    def _plain(self) -> "Model":
        return replace(self, program=Program(), traits=Traits())


def as_real(array: SameArray) -> SameArray:
    """Stack a complex array's real and imaginary parts on a new last axis. Keep a real one."""
    if array.dtype.kind != "c":
        return array
    return namespace(array).stack([array.real, array.imag], axis=-1)


def _apply_linen(apply: ModelFn, params: PyTree, x: PyTree) -> jax.Array:
    return apply(params if "params" in params else {"params": params}, x)
