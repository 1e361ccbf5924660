"""Keep a user's function as it was, when the variables that it refers to are later rebound."""

import contextlib
from collections.abc import Iterator
from functools import partial
from numbers import Number
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from fisheral.models.programs import Same


class Pinned:
    """A Python function with the values that its closure and its globals have now.

    Functions of the same module that it refers to are pinned too. Arrays and other objects are not
    copied, so a change made in place still affects the function. A `Witness` detects such a change
    and refuses it.
    """

    def __init__(self, function: FunctionType, callers: tuple[FunctionType, ...] = ()) -> None:
        code, callers = function.__code__, (*callers, function)
        used_globals = {
            name: function.__globals__[name]
            for name in _names(code)
            if name in function.__globals__
        }
        self.function, self.cells = function, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                self.cells[name] = cell.cell_contents

        def pin(value: Any) -> Any:
            is_helper = (
                isinstance(value, FunctionType) and value.__globals__ is function.__globals__
            )
            return Pinned(value, callers) if is_helper and value not in callers else Same(value)

        self.globals = {name: pin(value) for name, value in used_globals.items()}
        self.cells = {name: pin(value) for name, value in self.cells.items()}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.restored()(*arguments, **keywords)

    def restored(self) -> FunctionType:
        """Return a copy with the pinned values, or the function itself if none was rebound."""
        original = self.function
        if self == Pinned(original):
            return original

        def unpinned(held: Any) -> Any:
            return held.restored() if isinstance(held, Pinned) else held.item

        cells = tuple(
            CellType(unpinned(self.cells[name])) if name in self.cells else cell
            for name, cell in zip(
                original.__code__.co_freevars, original.__closure__ or (), strict=True
            )
        )
        namespace = original.__globals__ | {
            name: unpinned(held) for name, held in self.globals.items()
        }
        copy = FunctionType(
            original.__code__, namespace, original.__name__, original.__defaults__, cells
        )
        copy.__kwdefaults__ = original.__kwdefaults__
        return copy

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pinned) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return id(self.function)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the function by name, with those of its globals that are numbers or text."""
        plain = {
            name: held
            for name, held in self.globals.items()
            if isinstance(held, Pinned) or isinstance(held.item, Number | str | np.ndarray)
        }
        return Pinned, (self.function,), plain

    def __setstate__(self, plain: dict[str, Any]) -> None:
        self.globals |= plain


def pinned(function: Any) -> Any:
    """Pin a function, a method or a partial of one, and return any other callable unchanged."""
    if isinstance(function, partial):
        return partial(pinned(function.func), *function.args, **function.keywords)
    if isinstance(function, MethodType):
        return partial(pinned(function.__func__), function.__self__)
    return Pinned(function) if isinstance(function, FunctionType) else function


def _names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that this code and its nested functions use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
