"""Keep a user's function as it was, when the variables that it refers to are later rebound."""

import contextlib
from collections.abc import Iterator
from functools import partial
from numbers import Number
from types import CellType, CodeType, FunctionType, MethodType

import numpy as np

from fisheral.models.programs import Same
from fisheral.typing import ModelFn, PyTree


class Pinned:
    """A Python function with the values that its closure and its globals have now.

    Functions of the same module that it refers to are pinned too. Arrays and other objects are not
    copied, so a change made in place still affects the function. A `Witness` detects such a change
    and refuses it.
    """

    def __init__(self, function: FunctionType, callers: tuple[FunctionType, ...] = ()) -> None:
        code, scope = function.__code__, function.__globals__
        callers = (*callers, function)

        def pin(value: object) -> Pinned | Same:
            if isinstance(value, FunctionType) and value.__globals__ is scope:
                return Same(value) if value in callers else Pinned(value, callers)
            return Same(value)

        self.function = function
        self.globals = {name: pin(scope[name]) for name in set(_names(code)) if name in scope}
        self.cells: dict[str, Pinned | Same] = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                self.cells[name] = pin(cell.cell_contents)

    def __call__(self, *arguments: PyTree, **keywords: PyTree) -> PyTree:
        return self.restored()(*arguments, **keywords)

    def restored(self) -> FunctionType:
        """Return a copy with the pinned values, or the function itself if none was rebound."""
        original = self.function
        if self == Pinned(original):
            return original

        def unpinned(held: Pinned | Same) -> object:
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

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the function by name, with those of its globals that are numbers or text."""
        plain = {
            name: held
            for name, held in self.globals.items()
            if isinstance(held, Pinned) or isinstance(held.item, Number | str | np.ndarray)
        }
        return Pinned, (self.function,), plain

    def __setstate__(self, plain: dict[str, "Pinned | Same"]) -> None:
        self.globals |= plain


def pinned(function: ModelFn) -> ModelFn:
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
