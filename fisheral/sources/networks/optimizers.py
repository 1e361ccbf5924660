"""The default optimizer, and how to call one of the user's own."""

import re
import warnings
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp

from fisheral.errors import InputError, optional
from fisheral.sources.networks.network import Network
from fisheral.typing import PyTree

Loss = Callable[[jax.Array, jax.Array], jax.Array]
"""A user's `loss(output, y)` for one example."""

_EXTRA_ARGUMENTS = (), ("value", "grad", "value_fn"), ("value", "obj_fn"), ("grad_fn",)
"""The sets of keyword arguments that optax's optimizers may need, which are tried in turn.

Optax has no way to ask what an optimizer needs, and a line search objects to anything more.
"""


@runtime_checkable
class Optimizer(Hashable, Protocol):
    """An optax optimizer, such as `optax.adam(1e-3)`. Optax itself publishes no types."""

    def init(self, params: PyTree, /) -> PyTree:
        """Return the optimizer's state before the first step."""

    def update(
        self, gradient: PyTree, state: PyTree, params: PyTree, /, **extra: object
    ) -> tuple[PyTree, PyTree]:
        """Return the change to make to the parameters, and the new state."""


@cache
def adam() -> Optimizer:
    """Adam with a learning rate of 1. It is the same object each time, so nothing recompiles."""
    return optional("optax", "networks").adam(1.0, b2=0.99)


def extra_arguments(
    names: tuple[str, ...], loss: Callable[[PyTree], jax.Array], value: jax.Array, gradient: PyTree
) -> dict[str, object]:
    """Build the named arguments of `update` from a batch's `loss`, its value and its gradient."""
    offered = {
        "value": value,
        "grad": gradient,
        "value_fn": loss,
        "obj_fn": loss,
        "grad_fn": lambda params, _: jax.grad(loss)(params),
    }
    return {name: offered[name] for name in names}


@lru_cache(64)
def needed_arguments(optimizer: Optimizer, network: Network) -> tuple[str, ...]:
    """Return the names of what the optimizer must be given besides the gradient, such as the loss.

    Raises:
        InputError: if it cannot take a step with any of the `_EXTRA_ARGUMENTS`.
    """
    params, failures = network.shapes.params, []
    for names in _EXTRA_ARGUMENTS:
        try:
            with jax.enable_x64(False), warnings.catch_warnings(action="ignore"):
                jax.eval_shape(partial(_trial_steps, optimizer, names), params)
            return names
        except Exception as error:
            failures.append(error)
    raise InputError(
        f"The optimizer {_name(optimizer, params)} cannot be used: it must turn a batch's mean "
        "loss and gradient into a step for the network's own parameters. Choose another, or leave "
        f"optimizer out. {type(failures[0]).__name__}: {failures[0]}"
    ) from failures[0]


def _trial_steps(optimizer: Optimizer, names: tuple[str, ...], params: PyTree) -> PyTree:
    """Call the optimizer in a loop, which as in training requires steps shaped like `params`."""

    def loss(params: PyTree) -> jax.Array:
        return jnp.asarray(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(params)))

    def step(_: jax.Array, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        params, state = carry
        extra = extra_arguments(names, loss, loss(params), params)
        return optimizer.update(params, state, params, **extra)

    return jax.lax.fori_loop(0, 2, step, (params, optimizer.init(params)))


def _name(optimizer: Optimizer, params: PyTree) -> str:
    """Name an optimizer for a message, by the function that made it and the parts of its state."""
    names = [getattr(optimizer.update, "__qualname__", type(optimizer).__name__).split(".")[0]]
    with suppress(Exception):  # It may fail even to make its state.
        state = str(jax.tree.structure(jax.eval_shape(optimizer.init, params)))
        names += re.findall(r"(\w+)(?<!Empty)State", state)
    return " / ".join(dict.fromkeys(names))
