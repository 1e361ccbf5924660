"""From options and tables to the arguments of the library's calls."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import fisheral as fal
from fisheral.cli import reading
from fisheral.cli.layout import plain
from fisheral.cli.models import Formula, Function, Model, code_file
from fisheral.cli.options import Modelling, Noise, is_number, number, pair, rows_of_a_file
from fisheral.cli.table import BLANK_LEVEL, Table, check_marks, factor
from fisheral.errors import FisheralError, InputError, Row, optional
from fisheral.messages import listing


class Setup:
    """A model and the way to read tables for it. `others` are columns with other roles."""

    def __init__(self, options: Modelling, others: Collection[str | None]) -> None:
        if (options.formula is None) == (options.model is None):
            raise InputError(
                'Name the model by either --formula "y ~ x" or --model file.py:function.'
            )
        self.options, self.others = options, [own for own in (*others, options.error) if own]
        if options.model is not None:
            start = dict(pair(own, "--start", "name=value") for own in options.start)
            self.model: Model = Function(options.model, {k: _values(v) for k, v in start.items()})
        else:  # a dot is filled in once a table is read
            self.model = Formula(_DOT.sub("1", options.formula or ""))
        if options.formula is not None and (options.start or (options.label and self.model.label)):
            raise InputError("--start and --label are for --model; a formula needs neither.")
        if options.decimal not in (None, ",", "."):
            raise InputError(f"--decimal takes a comma or a point; got {options.decimal!r}.")
        self.label = self.model.label or options.label
        self.data_rows = [rows_of_a_file(own, "--data-row") for own in options.data_row]
        self.factors: set[str] = set()

    @property
    def files(self) -> list[Path]:
        return [
            code_file(own)
            for own in (self.options.model, *self.options.target)
            if own and ".py:" in own
        ]

    def read(self, path: Path, with_labels: bool = True) -> Table:
        """`with_labels` says whether the label's column is a sign of the right sheet."""
        options, label = self.options, self.label if with_labels else None
        wanted = [name for name in (label, *self.model.columns, *self.others) if name]
        names = [name.strip() for name in options.columns.split(",")] if options.columns else []
        data_rows = [
            row for file, rows in self.data_rows if file.resolve() == path.resolve() for row in rows
        ]
        return reading.read(
            path, wanted, options.encoding, names, options.decimal, self.label, data_rows
        )

    def settle(self, tables: list[Table]) -> None:
        """Decide which columns the model reads, and which of those hold names."""
        if _DOT.search(formula := self.options.formula or ""):
            first = tables[0]
            taken = {
                first.find(own) for own in (self.label, *self.others) if own and first.has(own)
            }
            rest = " + ".join(f"`{name}`" for name in first.frame.columns if name not in taken)
            self.model = Formula(_DOT.sub(lambda _: f"({rest})", formula))
        declared = {tables[-1].find(name) for name in (*self.options.factor, *self.model.factors)}
        for name in self.model.columns:
            # A table in which the column is blank throughout says nothing.
            votes = [own.is_factor(name) for own in tables if own.text(name).ne("").any()]
            if tables[-1].find(name) in declared or (votes and all(votes)):
                self.factors.add(name)

    def complete(self, table: Table, *more: str | None) -> None:
        """Leave out the rows with a blank where a number is needed."""
        names = [name for name in self.model.columns if name not in self.factors]
        for name in (
            *names,
            *(own for own in (self.options.error, *more) if own and not is_number(own)),
        ):
            blank = np.isnan(table.numbers(name))
            table.skip(table.frame.index[blank], f"blank in column {table.find(name)!r}")

    def inputs(self, *groups: list[Table]) -> list[Any]:
        """The x of each group of tables."""
        tables = [table for group in groups for table in group]
        frame = pd.DataFrame(index=range(sum(map(len, tables))))
        for name in self.model.columns:
            if name in self.factors:
                frame[name] = levels = self.factor(tables, name)
                known = levels.categories
                blank = f"; blank cells are the level {BLANK_LEVEL}" * (BLANK_LEVEL in known)
                tables[-1].note(
                    f"{name!r} is a factor of {len(known):,} levels: {listing(known, 8)}{blank}"
                )
                if len(known) > _MOST_LEVELS:
                    raise InputError(
                        f"{name!r} has over {_MOST_LEVELS:,} levels. Leave it out of the model."
                    )
            else:
                frame[name] = _column(tables, name)
        x, ends = (
            self.model.inputs(frame),
            np.cumsum([0, *(sum(map(len, group)) for group in groups)]),
        )
        if (
            isinstance(x, np.ndarray)
            and not np.isfinite(x.sum())
            and (faults := np.argwhere(~np.isfinite(x))).size
        ):
            term = list(self.model.start)[faults[0, 1]]
            raise InputError(f"{term} is not finite at {_place(tables, faults[0, 0])}.")
        return [x[start:stop] for start, stop in pairwise(ends)]

    def factor(self, tables: list[Table], name: str) -> pd.Categorical:
        return factor(tables, name, self.as_written(name))

    def as_written(self, name: str) -> bool:
        return plain(name) in map(plain, self.options.factor)

    def labels(self, table: Table) -> np.ndarray:
        """With NaN for a row that has none yet."""
        if self.label is None:
            raise InputError(
                "Say which column holds the labels: with --label, or before a formula's ~."
            )
        return table.numbers(self.label)

    @property
    def likelihood(self) -> fal.Likelihood:
        kind, scatter = self.options.likelihood, self.options.scatter
        if (dispersion := self.options.dispersion) is not None and kind != Noise.POISSON:
            raise InputError("--dispersion is for counts, with --likelihood poisson.")
        if kind in (Noise.GAUSSIAN, Noise.STUDENT_T):
            return (fal.Gaussian if kind == Noise.GAUSSIAN else fal.StudentT)(scatter=scatter)
        if scatter is not None:
            raise InputError(f"--likelihood {kind} has no scatter.")
        return fal.Bernoulli() if kind == Noise.BERNOULLI else fal.Poisson(dispersion)

    @property
    def prior(self) -> Any:
        if (width := self.options.prior) is None:
            return self.model.prior
        if not 0 < width < np.inf:
            raise InputError(f"--prior takes a positive standard deviation; got {width}.")
        return optional("numpyro.distributions", "priors").Normal(0.0, width)


def each_row(tables: list[Table], given: str | None) -> Any:
    """An option that is a number, or the name of a column."""
    if given is None or (is_number(given) and not tables[0].has(given)):
        return given and float(given)
    return _column(tables, given)


def _column(tables: list[Table], name: str) -> np.ndarray:
    values = np.concatenate([table.numbers(name) for table in tables])
    check_marks(tables, name)
    return values


@contextmanager
def rows_of(tables: list[Table]) -> Iterator[None]:
    """The library counts rows from 0 in one array; say where they are in the files."""
    try:
        yield
    except FisheralError as error:
        parts = (_place(tables, p.position) if isinstance(p, Row) else p for p in error.args)
        raise type(error)(*parts) from error


def _place(tables: list[Table], position: int) -> str:
    for table in tables:
        if position < len(table):
            return f"row {table.frame.index[position]} of {table.path}"
        position -= len(table)
    return f"row {position}"


_DOT = re.compile(r"(?<=[~+(])\s*\.(?=\s*($|[-+)]))")
"""The dot of `y ~ .`, which stands for all other columns."""

_MOST_LEVELS = 2000


def _values(text: str) -> Any:
    values = [number(own, "--start") for own in text.split(",")]
    return values if len(values) > 1 else values[0]
