"""Test whether a row's numbers are a statistic of other rows, and whether that is chance."""

import warnings
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float

from fisheral.cli.table import Table
from fisheral.typing import Positions

Values: TypeAlias = Float[np.ndarray, "example column"]
PerColumn: TypeAlias = Float[np.ndarray, " column"]

SUM, MEAN, MEDIAN, COUNT = "sum", "mean", "median", "count"


def _count(rows: Values) -> PerColumn:
    return np.isfinite(rows).sum(axis=0)


def _sd(rows: Values) -> PerColumn:
    return np.nanstd(rows, axis=0, ddof=1)


_STATISTICS: dict[str, Callable[[Values], PerColumn]] = {
    SUM: lambda rows: np.nansum(rows, axis=0),
    MEAN: lambda rows: np.nanmean(rows, axis=0),
    MEDIAN: lambda rows: np.nanmedian(rows, axis=0),
    "standard deviation": _sd,
    "population's standard deviation": lambda rows: np.nanstd(rows, axis=0),
    "standard error": lambda rows: _sd(rows) / np.sqrt(_count(rows)),
    "variance": lambda rows: _sd(rows) ** 2,
    COUNT: _count,
    "minimum": lambda rows: np.nanmin(rows, axis=0),
    "maximum": lambda rows: np.nanmax(rows, axis=0),
    "lower quartile": lambda rows: np.nanquantile(rows, 0.25, axis=0),
    "upper quartile": lambda rows: np.nanquantile(rows, 0.75, axis=0),
}


class Match(NamedTuple):
    """How a row agrees with a statistic of some other rows.

    Attributes:
        chance: roughly the probability that a row of data agrees so closely.
        exact: whether every number agrees to its last digit. A total that is out of date does not.
        centre: whether the row could be the centre point of a design.
        outlying: whether it is a sum far beyond the values that it adds up.
    """

    statistic: str
    chance: float
    exact: bool
    centre: bool = False
    outlying: bool = False


class Numbers:
    """Some numeric columns of a table, and how finely they are written. Rows count from 0.

    Attributes:
        table, names: the table and those of its columns.
        sample: the rows from which to judge what is usual in a column.
        values: the numbers, with NaN where a cell holds none.
        usual_units: the median of `units` in each column.
        spacings: the step of the grid on which a column's values lie, or 0.
        levels: the values that recur in a column, if it takes only a few.
    """

    def __init__(self, table: Table, names: list[str], sample: Positions) -> None:
        self.table, self.names, self.sample = table, names, sample
        values = np.array([*map(table.rough_numbers, names)]).T
        self.values = np.where(np.abs(values) < 1e100, values, np.nan)  # squares must not overflow
        self._units = self._read_units(sample)
        self.usual_units = np.nanmedian([*self._units.values()], axis=0)
        columns = [column[np.isfinite(column)] for column in self.values[sample].T]
        self.spacings = np.array([_spacing(column) for column in columns])
        self.levels = [_repeated_levels(column) for column in columns]

    def units(self, row: int) -> PerColumn:
        """Return the place value of each number's last written digit, such as 0.01 for 3.14."""
        if row not in self._units:
            self._units |= self._read_units(np.arange(row, min(row + 400, len(self.values))))
        return self._units[row]

    def _read_units(self, rows: Positions) -> dict[int, PerColumn]:
        part = self.table.part(rows)
        units = [part.numerals(name).map(_last_digit, na_action="ignore") for name in self.names]
        return dict(zip(rows, np.array(units, float).T, strict=True))

    def likeliest_summaries(self, count: int) -> Positions:
        """Return the `count` rows that are closest to the sum or the mean of all rows above."""
        distance = np.full(len(self.values), np.nan)
        with warnings.catch_warnings(action="ignore"):
            for column in self.values.T:
                sums, counts = np.nancumsum(column)[:-1], np.isfinite(column).cumsum()[:-1]
                gaps = np.fmin(abs(column[1:] - sums), abs(column[1:] - sums / counts))
                distance[5:] = np.fmax(distance[5:], gaps[4:] / np.nanstd(column))
        return np.sort(np.argpartition(distance, min(count, len(distance) - 1))[:count])

    def match(self, row: int, others: Positions, any_statistic: bool) -> Match | None:
        """Return the statistic of the `others` that `row` agrees with best, if there is one.

        Without `any_statistic`, only sums and means are tried.
        """
        if len(others) < 2 or np.isnan(self.values[row]).all():
            return None
        with warnings.catch_warnings(action="ignore"):  # a column may be blank in these rows
            comparison = _Comparison(self, row, self.values[others])
            matches = filter(
                None, map(comparison.match, _STATISTICS if any_statistic else (SUM, MEAN))
            )
            return min(matches, key=lambda match: (not match.exact, match.chance), default=None)


