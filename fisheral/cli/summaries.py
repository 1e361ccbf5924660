"""Rows of totals, means and other statistics, which must not be taken for measurements.

A row is a summary only if its numbers are a statistic of other rows, so its name may be in any
language. How the row looks decides how strong that agreement has to be. A row that is surely a
summary is left out, and one that could also be data stops the command.
"""

import math
import re
import shlex
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from fisheral.cli.appearance import Appearance
from fisheral.cli.layout import SAMPLE_LINES, plain
from fisheral.cli.statistics import COUNT, MEAN, MEDIAN, SUM, Match, Numbers
from fisheral.cli.table import BLANKS, Table
from fisheral.errors import InputError

_MOST_COLUMNS = 8
_CLOSING_ROWS = 12
_MANY_ROWS = 100_000
_COMPOUND = re.compile(r"\w*(list|struct|map|binary|extension)")
"""Parquet's types that are neither numbers nor names."""

# Probabilities that rows of data would agree so well with a statistic.
_UNLIKELY, _RARE, _VERY_RARE, _NEGLIGIBLE = 0.05, 1e-2, 1e-3, 1e-4


class _Block(NamedTuple):
    """Consecutive rows from `start`, counted from 0, that are statistics of the same rows."""

    start: int
    matches: list[Match]

    @property
    def stop(self) -> int:
        return self.start + len(self.matches)

    @property
    def chance(self) -> float:
        return math.prod(own.chance for own in self.matches)

    @property
    def could_be_data(self) -> bool:
        return not self.matches[0].exact or all(own.centre for own in self.matches)


def leave_out_summaries(table: Table, wanted: Collection[str], data_rows: Collection[int]) -> None:
    """`wanted` are the columns that matter most, and the user says that `data_rows` are data."""
    sample = np.union1d(
        np.arange(len(table))[:SAMPLE_LINES], np.arange(len(table))[-_CLOSING_ROWS:]
    )
    names, some = _telling_columns(table, wanted), table.part(sample)
    numeric = [name for name in names if _is_numeric(some, name)]
    if len(table) < 3 or not numeric:
        return
    numbers, rows = Numbers(table, numeric, sample), table.frame.index
    search = _Search(numbers, Appearance(table, names, numbers), rows.isin(data_rows))
    search.run()
    if search.doubts:
        first = min(search.doubts)
        listed = ",".join(str(rows[own]) for own in sorted(search.doubts))
        keep = shlex.quote(f"{table.path}:{listed}")
        raise InputError(
            f"{table.place(rows[first])} {search.doubts[first]}, so it may be a summary and not "
            f"data. Remove it, or if it is data, pass --data-row {keep}."
        )
    table.skip(rows[~search.is_data], "totals or averages")


def _telling_columns(table: Table, wanted: Collection[str]) -> list[str]:
    """The first column, which often names the rows, then the wanted ones, then some others."""
    names = [name for name, kind in table.frame.dtypes.items() if not _COMPOUND.match(str(kind))]
    needed = [name for name in names if plain(name) in map(plain, wanted)]
    others = names if len(table) < _MANY_ROWS or not needed else []
    return list(dict.fromkeys([*names[:1], *needed, *others]))[:_MOST_COLUMNS]


def _is_numeric(table: Table, name: str) -> bool:
    return 2 * table.numerals(name).notna().sum() > (~table.text(name).isin(BLANKS)).sum()


