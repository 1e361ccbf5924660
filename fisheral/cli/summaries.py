"""Rows of totals, means and other statistics, which must not be taken for measurements.

A row is a summary only if its numbers are a statistic of other rows, so its name may be in any
language. How the row looks decides how strong that agreement has to be. A row that is surely a
summary is left out, and one that could also be data stops the command.
"""

import math
import re
import shlex
import warnings
from collections.abc import Collection

import numpy as np
import pandas as pd

from fisheral.cli.appearance import Appearance
from fisheral.cli.layout import SAMPLE_LINES, name_key
from fisheral.cli.statistics import Match, Numbers, best
from fisheral.cli.table import BLANKS, Table
from fisheral.errors import InputError
from fisheral.typing import Bool, Positions

_MOST_COLUMNS = 8
_LAST_ROWS = 12
_MANY_ROWS = 100_000

# Probabilities that rows of data would agree so well with a statistic.
_RARE, _VERY_RARE, _NEGLIGIBLE = 1e-2, 1e-3, 1e-4

_OPENING = "sum", "mean", "count"
"""The statistics that may start a run of summaries on weak evidence, which the next rows add to."""

_WEAKEST = {"sum": 1.0, "mean": 1.0, "median": 0.05}
"""The greatest chance at which agreement with these statistics counts. Others need more evidence,
since an extreme or a quartile is often just a value that was measured twice."""


def leave_out_summaries(
    table: Table, expected: Collection[str], data_rows: Collection[int]
) -> None:
    """Remove the rows that are surely summaries of other rows, and tell the user.

    Args:
        table: the table, which is changed in place.
        expected: the columns that the command needs, which are examined first.
        data_rows: rows that the user has declared to be data, by their numbers in the file.

    Raises:
        InputError: if a row could be either a summary or data.
    """
    rows = table.frame.index
    sample = np.union1d(np.arange(len(rows))[:SAMPLE_LINES], np.arange(len(rows))[-_LAST_ROWS:])
    names = _columns_to_examine(table, expected)
    numeric = [name for name in names if _is_mostly_numbers(table.part(sample), name)]
    if len(table) < 3 or not numeric:
        return
    values = pd.DataFrame({name: table.rough_numbers(name) for name in numeric})
    decimals = [_usual_decimals(table.part(sample).text(name)) for name in numeric]
    with warnings.catch_warnings(action="ignore"):  # a column may be blank in a group of rows
        numbers = Numbers(values.to_numpy(), sample, np.array(decimals))
        search = _Search(numbers, Appearance(table, names, values, sample), ~rows.isin(data_rows))
        search.run()
    if doubtful := sorted(search.doubts):
        keep = shlex.quote(f"{table.path}:{','.join(map(str, rows[doubtful]))}")
        raise InputError(
            f"{table.place(rows[doubtful[0]])} {search.doubts[doubtful[0]]}, so it may be a "
            f"summary and not data. Remove it, or if it is data, pass --data-row {keep}."
        )
    table.leave_out(rows[~search.is_data], "totals or averages")


def _columns_to_examine(table: Table, expected: Collection[str]) -> list[str]:
    """Return the first column, which often names the rows, the expected ones, and some others."""
    compound = re.compile(r"\w*(list|struct|map|binary|extension)")  # neither numbers nor names
    names = [name for name, kind in table.frame.dtypes.items() if not compound.match(str(kind))]
    needed = [name for name in names if name_key(name) in map(name_key, expected)]
    others = names if len(table) < _MANY_ROWS or not needed else []
    return list(dict.fromkeys([*names[:1], *needed, *others]))[:_MOST_COLUMNS]


def _is_mostly_numbers(table: Table, name: str) -> bool:
    return 2 * table.rough_numbers(name).count() > (~table.text(name).isin(BLANKS)).sum()


def _usual_decimals(text: pd.Series) -> int:
    return int(text.str.extract(r"[.,](\d+)$")[0].str.len().fillna(0).median())


