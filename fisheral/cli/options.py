"""The options that both commands take. Nothing here imports JAX."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from fisheral.errors import InputError


class Noise(StrEnum):
    GAUSSIAN = "gaussian"
    STUDENT_T = "student-t"
    BERNOULLI = "bernoulli"
    POISSON = "poisson"


class Rule(StrEnum):
    """Each is named as its class is."""

    DOptimal = "d-optimal"
    AOptimal = "a-optimal"
    IOptimal = "i-optimal"
    AdjustedFisher = "adjusted-fisher"
    Bait = "bait"
    MaxVariance = "max-variance"
    CoreSet = "core-set"
    Lcmd = "lcmd"
    Random = "random"


@dataclass(frozen=True)
class Modelling:
    """How tables are read and modelled."""

    formula: str | None
    model: str | None
    label: str | None
    start: list[str]
    target: list[str]
    error: str | None
    likelihood: Noise
    scatter: float | None
    dispersion: float | None
    prior: float | None
    factor: list[str]
    columns: str | None
    encoding: str | None
    decimal: str | None
    data_row: list[str]
    seed: int


@dataclass(frozen=True)
class Wanted:
    """What `select` is asked for, and from which tables."""

    labeled: list[Path]
    pool: Path | None
    pending: list[Path]
    id: str | None
    n: int | None
    output: Path | None
    plot: Path | None
    strategy: Rule | None
    network: str | None
    x_error: list[str]
    replicates: bool
    cost: str | None
    budget: float | None
    until: float | None
    value: str | None
    keep: float | None
    include: list[str]
    least: list[str]
    most: list[str]
    same_level: list[str]
    spacing: list[str]


def pair(text: str, option: str, form: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    if not name or not value:
        raise InputError(f"{option} takes {form}; got {text!r}.")
    return name.strip(), value.strip()


def rows_of_a_file(text: str, option: str) -> tuple[Path, list[int]]:
    file, _, rows = text.rpartition(":")
    if not file or not all(row.isdecimal() for row in rows.split(",")):
        raise InputError(f"{option} takes file:row, such as done.csv:17; got {text!r}.")
    return Path(file), [int(row) for row in rows.split(",")]


def number(text: str, option: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{option} takes numbers; got {text!r}.") from None


def is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
