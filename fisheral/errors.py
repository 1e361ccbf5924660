"""How fisheral fails: an exception at the checked level, a status in the core."""

import importlib
import operator
from dataclasses import dataclass
from enum import IntEnum
from types import ModuleType
from typing import SupportsIndex


@dataclass(frozen=True)
class Row:
    """A row that an error message refers to, counted from 0 in the argument named `table`."""

    position: int
    table: str | None = None

    def __str__(self) -> str:
        return f"row {self.position}" + (f" of {self.table}" if self.table else "")


@dataclass(frozen=True)
class Argument:
    """An argument that an error message refers to.

    Attributes:
        name: its name, such as "scatter".
        text: how the message writes it in Python. By default that is `name=`.
        value: the value that it was given, if that is part of the message.
    """

    name: str
    text: str = ""
    value: str = ""

    def __str__(self) -> str:
        return self.text or f"{self.name}="


class FisheralError(Exception):
    """The base of every error that a user can cause.

    The message is given in parts, which are text, `Row`s and `Argument`s. Another interface can
    then name a file's row or an option in their place. To quote another such error, pass on
    `*error.args` and not its text, so that its rows and arguments are kept.
    """

    def __str__(self) -> str:
        return "".join(map(str, self.args))

    @property
    def row(self) -> int | None:
        """The position of the row that is at fault, if the message names one."""
        return next((part.position for part in self.args if isinstance(part, Row)), None)

    @property
    def argument(self) -> str | None:
        """The name of the first argument that the message advises on, if there is one."""
        return next((part.name for part in self.args if isinstance(part, Argument)), None)


class InputError(FisheralError, ValueError):
    """An argument is malformed, or the model cannot be evaluated on it."""


class InfeasibleError(InputError):
    """No batch meets the constraints, or reaches the standard error that was asked for."""


class ConvergenceError(FisheralError):
    """A fit found no optimum."""


class UnidentifiedError(FisheralError):
    """The data cannot determine a quantity that was asked for."""


class Status(IntEnum):
    """What the core returns in place of raising. Anything but `OK` voids the result."""

    OK = 0
    NOT_FINITE = 1
    TOO_FEW_CANDIDATES = 2
    OUT_OF_REACH = 3
    NOT_CONVERGED = 4
    NO_OPTIMUM = 5
    TOO_FEW_LABELS = 6


def checked_count(value: object, name: str, least: int = 0) -> int:
    """Return the argument `name` as an integer, or raise if it is not one of `least` or more."""
    try:
        count = operator.index(value) if isinstance(value, SupportsIndex) else -1
    except TypeError:  # an array has the method, but may not be one integer
        count = -1
    if count < least or isinstance(value, bool):
        raise InputError(f"{name} must be a whole number, {least} or more; got {value!r}.")
    return count


def check_version(path: object, version: int, newest: int) -> None:
    """Refuse a stored file whose format is newer than the `newest` that can be read."""
    if version > newest:
        raise InputError(
            f"{path} has format version {version}, and this fisheral reads up to {newest}. "
            "Upgrade it."
        )


def optional(library: str, extra: str) -> ModuleType:
    """Import a library that only an extra installs."""
    try:
        return importlib.import_module(library)
    except ModuleNotFoundError as error:
        raise FisheralError(
            f"This needs {error.name}, which comes with the extra '{extra}': in fisheral's folder, "
            f'run pip install ".[{extra}]".'
        ) from error
