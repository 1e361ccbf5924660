"""A network's code joined to the form of its input, and the units that it works in."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, PyTree, pad
from fisheral.compat import dce_jaxpr
from fisheral.errors import InputError
from fisheral.models.codes import check_range
from fisheral.models.inputs import Inputs, Leaves
from fisheral.models.model import Model
from fisheral.models.parameters import Layout
from fisheral.models.programs import Program
from fisheral.models.rewriting import at_speed, rewritten
from fisheral.pools.pool import slices
from fisheral.runtime.tuning import tuning
from fisheral.sources.networks.modules import Code, Weights, adapt, is_module, real
from fisheral.sources.networks.recording import recorded
from fisheral.tables.columns import Columns

Result = TypeVar("Result")

_CHANGED = (
    "The network is no longer the one that was trained: a variable or an array that it reads has "
    "changed. Restore that, or start again from all the labels."
)


class Scaling(NamedTuple):
    """The network sees (x − centre) / spread, and its output counts `unit`s from `offset`."""

    centres: Leaves
    spreads: Leaves
    offset: Array
    unit: Array

    def inputs(self, leaves: Leaves, form: Inputs) -> Leaves:
        """On the host this subtracts in float64, so that an offset costs no digits."""
        return tuple(
            ((leaf - centre) / spread if own.dtype == "float32" else leaf).astype(own.dtype)
            for leaf, centre, spread, own in zip(
                leaves, self.centres, self.spreads, form.used, strict=True
            )
        )


@dataclass(frozen=True)
class Network:
    """Networks of equal `identity`, a digest of their programs, share compiled code.

    Attributes:
        code: the user's own, which training runs.
        one_row: the outputs for one scaled row, as the code gave them when it was passed in. Every
            prediction comes from this, so a variable that the code reads may change afterwards.
        footprint: how many numbers a forward pass makes of one example.
        answers: some outputs of code that calls back into Python, which `one_row` cannot keep.
    """

    inputs: Inputs
    identity: Program
    names: str  # of the weights, which the programs do not hold
    code: Code = field(compare=False)
    one_row: Callable[[Weights, Leaves], Array] = field(compare=False)
    shapes: Weights = field(compare=False)
    output_shape: tuple[int, ...] = field(compare=False)
    footprint: int = field(compare=False)
    convolves: bool = field(compare=False)
    answers: np.ndarray | None = field(default=None, compare=False)

    @classmethod
    def of(cls, module: Any, params: PyTree, inputs: Inputs) -> "Network":
        network = cls._traced(module, params, inputs, False)
        mixes = is_module(module) and network._mixes_rows()
        network = cls._traced(module, params, inputs, True) if mixes else network
        return (
            replace(network, answers=network._answers()) if network.identity.callbacks else network
        )

    @classmethod
    def _traced(cls, module: Any, params: PyTree, inputs: Inputs, by_row: bool) -> "Network":
        key, leaves = jax.random.key(0), inputs.shapes(2)

        def trained(params: PyTree, state: PyTree, x: Leaves, key: Array) -> tuple[Array, PyTree]:
            output, state = code.apply(Weights(params, state), inputs.tree(x), key)
            return jnp.square(output.astype(jnp.float32)).sum(), state

        try:
            example = jax.eval_shape(lambda x: jax.tree.map(lambda a: a[0], inputs.tree(x)), leaves)
            code = adapt(module, params, example, by_row)
            start = jax.jit(lambda x, key: code.start(key, inputs.tree(x))).trace(leaves, key)
            shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), start.out_info)
            run = jax.jit(rewritten(lambda w, x: code.apply(w, inputs.tree(x), None)))
            testing = run.trace(shapes, leaves)
            real(testing.out_info[0])
            one_row = _recorded(code, inputs, shapes)
            training = jax.jit(jax.grad(trained, has_aux=True)).trace(*shapes, leaves, key)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The network failed on rows of x. {type(error).__name__}: {error}"
            ) from error
        programs = [testing, training] + [start] * (code.draw is not None)
        steps = testing.jaxpr.eqns
        made = [v.aval.shape for step in steps for v in step.outvars if hasattr(v.aval, "shape")]
        return cls(
            inputs,
            Program.of(*programs),
            str(shapes),
            code,
            one_row,
            shapes,
            testing.out_info[0].shape[1:],
            max(1, sum(math.prod(shape[1:]) for shape in made if shape[:1] == (2,))),
            any(step.primitive is jax.lax.conv_general_dilated_p for step in steps),
        )

    @lru_cache(64)  # noqa: B019
    def _mixes_rows(self) -> bool:
        """Whether one row's output depends on the next, as if a batch were a single example."""
        rng = np.random.default_rng(0)
        weights = self._iterated_local_search(rng)
        low, high = (
            [rng.uniform(*span, a.shape[1:]).astype(a.dtype) for a in self.inputs.shapes(1)]
            for span in ((0.2, 0.9), (2.0, 9.0))
        )

        def output(first: list[Array], second: list[Array]) -> np.ndarray:
            x = tuple(map(np.stack, zip(first, second, strict=True)))
            return self.outputs_of(weights, x)[0]

        return not all(
            np.allclose(output(row, low), output(row, high), 1e-5, 0, equal_nan=True)
            for row in (low, high)
        )

    @cached_property
    def size(self) -> int:
        """How many parameters it has."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.shapes.params))

    @property
    def outputs(self) -> int:
        return math.prod(self.output_shape)

    @property
    def result_shape(self) -> tuple[int, ...]:
        """The shape of a prediction. A lone output is a number."""
        return () if self.outputs == 1 else self.output_shape

    @property
    def needs_rewriting(self) -> bool:
        """If so, it must also stay out of `vmap`, which would group its convolutions."""
        return self.convolves and tuning().rewrites_convolutions

    def at_speed(self, function: Callable[..., Result]) -> Callable[..., Result]:
        return at_speed(function) if self.convolves else function

    @cached_property
    def is_linear(self) -> bool:
        """Whether its gradient does not depend on its parameters."""
        gradient = jax.grad(lambda p, s, x: self.apply(Weights(p, s), x)[0].sum())
        program = jax.make_jaxpr(gradient)(*self.shapes, self.inputs.shapes(2)).jaxpr
        used = dce_jaxpr(program, [True] * len(program.outvars))[1]
        return not any(used[: len(jax.tree.leaves(self.shapes.params))])

    def start(self, seed: int) -> Weights:
        """The given weights, or else new ones."""
        with jax.enable_x64(False):
            return jax.device_get(
                _drawn(self, jax.random.key(seed)) if self.code.given is None else self.code.given
            )

    def apply(self, weights: Weights, x: Leaves, key: Array = None) -> tuple[Array, PyTree]:
        """(example, output) and the new state, for scaled inputs. With a key it is in training."""
        output, state = self.code.apply(weights, self.inputs.tree(x), key)
        return output.reshape(len(output), -1).astype(jnp.float32), state

    def predict(self, weights: Weights, x: Leaves) -> Array:
        """(example, output) for scaled inputs, by `one_row`."""
        return jax.vmap(self.one_row, (None, 0))(weights, x)

    def outputs_of(self, weights: Weights, x: Leaves) -> np.ndarray:
        with jax.enable_x64(False):
            return np.asarray(_applied(self, weights, x)[0])

    def check_unchanged(self) -> None:
        """Refuse to train with code that no longer computes what `one_row` does."""
        if self.answers is not None:  # its program is new at every trace, and `read` checks it
            return
        now = _recorded(self.code, self.inputs, self.shapes)
        x = self.inputs.shapes(2)
        with jax.enable_x64(False):
            before, after = (
                Program.of(jax.jit(jax.vmap(f, (None, 0))).trace(self.shapes, x)).digest
                for f in (self.one_row, now)
            )
        if before != after:
            raise InputError(_CHANGED)

    def read(self, x: Any, name: str) -> Leaves:
        """The checked columns of a table."""
        if self.answers is not None and not np.allclose(
            self.answers, self._answers(), 1e-5, 0, True
        ):
            raise InputError(_CHANGED)
        leaves, used = self.inputs.read(x, name), self.inputs.used
        table = Columns(
            name,
            jax.tree.structure(leaves),
            tuple(own.key for own in used),
            leaves,
            tuple(np.dtype(own.dtype) for own in used),
        )
        layout, nothing = Layout.of(0.0)
        for i, own in enumerate(used):
            if own.dtype == "int32" and own.key not in dict(self.inputs.levels):
                check_range(
                    Model(self._blank, layout, self), nothing.astype(np.float32), table, i, None
                )
        return leaves

    def chunks(self, x: Leaves, scaling: Scaling, size: int) -> Iterator[tuple[slice, Leaves]]:
        """Where each chunk lies, and its scaled rows padded to `size`."""
        for which in slices(range(len(x[0])), size):
            part = scaling.inputs(tuple(leaf[which] for leaf in x), self.inputs)
            yield which, tuple(pad(leaf, size) for leaf in part)

    def chunk_size(self, extra: int = 0) -> int:
        """Rows to a chunk, if each also makes `extra` numbers."""
        most, numbers = tuning().network_chunk_rows, tuning().network_chunk_numbers
        return min(most, 2 ** int(np.log2(max(1, numbers // (self.footprint + extra)))))

    def _answers(self) -> np.ndarray:
        rng = np.random.default_rng(0)
        x = tuple(rng.uniform(0.2, 0.9, a.shape).astype(a.dtype) for a in self.inputs.shapes(2))
        return self.outputs_of(self._iterated_local_search(rng), x)

    def _iterated_local_search(self, rng: np.random.Generator) -> Weights:
        """Starting weights with some noise, so that no zero among them hides anything."""
        params, state = self.start(0)
        params = jax.tree.map(lambda a: (a + rng.normal(0, 0.03, a.shape)).astype(a.dtype), params)
        return Weights(params, state)

    def _blank(self, _: Any, example: Leaves) -> Array:
        weights = jax.tree.map(jnp.zeros_like, self.shapes)
        return self.one_row(weights, example)


def _recorded(code: Code, inputs: Inputs, shapes: Weights) -> Callable[[Weights, Leaves], Array]:
    def one_row(weights: Weights, row: Leaves) -> Array:
        output = code.apply(weights, inputs.tree(tuple(leaf[None] for leaf in row)), None)[0]
        return output.ravel().astype(jnp.float32)

    row = tuple(jax.ShapeDtypeStruct(own.shape, own.dtype) for own in inputs.used)
    return recorded(one_row, shapes, row)


@jax.jit(static_argnums=0)
def _drawn(network: Network, key: Array) -> Weights:
    zeros = tuple(map(jnp.zeros_like, network.inputs.shapes(2)))
    return network.code.start(key, network.inputs.tree(zeros))


_applied = jax.jit(Network.apply, static_argnums=0)
