"""Test whether a row's numbers are a statistic of other rows, and whether that is chance."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from fisheral.cli.numerals import last_digits
from fisheral.typing import Float, Int, Positions

Values: TypeAlias = Float[np.ndarray, "example column"]

_STATISTICS: dict[str, Callable[[Values], Float[np.ndarray, " column"]]] = {
    "sum": lambda rows: np.nansum(rows, axis=0),
    "mean": lambda rows: np.nanmean(rows, axis=0),
    "median": lambda rows: np.nanmedian(rows, axis=0),
    "standard deviation": lambda rows: np.nanstd(rows, axis=0, ddof=1),
    "population's standard deviation": lambda rows: np.nanstd(rows, axis=0),
    "standard error": lambda rows: np.sqrt(np.nanvar(rows, 0, ddof=1) / np.isfinite(rows).sum(0)),
    "variance": lambda rows: np.nanvar(rows, axis=0, ddof=1),
    "count": lambda rows: np.isfinite(rows).sum(axis=0),
    "minimum": lambda rows: np.nanmin(rows, axis=0),
    "maximum": lambda rows: np.nanmax(rows, axis=0),
    "lower quartile": lambda rows: np.nanquantile(rows, 0.25, axis=0),
    "upper quartile": lambda rows: np.nanquantile(rows, 0.75, axis=0),
}


class Match(NamedTuple):
    """How a row agrees with a statistic of other rows.

    Attributes:
        inexact: whether some number disagrees, as in a total that is out of date.
        chance: roughly the probability that a row of data agrees so closely.
        like_data: whether a row of data could well agree so: the centre point of a design, or a
            second measurement of the least or the greatest values.
        outlying: whether it is a sum far beyond the values that it adds up.
        rows: the row, and any that follow it with other statistics of the same group.
    """

    inexact: bool
    chance: float
    statistic: str
    like_data: bool
    outlying: bool
    rows: list[int]

    def followed_by(self, more: "Match") -> "Match":
        """Return the match of these rows and the next ones together."""
        return self._replace(
            chance=self.chance * more.chance,
            like_data=self.like_data and more.like_data,
            rows=self.rows + more.rows,
        )


def best(matches: Iterable[Match | None]) -> Match | None:
    """Prefer an exact match, then the one least likely by chance, and then the longest."""
    return min(
        filter(None, matches), key=lambda m: (m.inexact, m.chance, -len(m.rows)), default=None
    )


class Numbers:
    """Some numeric columns of a table. Rows are counted from 0.

    Args:
        decimals: how many decimals are usually written in each column, final zeros included.

    Attributes:
        values: the numbers, with NaN where a cell holds none.
        sample: some of the rows, which show what is usual in each column.
        usual_unit: the usual place value of a number's last digit.
        spacing: the step of the grid on which a column's values lie, or 0.
        has_levels: whether most of a column's values recur.
    """

    def __init__(
        self, values: Values, sample: Positions, decimals: Int[np.ndarray, " column"]
    ) -> None:
        self.values = np.where(np.abs(values) < 1e100, values, np.nan)  # squares must not overflow
        self.sample = self.values[sample]
        columns = [pd.Series(column).dropna() for column in self.sample.T]
        units = np.nanquantile(last_digits(self.sample), 0.5, axis=0, method="lower")
        self.usual_unit = np.where(decimals > 0, np.fmin(units, 10.0**-decimals), units)
        self.spacing = np.array([_spacing(column) for column in columns])
        self.has_levels = np.array([cells.duplicated(keep=False).mean() > 0.5 for cells in columns])

    def likeliest_summaries(self) -> Positions:
        """Return the three rows that are closest to the sum or the mean of all rows above."""
        distance = np.full(len(self.values), np.nan)
        for column in self.values.T:
            sums, counts = np.nancumsum(column)[:-1], np.isfinite(column).cumsum()[:-1]
            gaps = np.fmin(abs(column[1:] - sums), abs(column[1:] - sums / counts))
            distance[5:] = np.fmax(distance[5:], gaps[4:] / np.nanstd(column))
        return np.sort(np.argpartition(distance, 2)[:3])

    def match(self, row: int, group: Positions, any_statistic: bool) -> Match | None:
        """Return the statistic of a group that `row` agrees with best, allowing for rounding.

        In one column, a row of data agrees with a probability of about w / (2.5 sd), which is the
        peak of a normal density times the width w of the agreement. That width is twice the gap to
        the statistic, and at least the column's resolution. A match's chance is the product of
        these probabilities over the columns in which a design would not put that value anyway.

        Without `any_statistic`, only the sum and the mean are tried.
        """
        if len(group) < 2:
            return None
        value, others = self.values[row], np.asfortranarray(self.values[group])
        mean, sd = np.nanmean(others, axis=0), np.nan_to_num(np.nanstd(others, axis=0, ddof=1))
        low, high = np.nanmin(others, axis=0), np.nanmax(others, axis=0)
        varying = np.isfinite(value) & ((value != low) | (value != high))

        # A design would put there one of its levels, equal parts of a mixture, or the middle of
        # its range.
        recurs = ((self.sample == value).sum(axis=0) > 1) | ((value == value[:, None]).sum(0) > 1)
        middle = abs(value - (low + high) / 2) <= 1e-6 * (high - low)
        planned = varying & np.where(self.has_levels, recurs | middle, middle & (len(group) > 2))

        # Nobody rounds the mean of zeros and ones to a whole number.
        unit = np.minimum(last_digits(value), np.maximum(1, self.usual_unit))
        rounding = np.where(unit < 1, unit / 2, np.minimum(unit / 2, sd / 4)) + 1e-7 * abs(value)
        # The statistic may have been taken before the other rows were rounded.
        slack = np.where(self.usual_unit < 1, self.usual_unit, 0) / np.sqrt(len(group))
        resolution = np.maximum(self.spacing, np.minimum(unit, self.usual_unit))
        spread = np.maximum(2.5 * sd, abs(value - mean))
        ties = np.maximum((others == value).mean(axis=0), 1e-8)

        matches = []
        for name in _STATISTICS if any_statistic else ("sum", "mean"):
            gap = abs(value - _STATISTICS[name](others))
            if name == "sum" and (gap <= abs(value - mean)).any():
                gap = np.minimum(gap, abs(value - mean))  # totals may average some columns
            agrees = varying & (gap <= rounding + slack * (len(group) if name == "sum" else 1))
            exact = agrees.any() and (agrees == varying).all()
            evidence = agrees & ~planned
            chance = np.clip(np.maximum(2 * gap, resolution) / spread, ties, 1)[evidence].prod()

            # A sum or a mean may be out of date, or have other numbers beside it.
            close = (agrees | ~varying | (gap < abs(value) / 4))[np.isfinite(value)]
            beyond = (abs(value) > 2 * np.maximum(-low, high))[np.isfinite(value)]
            outlying = name == "sum" and (beyond & close).any() and close.mean() > 0.5
            near = varying.sum() > 1 and (gap <= 0.15 * sd)[varying].all() and not planned.any()
            partly = chance < 1e-4 and agrees.sum() >= (varying & ~agrees).sum()

            # A centre point's label can equal the mean, but has no more digits than the others.
            finer = (evidence & (unit < self.usual_unit / 2)).any()
            centre = planned.any() and evidence.sum() <= 1 and not finer and not outlying
            if exact or outlying or (name == "mean" and (near or partly)):
                like_data = centre or name in ("minimum", "maximum")
                matches.append(Match(not exact, chance, name, like_data, outlying, [row]))
        return best(matches)


def _spacing(values: pd.Series) -> float:
    """Return the step of the grid on which all the values lie, or 0 if there is none."""
    gaps = np.diff(np.unique(values))
    step = gaps[gaps > 1e-9 * gaps.max(initial=0)].min(initial=np.inf)
    return step if len(gaps) and np.allclose(gaps / step, (gaps / step).round(), 0, 1e-4) else 0.0
