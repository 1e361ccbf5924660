"""A network's code joined to the form of its input, and the units that it works in."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import pad, precision
from fisheral.compat.jaxprs import numbers_per_example, snapshot, used_inputs
from fisheral.compat.rewriting import rewritten
from fisheral.errors import InputError
from fisheral.models.codes import check_range
from fisheral.models.inputs import Inputs, Leaves
from fisheral.models.model import Model
from fisheral.models.parameters import Layout
from fisheral.models.programs import Program
from fisheral.models.witness import require_same
from fisheral.pools.pool import slices
from fisheral.runtime.devices import thread_map
from fisheral.runtime.tuning import tuning
from fisheral.sources.networks.modules import Code, Weights, adapt, is_module
from fisheral.typing import Float, ModelFn, PyTree, Shaped, TableLike

Result = TypeVar("Result")
PerOutput = Float[np.ndarray, " output"]
Predictions = Float[np.ndarray, "example output"]
HostLeaves = tuple[Shaped[np.ndarray, "example ..."], ...]
"""The columns that a network reads, as NumPy arrays in the user's units."""

_OneRow = Callable[[Weights, Leaves], Float[jax.Array, " output"]]

_SMALL, _LARGE = (0.2, 0.9), (2.0, 9.0)
"""Two ranges from which test inputs are drawn."""


class Scaling(NamedTuple):
    """The network is given (x − centre) / spread, and its output o stands for offset + unit · o.

    `centres` and `spreads` have an array for each leaf of x, along that leaf's last axis.
    """

    centres: tuple[Float[np.ndarray, "*feature"], ...]
    spreads: tuple[Float[np.ndarray, "*feature"], ...]
    offset: PerOutput
    unit: PerOutput

    @classmethod
    def identity(cls, network: "Network") -> "Scaling":
        """Return the scaling that changes nothing."""
        shapes = [leaf.shape[-1:] for leaf in network.inputs.used]
        centres, spreads = tuple(map(np.zeros, shapes)), tuple(map(np.ones, shapes))
        return cls(centres, spreads, np.zeros(network.outputs), np.ones(network.outputs))

    def inputs(self, x: Leaves, inputs: Inputs) -> Leaves:
        """Scale the columns that hold floats, and cast all columns to the network's types.

        On the host the subtraction is in float64, so that a large offset costs no digits.
        """
        return tuple(
            ((leaf - centre) / spread if form.dtype == "float32" else leaf).astype(form.dtype)
            for leaf, centre, spread, form in zip(
                x, self.centres, self.spreads, inputs.used, strict=True
            )
        )


