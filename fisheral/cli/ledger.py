"""Which candidates are already labelled or ordered, by their ids."""

import numpy as np
import pandas as pd

from fisheral.cli.table import Table, loosely
from fisheral.errors import InputError


def among(table: Table, others: list[Table], name: str, as_written: bool) -> np.ndarray:
    """Which rows of `table` have an id that one of the `others` has."""
    found = np.zeros(len(table), bool)
    for other in others:
        ids, theirs = table.ids(name), other.ids(name)
        found |= (same := ids.isin(theirs).to_numpy())
        # An id that a spreadsheet has changed would have its row measured twice.
        if not as_written and len(lost := theirs[~theirs.isin(ids[same])]):
            wanted = loosely(lost)
            rest = loosely(ids[~same], numeric=lost.str.match(r"[-+.\d]").any())
            if len(near := rest[rest.isin(wanted)]):
                row, own = (wanted == near.iloc[0]).idxmax(), near.index[0]
                raise InputError(
                    f"{other.place(row, name)} is {lost[row]!r}, but {table.place(own)} has "
                    f"{ids[own]!r}. Write both alike, or if they differ, pass --factor {name!r}."
                )
    return found


def positions(pool: Table, wanted: pd.Series, name: str) -> np.ndarray:
    """Where each id first stands in the pool; -1 if it does not."""
    ids = pool.ids(name)
    places = np.flatnonzero(ids.isin(wanted))
    first = dict(zip(ids.iloc[places[::-1]], places[::-1], strict=True))
    return np.array([first.get(own, -1) for own in wanted], np.int64)
