"""What a model's traced program shows of its derivatives."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from fisheral.compat import Jaxpr, Literal, dce_jaxpr, jaxprs_in_params

_ROOTS_AND_LOGARITHMS = {"pow", "sqrt", "rsqrt", "cbrt", "log", "log1p"}
_INVERSE_ANGLES = {"atan2", "asin", "acos", "acosh", "atanh"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne", "lt_to", "le_to", "argmax", "argmin"}
_ROUNDINGS = {"floor", "ceil", "round", "sign", "rem", "stop_gradient"}


class Traits(NamedTuple):
    """Each is judged from the operations alone, so the last two mean "perhaps".

    Attributes:
        linear: the gradient is computed without the parameters.
        singular: at some x, autodiff may give NaN beside a finite prediction.
        switches: a parameter reaches a comparison or a rounding, whose slope autodiff takes as 0.
    """

    linear: bool = False
    singular: bool = False
    switches: bool = False

    @classmethod
    def of(cls, program: Jaxpr) -> "Traits":
        """For a program from the parameters and the leaves of x to the output and its gradient."""
        linear = not dce_jaxpr(program, [False, True])[1][0]
        forward = dce_jaxpr(program, [True, False], instantiate=True)[0]
        values, *columns = forward.invars
        singular = not linear and any(_is_singular(*step) for step in _reached(forward, columns))
        return cls(
            linear, singular, any(_is_switch(step) for step, _ in _reached(forward, [values]))
        )


def _reached(program: Jaxpr, sources: list[Any]) -> Iterator[tuple[Any, list[bool]]]:
    """The operations that depend on `sources`, each with the operands that do.

    Within a loop or a branch that depends on them, every input is taken to.
    """
    reached = set(sources)
    for step in program.eqns:
        operands = [not isinstance(one, Literal) and one in reached for one in step.invars]
        if any(operands):
            reached.update(step.outvars)
            yield step, operands
            for inner in jaxprs_in_params(step.params):
                marks = operands if step.primitive.name == "jit" else [True] * len(inner.invars)
                yield from _reached(
                    inner, [v for v, on in zip(inner.invars, marks, strict=True) if on]
                )


def _is_singular(step: Any, operands: list[bool]) -> bool:
    name = step.primitive.name
    divides = (name == "div" and operands[1]) or (name == "integer_pow" and step.params["y"] < 0)
    return divides or name in _ROOTS_AND_LOGARITHMS | _INVERSE_ANGLES


def _is_switch(step: Any) -> bool:
    if step.primitive.name == "convert_element_type":
        return step.invars[0].aval.dtype.kind == "f" and step.params["new_dtype"].kind in "iub"
    return step.primitive.name in _COMPARISONS | _ROUNDINGS