@dataclass(frozen=True)
class Network:
    """A traced network, without its weights. Equal networks share compiled code.

    Attributes:
        inputs: the form of the tables that it reads.
        identity: a fingerprint of its programs for prediction, training and initialization.
        names: the names of its weights, which those programs do not hold.
        code: the user's own code, which training runs.
        one_row: the outputs for one scaled example, as the code gave them when it was passed in.
            Every prediction comes from this, so a variable that the code reads may change later.
        shapes: the shapes and types of its weights.
        output_shape: the shape of one example's output.
        footprint: how many intermediate numbers a forward pass makes for one example.
        witness: for code that calls back into Python, which `one_row` cannot preserve, its outputs
            at some fixed inputs. They reveal a later change.
    """

    inputs: Inputs
    identity: Program
    names: str
    code: Code = field(compare=False)
    one_row: _OneRow = field(compare=False)
    shapes: Weights = field(compare=False)
    output_shape: tuple[int, ...] = field(compare=False)
    footprint: int = field(compare=False)
    witness: Predictions | None = field(default=None, compare=False)

    @classmethod
    def of(cls, module: ModelFn, params: PyTree, inputs: Inputs) -> "Network":
        """Trace a network for tables of the form `inputs`, and run it on a few made-up examples.

        Raises:
            InputError: if it fails on such a table, or if it is complex.
        """
        network = _trace(module, params, inputs, by_example=False)
        if is_module(module) and network._mixes_examples():
            network = _trace(module, params, inputs, by_example=True)
        if network.identity.callbacks:
            return replace(network, witness=network._test_outputs(_SMALL, _SMALL))
        return network

    @cached_property
    def size(self) -> int:
        """The number of parameters."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.shapes.params))

    @property
    def outputs(self) -> int:
        """The number of outputs for one example."""
        return math.prod(self.output_shape)

    @property
    def result_shape(self) -> tuple[int, ...]:
        """The shape of one prediction, in which a single output is a scalar."""
        return () if self.outputs == 1 else self.output_shape

    @property
    def needs_rewriting(self) -> bool:
        """Whether it has convolutions, on a device that runs them fast only when `rewritten`.

        It must then also stay out of `vmap`, which would make them slow grouped convolutions.
        """
        return self.identity.convolves and tuning().rewrites_convolutions

    def with_fast_convolutions(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """Rewrite a function that runs this network, if that makes it faster."""
        return rewritten(function) if self.needs_rewriting else function

    @cached_property
    def is_linear(self) -> bool:
        """Whether it is linear in its parameters, so that its gradient does not depend on them."""
        gradient = jax.grad(lambda params, state, x: self.apply(Weights(params, state), x)[0].sum())
        used = used_inputs(jax.make_jaxpr(gradient)(*self.shapes, self.inputs.shapes(2)))
        return not any(used[: len(jax.tree.leaves(self.shapes.params))])

    def start(self, seed: int) -> Weights:
        """Return the weights that the user gave, or else draw new ones."""
        if isinstance(self.code.start, Weights):
            return self.code.start
        with jax.enable_x64(False):
            return jax.device_get(_initialize(self, jax.random.key(seed)))

    def apply(
        self, weights: Weights, x: Leaves, key: jax.Array | None = None
    ) -> tuple[Float[jax.Array, "example output"], PyTree]:
        """Run the user's code on scaled inputs, and return the outputs and the new state.

        With a random `key`, the network is in training mode.
        """
        output, state = self.code.apply(weights, self.inputs.tree(x), key)
        return output.reshape(len(output), -1).astype(jnp.float32), state

    def predict(self, weights: Weights, x: Leaves) -> Float[jax.Array, "example output"]:
        """Compute the outputs for scaled inputs, by the code as it was when it was passed in."""
        return jax.vmap(self.one_row, (None, 0))(weights, x)

    def run(self, weights: Weights, x: Leaves) -> Predictions:
        """Compile `apply`, and return its outputs on the host."""
        with jax.enable_x64(False):
            return np.asarray(_apply(self, weights, x)[0])

    def check_unchanged(self) -> None:
        """Refuse to train with code that no longer computes what `one_row` does."""
        if self.witness is not None:  # Its program is new at every trace, and `read` checks it.
            return
        x = self.inputs.shapes(2)
        with jax.enable_x64(False):
            before, now = (
                Program.of(jax.jit(jax.vmap(one_row, (None, 0))).trace(self.shapes, x)).digest
                for one_row in (self.one_row, _one_row(self.code, self.inputs, self.shapes))
            )
        if before != now:
            raise InputError(
                "The network is no longer the one that was trained: a variable or an array that it "
                "reads has changed. Restore that, or start again from all the labels."
            )

    def read(self, x: TableLike, name: str) -> HostLeaves:
        """Check the user's table called `name`, and return the columns that the network reads.

        Raises:
            InputError: if the table differs in form from the labelled rows, if an integer code is
                out of an embedding's range, or if a Python callback of the network has changed.
        """
        if self.witness is not None:
            require_same(self.witness, self._test_outputs(_SMALL, _SMALL), "The network")
        table = self.inputs.columns(x, name)
        for i, leaf in enumerate(self.inputs.used):
            if leaf.dtype == "int32" and leaf.key not in dict(self.inputs.levels):
                model = Model(self._at_zero_weights, Layout.of(0.0)[0], self)
                check_range(model, np.zeros(1, np.float32), table, i, None)
        return table.leaves

    def over_chunks(
        self, compute: Callable[[Leaves], Result], x: HostLeaves, scaling: Scaling, size: int
    ) -> Iterator[tuple[slice, Result]]:
        """Run `compute` in threads on the scaled rows of x, in chunks that are padded to `size`.

        Yields:
            The place of each chunk and its result on the host, without the padding. Every array
            of a result must have the example as its first axis.
        """
        places = list(slices(range(len(x[0])), size))
        chunks = (
            scaling.inputs(tuple(pad(leaf[place], size) for leaf in x), self.inputs)
            for place in places
        )
        for place, padded in zip(places, thread_map(compute, chunks), strict=True):
            yield place, jax.tree.map(itemgetter(slice(place.stop - place.start)), padded)

    def chunk_size(self, extra: int = 0) -> int:
        """Choose the number of rows in a chunk, if each needs `extra` numbers more than its own."""
        fitting = max(1, tuning().network_chunk_numbers // (self.footprint + extra))
        return min(tuning().network_chunk_rows, 2 ** int(np.log2(fitting)))

    @lru_cache(64)  # noqa: B019
    def _mixes_examples(self) -> bool:
        """Whether the first example's output depends on the second's input.

        That happens when a module is written for one example and a batch has a shape that fits.
        """
        beside_small, beside_large = (
            [self._test_outputs(first, second)[0] for first in (_SMALL, _LARGE)]
            for second in (_SMALL, _LARGE)
        )
        return not np.allclose(beside_small, beside_large, rtol=1e-5, atol=0, equal_nan=True)

    def _test_outputs(self, *ranges: tuple[float, float]) -> Predictions:
        """Run the code on made-up examples, each with inputs drawn from one of the `ranges`.

        The weights are the starting ones plus some noise, so that no zero among them hides an
        effect. The random numbers are the same at every call.
        """
        rng = np.random.default_rng(0)
        params, state = self.start(0)
        params = jax.tree.map(lambda a: (a + rng.normal(0, 0.03, a.shape)).astype(a.dtype), params)
        x = tuple(
            np.stack([rng.uniform(*ends, leaf.shape) for ends in ranges]).astype(leaf.dtype)
            for leaf in self.inputs.used
        )
        return self.run(Weights(params, state), x)

    def _at_zero_weights(self, _: object, example: Leaves) -> Float[jax.Array, " output"]:
        return self.one_row(jax.tree.map(jnp.zeros_like, self.shapes), example)


def _trace(module: ModelFn, params: PyTree, inputs: Inputs, by_example: bool) -> Network:
    """Trace the network's initialization, prediction and gradient on a batch of two examples."""
    key, leaves = jax.random.key(0), inputs.shapes(2)

    def trained(
        params: PyTree, state: PyTree, x: Leaves, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        output, state = code.apply(Weights(params, state), inputs.tree(x), key)
        return jnp.square(output.astype(jnp.float32)).sum(), state

    try:
        example = jax.eval_shape(lambda x: jax.tree.map(lambda a: a[0], inputs.tree(x)), leaves)
        code = adapt(module, params, example, by_example)
        start = jax.jit(lambda x, key: code.initialize(key, inputs.tree(x))).trace(leaves, key)
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), start.out_info)
        forward = jax.jit(rewritten(lambda w, x: code.apply(w, inputs.tree(x), None)))
        prediction = forward.trace(shapes, leaves)
        output = prediction.out_info[0]
        if jnp.iscomplexobj(output):
            raise InputError(
                "The network returns complex numbers. Return both parts as outputs, such as "
                "jnp.stack([z.real, z.imag], axis=-1), and split the labels in the same way."
            )
        one_row = _one_row(code, inputs, shapes)
        training = jax.jit(jax.grad(trained, has_aux=True)).trace(*shapes, leaves, key)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The network failed on rows of x. {type(error).__name__}: {error}"
        ) from error
    identity = Program.of(prediction, training, *([start] if code.draws_weights else []))
    footprint = max(1, numbers_per_example(prediction.jaxpr, 2))
    return Network(
        inputs, identity, str(shapes), code, one_row, shapes, output.shape[1:], footprint
    )


def _one_row(code: Code, inputs: Inputs, shapes: Weights) -> _OneRow:
    """Take a snapshot of the network's outputs as a function of its weights and one example."""

    def one_row(weights: Weights, row: Leaves) -> Float[jax.Array, " output"]:
        output = code.apply(weights, inputs.tree(tuple(leaf[None] for leaf in row)), None)[0]
        return output.ravel().astype(jnp.float32)

    row = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in inputs.used)
    # Contrasts are small differences, which a GPU's default precision of TF32 would swamp.
    with precision(np.float32), jax.set_mesh(None):
        return snapshot(one_row, shapes, row)


@jax.jit(static_argnums=0)
def _initialize(network: Network, key: jax.Array) -> Weights:
    zeros = tuple(jnp.zeros(leaf.shape, leaf.dtype) for leaf in network.inputs.shapes(2))
    return network.code.initialize(key, network.inputs.tree(zeros))


_apply = jax.jit(Network.apply, static_argnums=0)