class _Search:
    """The search for one table's summaries. Rows are counted from 0.

    Attributes:
        is_open: whether each row may yet be suspected. The user has declared the others to be
            data, or they have been judged.
        is_data: false for the rows that are surely summaries.
        doubts: the rows that may be summaries, and why.
    """

    def __init__(
        self, numbers: Numbers, looks: Appearance, is_open: Bool[np.ndarray, " example"]
    ) -> None:
        self.numbers, self.looks, self.is_open = numbers, looks, is_open
        self.rows = np.arange(len(is_open))
        self.is_data = np.ones(len(is_open), bool)
        self.doubts: dict[int, str] = {}

    def run(self) -> None:
        """Examine the rows that look alike, and then singly those where a grand total could be."""
        for rows in self.looks.odd:
            self._examine(rows, patience=20)
        for _, _, rows in self.looks.levels:
            self._examine(rows, patience=2)
        last = self.rows[-_LAST_ROWS:]
        costly = (len(self.rows) >= _MANY_ROWS) & ~self.looks.stands_out[last] & (last < last[-1])
        for row in (*last[~costly], 0, *self.numbers.likeliest_summaries()):
            self._examine(np.array([row]), patience=1)

        # An odd row below a closing summary may be a statistic that is not known here.
        trailing = last[np.logical_and.accumulate(self.looks.stands_out[last][::-1])[::-1]]
        below = trailing[np.logical_or.accumulate(~self.is_data[trailing]) & self.is_open[trailing]]
        self._doubt([row for row in below if np.isfinite(self.numbers.values[row]).any()])

    def _examine(self, suspects: Positions, patience: int) -> None:
        """Compare each suspect with the rows that it could summarise, and judge those that agree.

        The search is given up after `patience` of them, and two more for each row that agrees.
        """
        suspects = suspects[self.is_open[suspects]]
        bounds = [-1, *suspects.tolist(), len(self.rows)]
        matches: list[Match] = []
        usable = self.is_data.copy()
        for i, row in enumerate(suspects):
            if i >= patience:
                break
            groups = [self.rows[bounds[i] + 1 : row]]
            if len(suspects) > 1 or row == 0:  # a summary may also head its group
                groups.append(self.rows[row + 1 : bounds[i + 2]])
            if self.looks.stands_out[row] and (len(suspects) - 1) * len(self.rows) < 1e6:
                groups += self._wide_groups(row)
            if usable[row] and (match := best(self._match(row, g[usable[g]]) for g in groups)):
                matches.append(match)
                usable[match.rows] = False
                patience += 2 * len(match.rows)

        # One small group is little evidence, so subtotals are judged together. Each had several
        # groups and statistics to agree with.
        chances = [min(1, 3 * match.chance) for match in matches if not match.inexact]
        if len(chances) > 1 and math.prod(chances) < _VERY_RARE and usable[suspects].mean() <= 0.1:
            self._doubt(suspects[usable[suspects]].tolist())
            like_data = all(match.like_data for match in matches)
            for match in matches:
                self._record(match._replace(like_data=like_data), math.prod(chances) < _NEGLIGIBLE)
        else:
            for match in matches:
                self._judge(match, alone=len(suspects) == 1)

    def _wide_groups(self, row: int) -> list[Positions]:
        """Return the rows above this one, all ordinary rows, and each level that it mentions."""
        named = [rows for text, name, rows in self.looks.levels if name and name in text.iloc[row]]
        ordinary = [rows[~self.looks.stands_out[rows]] for rows in (self.rows, *named)]
        return [self.rows[:row], *ordinary]

    def _match(self, start: int, group: Positions) -> Match | None:
        """Match a row with a group, together with further statistics of it in the next rows."""
        odd = self.looks.stands_out
        match = self.numbers.match(start, group, any_statistic=odd[start])
        if match is None or (match.chance > 0.1 and match.statistic not in _OPENING):
            return None
        for row in () if match.inexact else range(start + 1, len(self.rows)):
            more = self.is_open[row] and row not in group and self.numbers.match(row, group, True)
            if not more or more.inexact or not (odd[row] or more.chance < _RARE):
                break
            match = match.followed_by(more)
        return match if match.chance <= _WEAKEST.get(match.statistic, _VERY_RARE) else None

    def _judge(self, match: Match, alone: bool) -> None:
        """Decide whether the rows of a match are summaries, are in doubt, or stand as data.

        Away from the table's ends, many rows had an equal opportunity to agree by chance: all
        that stand out if the match does, and otherwise all rows. Their number multiplies that
        chance, as in a Bonferroni correction. `alone` says that it was the only suspect.
        """
        start, stop = match.rows[0], match.rows[-1] + 1
        ordinary = self.is_data & ~self.looks.stands_out
        at_end = start == 0 or (len(self.rows) - stop < _LAST_ROWS and not ordinary[stop:].any())
        if at_end and not alone:
            return  # it is examined again by itself, against the whole table
        if self.looks.stands_out[start]:
            chance = match.chance * (1 if at_end else self.looks.stands_out.sum())
            # Rows of data gather around their mean, but not around their sum.
            limit = _RARE if at_end or match.statistic == "sum" else _VERY_RARE
            if at_end or chance < _RARE:
                self._record(match, chance < limit)
        else:
            chance = match.chance * (1 if at_end else len(self.rows))
            named = at_end and self.looks.has_wordy_name[start]
            # A table that is sorted by size may well start with a value near the sum of the rest.
            total = at_end and match.outlying and (not match.inexact or (named and start > 0))
            if total or chance < (_NEGLIGIBLE if match.inexact else _VERY_RARE):
                self._record(match, named and chance < _NEGLIGIBLE)

    def _record(self, match: Match, certain: bool) -> None:
        """Leave out the rows of a match if it is `certain` and clear, or else put them in doubt."""
        if certain and not match.inexact and not match.like_data:
            self.is_data[match.rows] = self.is_open[match.rows] = False
        else:
            verb = "is near" if match.inexact else "holds"
            self._doubt(match.rows, f"{verb} the {match.statistic}")

    def _doubt(self, rows: list[int], reason: str = "stands among statistics") -> None:
        self.doubts |= dict.fromkeys(rows, f"{reason} of other rows")
        self.is_open[rows] = False
