"""Find the rows of a table that look unlike the others, whatever language they are in."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from fisheral.cli.table import BLANKS, Table
from fisheral.typing import Bool, Positions

_MOST_LEVELS = 12


class Appearance:
    """How the rows of a table look. Rows are counted from 0.

    Args:
        table, names: the table, and the columns to look at.
        numbers: the values of those of the columns that hold numbers.
        sample: the rows that show what is usual in a column.

    Attributes:
        odd: for each column, the rows whose cell is unlike most, as `Mean` is among `s1`, `s2`.
        stands_out: whether each row is odd in some column.
        has_wordy_name: whether each row has a name without digits. A numbered name suggests data.
        levels: for each level of a text column that has only a few, that column, the level and
            the rows that have it.
    """

    def __init__(
        self, table: Table, names: list[str], numbers: pd.DataFrame, sample: Positions
    ) -> None:
        self.odd: list[Positions] = []
        self.levels: list[tuple[pd.Series, str, Positions]] = []
        self.has_wordy_name = np.zeros(len(table), bool)
        for name in names:
            if name in numbers:
                # A word among numbers is odd. A blank is not, unless it stands for a row's name.
                odd = np.isnan(numbers[name].to_numpy())
                odd[odd] = ~table.part(odd).written(name).isin(BLANKS) | (name == names[0])
            else:
                odd = self._examine_text(table.text(name), sample)
            if odd.mean() <= 0.5:
                self.odd.append(np.flatnonzero(odd))
        self.stands_out = np.isin(np.arange(len(table)), np.concatenate([[], *self.odd]))

    def _examine_text(self, text: pd.Series, sample: Positions) -> Bool[np.ndarray, " example"]:
        """Note a column's levels or names, and return which of its cells are odd."""
        sampled = text.iloc[sample]
        odd = ~text.str.fullmatch(Counter(map(_pattern, sampled)).most_common(1)[0][0]).to_numpy()
        if odd.mean() > 0.5:  # there is no usual pattern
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
