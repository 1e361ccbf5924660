"""A function as it is now, whatever later happens to the variables and arrays that it reads."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fisheral.arrays import Array, PyTree
from fisheral.compat import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun


def recorded(function: Callable[..., Array], *shapes: PyTree) -> Callable[..., Array]:
    """`function` for arguments of these shapes, as a program that runs none of its Python again."""
    # Contrasts are small differences, which a GPU's default TF32 would swamp.
    with jax.enable_x64(False), jax.default_matmul_precision("highest"), jax.set_mesh(None):
        program = jaxpr_as_fun(_copied(jax.make_jaxpr(function)(*shapes)))
    return lambda *arguments: program(*jax.tree.leaves(arguments))[0]


def _copied(node: Any) -> Any:
    """A program holds the user's own NumPy arrays, which could be written to."""
    if isinstance(node, Literal):
        return Literal(_copied(node.val), node.aval)
    if isinstance(node, ClosedJaxpr):
        return ClosedJaxpr(_copied(node.jaxpr), _copied(list(node.consts)))
    if isinstance(node, Jaxpr):
        steps = [
            step.replace(
                invars=_copied(list(step.invars)),
                params={name: _copied(value) for name, value in step.params.items()},
            )
            for step in node.eqns
        ]
        return node.replace(eqns=steps)
    if type(node) in (list, tuple):
        return type(node)(map(_copied, node))
    if isinstance(node, np.ndarray):
        return np.array(node)
    return node
