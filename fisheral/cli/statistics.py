"""Whether a row's numbers are a statistic of other rows, and how easily that could be chance."""

import warnings
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fisheral.cli.table import Table

SUM, MEAN, MEDIAN, COUNT = "sum", "mean", "median", "count"

_sd = partial(np.nanstd, axis=0, ddof=1)
_mean = partial(np.nanmean, axis=0)


def _count(rows: np.ndarray) -> np.ndarray:
    return np.isfinite(rows).sum(axis=0)


_STATISTICS: dict[str, Callable[[np.ndarray], Any]] = {
    SUM: partial(np.nansum, axis=0),
    MEAN: _mean,
    MEDIAN: partial(np.nanmedian, axis=0),
    "standard deviation": _sd,
    "population's standard deviation": partial(np.nanstd, axis=0),
    "standard error": lambda rows: _sd(rows) / np.sqrt(_count(rows)),
    "variance": lambda rows: _sd(rows) ** 2,
    COUNT: _count,
    "minimum": partial(np.nanmin, axis=0),
    "maximum": partial(np.nanmax, axis=0),
    "lower quartile": partial(np.nanquantile, q=0.25, axis=0),
    "upper quartile": partial(np.nanquantile, q=0.75, axis=0),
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
    """Some numeric columns of a table. Rows are counted from 0, and `sample` holds typical ones."""

    def __init__(self, table: Table, names: list[str], sample: np.ndarray) -> None:
        self.table, self.names, self.sample = table, names, sample
        values = np.array([*map(table.rough_numbers, names)]).T
        self.values = np.where(np.abs(values) < 1e100, values, np.nan)  # squares must not overflow
        self._units: dict[int, np.ndarray] = {}
        self._read_units(sample)
        self.usual_units = np.nanmedian([*self._units.values()], axis=0)
        columns = [own[np.isfinite(own)] for own in self.values[sample].T]
        self.spacings = np.array([_spacing(own) for own in columns])
        self.levels = [_repeated_levels(own) for own in columns]

    def units(self, row: int) -> np.ndarray:
        """The value of each number's last written digit: 0.01 for 3.14."""
        if row not in self._units:
            self._read_units(np.arange(row, min(row + 400, len(self.values))))
        return self._units[row]

    def _read_units(self, rows: np.ndarray) -> None:
        part = self.table.part(rows)
        units = [part.numerals(name).map(_last_digit, na_action="ignore") for name in self.names]
        self._units.update(zip(rows, np.array(units, float).T, strict=True))

    def likeliest(self, count: int) -> np.ndarray:
        """The rows that come closest to the sum or the mean of all the rows above them."""
        distance = np.full(len(self.values), np.nan)
        with warnings.catch_warnings(action="ignore"):
            for column in self.values.T:
                sums, counts = np.nancumsum(column)[:-1], np.isfinite(column).cumsum()[:-1]
                gaps = np.fmin(abs(column[1:] - sums), abs(column[1:] - sums / counts))
                distance[5:] = np.fmax(distance[5:], gaps[4:] / np.nanstd(column))
        return np.sort(np.argpartition(distance, min(count, len(distance) - 1))[:count])

    def match(self, row: int, others: np.ndarray, any_statistic: bool) -> Match | None:
        """The statistic of the `others` that `row` agrees with best, if there is one.

        Without `any_statistic`, only sums and means are tried.
        """
        if len(others) < 2 or np.isnan(self.values[row]).all():
            return None
        with warnings.catch_warnings(action="ignore"):  # a column may be blank in these rows
            comparison = _Comparison(self, row, self.values[others])
            names = _STATISTICS if any_statistic else (SUM, MEAN)
            found = filter(None, map(comparison.match, names))
            return min(found, key=lambda own: (not own.exact, own.chance), default=None)


class _Comparison:
    """One row beside some others. The arrays have an entry for each number in the row."""

    def __init__(self, numbers: Numbers, row: int, others: np.ndarray) -> None:
        filled = np.flatnonzero(np.isfinite(numbers.values[row]))
        self.row = value = numbers.values[row, filled]
        self.others = others = others[:, filled]
        self.mean, self.sd = _mean(others), np.nan_to_num(_sd(others))
        self.low, self.high = np.nanmin(others, axis=0), np.nanmax(others, axis=0)
        self.unit = numbers.units(row)[filled]
        self.usual_unit, self.spacing = numbers.usual_units[filled], numbers.spacings[filled]
        self.ties = (others == value).mean(axis=0)
        self.constant = (self.low == value) & (value == self.high)

        # What a plan of experiments would put there: one of its levels, the middle of its range,
        # or equal parts of a mixture.
        levels = [numbers.levels[i] for i in filled]
        has_levels = np.array([len(own) > 0 for own in levels])
        is_level = np.array([own in known for own, known in zip(value, levels, strict=True)])
        middle = abs(value - (self.low + self.high) / 2) <= 1e-6 * (self.high - self.low)
        equal_parts = has_levels & ((value == value[:, None]).sum(axis=0) > 1)
        planned = is_level | equal_parts | (middle & (has_levels | (len(others) > 2)))
        self.planned = planned & ~self.constant

    def match(self, statistic: str) -> Match | None:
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
        self, statistic: str, gap: np.ndarray, agrees: np.ndarray, chance: float, outlying: bool
    ) -> Match | None:
        """A sum or a mean from before some rows changed, or one with other numbers beside it."""
        varying = ~self.constant
        near = (gap <= 0.15 * self.sd)[varying].all() and not self.planned.any()
        partly = chance < 1e-4 and 2 * agrees.sum() >= len(agrees)
        if outlying or (statistic == MEAN and (partly or (near and varying.sum() > 1))):
            return Match(statistic, chance, False, outlying=outlying)
        return None


def _last_digit(number: str) -> float:
    return 10.0 ** min(int(Decimal(number).as_tuple().exponent), 100)


def _spacing(values: np.ndarray) -> float:
    """The step of the grid on which all the values lie, or 0 if there is none."""
    gaps = np.diff(np.unique(values))
    if not len(gaps):
        return 0.0
    gaps = gaps[gaps > 1e-9 * gaps.max()]
    steps = gaps / gaps.min()
    return gaps.min() if np.allclose(steps, steps.round(), 0, 1e-4) else 0.0


def _repeated_levels(values: np.ndarray) -> np.ndarray:
    """The levels of a column that takes only a few values. Any other column has none."""
    levels, counts = np.unique(values, return_counts=True)
    return levels[(counts > 1) & (2 * counts[counts > 1].sum() > len(values))]