class _Comparison:
    """One row beside some others. The arrays have an entry for each number in the row.

    Attributes:
        ties: the share of the others that have the same value.
        constant: whether all of them do, so that agreement is no evidence.
        planned: whether a designed experiment could well have this value in a row of data.
    """

    def __init__(self, numbers: Numbers, row: int, others: Values) -> None:
        filled = np.flatnonzero(np.isfinite(numbers.values[row]))
        self.row = value = numbers.values[row, filled]
        self.others = others = others[:, filled]
        self.mean, self.sd = np.nanmean(others, axis=0), np.nan_to_num(_sd(others))
        self.low, self.high = np.nanmin(others, axis=0), np.nanmax(others, axis=0)
        self.unit = numbers.units(row)[filled]
        self.usual_unit, self.spacing = numbers.usual_units[filled], numbers.spacings[filled]
        self.ties = (others == value).mean(axis=0)
        self.constant = (self.low == value) & (value == self.high)

        # A design would put there one of its levels, the middle of its range, or equal parts of a
        # mixture.
        levels = [numbers.levels[i] for i in filled]
        has_levels = np.array([len(known) > 0 for known in levels])
        is_level = np.array([cell in known for cell, known in zip(value, levels, strict=True)])
        middle = abs(value - (self.low + self.high) / 2) <= 1e-6 * (self.high - self.low)
        equal_parts = has_levels & ((value == value[:, None]).sum(axis=0) > 1)
        planned = is_level | equal_parts | (middle & (has_levels | (len(others) > 2)))
        self.planned = planned & ~self.constant

    def match(self, statistic: str) -> Match | None:
        """Compare the row with one statistic of the others, allowing for rounding.

        In one column, a row of data agrees with a probability of about w / (2.5 sd), which is the
        peak of a normal density times the width w of the agreement. That width is twice the gap to
        the statistic, and at least the column's resolution. The match's chance is the product of
        these probabilities over the columns that are neither constant nor planned.
        """
        value, count = self.row, len(self.others)
        gap = abs(value - _STATISTICS[statistic](self.others))
        if statistic == SUM:  # a row of totals may average the columns that cannot be added
            averaged = abs(value - self.mean) < gap
            if averaged.all():
                return None
            gap = np.where(averaged, abs(value - self.mean), gap)
        # The statistic may have been taken before the other rows were rounded.
        rounding = np.where(self.usual_unit < 1, self.usual_unit, 0)
        slack = rounding * (np.sqrt(count) if statistic == SUM else 1 / np.sqrt(count))
        # Nobody rounds the mean of zeros and ones to a whole number.
        rounded = np.where(self.unit < 1, self.unit / 2, np.minimum(self.unit / 2, self.sd / 4))
        agrees = self.constant | (gap <= rounded + slack + 1e-7 * abs(value))

        width = np.maximum(self.spacing, np.minimum(self.unit, self.usual_unit))
        spread = np.maximum(2.5 * self.sd, abs(value - self.mean))
        chances = np.clip(np.maximum(2 * gap, width) / spread, np.maximum(self.ties, 1e-8), 1)
        evidence = agrees & ~self.constant & ~self.planned
        chance = float(np.prod(chances[evidence]))
        beyond = abs(value) > 2 * np.maximum(-self.low, self.high)
        close = agrees | (gap < abs(value) / 4)
        outlying = statistic == SUM and bool((beyond & close).any() and close.mean() > 0.5)
        if not (agrees & ~self.constant).any() or not agrees.all():
            return self._inexact(statistic, gap, agrees, chance, outlying)
        # The label of a centre point can equal the mean, but has no more digits than the others.
        centre = (
            not outlying
            and self.planned.any()
            and evidence.sum() <= 1
            and not (evidence & (self.unit < self.usual_unit / 2)).any()
        )
        return Match(statistic, chance, True, bool(centre), outlying)

    def _inexact(
        self,
        statistic: str,
        gap: PerColumn,
        agrees: Bool[np.ndarray, " column"],
        chance: float,
        outlying: bool,
    ) -> Match | None:
        """Match a sum or a mean that is out of date, or that has other numbers beside it."""
        varying = ~self.constant
        near = (gap <= 0.15 * self.sd)[varying].all() and not self.planned.any()
        partly = chance < 1e-4 and 2 * agrees.sum() >= len(agrees)
        if outlying or (statistic == MEAN and (partly or (near and varying.sum() > 1))):
            return Match(statistic, chance, False, outlying=outlying)
        return None


def _last_digit(number: str) -> float:
    return 10.0 ** min(int(Decimal(number).as_tuple().exponent), 100)


def _spacing(values: Float[np.ndarray, " example"]) -> float:
    """Return the step of the grid on which all the values lie, or 0 if there is none."""
    gaps = np.diff(np.unique(values))
    if not len(gaps):
        return 0.0
    gaps = gaps[gaps > 1e-9 * gaps.max()]
    steps = gaps / gaps.min()
    return gaps.min() if np.allclose(steps, steps.round(), 0, 1e-4) else 0.0


def _repeated_levels(values: Float[np.ndarray, " example"]) -> Float[np.ndarray, " level"]:
    """Return the levels of a column that takes only a few values. Any other column has none."""
    levels, counts = np.unique(values, return_counts=True)
    return levels[(counts > 1) & (2 * counts[counts > 1].sum() > len(values))]
