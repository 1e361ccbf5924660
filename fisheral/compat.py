"""The parts of JAX that are not in its stable interface. An upgrade may need changes here."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun, jaxprs_in_params, subjaxprs
from jax.interpreters.partial_eval import dce_jaxpr

__all__ = [
    "ClosedJaxpr",
    "Jaxpr",
    "Literal",
    "bind",
    "called_back",
    "custom_vmap",
    "dce_jaxpr",
    "is_traced",
    "jaxpr_as_fun",
    "jaxprs_in_params",
    "sequential_vmap",
    "setting",
    "subjaxprs",
]


def is_traced(tree: Any) -> bool:
    """Whether any leaf is a tracer, whose value is unknown until the program runs."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def setting(name: str) -> Any:
    """The value that one of JAX's options, such as `jax_default_device`, has in this thread."""
    return getattr(jax.config, name)


def bind(equation: Any, inputs: list[Any]) -> list[Any]:
    """The outputs of one equation of a traced program, for these inputs."""
    primitive = equation.primitive
    result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def called_back(equation: Any) -> Callable[..., Any] | None:
    """The Python function whose result an equation of a traced program waits for, if any."""
    calls_back = equation.primitive.name in ("pure_callback", "io_callback")
    return equation.params["callback"].callback_func if calls_back else None
