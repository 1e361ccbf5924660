"""The commands and their options. The library is imported only once one runs."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from fisheral.cli.options import Modelling, Noise, Rule, Wanted
from fisheral.errors import InputError, optional

app = typer.Typer(
    help="Which candidates should be measured next?",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _text(metavar: str, description: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=description, show_default=False)


Formula = Annotated[str | None, _text("FORMULA", 'The model, such as "y ~ x + site". It is code.')]
Model = Annotated[str | None, _text("FILE.py:NAME", "Or your own f(params, row). It is code.")]
Label = Annotated[str | None, _text("COLUMN", "The measured values, for --model.")]
Start = Annotated[list[str] | None, _text("NAME=VALUE", "A starting value for --model. Repeat it.")]
Target = Annotated[
    list[str] | None,
    _text("NAME", "A term or parameter to pin down, or FILE.py:NAME. Repeat it. By default all."),
]
Error = Annotated[str | None, _text("COLUMN", "Each row's known standard deviation, or a number.")]
Likelihood = Annotated[Noise, Option(help="The labels' distribution.")]
Scatter = Annotated[float | None, _text("SD", "The noise on top of --error. By default fitted.")]
Dispersion = Annotated[
    float | None, _text("RATIO", "Of counts: variance over mean. By default fitted.")
]
Prior = Annotated[float | None, _text("SD", "A normal prior around 0 on every parameter.")]
Factor = Annotated[
    list[str] | None, _text("COLUMN", "Holds names, even if they look like numbers.")
]
Columns = Annotated[str | None, _text("A,B,...", "Names for a table without a header.")]
Encoding = Annotated[str | None, _text("NAME", "For text that is not Unicode, such as cp1252.")]
Decimal = Annotated[str | None, _text(", or .", "The decimal mark, if 1,250 or 1.250 is unclear.")]
DataRow = Annotated[
    list[str] | None, _text("FILE:ROW", "Is data, though it looks like a total or a mean.")
]
Seed = Annotated[int, Option(min=0, help="For whatever is drawn at random.")]
Output = Annotated[Path | None, _text("FILE", "A .csv, .tsv, .xlsx or .parquet.", "--output", "-o")]
Plot = Annotated[Path | None, _text("FILE", "A .png, .pdf or .svg to draw.")]
_LABELED = "--labeled", "--labelled"


@app.command()
def select(
    labeled: Annotated[
        list[Path] | None, _text("FILE", "Rows that are measured. Repeat it.", *_LABELED)
    ] = None,
    pool: Annotated[
        Path | None, _text("FILE", "The candidates. By default, rows with no label.")
    ] = None,
    pending: Annotated[
        list[Path] | None, _text("FILE", "Rows that are ordered. Repeat it.")
    ] = None,
    id: Annotated[
        str | None, _text("COLUMN", "Rows with a labelled or pending id are left out.")
    ] = None,
    n: Annotated[int | None, Option("-n", min=0, help="How many to pick.")] = None,
    output: Output = None,
    plot: Plot = None,
    formula: Formula = None,
    model: Model = None,
    label: Label = None,
    start: Start = None,
    network: Annotated[str | None, _text("64,64", "Or a network on the formula's columns.")] = None,
    target: Target = None,
    error: Error = None,
    x_error: Annotated[
        list[str] | None, _text("COLUMN=ERROR", "Errors on a --model's input.")
    ] = None,
    likelihood: Likelihood = Noise.GAUSSIAN,
    scatter: Scatter = None,
    dispersion: Dispersion = None,
    prior: Prior = None,
    strategy: Annotated[Rule | None, _text("NAME", f"One of {', '.join(Rule)}.")] = None,
    replicates: Annotated[
        bool, Option("--replicates", help="A row may be measured again.")
    ] = False,
    cost: Annotated[str | None, _text("COLUMN", "Each candidate's cost, or a number.")] = None,
    budget: Annotated[float | None, _text("TOTAL", "The most that the batch may cost.")] = None,
    until: Annotated[float | None, _text("STDERR", "The cheapest batch that reaches this.")] = None,
    value: Annotated[str | None, _text("COLUMN", "Prefer candidates of high value...")] = None,
    keep: Annotated[
        float | None, _text("SHARE", "...but keep this share of the information.")
    ] = None,
    include: Annotated[
        list[str] | None, _text("ID", "A row that must be picked. Repeat it.")
    ] = None,
    least: Annotated[
        list[str] | None, _text("COLUMN=N", "The fewest picks for each of its values.")
    ] = None,
    most: Annotated[
        list[str] | None, _text("COLUMN=N", "The most picks for each of its values.")
    ] = None,
    same_level: Annotated[
        list[str] | None, _text("COLUMN", "All picks share its best value.")
    ] = None,
    spacing: Annotated[list[str] | None, _text("COLUMN=MIN", "No two picks are closer.")] = None,
    factor: Factor = None,
    columns: Columns = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    data_row: DataRow = None,
    seed: Seed = 0,
) -> None:
    """Rank the candidates to measure next.

    \b
    fisheral select --labeled done.csv --pool todo.csv --formula "y ~ x" \\
        --target x --error err --id name -n 20 --output next.csv
    """
    given = locals()
    optional("fisheral.cli.selecting", "cli").run(
        _gathered(Modelling, given), _gathered(Wanted, given)
    )


@app.command()
def replay(
    labeled: Annotated[Path, _text("FILE", "A table whose rows are all measured.", *_LABELED)],
    output: Output = None,
    plot: Plot = None,
    formula: Formula = None,
    model: Model = None,
    label: Label = None,
    start: Start = None,
    target: Target = None,
    error: Error = None,
    likelihood: Likelihood = Noise.GAUSSIAN,
    scatter: Scatter = None,
    dispersion: Dispersion = None,
    prior: Prior = None,
    strategy: Annotated[list[Rule] | None, _text("NAME", "As for select. Repeat it.")] = None,
    initial: Annotated[int, Option(min=1, help="Random rows to start from.")] = 20,
    rounds: Annotated[int, Option(min=0, help="How many batches follow.")] = 4,
    batch: Annotated[int, Option("--batch", "-n", min=1, help="Picks in each.")] = 15,
    realizations: Annotated[int, Option(min=2, help="How many campaigns.")] = 100,
    factor: Factor = None,
    columns: Columns = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    data_row: DataRow = None,
    seed: Seed = 0,
) -> None:
    """Backtest on a measured table: what would selection have gained over random rows?"""
    optional("fisheral.cli.replaying", "cli").run(
        _gathered(Modelling, locals()),
        labeled,
        strategy or [Rule.DOptimal],
        output,
        plot,
        initial=initial,
        rounds=rounds,
        batch=batch,
        realizations=realizations,
    )


def run(arguments: list[str]) -> int:
    group: Any = typer.main.get_command(app)
    given = [word.partition("=")[0] for word in arguments]
    for option in getattr(group.commands.get(given[0]), "params", ()):
        if not option.multiple and sum(map(given.count, option.opts)) > 1:  # the last would win
            raise InputError(f"{option.opts[0]} may be given only once.")
    return group.main(arguments, "fisheral", standalone_mode=False) or 0


def _gathered(kind: Any, given: dict[str, Any]) -> Any:
    """An option that may be repeated is `None` if it is absent."""
    lists = {own.name for own in fields(kind) if getattr(own.type, "__origin__", None) is list}
    return kind(
        *(given[own.name] or [] if own.name in lists else given[own.name] for own in fields(kind))
    )
