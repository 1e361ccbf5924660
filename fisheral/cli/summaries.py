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
from jaxtyping import Bool

from fisheral.cli.appearance import Appearance
from fisheral.cli.layout import SAMPLE_LINES, name_key
from fisheral.cli.statistics import COUNT, MEAN, MEDIAN, SUM, Match, Numbers
from fisheral.cli.table import BLANKS, Table
from fisheral.errors import InputError
from fisheral.typing import Positions

_MOST_COLUMNS = 8
_LAST_ROWS = 12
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
        return math.prod(match.chance for match in self.matches)

    @property
    def could_be_data(self) -> bool:
        return not self.matches[0].exact or all(match.centre for match in self.matches)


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
    sample = np.union1d(np.arange(len(table))[:SAMPLE_LINES], np.arange(len(table))[-_LAST_ROWS:])
    names = _columns_to_examine(table, expected)
    numeric = _numeric_columns(table.part(sample), names)
    if len(table) < 3 or not numeric:
        return
    numbers = Numbers(table, numeric, sample)
    rows = table.frame.index
    search = _Search(numbers, Appearance(table, names, numbers), rows.isin(data_rows))
    search.run()
    if search.ambiguous:
        first = min(search.ambiguous)
        listed = ",".join(str(rows[row]) for row in sorted(search.ambiguous))
        keep = shlex.quote(f"{table.path}:{listed}")
        raise InputError(
            f"{table.place(rows[first])} {search.ambiguous[first]}, so it may be a summary and not "
            f"data. Remove it, or if it is data, pass --data-row {keep}."
        )
    table.leave_out(rows[~search.is_data], "totals or averages")


def _columns_to_examine(table: Table, expected: Collection[str]) -> list[str]:
    """Return the first column, which often names the rows, the expected ones, and some others."""
    names = [name for name, kind in table.frame.dtypes.items() if not _COMPOUND.match(str(kind))]
    needed = [name for name in names if name_key(name) in map(name_key, expected)]
    others = names if len(table) < _MANY_ROWS or not needed else []
    return list(dict.fromkeys([*names[:1], *needed, *others]))[:_MOST_COLUMNS]


def _numeric_columns(table: Table, names: list[str]) -> list[str]:
    """Return those of the columns in which most cells that are not blank hold numbers."""
    return [
        name
        for name in names
        if 2 * table.numerals(name).notna().sum() > (~table.text(name).isin(BLANKS)).sum()
    ]


