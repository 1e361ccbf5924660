"""Recognise the same row in different tables.

A candidate whose id is among the labelled or pending rows must not be picked again, and a
measurement that is in two labelled files must count only once.
"""

from collections.abc import Collection

import numpy as np
import pandas as pd

from fisheral.cli.table import Table, comparable, id_keys
from fisheral.errors import InputError
from fisheral.typing import Bool, Positions

_NEGLIGIBLE = 1e-6
"""Without ids, whole-number labels are copies only if they agree with less chance than this."""

_FEWEST_ROUNDED = 3
"""The fewest shared ids from which to conclude that one file is the other rounded."""


def ids_among(
    table: Table, others: list[Table], name: str, as_written: bool
) -> Bool[np.ndarray, " candidate"]:
    """Return which rows of `table` have an id that one of the `others` has too.

    Args:
        table, others: the tables to compare.
        name: the column of ids.
        as_written: whether to accept ids that differ only in case or leading zeros as different.

    Raises:
        InputError: for such a pair of ids otherwise. A spreadsheet has probably changed one of
            them, and its row would be measured twice.
    """
    matched = np.zeros(len(table), bool)
    for other in others:
        ids, other_ids = table.ids(name), other.ids(name)
        matched |= (same := ids.isin(other_ids).to_numpy())
        if not as_written and len(unmatched := other_ids[~other_ids.isin(ids[same])]):
            unmatched_keys = id_keys(unmatched)
            keys = id_keys(ids[~same], numeric=unmatched.str.match(r"[-+.\d]").any())
            if len(near := keys[keys.isin(unmatched_keys)]):
                row, other_row = near.index[0], (unmatched_keys == near.iloc[0]).idxmax()
                raise InputError(
                    f"{other.place(other_row, name)} is {unmatched[other_row]!r}, but "
                    f"{table.place(row)} has {ids[row]!r}. Write both alike, or if they differ, "
                    f"pass --factor {name!r}."
                )
    return matched


def positions_of_ids(pool: Table, ids: pd.Series, name: str) -> Positions:
    """Return where each id first stands in the pool's column `name`, or -1 if it is not there."""
    column = pool.ids(name).reset_index(drop=True)
    first = column[column.isin(ids)].drop_duplicates()
    return np.append(first.index, -1)[pd.Index(first).get_indexer(ids)]


def leave_out_copies(
    tables: list[Table], label: str, columns: Collection[str], id_column: str | None, exact: bool
) -> None:
    """Leave out of each table the rows that an earlier one has. Equal rows of one table all stay.

    A copy has the same id, the same label and the same values in the columns that the fit reads.

    Args:
        tables: the labelled tables, which are changed in place.
        label: the column of labels.
        columns: the other columns that the fit reads.
        id_column: the column of ids, if there is one.
        exact: whether ids that differ only in case or leading zeros are different ids.
    """
    # From the last table back, so that each is compared with all the rows of the earlier ones.
    for i, later in reversed(list(enumerate(tables))):
        copies = np.zeros(len(later), bool)
        for earlier in tables[:i]:
            copies |= (
                _copies_without_ids(earlier, later, label)
                if id_column is None
                else _copies_by_id(earlier, later, [label, *columns], id_column, exact)
            )
        later.leave_out(later.frame.index[copies], "already in an earlier file")


def _copies_by_id(
    earlier: Table, later: Table, names: list[str], id_column: str, exact: bool
) -> Bool[np.ndarray, " example"]:
    """Return which rows of `later` have the id and the values of a row of `earlier`.

    If one file is the other rounded, every row with a shared id is a copy.
    """
    first, second = (
        _cells(table, names).assign(
            id=table.ids(id_column) if exact else id_keys(table.ids(id_column))
        )
        for table in (earlier, later)
    )
    places = _numbered(first[["id"]]).get_indexer(_numbered(second[["id"]]))
    shared = places >= 0
    rounded = shared.sum() >= _FEWEST_ROUNDED and all(
        _alike_but_for_rounding(first[name].to_numpy()[places[shared]], cells.to_numpy()[shared])
        for name, cells in second.items()
    )
    return shared if rounded else _paired(first, second)


def _alike_but_for_rounding(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two columns are equal, or agree to the decimals that the coarser has."""
    if (first == second).all():
        return True
    a, b = (pd.to_numeric(cells, errors="coerce") for cells in (first, second))
    for decimals in range(7):
        if any(np.allclose(values, values.round(decimals), 2e-7, 0) for values in (a, b)):
            return decimals > 0 and np.allclose(a, b, 2e-7, 0.5 * 10.0**-decimals)
    return np.allclose(a, b, 1e-6, 0)


def _copies_without_ids(earlier: Table, later: Table, label: str) -> Bool[np.ndarray, " example"]:
    """Return which rows of `later` equal one of `earlier` in every column that both have.

    Two trials at one dose often have the same outcome, and then both must count. So whole-number
    labels are copies only if all rows with equal inputs have equal labels too, and the product of
    those labels' frequencies is negligible. For other labels it is enough that all such rows agree,
    or that the labels have four significant digits.
    """
    others = [name for name in later.frame if earlier.has(name) and name != later.find(label)]
    equal = _paired(_cells(earlier, [label, *others]), _cells(later, [label, *others]))
    if not equal.any() or earlier.path.resolve() == later.path.resolve():
        return equal
    all_agree = equal.sum() == _paired(_cells(earlier, others), _cells(later, others)).sum()
    labels = pd.Series(later.numbers(label))
    if (labels == labels.round()).all():
        chance = labels.map(labels.value_counts(normalize=True))[equal].prod()
        return equal & (all_agree and chance < _NEGLIGIBLE)
    digits = labels[equal].map(lambda value: len(f"{abs(value):e}"[:8].rstrip("0")) - 1)
    return equal & (all_agree or digits.median() >= 4)


def _cells(table: Table, names: list[str]) -> pd.DataFrame:
    """Return some columns as text that can be compared between files."""
    columns = {f"{i}": comparable(table, name) for i, name in enumerate(names)}
    # The constant keeps the rows comparable when there are no names.
    return pd.DataFrame(columns, table.frame.index).assign(constant="")


def _paired(earlier: pd.DataFrame, later: pd.DataFrame) -> Bool[np.ndarray, " example"]:
    """Return which rows of `later` have an equal row in `earlier`. No row is paired twice."""
    return _numbered(later).isin(_numbered(earlier))


def _numbered(cells: pd.DataFrame) -> pd.MultiIndex:
    """Return each row together with the count of equal rows above it, which makes it unique."""
    return pd.MultiIndex.from_frame(cells.assign(turn=cells.groupby(list(cells)).cumcount()))
