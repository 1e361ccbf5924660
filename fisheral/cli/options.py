"""The commands and their options.

Each command is a dataclass whose fields are its options. Typer reads the fields to parse the
command line and to write the help. JAX and pandas are imported only once a command runs.
"""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option
from typer.models import OptionInfo

import fisheral as fal
from fisheral.errors import InputError, optional

_LABELED = "--labeled", "--labelled"


class LikelihoodName(StrEnum):
    """The values of `--likelihood`. Each member is named after its class."""

    Gaussian = "gaussian"
    StudentT = "student-t"
    Bernoulli = "bernoulli"
    Poisson = "poisson"


class StrategyName(StrEnum):
    """The values of `--strategy`. Each member is named after its class."""

    Robust = "robust"
    DOptimal = "d-optimal"
    AOptimal = "a-optimal"
    IOptimal = "i-optimal"
    AdjustedFisher = "adjusted-fisher"
    Bait = "bait"
    MaxVariance = "max-variance"
    CoreSet = "core-set"
    Lcmd = "lcmd"
    Random = "random"


def _once(metavar: str, description: str, *names: str) -> OptionInfo:
    """Describe an option that takes one value."""
    return Option(*names, metavar=metavar, help=description, show_default=False)


def _repeated(metavar: str, description: str, *names: str) -> OptionInfo:
    """Describe an option that may be repeated, and is an empty list if it is absent."""
    return Option(
        *names, default_factory=list, metavar=metavar, help=description, show_default=False
    )


@dataclass(frozen=True, kw_only=True)
class CommonOptions:
    """The options of both commands: the outputs, the model, and how tables are read."""

    output: Annotated[
        Path | None, _once("FILE", "A .csv, .tsv, .xlsx or .parquet.", "--output", "-o")
    ] = None
    plot: Annotated[Path | None, _once("FILE", "A .png, .pdf or .svg to draw.")] = None
    formula: Annotated[
        str | None, _once("FORMULA", 'The model, such as "y ~ x + site". It is code.')
    ] = None
    model: Annotated[
        str | None, _once("FILE.py:NAME", "Or your own f(params, row). It is code.")
    ] = None
    label: Annotated[str | None, _once("COLUMN", "The measured values, for --model.")] = None
    start: Annotated[list[str], _repeated("NAME=VALUE", "A starting value for --model. Repeat it.")]
    target: Annotated[
        list[str],
        _repeated(
            "NAME", "A term or parameter to pin down, or FILE.py:NAME. Repeat it. By default all."
        ),
    ]
    error: Annotated[
        str | None, _once("COLUMN", "Each row's known standard deviation, or a number.")
    ] = None
    likelihood: Annotated[LikelihoodName, Option(help="The labels' distribution.")] = (
        LikelihoodName.Gaussian
    )
    scatter: Annotated[
        float | None, _once("SD", "The noise on top of --error. By default fitted.")
    ] = None
    dispersion: Annotated[
        float | None, _once("RATIO", "Of counts: variance over mean. By default fitted.")
    ] = None
    prior: Annotated[float | None, _once("SD", "A normal prior around 0 on every parameter.")] = (
        None
    )
    factor: Annotated[
        list[str], _repeated("COLUMN", "Holds names, even if they look like numbers.")
    ]
    columns: Annotated[str | None, _once("A,B,...", "Names for a table without a header.")] = None
    encoding: Annotated[
        str | None, _once("NAME", "For text that is not Unicode, such as cp1252.")
    ] = None
    decimal: Annotated[
        Literal[",", "."] | None, _once(", or .", "The decimal mark, if 1,250 or 1.250 is unclear.")
    ] = None
    data_row: Annotated[
        list[str], _repeated("FILE:ROW", "Is data, though it looks like a total or a mean.")
    ]
    allowance: Annotated[
        float | None, _once("SIZE", "For the model's own error. By default learned; 0 is none.")
    ] = None
    seed: Annotated[int, Option(min=0, help="For whatever is drawn at random.")] = 0

    def rules(self, names: list[StrategyName]) -> list["fal.Strategy"]:
        """Build the named strategies, and give `--allowance` to the robust one."""
        if self.allowance is not None and StrategyName.Robust not in names:
            raise InputError("--allowance is a setting of --strategy robust, so leave one out.")
        return [
            fal.Robust(allowance=self.allowance) if name == "robust" else getattr(fal, name.name)()
            for name in names
        ]


