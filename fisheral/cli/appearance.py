"""Which rows of a table look unlike the others, whatever language their names are in."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from fisheral.cli.statistics import Numbers
from fisheral.cli.table import BLANKS, Table

_MOST_LEVELS = 12


class Appearance:
    """How the rows look in the columns `names`. Rows are counted from 0.

    Attributes:
        odd: for each column, the rows whose cell is unlike most, as `Mean` is among `s1`, `s2`.
        apart: whether each row is odd in some column.
        closing: the rows that are apart and end the table.
        named: whether each row has a name without digits. A numbered name suggests data.
        levels: for each level of a text column that has only a few, that column, the level and
            the rows that have it.
    """

    def __init__(self, table: Table, names: list[str], numbers: Numbers) -> None:
        self.size = len(table)
        self.odd: list[np.ndarray] = []
        self.levels: list[tuple[pd.Series, str, np.ndarray]] = []
        self.named = np.zeros(self.size, bool)
        for name in names:
            if name in numbers.names:
                # A word among numbers is odd. A blank is not, unless it stands for a row's name.
                odd = np.isnan(numbers.values[:, numbers.names.index(name)])
                if name != names[0]:
                    odd[odd] = ~table.part(odd).written(name).isin(BLANKS)
            else:
                odd = self._look_at_text(table.text(name), numbers.sample)
            if 0 < odd.sum() <= self.size / 2:
                self.odd.append(np.flatnonzero(odd))
        self.apart = np.isin(np.arange(self.size), np.concatenate([[], *self.odd]))
        self.closing = np.flatnonzero(np.logical_and.accumulate(self.apart[::-1])[::-1])

    def levels_named_by(self, row: int) -> list[np.ndarray]:
        """The rows of each level that is part of this row's cell, as "north" is of "north mean"."""
        return [rows for text, level, rows in self.levels if level and level in text.iloc[row]]

    def _look_at_text(self, text: pd.Series, sample: np.ndarray) -> np.ndarray:
        """Note a column's levels or names, and return which of its cells are odd."""
        some = text.iloc[sample]
        odd = ~text.str.fullmatch(Counter(map(_shape, some)).most_common(1)[0][0]).to_numpy()
        if 2 * odd.sum() > self.size:  # there is no usual shape
            odd = (text == "").to_numpy()
        if some.nunique() > min(_MOST_LEVELS, len(some) / 2):
            self.named |= text.str.fullmatch(r"\D+").to_numpy()
            return odd
        self.levels += [(text, level, np.flatnonzero(text == level)) for level in some.unique()]
        return odd | ~text.duplicated(keep=False).to_numpy()


def _shape(name: str) -> str:
    """The pattern of names like this one, with digits, words and spaces in the same order."""
    kinds = r"\d+", r"\s+", r"[^\d\s]+"
    parts = re.finditer("|".join(f"({kind})" for kind in kinds), name)
    return "".join(kinds[(part.lastindex or 1) - 1] for part in parts)
