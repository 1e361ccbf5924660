"""Properties of a model's derivatives that can be read from its traced program."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

_ROOTS_AND_LOGARITHMS = {"pow", "sqrt", "rsqrt", "cbrt", "log", "log1p"}
_INVERSE_ANGLES = {"atan2", "asin", "acos", "acosh", "atanh"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne", "lt_to", "le_to", "argmax", "argmin"}
_ROUNDINGS = {"floor", "ceil", "round", "sign", "rem", "stop_gradient"}


class Traits(NamedTuple):
    """What the operations in f imply for its derivatives.

    No value is computed, so `singular` and `switches` only say that the problem is possible.

    Attributes:
        linear: the Jacobian is computed without the parameters, so f is linear in them.
        singular: at some x, autodiff may give a NaN derivative although the prediction is finite.
        switches: a parameter enters a comparison or a rounding, whose derivative autodiff takes to
            be 0.
    """

    linear: bool = False
    singular: bool = False
    switches: bool = False

    @classmethod
    def of(cls, program: ClosedJaxpr) -> "Traits":
        """Analyse a program that maps (parameters, leaves of x) to (output, Jacobian)."""
        linear = not dce_jaxpr(program.jaxpr, [False, True])[1][0]
        forward = dce_jaxpr(program.jaxpr, [True, False], instantiate=True)[0]
        values, *columns = forward.invars
        by_parameters = [step for step, _ in _dependent_steps(forward, [values])]
        # An array of parameters and constants, such as a grid of doses, can hold a zero as x can.
        over_a_grid = any(
            step.primitive.name in _ROOTS_AND_LOGARITHMS
            and getattr(step.outvars[0].aval, "shape", ())
            for step in by_parameters
        )
        by_x = any(_is_singular(*step) for step in _dependent_steps(forward, columns))
        return cls(
            linear, not linear and (by_x or over_a_grid), any(map(_is_switch, by_parameters))
        )


def _dependent_steps(program: Jaxpr, sources: list[Var]) -> Iterator[tuple[JaxprEqn, list[bool]]]:
    """Yield each operation that depends on `sources`, with a flag for each operand that does.

    Inside a loop or a branch that depends on them, every input is assumed to depend on them.
    """
    dependent = set(sources)
    for step in program.eqns:
        operands = [
            not isinstance(operand, Literal) and operand in dependent for operand in step.invars
        ]
        if any(operands):
            dependent.update(step.outvars)
            yield step, operands
            for inner in jaxprs_in_params(step.params):
                depends = operands if step.primitive.name == "jit" else [True] * len(inner.invars)
                yield from _dependent_steps(
                    inner, [v for v, flag in zip(inner.invars, depends, strict=True) if flag]
                )


def _is_singular(step: JaxprEqn, operands: list[bool]) -> bool:
    """Whether the operation's derivative can be infinite or undefined, as a root's is at 0."""
    name = step.primitive.name
    divides = (name == "div" and operands[1]) or (name == "integer_pow" and step.params["y"] < 0)
    return divides or name in _ROOTS_AND_LOGARITHMS | _INVERSE_ANGLES


def _is_switch(step: JaxprEqn) -> bool:
    """Whether the operation compares or rounds, which includes casting a float to an integer."""
    if step.primitive.name == "convert_element_type":
        operand: Any = step.invars[0].aval
        return operand.dtype.kind == "f" and step.params["new_dtype"].kind in "iub"
    return step.primitive.name in _COMPARISONS | _ROUNDINGS
