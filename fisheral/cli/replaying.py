"""`fisheral replay`."""

from pathlib import Path

import numpy as np

import fisheral as fal
from fisheral.cli import writing
from fisheral.cli.arguments import Setup, each_row, rows_of
from fisheral.cli.destinations import check_destination
from fisheral.cli.options import Modelling, Rule


def run(
    options: Modelling,
    labeled: Path,
    rules: list[Rule],
    output: Path | None,
    plot: Path | None,
    **sizes: int,
) -> None:
    setup = Setup(options, [])
    check_destination(output, writing.TABLES, [labeled, *setup.files])
    check_destination(plot, writing.PICTURES, [labeled, *setup.files])
    table = setup.read(labeled)
    table.skip(table.frame.index[np.isnan(setup.labels(table))], "no label")
    setup.settle([table])
    setup.complete(table)
    (x,), model = setup.inputs([table]), setup.model
    strategies = {str(rule): getattr(fal, rule.name)() for rule in [*rules, Rule.Random]}
    with rows_of([table]):
        study = fal.replay(
            model.f,
            model.start,
            x,
            model.labels(setup.labels(table)),
            strategies,
            model.target(options.target),
            each_row([table], options.error),
            fal.Learner(prior=setup.prior),
            likelihood=setup.likelihood,
            seed=options.seed,
            **sizes,  # type: ignore[arg-type]
        )
    print(f"{study}\nA gain is how many random labels one chosen label was worth on this table.")
    print(
        "One far above its forecast is luck; one far below means that the model or errors are off."
    )
    if output is not None:
        writing.write_table(study.to_frame(), output)
        print(f"Wrote every round to {output}.")
    if plot is not None:
        with writing.picture(plot) as (left, right):
            fal.plots.errors(study, left)
            fal.plots.gains(study, forecast=True, ax=right)
