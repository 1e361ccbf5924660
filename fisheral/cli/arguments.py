"""Turn the options and the tables into the arguments of the library's calls."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

import fisheral as fal
from fisheral.cli import reading, writing
from fisheral.cli.destinations import check_destination
from fisheral.cli.layout import name_key
from fisheral.cli.models import Formula, Function, Model, ModelInputs, code_file
from fisheral.cli.options import CommonOptions, LikelihoodName
from fisheral.cli.table import BLANK_LEVEL, Table, check_marks, factor
from fisheral.errors import FisheralError, InputError, Row, optional
from fisheral.messages import is_number, listing
from fisheral.typing import Float, PyTree

_DOT = re.compile(r"(?<=[~+(])\s*\.(?=\s*($|[-+)]))")
"""The dot of `y ~ .`, which stands for all other columns."""

_MOST_LEVELS = 2000


class Setup:
    """The model that the options name, and the way to read tables for it.

    Attributes:
        options: the command's options.
        model: the formula or the function.
        label: the name of the column of labels, if one was given.
        other_columns: the columns that have another role, such as ids, errors or costs.
        factors: the model's columns that hold names. `classify_columns` finds them.
    """

    def __init__(self, options: CommonOptions, other_columns: Collection[str | None] = ()) -> None:
        if (options.formula is None) == (options.model is None):
            raise InputError(
                'Name the model by either --formula "y ~ x" or --model file.py:function.'
            )
        if options.model is not None:
            start = pairs(options.start, "--start", "name=value")
            self.model: Model = Function(options.model, {k: _start_value(v) for k, v in start})
        else:  # the dot is filled in once a table has been read
            self.model = Formula(_DOT.sub("1", options.formula or ""))
        if options.formula is not None and (options.start or (options.label and self.model.label)):
            raise InputError("--start and --label are for --model; a formula needs neither.")
        self.options = options
        self.label = self.model.label or options.label
        self.other_columns = [name for name in (*other_columns, options.error) if name]
        self.factors: set[str] = set()

    def check_destinations(self, *tables: Path | None) -> None:
        """Refuse an output or a plot that would replace one of the `tables` or a file of code."""
        functions = filter(None, (self.options.model, *self.options.target))
        inputs = [*filter(None, tables), *(code_file(spec) for spec in functions if ".py:" in spec)]
        check_destination(self.options.output, writing.TABLES, inputs)
        check_destination(self.options.plot, writing.PICTURES, inputs)

    def read(self, path: Path, with_labels: bool = True) -> Table:
        """Read a table. If `with_labels`, a column of labels helps to find its sheet and header."""
        options = self.options
        expected = [self.label if with_labels else None, *self.model.columns, *self.other_columns]
        return reading.read(
            path,
            [name for name in expected if name],
            options.encoding,
            [name.strip() for name in options.columns.split(",")] if options.columns else [],
            options.decimal,
            self.label,
            [row for text in options.data_row for row in _declared_rows(text, path)],
        )

    def classify_columns(self, tables: list[Table]) -> None:
        """Fill in a formula's dot, and decide which of the model's columns are factors.

        A column is a factor if the user says so, or if it holds words in all the `tables`.
        """
        if _DOT.search(formula := self.options.formula or ""):
            first = tables[0]
            roles = filter(None, (self.label, *self.other_columns))
            taken = {first.find(name) for name in roles if first.has(name)}
            rest = " + ".join(f"`{name}`" for name in first.frame.columns if name not in taken)
            self.model = Formula(_DOT.sub(lambda _: f"({rest})", formula))
        declared = {tables[-1].find(name) for name in (*self.options.factor, *self.model.factors)}
        for name in self.model.columns:
            # A table in which the column is blank throughout is no evidence either way.
            votes = [table.is_factor(name) for table in tables if table.text(name).ne("").any()]
            if tables[-1].find(name) in declared or (votes and all(votes)):
                self.factors.add(name)

    @property
    def numeric_columns(self) -> list[str]:
        """The model's columns that are not factors."""
        return [name for name in self.model.columns if name not in self.factors]

    def drop_incomplete(self, table: Table, *more: str | None) -> None:
        """Leave out the rows with a blank in a numeric input, in the errors or in `more`.

        Each of `more` is an option's value, which may also be absent or a number.
        """
        named = [name for name in (self.options.error, *more) if name and not is_number(name)]
        for name in self.numeric_columns + named:
            blank = np.isnan(table.numbers(name))
            table.leave_out(table.frame.index[blank], f"blank in column {table.find(name)!r}")

    def drop_unlabeled(self, table: Table) -> None:
        """Leave out the rows that have no label."""
        table.leave_out(table.frame.index[np.isnan(self.labels(table))], "no label")

    def inputs(self, *groups: list[Table]) -> list[ModelInputs]:
        """Return the model's x for each group of tables.

        All the tables are coded together, so that a factor has the same levels in each of them,
        and a transform such as `poly` the same basis.
        """
        tables = [table for group in groups for table in group]
        ends = np.cumsum([0, *(sum(map(len, group)) for group in groups)])
        columns = {name: self._input_column(tables, name) for name in self.model.columns}
        x = self.model.inputs(pd.DataFrame(columns, range(ends[-1])))
        if (
            isinstance(x, np.ndarray)
            and not np.isfinite(x.sum())
            and (faults := np.argwhere(~np.isfinite(x))).size
        ):
            term = list(self.model.start)[faults[0, 1]]
            raise InputError(f"{term} is not finite at {_place(tables, faults[0, 0])}.")
        return [x[start:stop] for start, stop in pairwise(ends)]

    def _input_column(self, tables: list[Table], name: str) -> np.ndarray | pd.Categorical:
        """Join one column of all the tables. If it is a factor, tell the user its levels."""
        if name not in self.factors:
            return _joined_numbers(tables, name)
        column = factor(tables, name, self.as_written(name))
        levels = column.categories
        blank = f"; blank cells are the level {BLANK_LEVEL}" if BLANK_LEVEL in levels else ""
        tables[-1].note(
            f"{name!r} is a factor of {len(levels):,} levels: {listing(levels, 8)}{blank}"
        )
        if len(levels) > _MOST_LEVELS:
            raise InputError(
                f"{name!r} has over {_MOST_LEVELS:,} levels. Leave it out of the model."
            )
        return column

    def as_written(self, name: str) -> bool:
        """Return whether `--factor` names this column, so that its cells are taken literally."""
        return name_key(name) in map(name_key, self.options.factor)

    def labels(self, table: Table) -> Float[np.ndarray, " example"]:
        """Return a table's labels, with NaN for a row that has none yet."""
        if self.label is None:
            raise InputError(
                "Say which column holds the labels: with --label, or before a formula's ~."
            )
        return table.numbers(self.label)

    @property
    def likelihood(self) -> fal.Likelihood:
        """The likelihood, with the scatter or the dispersion that the options fix."""
        name, scatter = self.options.likelihood, self.options.scatter
        if (dispersion := self.options.dispersion) is not None and name != LikelihoodName.Poisson:
            raise InputError("--dispersion is for counts, with --likelihood poisson.")
        if name in (LikelihoodName.Gaussian, LikelihoodName.StudentT):
            return getattr(fal, name.name)(scatter=scatter)
        if scatter is not None:
            raise InputError(f"--likelihood {name} has no scatter.")
        return fal.Bernoulli() if name == LikelihoodName.Bernoulli else fal.Poisson(dispersion)

    @property
    def prior(self) -> PyTree:
        """The normal prior of `--prior`, or else the one that the model's file defines, if any."""
        if (width := self.options.prior) is None:
            return self.model.prior
        if not 0 < width < np.inf:
            raise InputError(f"--prior takes a positive standard deviation; got {width}.")
        return optional("numpyro.distributions", "priors").Normal(0.0, width)


