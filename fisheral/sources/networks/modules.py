"""Linen modules, NNX modules and plain functions behind one signature.

The contract for a network's form is that it takes one argument, x, in one of three conventions.

| convention | what the network is given                                                          |
| batch      | a batch of examples, for which it returns one row of outputs each                  |
| features   | the same, with each plain column of numbers as a matrix (example, 1)               |
| example    | one example at a time                                                              |

A plain function is always given one example. A module gets the first convention in which it runs
and treats the examples independently.
"""

import inspect
from collections.abc import Callable, Container, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.compat.flax_modules import is_linen, is_nnx, linen_layers_in_mode
from fisheral.errors import InputError
from fisheral.models.parameters import Layout
from fisheral.typing import ModelFn, PyTree

if TYPE_CHECKING:
    from flax import linen, nnx

Tree = TypeVar("Tree")
Convention = Literal["batch", "features", "example"]

_FLAGS_IN_TRAINING = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
"""The arguments and fields that tell a module its mode, with their values during training."""


class Weights(NamedTuple):
    """All the arrays of a network.

    Attributes:
        params: those that the optimizer changes.
        state: those that the network itself changes in training, such as batch statistics.
    """

    params: PyTree
    state: PyTree


class Code(NamedTuple):
    """A user's network as pure functions.

    Attributes:
        call: maps the weights, x and a random key to the outputs and the new state. The network is
            in training mode if it is given a key, and in evaluation mode if that is `None`.
        start: the weights that the user gave, or a function of a key and x that draws new ones.
        convention: the form in which those two functions take x.
    """

    call: Callable[[Weights, PyTree, jax.Array | None], tuple[jax.Array, PyTree]]
    start: Weights | Callable[[jax.Array, PyTree], Weights]
    convention: Convention = "batch"

    @property
    def draws_weights(self) -> bool:
        """Whether the starting weights are random, as for a Linen module without `params`."""
        return callable(self.start)

    def initialize(self, key: jax.Array, x: PyTree) -> Weights:
        """Return the given weights, or else draw new ones for a batch like x."""
        if isinstance(self.start, Weights):
            return self.start
        x = jax.tree.map(lambda leaf: leaf[0], x) if self.convention == "example" else x
        return _in_float32(self.start(key, self._with_feature_axes(x)))

    def apply(self, weights: Weights, x: PyTree, key: jax.Array | None) -> tuple[jax.Array, PyTree]:
        """Run `call` on a batch, whatever the convention. Single examples change no state."""
        if self.convention != "example":
            return self.call(weights, self._with_feature_axes(x), key)
        keys = None if key is None else jax.random.split(key, len(jax.tree.leaves(x)[0]))
        return jax.vmap(lambda row, key: self.call(weights, row, key)[0])(x, keys), weights.state

    def _with_feature_axes(self, x: PyTree) -> PyTree:
        wanted = self.convention == "features"
        return jax.tree.map(lambda leaf: leaf[:, None] if wanted and leaf.ndim == 1 else leaf, x)


def is_module(module: object) -> bool:
    """Whether this is a Flax module of either kind."""
    return is_linen(module) or is_nnx(module)


def adapt(module: ModelFn, params: PyTree, example: PyTree, by_example: bool = False) -> Code:
    """Wrap a network, in the first convention that gives one row of outputs for each example.

    Args:
        module: a Linen module, an NNX module or a function `f(params, x)` of one example.
        params: its parameters, if the user gave any.
        example: the shapes and types of one example.
        by_example: whether to skip the conventions for batches.

    Raises:
        Exception: the module's own error in the first convention, if it runs in none.
    """
    if is_linen(module):
        code = _linen(module, params)
    elif is_nnx(module):
        code = _nnx(module, params)
    else:
        return _function(module, params)
    conventions: list[Convention] = ["example"] if by_example else ["batch", "features", "example"]
    failures = []
    for convention in conventions:
        code = code._replace(convention=convention)
        try:
            weights = jax.eval_shape(code.initialize, jax.random.key(0), batch_of(example, 2))
            for_two, for_three = (
                jax.eval_shape(code.apply, weights, batch_of(example, size), None)[0].shape
                for size in (2, 3)
            )
            if for_two[:1] == (2,) and for_three == (3, *for_two[1:]):
                return code
        except InputError:
            raise
        except Exception as error:
            failures.append(error)
    raise failures[0]


