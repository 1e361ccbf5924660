"""Read and copy jaxprs, the programs that JAX records when it traces a function."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr


def used_inputs(program: ClosedJaxpr) -> list[bool]:
    """For each input of a program, whether any of its outputs depends on that input."""
    return dce_jaxpr(program.jaxpr, True)[1]


def survey(functions: Sequence[jax.stages.Traced]) -> tuple[list[Callable[..., Any]], bool, bool]:
    """Read the operations that the outputs need, including those inside calls and loops.

    Returns:
        The Python functions for whose results they wait, whether they convolve, and whether they
        index an array and have no loop.
    """
    live = (dce_jaxpr(function.jaxpr.jaxpr, True)[0] for function in functions)
    steps = [step for program in live for step in _nested_equations(program)]
    names = {step.primitive.name for step in steps}
    callbacks = [
        step.params["callback"].callback_func
        for step in steps
        if step.primitive.name in ("pure_callback", "io_callback")
    ]
    plainly_indexes = bool(names & {"gather", "dynamic_slice"}) and not names & {"while", "scan"}
    return callbacks, "conv_general_dilated" in names, plainly_indexes


def _nested_equations(program: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in program.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _nested_equations(inner)


def numbers_per_example(program: ClosedJaxpr, examples: int) -> int:
    """Count the intermediate numbers for each example, in a program traced on so many `examples`.

    An array belongs to the examples if its first axis has their number as its length.
    """
    shapes = [getattr(v.aval, "shape", ()) for equation in program.eqns for v in equation.outvars]
    return sum(math.prod(shape[1:]) for shape in shapes if shape[:1] == (examples,))


def first_uses(program: ClosedJaxpr) -> dict[int, int]:
    """Map the position of each input that is used to that of the first operation to use it."""
    inputs = {id(variable): i for i, variable in enumerate(program.jaxpr.invars)}
    return {
        inputs[id(variable)]: step
        for step, equation in reversed(list(enumerate(program.eqns)))
        for variable in equation.invars
        if id(variable) in inputs
    }


def digest(functions: Sequence[jax.stages.Traced]) -> bytes:
    """Hash the operations and constants of traced functions. Stored checkpoints hold this hash."""
    text = "".join(function.lower().as_text() for function in functions)
    result = hashlib.blake2b(text.encode())
    if "jax.const" in text:  # Newer versions of JAX leave arrays out of the text.
        for array in _constants([function.jaxpr for function in functions]):
            is_key = jax.numpy.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key)
            result.update(np.asarray(jax.random.key_data(array) if is_key else array).tobytes())
    return result.digest()


def _constants(node: Any) -> Iterator[Any]:
    """Yield the constants of a jaxpr and of every jaxpr that is nested in it."""
    if isinstance(node, list | tuple):
        for item in node:
            yield from _constants(item)
    elif isinstance(node, Literal):
        yield node.val
    elif hasattr(node, "eqns"):
        yield from getattr(node, "consts", ())
        yield from _constants([[*step.invars, *step.params.values()] for step in node.eqns])
        yield from _constants(node.outvars)


def snapshot(function: Callable[..., jax.Array], *shapes: object) -> Callable[..., jax.Array]:
    """Return `function` as it is now, for arguments of these shapes.

    The result runs none of the function's Python again, and has its own copy of every NumPy array
    that the function reads. No later change to a variable or an array can affect it.
    """
    program = jaxpr_as_fun(_copied(jax.make_jaxpr(function)(*shapes)))
    return lambda *arguments: program(*jax.tree.leaves(arguments))[0]


def _copied(node: Any) -> Any:
    """Return a program, or a part of one, with copies of the NumPy arrays in it."""
    if isinstance(node, Literal):
        return Literal(_copied(node.val), node.aval)
    if isinstance(node, ClosedJaxpr):
        return ClosedJaxpr(_copied(node.jaxpr), _copied(list(node.consts)))
    if isinstance(node, Jaxpr):
        return node.replace(eqns=_copied(list(node.eqns)))
    if isinstance(node, JaxprEqn):
        params = {name: _copied(value) for name, value in node.params.items()}
        return node.replace(invars=_copied(list(node.invars)), params=params)
    if type(node) in (list, tuple):
        return type(node)(map(_copied, node))
    return np.array(node) if isinstance(node, np.ndarray) else node


def decomposes_stacks(program: ClosedJaxpr) -> bool:
    """Whether a program hands LAPACK a stack of matrices, which can deadlock a CPU."""
    return any(
        hasattr(jax.lax.linalg, f"{equation.primitive.name}_p")
        and any(getattr(operand.aval, "ndim", 0) > 2 for operand in equation.invars)
        for equation in _nested_equations(program.jaxpr)
    )