def number_or_column(
    tables: list[Table], given: str | None
) -> Float[np.ndarray, " example"] | float | None:
    """Read an option that is either one number for all rows, or the name of a column."""
    if given is None:
        return None
    if is_number(given) and not tables[0].has(given):
        return float(given)
    return _joined_numbers(tables, given)


def pairs(texts: list[str], option: str, form: str) -> Iterator[tuple[str, str]]:
    """Split each value of a repeated `option` at its last "=". `form` shows what is expected."""
    for text in texts:
        name, _, value = text.rpartition("=")
        if not name or not value:
            raise InputError(f"{option} takes {form}; got {text!r}.")
        yield name.strip(), value.strip()


def number(text: str, option: str) -> float:
    """Read a number that was given to `option`."""
    if not is_number(text):
        raise InputError(f"{option} takes numbers; got {text!r}.")
    return float(text)


@contextmanager
def rows_of(tables: list[Table]) -> Iterator[None]:
    """Make the library's errors name a file and its row.

    The library counts rows from 0 in one array, which holds the `tables` one after another.
    """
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


def _joined_numbers(tables: list[Table], name: str) -> Float[np.ndarray, " example"]:
    values = np.concatenate([table.numbers(name) for table in tables])
    check_marks(tables, name)
    return values


def _declared_rows(text: str, path: Path) -> list[int]:
    """Return the rows of the file `path` that one value of `--data-row` names."""
    if not (match := re.fullmatch(r"(.+):(\d+(?:,\d+)*)", text)):
        raise InputError(f"--data-row takes file:row, such as done.csv:17; got {text!r}.")
    return list(map(int, match[2].split(","))) if Path(match[1]).resolve() == path.resolve() else []


def _start_value(text: str) -> float | list[float]:
    values = [number(part, "--start") for part in text.split(",")]
    return values if len(values) > 1 else values[0]