@dataclass(frozen=True, kw_only=True)
class _SelectTables:
    """The tables of `select`. As its last base class, they come first in the help."""

    labeled: Annotated[
        list[Path], _repeated("FILE", "Rows that are measured. Repeat it.", *_LABELED)
    ]
    pool: Annotated[
        Path | None, _once("FILE", "The candidates. By default, rows with no label.")
    ] = None
    pending: Annotated[list[Path], _repeated("FILE", "Rows that are ordered. Repeat it.")]
    id: Annotated[
        str | None, _once("COLUMN", "Rows with a labelled or pending id are left out.")
    ] = None
    n: Annotated[int | None, Option("-n", min=0, help="How many to pick.")] = None


@dataclass(frozen=True, kw_only=True)
class SelectOptions(CommonOptions, _SelectTables):
    """Rank the candidates to measure next.

    \b
    fisheral select --labeled done.csv --pool todo.csv --formula "y ~ x" \\
        --target x --error err --id name -n 20 --output next.csv
    """

    network: Annotated[str | None, _once("64,64", "A network on the formula's columns.")] = None
    x_error: Annotated[list[str], _repeated("COLUMN=ERROR", "Errors on a --model's input.")]
    strategy: Annotated[
        StrategyName | None, _once("NAME", f"One of {', '.join(StrategyName)}.")
    ] = None
    replicates: Annotated[bool, Option("--replicates", help="A row may be measured again.")] = False
    cost: Annotated[str | None, _once("COLUMN", "Each candidate's cost, or a number.")] = None
    budget: Annotated[float | None, _once("TOTAL", "The most that the batch may cost.")] = None
    until: Annotated[float | None, _once("ERROR", "The cheapest batch that reaches this.")] = None
    value: Annotated[str | None, _once("COLUMN", "Prefer candidates of high value...")] = None
    keep: Annotated[float | None, _once("SHARE", "...but keep this share of the information.")] = (
        None
    )
    include: Annotated[list[str], _repeated("ID", "A row that must be picked. Repeat it.")]
    least: Annotated[list[str], _repeated("COLUMN=N", "The fewest picks for each of its values.")]
    most: Annotated[list[str], _repeated("COLUMN=N", "The most picks for each of its values.")]
    same_level: Annotated[list[str], _repeated("COLUMN", "All picks share its best value.")]
    spacing: Annotated[list[str], _repeated("COLUMN=MIN", "No two picks are closer.")]


@dataclass(frozen=True, kw_only=True)
class ReplayOptions(CommonOptions):
    """Backtest on a measured table: what would selection have gained over random rows?"""

    labeled: Annotated[Path, _once("FILE", "A table whose rows are all measured.", *_LABELED)]
    strategy: Annotated[list[StrategyName], _repeated("NAME", "As for select. Repeat it.")]
    initial: Annotated[int, Option(min=1, help="Random rows to start from.")] = 20
    rounds: Annotated[int, Option(min=0, help="How many batches follow.")] = 4
    batch: Annotated[int, Option("--batch", "-n", min=1, help="Picks in each.")] = 15
    realizations: Annotated[int, Option(min=2, help="How many campaigns.")] = 100


def run(arguments: list[str]) -> int:
    """Parse the command line, run the command that it names, and return the exit status."""
    app = typer.Typer(
        help="Which candidates should be measured next?",
        result_callback=_run_command,
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.command("select")(SelectOptions)
    app.command("replay")(ReplayOptions)
    commands = typer.main.get_group(app)
    words = [word.partition("=")[0] for word in arguments]
    for option in getattr(commands.commands.get(words[0]), "params", ()):
        # Typer would silently take the last value.
        if not option.multiple and sum(map(words.count, option.opts)) > 1:
            raise InputError(f"{option.opts[0]} may be given only once.")
    return commands.main(arguments, "fisheral", standalone_mode=False) or 0


def _run_command(options: CommonOptions) -> None:
    module = "selecting" if isinstance(options, SelectOptions) else "replaying"
    optional(f"fisheral.cli.{module}", "cli").run(options)