def batch_of(example: PyTree, size: int) -> PyTree:
    """Return the shapes and types of a batch of `size` such examples."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((size, *leaf.shape), leaf.dtype), example)


def unflatten_like(template: Tree, leaves: Sequence[object]) -> Tree:
    """Arrange leaves as a pytree with the structure of `template`."""
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def _mode_flags(names: Container[str], training: bool) -> dict[str, PyTree]:
    """The values that set the mode, for those flags that are among `names`."""
    return {name: value == training for name, value in _FLAGS_IN_TRAINING.items() if name in names}


def _in_float32(weights: Weights) -> Weights:
    """Cast the parameters to float32. In half precision, a small step would be lost to rounding."""
    if any(map(np.iscomplexobj, jax.tree.leaves(weights.params))):
        raise InputError(
            "The network has complex parameters. Hold their real and imaginary parts as two arrays."
        )
    return Weights(jax.tree.map(lambda a: a.astype(np.float32), weights.params), weights.state)


def _copied(weights: Weights) -> Weights:
    """Copy the user's weights to the host, so that later changes to them have no effect."""
    return _in_float32(jax.tree.map(np.array, weights))


def _without_sown_values(old: PyTree, new: PyTree) -> PyTree:
    """Return the `new` state in the form of the `old`. What a module sows grows with every call."""
    by_path = dict(jax.tree.leaves_with_path(new))

    def updated(path: tuple[object, ...], leaf: jax.Array) -> jax.Array:
        later = by_path.get(path, leaf)
        return jnp.asarray(later, leaf.dtype) if jnp.shape(later) == leaf.shape else leaf

    return jax.tree.map_with_path(updated, old)


def _linen(module: "linen.Module", params: PyTree) -> Code:
    arguments = inspect.signature(module.__call__).parameters
    settings = {field.name for field in fields(module)} - set(arguments)

    def run(method: str, training: bool, *inputs: PyTree, **options: PyTree) -> PyTree:
        """Call `init` or `apply`, with the fields, the arguments and the layers in one mode."""
        network = module.clone(**_mode_flags(settings, training))
        with linen_layers_in_mode(training):
            return getattr(network, method)(*inputs, **options, **_mode_flags(arguments, training))

    def split(variables: PyTree) -> Weights:
        state = dict(variables if "params" in variables else {"params": variables})
        return Weights(state.pop("params"), state)

    def draw(key: jax.Array, x: PyTree) -> Weights:
        return split(run("init", False, key, x))

    def call(weights: Weights, x: PyTree, key: jax.Array | None) -> tuple[jax.Array, PyTree]:
        variables = {"params": weights.params, **weights.state}
        if key is None:
            return run("apply", False, variables, x), weights.state
        # Linen serves every random stream that it lacks, such as "dropout", from "params".
        output, state = run(
            "apply", True, variables, x, rngs={"params": key}, mutable=list(weights.state)
        )
        return output, _without_sown_values(weights.state, state)

    return Code(call, draw if params is None else _copied(split(params)))


def _nnx(module: "nnx.Module", given: PyTree) -> Code:
    from flax import nnx

    arguments = inspect.signature(module.__call__).parameters
    module = nnx.clone(module)
    if given is not None:
        nnx.update(module, given)
    kinds = nnx.Param, nnx.RngKey, nnx.RngCount, ...
    graph, *states = nnx.split(module, *kinds)
    params, keys, counts, state = states

    def call(weights: Weights, x: PyTree, key: jax.Array | None) -> tuple[jax.Array, PyTree]:
        streams = [
            stream if key is None else jax.random.split(jax.random.fold_in(key, i), stream.shape)
            for i, stream in enumerate(jax.tree.leaves(keys))
        ]
        network = nnx.merge(
            graph, weights.params, unflatten_like(keys, streams), counts, weights.state, copy=True
        )
        network.eval() if key is None else network.train()
        output = network(x, **_mode_flags(arguments, key is not None))
        return output, _without_sown_values(weights.state, nnx.state(network, *kinds)[-1])

    return Code(call, _copied(Weights(params, state)))


def _function(f: ModelFn, params: PyTree) -> Code:
    if not callable(f):
        raise InputError(
            f"The network must be a Flax module or a function f(params, x); got {type(f).__name__}."
        )
    if params is None:
        raise InputError(
            "A plain function cannot start itself. Pass its starting values as params."
        )
    layout, values = Layout.of(params)
    return Code(
        lambda weights, x, key: (jnp.asarray(f(weights.params, x)), weights.state),
        _copied(Weights(layout.tree(values), {})),
        "example",
    )