class _Search:
    """The search for one table's summaries. Rows are counted from 0.

    Attributes:
        declared: whether the user says that each row is data.
        is_data: false for the rows that are surely summaries.
        doubts: the rows that may be summaries, and why.
    """

    def __init__(self, numbers: Numbers, looks: Appearance, declared: np.ndarray) -> None:
        self.numbers, self.looks, self.declared = numbers, looks, declared
        self.size, self.apart = len(declared), looks.apart
        self.is_data, self.doubts = np.ones(self.size, bool), dict[int, str]()

    def run(self) -> None:
        """Subtotals come first, since a grand total leaves them out."""
        for rows in self.looks.odd:
            self._among_alike(rows, patience=20)
        for _, _, rows in self.looks.levels:
            if 2 <= len(rows) <= self.size / 2:
                self._among_alike(rows, patience=2)
        self._at_the_ends()
        for row in self.numbers.likeliest(3):
            if block := self._block(row, self._whole_table(row)):
                self._judge(block, self.size)
        self._doubt_the_rest()

    def _at_the_ends(self) -> None:
        closing = self.looks.closing[-_CLOSING_ROWS:]
        last = _CLOSING_ROWS if self.size < _MANY_ROWS else max(1, len(closing))
        for row in (*range(max(1, self.size - last), self.size), 0):
            if block := self._block(row, self._whole_table(row)):
                at_an_end = row in (0, *closing) or not self.is_data[block.stop :].any()
                self._judge(block, 1 if at_an_end else self.size)

    def _among_alike(self, rows: np.ndarray, patience: int) -> None:
        """Rows that look alike may each close a group of rows, or open one, as subtotals do.

        They are judged together, because one small group says little. The search is given up if
        the first `patience` of them agree with nothing.
        """
        rows = rows[self.is_data[rows] & ~self.declared[rows]]
        before, blocks, tried = self.is_data.copy(), list[_Block](), 0
        for above, row, below in zip([-1, *rows], rows, [*rows[1:], self.size], strict=False):
            if tried >= patience + 2 * len(blocks):
                break
            if not self.is_data[row]:
                continue
            tried += 1
            groups = [np.arange(above + 1, row), np.arange(row + 1, below)]
            if self.apart[row] and len(rows) * self.size < 1e6:
                groups += self._whole_table(row)
            if block := self._block(row, groups):
                blocks.append(block)
                self.is_data[block.start : block.stop] = False
        unmatched, self.is_data = rows[self.is_data[rows]], before
        exact = [own for own in blocks if own.matches[0].exact]
        # Each row had several groups and statistics to agree with.
        chance = math.prod(min(1, 3 * own.chance) for own in exact)
        if len(exact) > 1 and len(unmatched) <= len(rows) / 10 and chance < _VERY_RARE:
            sure = chance < _NEGLIGIBLE and not all(own.could_be_data for own in exact)
            for block in blocks:
                self._settle(block, sure and block.matches[0].exact)
            self.doubts |= dict.fromkeys(unmatched, "looks like rows that are statistics")
            return
        for block in blocks:
            inner = block.start not in (0, *self.looks.closing[-_CLOSING_ROWS:])
            if inner and self.apart[block.start] and (chance := block.chance * len(rows)) < _RARE:
                # Rows of data gather around their mean, but not around their sum.
                sure = chance < _VERY_RARE or block.matches[0].statistic == SUM
                self._settle(block, sure and not block.could_be_data)

    def _whole_table(self, row: int) -> list[np.ndarray]:
        """The sets of rows, from anywhere in the table, that `row` could sum up."""
        groups = [np.arange(row) if row else np.arange(1, self.size)]
        if self.apart[row]:
            parts = np.arange(self.size), *self.looks.levels_named_by(row)
            groups += [rows[~self.apart[rows]] for rows in parts]
        return groups

    def _block(self, start: int, groups: list[np.ndarray]) -> _Block | None:
        """The statistics from `start` on, of whichever group of rows they agree with best."""
        found = []
        for group in groups:
            others, matches = group[self.is_data[group]], list[Match]()
            for row in range(start, self.size):
                if self.declared[row] or not self.is_data[row] or row in self.doubts:
                    break
                match = self.numbers.match(row, others, self.apart[row] or bool(matches))
                if match is None or not self._continues(row, match, matches):
                    break
                matches.append(match)
            # An extreme or a quartile by itself is often just a value that was measured twice.
            block = _Block(start, matches)
            kinds = {own.statistic for own in matches}
            if kinds & {SUM, MEAN} or block.chance < (_UNLIKELY if MEDIAN in kinds else _VERY_RARE):
                found.append(block)
        return min(found, key=lambda own: (not own.matches[0].exact, own.chance), default=None)

    def _continues(self, row: int, match: Match, earlier: list[Match]) -> bool:
        """Whether a row opens a block of statistics, or follows the `earlier` ones in it."""
        if not earlier:
            if not self.apart[row]:  # a table that is sorted by size may well start with a giant
                return match.exact or (match.outlying and row > 0) or match.chance < _NEGLIGIBLE
            # Where values repeat, a row of data is often their least or their greatest.
            return match.statistic in (SUM, MEAN, COUNT) or match.chance < 2 * _UNLIKELY
        new = match.statistic not in [own.statistic for own in earlier]
        return match.exact and new and bool(self.apart[row] or match.chance < _RARE)

    def _judge(self, block: _Block, tries: int) -> None:
        """Leave a block out, doubt it, or let it stand as data.

        `tries` counts the rows that had an equal opportunity to agree by chance: 1 at an end.
        """
        first, chance = block.matches[0], block.chance * tries
        if self.apart[block.start]:
            if tries == 1 or chance < _RARE:
                self._settle(block, chance < _RARE and not block.could_be_data)
        elif chance < _VERY_RARE or (first.exact and first.outlying and tries == 1):
            named = self.looks.named[block.start] and tries == 1
            self._settle(block, named and chance < _NEGLIGIBLE and not block.could_be_data)
        elif first.outlying and tries == 1 and self.looks.named[block.start]:
            self._settle(block, False)

    def _settle(self, block: _Block, sure: bool) -> None:
        if sure:
            self.is_data[block.start : block.stop] = False
            return
        for row, match in enumerate(block.matches, block.start):
            which = "the rows above" if row else "the rows below"
            self.doubts[row] = f"{'holds' if match.exact else 'is near'} the {match.statistic} of "
            self.doubts[row] += which

    def _doubt_the_rest(self) -> None:
        """A closing block of statistics may go on with some that are not known here."""
        closing = self.looks.closing
        for row in closing[np.logical_or.accumulate(~self.is_data[closing])]:
            has_numbers = np.isfinite(self.numbers.values[row]).any()
            if self.is_data[row] and has_numbers and not self.declared[row]:
                self.doubts.setdefault(row, "stands among statistics of the rows above")
