"""Linen modules, NNX modules and plain functions behind one signature."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, PyTree
from fisheral.errors import InputError
from fisheral.models.parameters import Layout

_WHEN_TRAINING = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


class Weights(NamedTuple):
    """What the optimizer moves, and what training changes besides, such as batch statistics."""

    params: PyTree
    state: PyTree


class Code(NamedTuple):
    """`apply(weights, x, key)` gives the outputs and the new state. It trains if given a key."""

    apply: Callable[[Weights, PyTree, Array | None], tuple[Array, PyTree]]
    given: Weights | None
    draw: Callable[[Array, PyTree], Weights] | None = None

    def start(self, key: Array, x: PyTree) -> Weights:
        """The given weights, or else new ones."""
        found = self.given if self.draw is None else self.draw(key, x)
        assert found is not None
        return found._replace(params=jax.tree.map(_as_single, found.params))


def is_module(module: Any) -> bool:
    return _is_a(module, "flax.linen") or _is_a(module, "flax.nnx")


def adapt(module: Any, params: PyTree, example: PyTree, by_row: bool = False) -> Code:
    """The code for batches of rows like `example`. A module may be written for one or for many."""
    if not is_module(module):
        return _row_by_row(_function(module, params))
    code = (_linen if _is_a(module, "flax.linen") else _nnx)(module, params)
    failures = []
    batched = [] if by_row else [code, _through(code, _with_feature_axis)]
    for form in (*batched, _row_by_row(code)):
        try:
            weights = jax.eval_shape(form.start, jax.random.key(0), batch_of(example, 2))
            shapes = [
                jax.eval_shape(form.apply, weights, batch_of(example, size), None)[0].shape
                for size in (2, 3)
            ]
        except InputError:
            raise
        except Exception as error:
            failures.append(error)
            continue
        if shapes[0][:1] == (2,) and shapes[1] == (3, *shapes[0][1:]):
            return form
    raise failures[0]


def batch_of(example: PyTree, size: int) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((size, *leaf.shape), leaf.dtype), example)


def real(output: Array) -> Array:
    """Refuse complex outputs, whose imaginary part a cast would drop."""
    if jnp.iscomplexobj(output):
        raise InputError(
            "The network returns complex numbers. Return both parts as outputs, such as "
            "jnp.stack([z.real, z.imag], axis=-1), and split the labels in the same way."
        )
    return output


def _is_a(module: Any, library: str) -> bool:
    return library in sys.modules and isinstance(module, sys.modules[library].Module)


def _flags(names: Any, training: bool) -> dict[str, bool]:
    return {name: value == training for name, value in _WHEN_TRAINING.items() if name in names}


def _single(weights: Weights) -> Weights:
    """A copy on the host, with its parameters in float32."""
    params, state = jax.tree.map(np.array, weights)
    return Weights(jax.tree.map(_as_single, params), state)


def _as_single(leaf: Array) -> Array:
    """In half precision, a small step would be lost to rounding."""
    _check_real(leaf)
    return leaf.astype(np.float32)


def _check_real(params: PyTree) -> None:
    if any(np.iscomplexobj(leaf) for leaf in jax.tree.leaves(params)):
        raise InputError(
            "The network has complex parameters. Hold their real and imaginary parts as two arrays."
        )


def _in_form_of(old: PyTree, new: PyTree) -> PyTree:
    """The state after a step, without what the module has sown, which grows with every call."""
    found = dict(jax.tree.leaves_with_path(new))

    def kept(path: Any, leaf: Any) -> Array:
        later: Any = found.get(path, leaf)
        return jnp.asarray(later, leaf.dtype) if jnp.shape(later) == leaf.shape else leaf

    return jax.tree.map_with_path(kept, old)


def _linen(module: Any, given: PyTree) -> Code:
    arguments = inspect.signature(module.__call__).parameters

    def in_mode(training: bool) -> tuple[Any, dict[str, bool]]:
        fields = _flags(set(module.__dataclass_fields__) - set(arguments), training)
        return module.clone(**fields), _flags(arguments, training)

    def split(variables: PyTree) -> Weights:
        state = dict(variables if "params" in variables else {"params": variables})
        return Weights(state.pop("params"), state)

    def draw(key: Array, x: PyTree) -> Weights:
        own, flags = in_mode(False)
        with _layers_in_mode(False):
            return split(own.init(key, x, **flags))

    def apply(weights: Weights, x: PyTree, key: Array | None) -> tuple[Array, PyTree]:
        own, flags = in_mode(key is not None)
        variables = {"params": weights.params, **weights.state}
        with _layers_in_mode(key is not None):
            if key is None:
                return own.apply(variables, x, **flags), weights.state
            # Linen serves every stream that it lacks, such as "dropout", from "params".
            output, state = own.apply(
                variables, x, rngs={"params": key}, mutable=list(weights.state), **flags
            )
        return output, _in_form_of(weights.state, state)

    return Code(apply, None, draw) if given is None else Code(apply, _single(split(given)))


def _layers_in_mode(training: bool) -> Any:
    """Set the dropout and batch norm that no flag reaches, as inside a `Sequential`."""
    from flax import linen

    def call(method: Any, arguments: Any, options: Any, context: Any) -> Any:
        layer = context.module
        name = "deterministic" if isinstance(layer, linen.Dropout) else "use_running_average"
        if (
            isinstance(layer, linen.Dropout | linen.BatchNorm)
            and context.method_name == "__call__"
            and len(arguments) < 2
            and options.get(name) is None
            and not getattr(layer, name)
        ):
            given = getattr(layer, name)
            object.__setattr__(layer, name, not training)
            try:
                return method(*arguments, **options)
            finally:
                object.__setattr__(layer, name, given)
        return method(*arguments, **options)

    return linen.intercept_methods(call)


def _nnx(module: Any, given: PyTree) -> Code:
    from flax import nnx

    arguments, module = inspect.signature(module.__call__).parameters, nnx.clone(module)
    if given is not None:
        nnx.update(module, given)
    kinds: Any = nnx.Param, nnx.RngKey, nnx.RngCount, ...
    graph, *states = nnx.split(module, *kinds)
    params, keys, counts, state = states

    def apply(weights: Weights, x: PyTree, key: Array | None) -> tuple[Array, PyTree]:
        old, structure = jax.tree.flatten(keys)
        if key is not None:
            old = [jax.random.split(jax.random.fold_in(key, i), k.shape) for i, k in enumerate(old)]
        own = nnx.merge(
            graph,
            weights.params,
            jax.tree.unflatten(structure, old),
            counts,
            weights.state,
            copy=True,
        )
        own.eval() if key is None else own.train()
        output = own(x, **_flags(arguments, key is not None))
        return output, _in_form_of(weights.state, nnx.state(own, *kinds)[-1])

    return Code(apply, _single(Weights(params, state)))


def _function(f: Any, given: PyTree) -> Code:
    if not callable(f):
        raise InputError(
            f"The network must be a Flax module or a function f(params, x); got {type(f).__name__}."
        )
    if given is None:
        raise InputError(
            "A plain function cannot start itself. Pass its starting values as params."
        )
    _check_real(given)
    layout, values = Layout.of(given)
    return Code(
        lambda weights, x, key: (jnp.asarray(f(weights.params, x)), weights.state),
        _single(Weights(layout.tree(values), {})),
    )


def _row_by_row(code: Code) -> Code:
    def apply(weights: Weights, x: PyTree, key: Array | None) -> tuple[Array, PyTree]:
        keys = None if key is None else jax.random.split(key, len(jax.tree.leaves(x)[0]))
        return jax.vmap(lambda row, own: code.apply(weights, row, own)[0])(x, keys), weights.state

    return _through(code, lambda leaf: leaf[0])._replace(apply=apply)


def _through(code: Code, change: Callable[[Array], Array]) -> Code:
    """With each leaf of x changed first."""

    def draw(key: Array, x: PyTree) -> Weights:
        return code.start(key, jax.tree.map(change, x))

    return Code(
        lambda weights, x, key: code.apply(weights, jax.tree.map(change, x), key),
        code.given,
        draw if code.draw else None,
    )


def _with_feature_axis(leaf: Array) -> Array:
    """A column of numbers is one feature, and not one row of many."""
    return leaf[:, None] if leaf.ndim == 1 else leaf
