"""The default optimizer, and how to call one of the user's own."""

import re
import warnings
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import jax
import jax.numpy as jnp

from fisheral.arrays import Array, PyTree
from fisheral.errors import InputError, optional
from fisheral.messages import listing
from fisheral.sources.networks.network import Network

# Optax has no way to ask what an optimizer needs, and a line search objects to anything more.
_NEEDS = (), ("value", "grad", "value_fn"), ("value", "obj_fn"), ("grad_fn",)


@cache
def adam() -> Any:
    """The same object each time, so that nothing recompiles."""
    return optional("optax", "networks").adam(1.0, b2=0.99)


def extras(
    names: tuple[str, ...], loss: Callable[[PyTree], Array], value: Array, slopes: PyTree
) -> dict[str, Any]:
    """The named arguments of `update`, from a batch's loss with its value and gradient."""
    offered = {
        "value": value,
        "grad": slopes,
        "value_fn": loss,
        "obj_fn": loss,
        "grad_fn": lambda params, _: jax.grad(loss)(params),
    }
    return {name: offered[name] for name in names}


def check_optimizer(optimizer: Any, network: Network) -> None:
    """Refuse, by its name, an optimizer that cannot step this network."""
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise InputError(f"optimizer must be one such as optax.adam(1e-3); got {optimizer!r}.")
    needs(optimizer, network)


@lru_cache(64)
def needs(optimizer: Any, network: Network) -> tuple[str, ...]:
    """What the optimizer must be given besides the gradient, such as the loss."""
    if optimizer is adam():
        return ()
    params, failures = network.shapes.params, []
    for names in _NEEDS:
        try:
            with jax.enable_x64(False), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                jax.eval_shape(lambda params, names=names: _try(optimizer, names, params), params)
        except Exception as error:
            failures.append(error)
        else:
            return names
    raise InputError(
        f"The optimizer {_name(optimizer, params)} cannot be used: it must turn a batch's mean "
        "loss and gradient into a step for the network's own parameters. Choose another, or leave "
        f"optimizer out. {type(failures[0]).__name__}: {failures[0]}"
    ) from failures[0]


def _try(optimizer: Any, names: tuple[str, ...], params: PyTree) -> PyTree:
    def loss(params: PyTree) -> Array:
        return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(params))

    def step(_: Array, carry: PyTree) -> PyTree:
        params, moments = carry
        return optimizer.update(
            params, moments, params, **extras(names, loss, loss(params), params)
        )

    # As in training, the loop insists that steps have the form of the parameters.
    return jax.lax.fori_loop(0, 2, step, (params, optimizer.init(params)))


def _name(optimizer: Any, params: PyTree) -> str:
    """An optax optimizer has no name of its own, but the parts of its state have."""
    maker = getattr(optimizer.update, "__qualname__", type(optimizer).__name__).split(".")[0]
    try:
        state = str(jax.tree.structure(jax.eval_shape(optimizer.init, params)))
    except Exception:
        return maker
    parts = [name for name in dict.fromkeys(re.findall(r"(\w+)State", state)) if name != "Empty"]
    return f"{maker} ({listing(parts)})" if parts else maker
