"""The command `fisheral select`, which fits the labelled rows and ranks the candidates."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

import fisheral as fal
from fisheral.cli.arguments import Setup, number, number_or_column, pairs, rows_of
from fisheral.cli.matching import ids_among, leave_out_copies, positions_of_ids
from fisheral.cli.models import Formula, ModelInputs, perceptron
from fisheral.cli.options import SelectOptions, StrategyName
from fisheral.cli.reporting import report
from fisheral.cli.table import Table, check_marks, closest, factor
from fisheral.errors import InputError
from fisheral.selection.constraints import Constraint
from fisheral.sources.base import Source
from fisheral.typing import Bool, PerRow, Positions


def run(options: SelectOptions) -> None:
    """Read the tables, fit the model, select from the pool, and report the picks."""
    if options.n is None and options.budget is None and options.until is None:
        raise InputError("Say how many to pick, with -n, --budget or --until.")
    if options.id is None and (options.pending or options.include):
        raise InputError("--pending and --include go by id. Name its column with --id.")
    x_errors = dict(pairs(options.x_error, "--x-error", "column=error"))
    setup = Setup(options, [options.id, options.cost, options.value, *x_errors.values()])
    if x_errors and isinstance(setup.model, Formula):
        raise InputError("--x-error needs a --model, whose slopes carry those errors to the label.")
    setup.check_destinations(*options.labeled, options.pool, *options.pending)

    def noise(tables: list[Table]) -> dict[str, PerRow]:
        """Return the arguments `error` and `x_error` for the rows of these tables."""
        by_column = {
            closest(name, setup.model.columns, "For --x-error, the model reads no column"): (
                number_or_column(tables, error)
            )
            for name, error in x_errors.items()
        }
        error = number_or_column(tables, options.error)
        return {"error": error, "x_error": by_column} if by_column else {"error": error}

    labeled, pool = _read_tables(setup, options)
    # A row that the fit cannot use has still been measured, and must not be picked again.
    measured = [replace(table) for table in labeled]
    for table in labeled:
        setup.drop_incomplete(table, *x_errors.values())
    if len(labeled) > 1 and setup.label and not options.replicates:
        errors = filter(None, (options.error, *x_errors.values()))
        columns = [*setup.model.columns, *filter(labeled[0].has, errors)]
        exact_ids = setup.as_written(options.id or "")
        leave_out_copies(labeled, setup.label, columns, options.id, exact_ids)
    setup.drop_incomplete(pool, options.cost, options.value, *x_errors.values())
    exclude, pending, outside_pool = _match_ids(setup, options, pool, measured)
    labeled_x, outside_x, pool_x = setup.inputs(labeled, outside_pool, [pool])

    with rows_of(labeled):
        source = _source(setup, options, labeled, labeled_x, noise(labeled) if labeled else {})
    print(source)
    if outside_pool:
        with rows_of(outside_pool):
            source = source.condition(outside_x, **noise(outside_pool))
    default = StrategyName.Robust if source.parametric else StrategyName.IOptimal
    with rows_of([pool]):
        picks = fal.select(
            source,
            pool_x,
            options.n,
            setup.model.target(options.target),
            strategy=options.rules([options.strategy or default])[0],
            pending=pending,
            exclude=exclude,
            replicates=options.replicates,
            seed=options.seed,
            cost=number_or_column([pool], options.cost),
            budget=options.budget,
            until=options.until,
            constraints=_constraints(setup, options, pool),
            value=number_or_column([pool], options.value),
            keep=options.keep,
            **noise([pool]),
        )
    report(picks, pool, setup, options)


def _read_tables(setup: Setup, options: SelectOptions) -> tuple[list[Table], Table]:
    """Return the labelled tables and the pool, which by default is the rows with no label."""
    labeled = [setup.read(path) for path in options.labeled]
    pool = None
    if options.pool:
        # In a workbook that has both, the labels' column does not point to the pool's sheet.
        pool = setup.read(options.pool, with_labels=options.pool not in options.labeled)
        for table in labeled:
            setup.drop_unlabeled(table)
    elif len(labeled) == 1:
        blank = np.isnan(setup.labels(labeled[0]))
        pool = labeled[0].part(blank)
        labeled = [labeled[0].part(~blank)]
    if pool is None or not len(pool):
        raise InputError(
            "There are no candidates. Pass --pool, or one table with rows that lack a label."
        )
    labeled = [table for table in labeled if len(table)]
    check_marks(labeled, setup.label or "")
    setup.classify_columns([*labeled, pool])
    return labeled, pool


def _match_ids(
    setup: Setup, options: SelectOptions, pool: Table, measured: list[Table]
) -> tuple[Bool[np.ndarray, " candidate"], Positions, list[Table]]:
    """Read the pending tables, and look up their rows and the `measured` ones in the pool.

    Returns:
        Which candidates may not be picked, the positions of the pending rows that are in the pool,
        and tables of the pending rows that are not.
    """
    exclude = np.zeros(len(pool), bool)
    pending = np.empty(0, np.int64)
    outside_pool: list[Table] = []
    if (name := options.id) is None:
        if measured and options.pool and not options.replicates:
            pool.note("without --id, no row is passed over as labelled")
        return exclude, pending, outside_pool
    ordered = [setup.read(path) for path in options.pending]
    if not options.replicates:
        among = partial(ids_among, name=name, as_written=setup.as_written(name))
        # A row that is pending in two files has been ordered only once.
        ordered = [
            table.part(~among(table, [*measured, *ordered[:i]])) for i, table in enumerate(ordered)
        ]
        for tables, state in ((measured, "labelled"), (ordered, "pending")):
            if (taken := among(pool, tables) & ~exclude).any():
                pool.note(f"passed over {taken.sum():,} of {len(pool):,} rows as already {state}")
            exclude |= taken
    for table in ordered:
        places = positions_of_ids(pool, table.ids(name), name)
        pending = np.append(pending, places[places >= 0])
        if len(rest := table.part(places < 0)):
            if not all(map(table.has, setup.model.columns)):
                row = rest.frame.index[0]
                raise InputError(
                    f"{table.place(row, name)} is {rest.ids(name)[row]!r}, which is not in the "
                    "pool."
                )
            setup.drop_incomplete(rest)
            outside_pool.append(rest)
    pending = pending if options.replicates else np.unique(pending)
    return exclude, pending, [table for table in outside_pool if len(table)]


def _source(
    setup: Setup,
    options: SelectOptions,
    labeled: list[Table],
    x: ModelInputs,
    noise: dict[str, PerRow],
) -> Source:
    """Fit the model or train the network. With no labels, assume the starting values."""
    model, likelihood = setup.model, setup.likelihood
    if not labeled:
        if options.network:
            raise InputError("No row is labelled yet: --network needs labels.")
        if likelihood.split()[1] is None:
            raise InputError("No row is labelled yet: pass --scatter, the noise to expect.")
        return fal.assume(model.f, model.start, likelihood, setup.prior)
    y = model.labels(np.concatenate([setup.labels(table) for table in labeled]))
    if options.network is None:
        return fal.fit(
            model.f, model.start, x, y, likelihood=likelihood, prior=setup.prior, **noise
        )
    if not isinstance(model, Formula) or options.target or options.prior:
        raise InputError("--network takes its inputs from --formula, and no --target or --prior.")
    widths = [int(number(width, "--network")) for width in options.network.split(",")]
    if min(widths) < 1:
        raise InputError(
            f"--network takes positive widths, such as 64,64; got {options.network!r}."
        )
    shards = 2 ** int(np.clip(np.log2(len(y)), 2, 6))
    return fal.half_sample(
        perceptron(widths), x, y, shards=shards, seed=options.seed, likelihood=likelihood, **noise
    )


def _constraints(setup: Setup, options: SelectOptions, pool: Table) -> list[Constraint]:
    """Build the constraints that the options ask for, on the columns of the pool."""

    def groups(name: str) -> pd.Categorical:
        return factor([pool], name, setup.as_written(name))

    constraints: list[Constraint] = [fal.SameLevel(groups(name)) for name in options.same_level]
    for limit, texts in (("least", options.least), ("most", options.most)):
        for name, count in pairs(texts, f"--{limit}", "column=count"):
            if not count.isdecimal():
                raise InputError(f"--{limit} takes a whole number, 0 or more; got {count!r}.")
            constraints.append(fal.PerGroup(groups(name), **{limit: int(count)}))
    for name, minimum in pairs(options.spacing, "--spacing", "column=minimum"):
        constraints.append(fal.Spacing(number(minimum, "--spacing"), pool.numbers(name)))
    if options.include and options.id:
        places = positions_of_ids(pool, pd.Series(options.include), options.id)
        if places.min() < 0:
            raise InputError(
                f"{pool.path} has no usable row with the id {options.include[places.argmin()]!r}."
            )
        constraints.append(fal.Include(places))
    return constraints