class _Search:
    """The search for one table's summaries. Rows are counted from 0.

    Attributes:
        declared: whether the user says that each row is data.
        is_data: false for the rows that are surely summaries.
        ambiguous: the rows that may be summaries, and why.
    """

    def __init__(
        self, numbers: Numbers, appearance: Appearance, declared: Bool[np.ndarray, " example"]
    ) -> None:
        self.numbers, self.appearance, self.declared = numbers, appearance, declared
        self.size = len(declared)
        self.is_data = np.ones(self.size, bool)
        self.ambiguous: dict[int, str] = {}

    def run(self) -> None:
        """Classify every row. Subtotals are sought first, since a grand total leaves them out."""
        for rows in self.appearance.odd:
            self._search_similar_rows(rows, patience=20)
        for _, _, rows in self.appearance.levels:
            if 2 <= len(rows) <= self.size / 2:
                self._search_similar_rows(rows, patience=2)
        self._search_ends()
        for row in self.numbers.likeliest_summaries(3):
            if block := self._best_block(row, self._wide_groups(row)):
                self._judge(block, self.size)
        self._flag_trailing_rows()

    def _search_ends(self) -> None:
        """Test the last few rows and the first, where a summary of the whole table would be."""
        trailing = self.appearance.trailing[-_LAST_ROWS:]
        last = _LAST_ROWS if self.size < _MANY_ROWS else max(1, len(trailing))
        for row in (*range(max(1, self.size - last), self.size), 0):
            if block := self._best_block(row, self._wide_groups(row)):
                at_an_end = row in (0, *trailing) or not self.is_data[block.stop :].any()
                self._judge(block, 1 if at_an_end else self.size)

    def _search_similar_rows(self, rows: Positions, patience: int) -> None:
        """Test whether rows that look alike each close or open a group of rows, as subtotals do.

        They are judged together, because one small group is little evidence. The search is given up
        if the first `patience` of them agree with nothing.
        """
        rows = rows[self.is_data[rows] & ~self.declared[rows]]
        before = self.is_data.copy()
        blocks: list[_Block] = []
        tried = 0
        for above, row, below in zip([-1, *rows], rows, [*rows[1:], self.size], strict=False):
            if tried >= patience + 2 * len(blocks):
                break
            if not self.is_data[row]:
                continue
            tried += 1
            groups = [np.arange(above + 1, row), np.arange(row + 1, below)]
            if self.appearance.stands_out[row] and len(rows) * self.size < 1e6:
                groups += self._wide_groups(row)
            if block := self._best_block(row, groups):
                blocks.append(block)
                self.is_data[block.start : block.stop] = False
        unmatched = rows[self.is_data[rows]]
        self.is_data = before
        exact = [block for block in blocks if block.matches[0].exact]
        # Each row had several groups and statistics to agree with.
        chance = math.prod(min(1, 3 * block.chance) for block in exact)
        if len(exact) > 1 and len(unmatched) <= len(rows) / 10 and chance < _VERY_RARE:
            certain = chance < _NEGLIGIBLE and not all(block.could_be_data for block in exact)
            for block in blocks:
                self._record(block, certain and block.matches[0].exact)
            self.ambiguous |= dict.fromkeys(unmatched, "looks like rows that are statistics")
            return
        for block in blocks:
            inner = block.start not in (0, *self.appearance.trailing[-_LAST_ROWS:])
            if (
                inner
                and self.appearance.stands_out[block.start]
                and (chance := block.chance * len(rows)) < _RARE
            ):
                # Rows of data gather around their mean, but not around their sum.
                certain = chance < _VERY_RARE or block.matches[0].statistic == SUM
                self._record(block, certain and not block.could_be_data)

    def _wide_groups(self, row: int) -> list[Positions]:
        """Return the sets of rows, from anywhere in the table, that `row` could summarise."""
        groups = [np.arange(row) if row else np.arange(1, self.size)]
        if self.appearance.stands_out[row]:
            parts = np.arange(self.size), *self.appearance.levels_named_by(row)
            groups += [rows[~self.appearance.stands_out[rows]] for rows in parts]
        return groups

    def _best_block(self, start: int, groups: list[Positions]) -> _Block | None:
        """Return the run of statistics from `start` on that agrees best with one of the groups."""
        blocks = []
        for group in groups:
            others = group[self.is_data[group]]
            matches: list[Match] = []
            for row in range(start, self.size):
                if self.declared[row] or not self.is_data[row] or row in self.ambiguous:
                    break
                match = self.numbers.match(
                    row, others, self.appearance.stands_out[row] or bool(matches)
                )
                if match is None or not self._continues(row, match, matches):
                    break
                matches.append(match)
            # An extreme or a quartile by itself is often just a value that was measured twice.
            block = _Block(start, matches)
            kinds = {match.statistic for match in matches}
            if kinds & {SUM, MEAN} or block.chance < (_UNLIKELY if MEDIAN in kinds else _VERY_RARE):
                blocks.append(block)
        return min(
            blocks, key=lambda block: (not block.matches[0].exact, block.chance), default=None
        )

    def _continues(self, row: int, match: Match, earlier: list[Match]) -> bool:
        """Return whether a row opens a block of statistics, or follows the `earlier` ones in it."""
        if not earlier:
            # A table that is sorted by size may well start with a very large value.
            if not self.appearance.stands_out[row]:
                return match.exact or (match.outlying and row > 0) or match.chance < _NEGLIGIBLE
            # Where values repeat, a row of data is often their least or their greatest.
            return match.statistic in (SUM, MEAN, COUNT) or match.chance < 2 * _UNLIKELY
        new = match.statistic not in [other.statistic for other in earlier]
        return match.exact and new and bool(self.appearance.stands_out[row] or match.chance < _RARE)

    def _judge(self, block: _Block, tries: int) -> None:
        """Decide whether a block is a summary, is ambiguous, or stands as data.

        `tries` counts the rows that had an equal opportunity to agree by chance. It multiplies
        that chance, as in a Bonferroni correction. It is 1 at an end of the table.
        """
        first, chance = block.matches[0], block.chance * tries
        if self.appearance.stands_out[block.start]:
            if tries == 1 or chance < _RARE:
                self._record(block, chance < _RARE and not block.could_be_data)
        elif chance < _VERY_RARE or (first.exact and first.outlying and tries == 1):
            named = self.appearance.has_wordy_name[block.start] and tries == 1
            self._record(block, named and chance < _NEGLIGIBLE and not block.could_be_data)
        elif first.outlying and tries == 1 and self.appearance.has_wordy_name[block.start]:
            self._record(block, False)

    def _record(self, block: _Block, certain: bool) -> None:
        """Note that a block's rows are summaries if that is `certain`, and else ambiguous."""
        if certain:
            self.is_data[block.start : block.stop] = False
            return
        for row, match in enumerate(block.matches, block.start):
            verb = "holds" if match.exact else "is near"
            side = "above" if row else "below"
            self.ambiguous[row] = f"{verb} the {match.statistic} of the rows {side}"

    def _flag_trailing_rows(self) -> None:
        """Mark odd rows below a final summary as ambiguous: they may be unknown statistics."""
        trailing = self.appearance.trailing
        for row in trailing[np.logical_or.accumulate(~self.is_data[trailing])]:
            has_numbers = np.isfinite(self.numbers.values[row]).any()
            if self.is_data[row] and has_numbers and not self.declared[row]:
                self.ambiguous.setdefault(row, "stands among statistics of the rows above")
