"""`fisheral select`."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import fisheral as fal
from fisheral.cli import ledger, writing
from fisheral.cli.arguments import Setup, each_row, rows_of
from fisheral.cli.destinations import check_destination
from fisheral.cli.models import Formula, perceptron
from fisheral.cli.options import Modelling, Wanted, number, pair
from fisheral.cli.overlap import leave_out_copies
from fisheral.cli.reporting import report
from fisheral.cli.table import Table, check_marks
from fisheral.errors import InputError


def run(options: Modelling, wanted: Wanted) -> None:
    if wanted.n is None and wanted.budget is None and wanted.until is None:
        raise InputError("Say how many to pick, with -n, --budget or --until.")
    if wanted.id is None and (wanted.pending or wanted.include):
        raise InputError("--pending and --include go by id. Name its column with --id.")
    x_errors = dict(pair(own, "--x-error", "column=error") for own in wanted.x_error)
    setup = Setup(options, [wanted.id, wanted.cost, wanted.value, *x_errors.values()])
    if x_errors and isinstance(setup.model, Formula):
        raise InputError("--x-error needs a --model, whose slopes carry those errors to the label.")
    inputs = [*wanted.labeled, *filter(None, [wanted.pool]), *wanted.pending, *setup.files]
    check_destination(wanted.output, writing.TABLES, inputs)
    check_destination(wanted.plot, writing.PICTURES, inputs)

    def noise(tables: list[Table]) -> dict[str, Any]:
        own = {name: each_row(tables, error) for name, error in x_errors.items()}
        return {"error": each_row(tables, options.error)} | ({"x_error": own} if own else {})

    done, pool = _tables(setup, wanted)
    measured = [replace(table) for table in done]
    for table in done:
        setup.complete(table, *x_errors.values())
    if len(done) > 1 and setup.label and not wanted.replicates:
        errors = [own for own in (options.error, *x_errors.values()) if own and done[0].has(own)]
        exact = setup.as_written(wanted.id or "")
        leave_out_copies(done, setup.label, [*setup.model.columns, *errors], wanted.id, exact)
    setup.complete(pool, wanted.cost, wanted.value, *x_errors.values())
    exclude, pending, elsewhere = _taken(setup, wanted, pool, measured)
    known, waiting, candidates = setup.inputs(done, elsewhere, [pool])

    with rows_of(done):
        source = _source(setup, wanted, done, known, noise(done) if done else {})
    print(source)
    if elsewhere:
        with rows_of(elsewhere):
            source = source.condition(waiting, **noise(elsewhere))
    with rows_of([pool]):
        picks = fal.select(
            source,
            candidates,
            wanted.n,
            setup.model.target(options.target),
            strategy=getattr(fal, wanted.strategy.name)() if wanted.strategy else None,
            pending=pending,
            exclude=exclude,
            replicates=wanted.replicates,
            seed=options.seed,
            cost=each_row([pool], wanted.cost),
            budget=wanted.budget,
            until=wanted.until,
            constraints=_constraints(setup, wanted, pool),
            value=each_row([pool], wanted.value),
            keep=wanted.keep,
            **noise([pool]),
        )
    report(picks, pool, setup, wanted)


def _tables(setup: Setup, wanted: Wanted) -> tuple[list[Table], Table]:
    """The labelled rows and the pool. Without --pool, that is the rows with no label."""
    done, pool = [setup.read(path) for path in wanted.labeled], None
    if wanted.pool:
        # In a workbook that has both, the labels' column does not point to the pool's sheet.
        pool = setup.read(wanted.pool, with_labels=wanted.pool not in wanted.labeled)
        for table in done:
            table.skip(table.frame.index[np.isnan(setup.labels(table))], "no label")
    elif len(done) == 1:
        blank = np.isnan(setup.labels(done[0]))
        done, pool = [done[0].part(~blank)], done[0].part(blank)
    if pool is None or not len(pool):
        raise InputError(
            "There are no candidates. Pass --pool, or one table with rows that lack a label."
        )
    done = [table for table in done if len(table)]
    check_marks(done, setup.label or "")
    setup.settle([*done, pool])
    return done, pool


def _taken(
    setup: Setup, wanted: Wanted, pool: Table, measured: list[Table]
) -> tuple[np.ndarray, np.ndarray, list[Table]]:
    """Whom to pass over, the pending rows in the pool, and those that are not in it."""
    exclude, pending = np.zeros(len(pool), bool), np.empty(0, np.int64)
    elsewhere: list[Table] = []
    if (name := wanted.id) is None:
        if measured and wanted.pool and not wanted.replicates:
            pool.note("without --id, no row is passed over as labelled")
        return exclude, pending, elsewhere
    waiting = [setup.read(path) for path in wanted.pending]
    if not wanted.replicates:
        among = partial(ledger.among, name=name, as_written=setup.as_written(name))
        # A row that is pending in two files is ordered once.
        waiting = [
            table.part(~among(table, [*measured, *waiting[:i]])) for i, table in enumerate(waiting)
        ]
        for tables, state in ((measured, "labelled"), (waiting, "pending")):
            if (found := among(pool, tables) & ~exclude).any():
                pool.note(f"passed over {found.sum():,} of {len(pool):,} rows as already {state}")
            exclude |= found
    for table in waiting:
        places = ledger.positions(pool, table.ids(name), name)
        pending = np.append(pending, places[places >= 0])
        if len(rest := table.part(places < 0)):
            if not all(map(table.has, setup.model.columns)):
                row = rest.frame.index[0]
                raise InputError(
                    f"{table.place(row, name)} is {rest.ids(name)[row]!r}, which is not in the "
                    "pool."
                )
            setup.complete(rest)
            elsewhere += [rest] * bool(len(rest))
    return exclude, pending if wanted.replicates else np.unique(pending), elsewhere


def _source(setup: Setup, wanted: Wanted, done: list[Table], x: Any, noise: dict[str, Any]) -> Any:
    model, likelihood = setup.model, setup.likelihood
    if not done:
        if wanted.network or likelihood.split()[1] is None:
            need = (
                "--network needs labels"
                if wanted.network
                else "pass --scatter, the noise to expect"
            )
            raise InputError(f"No row is labelled yet: {need}.")
        return fal.assume(model.f, model.start, likelihood, setup.prior)
    y = model.labels(np.concatenate([setup.labels(table) for table in done]))
    if wanted.network is None:
        return fal.fit(
            model.f, model.start, x, y, likelihood=likelihood, prior=setup.prior, **noise
        )
    if not isinstance(model, Formula) or setup.options.target or setup.options.prior:
        raise InputError("--network takes its inputs from --formula, and no --target or --prior.")
    widths = [int(number(width, "--network")) for width in wanted.network.split(",")]
    if min(widths) < 1:
        raise InputError(f"--network takes positive widths, such as 64,64; got {wanted.network!r}.")
    shards = 2 ** int(np.clip(np.log2(len(y)), 2, 6))
    return fal.half_sample(
        perceptron(widths),
        x,
        y,
        shards=shards,
        seed=setup.options.seed,
        likelihood=likelihood,
        **noise,
    )


def _constraints(setup: Setup, wanted: Wanted, pool: Table) -> list[Any]:
    rules: list[Any] = [fal.SameLevel(setup.factor([pool], name)) for name in wanted.same_level]
    for option, limits in (("least", wanted.least), ("most", wanted.most)):
        for name, count in (pair(own, f"--{option}", "column=count") for own in limits):
            limit: dict[str, Any] = {option: int(count) if count.isdecimal() else count}
            rules.append(fal.PerGroup(setup.factor([pool], name), **limit))
    for name, minimum in (pair(own, "--spacing", "column=minimum") for own in wanted.spacing):
        rules.append(fal.Spacing(number(minimum, "--spacing"), pool.numbers(name)))
    if wanted.include and wanted.id:
        places = ledger.positions(pool, pd.Series(wanted.include), wanted.id)
        if places.min() < 0:
            raise InputError(
                f"{pool.path} has no usable row with the id {wanted.include[places.argmin()]!r}."
            )
        rules.append(fal.Include(places))
    return rules
