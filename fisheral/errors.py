"""How fisheral fails: an exception at the checked level, a status in the core."""

from enum import IntEnum


class FisheralError(Exception):
    """The base of every error that a user can cause."""


class InputError(FisheralError, ValueError):
    """An argument is malformed, or the model cannot be evaluated on it."""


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
