"""Which candidates are already labelled or ordered, by their ids."""

import numpy as np
import pandas as pd

from fisheral.cli.table import Table
from fisheral.errors import InputError


def among(table: Table, others: list[Table], name: str) -> np.ndarray:
    """Which rows of `table` have an id that one of the `others` has."""
    ids, found = table.ids(name), np.zeros(len(table), bool)
    for other in others:
        theirs = other.ids(name)
        found |= (same := ids.isin(theirs).to_numpy())
        # An id that a spreadsheet has changed would have its row measured twice.
        if len(lost := theirs[~theirs.isin(ids[same])]):
            rest = ids[~same]
            if len(near := rest[_loosely(rest).isin(_loosely(lost))]):
                row = (_loosely(lost) == _loosely(near).iloc[0]).idxmax()
                raise InputError(
                    f"{other.place(row, name)} is {lost[row]!r}, but {table.place(near.index[0])} "
                    f"has {near.iloc[0]!r}. Write both alike, or if they are not the same, less "
                    "alike."
                )
    return found


def positions(pool: Table, wanted: pd.Series, name: str) -> np.ndarray:
    """Where each id first stands in the pool; -1 if it does not."""
    ids = pool.ids(name)
    places = np.flatnonzero(ids.isin(wanted))
    first = dict(zip(ids.iloc[places[::-1]], places[::-1], strict=True))
    return np.array([first.get(own, -1) for own in wanted], np.int64)


def _loosely(ids: pd.Series) -> pd.Series:
    """Without leading zeros, or the decimals that a whole number gains."""
    return ids.str.lstrip("0").str.removesuffix(".0").str.removesuffix(",0")
