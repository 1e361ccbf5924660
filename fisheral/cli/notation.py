"""The places where a formula's notation does not mean what arithmetic does.

Between terms, `*`, `:`, `/` and `^` build interactions, and a column's interaction with itself
is only that column. So `x*x` would fit a straight line where the user meant a parabola.
"""

import re
from collections.abc import Collection, Iterator
from typing import TypeAlias

from formulaic import parser

from fisheral.errors import InputError

Node: TypeAlias = parser.types.ASTNode | parser.types.Token
"""An operation in a parsed formula, or one of its operands."""

_POWERS = "^", "**"
_PRODUCTS = "*", ":", "/", "in"
_QUOTED = r"""(`[^`]*`|"[^"]*"|'[^']*')"""


def with_powers(formula: str) -> str:
    """Return the formula with `**` for each `^`, which inside a call is Python's exclusive or.

    A `^` between two comparisons is meant as an exclusive or, and stays.
    """
    exclusive_or = r"(\([^()]*[<=>][^()]*\)\s*\^\s*\([^()]*[<=>][^()]*\))"
    return re.sub(rf"{_QUOTED}|{exclusive_or}|\^", lambda m: m[1] or m[2] or "**", formula)


def check_arithmetic(formula: str, factors: Collection[str]) -> None:
    """Refuse a power, a square or a reciprocal that the notation would drop.

    `factors` are the columns of names, which lose nothing when they are crossed with themselves.
    """

    def numeric(node: Node) -> list[str]:
        return [n for n in _operands(node) if n.strip("`") not in factors and n[:2] != "C("]

    for node in _nodes(parser.DefaultFormulaParser().get_ast(formula)):
        if len(getattr(node, "args", ())) != 2:
            continue
        symbol = node.operator.symbol
        left, right = node.args
        if symbol in _POWERS and _is_one_term(left) and numeric(left) and str(right) != "1":
            base = " * ".join(numeric(left))
            base = f"({base})" if len(numeric(left)) > 1 else base
            raise InputError(
                f"In a formula a power of {base} is only {base}. Write I({base}**{right})."
            )
        if symbol == "/" and str(left) == "1" and numeric(right):
            name = numeric(right)[0]
            raise InputError(f"In a formula 1/{name} is only {name}. Write I(1/{name}).")
        if symbol in _PRODUCTS and (twice := [n for n in numeric(left) if n in numeric(right)]):
            name = twice[0]
            raise InputError(
                f"In a formula {name} crossed with itself is only {name}. Write I({name}**2), "
                "or if no square is meant, name it on one side of the product only."
            )


def _nodes(node: Node) -> Iterator[Node]:
    """Yield the operations and the tokens of a parsed formula, from left to right."""
    waiting = [node]  # a sum of many columns is too deep for recursion
    while waiting:
        yield (node := waiting.pop())
        waiting += getattr(node, "args", [])[::-1]


def _operands(node: Node) -> list[str]:
    """Return the columns and calls in a part of a formula, as they are written inside I()."""
    tokens = [part for part in _nodes(node) if hasattr(part, "token")]
    return [
        token.token
        if token.token.isidentifier() or re.fullmatch(r"[\w.]+\(.*\)", token.token)
        else ("`{}`" if token.kind.value == "name" else "({})").format(token.token)
        for token in tokens
        if token.kind.value != "value"
    ]


def _is_one_term(node: Node) -> bool:
    """Return whether this is one term. A power of a sum is the usual way to write interactions."""
    return all(part.operator.symbol == ":" for part in _nodes(node) if hasattr(part, "operator"))
