"""Find the rows of a table that look unlike the others, whatever language they are in."""

import re
from collections import Counter

import numpy as np
import pandas as pd
from jaxtyping import Bool

from fisheral.cli.statistics import Numbers
from fisheral.cli.table import BLANKS, Table
from fisheral.typing import Positions

_MOST_LEVELS = 12


class Appearance:
    """How the rows of a table look in the columns `names`. Rows are counted from 0.

    Attributes:
        odd: for each column, the rows whose cell is unlike most, as `Mean` is among `s1`, `s2`.
        stands_out: whether each row is odd in some column.
        trailing: the unbroken run of rows that stand out at the end of the table.
        has_wordy_name: whether each row has a name without digits. A numbered name suggests data.
        levels: for each level of a text column that has only a few, that column, the level and
            the rows that have it.
    """

    def __init__(self, table: Table, names: list[str], numbers: Numbers) -> None:
        self.size = len(table)
        self.odd: list[Positions] = []
        self.levels: list[tuple[pd.Series, str, Positions]] = []
        self.has_wordy_name = np.zeros(self.size, bool)
        for name in names:
            if name in numbers.names:
                # A word among numbers is odd. A blank is not, unless it stands for a row's name.
                odd = np.isnan(numbers.values[:, numbers.names.index(name)])
                if name != names[0]:
                    odd[odd] = ~table.part(odd).written(name).isin(BLANKS)
            else:
                odd = self._examine_text(table.text(name), numbers.sample)
            if 0 < odd.sum() <= self.size / 2:
                self.odd.append(np.flatnonzero(odd))
        self.stands_out = np.isin(np.arange(self.size), np.concatenate([[], *self.odd]))
        self.trailing = np.flatnonzero(np.logical_and.accumulate(self.stands_out[::-1])[::-1])

    def levels_named_by(self, row: int) -> list[Positions]:
        """Return the rows of each level that this row mentions, as "north mean" does "north"."""
        return [rows for text, level, rows in self.levels if level and level in text.iloc[row]]

    def _examine_text(self, text: pd.Series, sample: Positions) -> Bool[np.ndarray, " example"]:
        """Note a column's levels or names, and return which of its cells are odd."""
        sampled = text.iloc[sample]
        odd = ~text.str.fullmatch(Counter(map(_pattern, sampled)).most_common(1)[0][0]).to_numpy()
        if 2 * odd.sum() > self.size:  # there is no usual pattern
            odd = (text == "").to_numpy()
        if sampled.nunique() > min(_MOST_LEVELS, len(sampled) / 2):
            self.has_wordy_name |= text.str.fullmatch(r"\D+").to_numpy()
            return odd
        self.levels += [(text, level, np.flatnonzero(text == level)) for level in sampled.unique()]
        return odd | ~text.duplicated(keep=False).to_numpy()


def _pattern(name: str) -> str:
    """Return a regular expression for names with digits, words and spaces in this order."""
    kinds = r"\d+", r"\s+", r"[^\d\s]+"
    parts = re.finditer("|".join(f"({kind})" for kind in kinds), name)
    return "".join(kinds[(part.lastindex or 1) - 1] for part in parts)
