"""The command `fisheral replay`, which backtests strategies on a measured table."""

import fisheral as fal
from fisheral.cli import writing
from fisheral.cli.arguments import Setup, number_or_column, rows_of
from fisheral.cli.options import ReplayOptions, StrategyName


def run(options: ReplayOptions) -> None:
    """Replay the strategies against random rows, print the study, and write the outputs."""
    setup = Setup(options)
    setup.check_destinations(options.labeled)
    table = setup.read(options.labeled)
    setup.drop_unlabeled(table)
    setup.classify_columns([table])
    setup.drop_incomplete(table)
    (x,) = setup.inputs([table])
    strategies = [*(options.strategy or [StrategyName.Robust]), StrategyName.Random]
    with rows_of([table]):
        study = fal.replay(
            setup.model.f,
            setup.model.start,
            x,
            setup.model.labels(setup.labels(table)),
            dict(zip(map(str, strategies), options.rules(strategies), strict=True)),
            setup.model.target(options.target),
            number_or_column([table], options.error),
            fal.Learner(prior=setup.prior),
            likelihood=setup.likelihood,
            seed=options.seed,
            initial=options.initial,
            rounds=options.rounds,
            batch=options.batch,
            realizations=options.realizations,
        )
    print(study)
    if not any(rounds[-1] for rounds in study.too_small.values()):
        print(
            "A gain is how many random labels one chosen label was worth on this table.\nOne far "
            "above its forecast is luck; one far below means that the model or errors are off."
        )
    if options.output is not None:
        writing.write_table(study.to_frame(), options.output)
        print(f"Wrote every round to {options.output}.")
    if options.plot is not None:
        with writing.picture(options.plot) as (left, right):
            fal.plots.errors(study, left)
            fal.plots.gains(study, forecast=True, ax=right)
