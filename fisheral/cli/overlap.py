"""Measurements that stand in more than one labelled file, and must count only once."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from fisheral.cli.table import Table, comparable, loosely
from fisheral.messages import listing

_NEGLIGIBLE = 1e-6
_FEWEST_ROUNDED = 3


def leave_out_copies(
    tables: list[Table], label: str, columns: Collection[str], id_column: str | None, exact: bool
) -> None:
    """Leave out of each table the rows that an earlier one has. Equal rows of one table all stay.

    A copy has the same id, the same label and the same values in `columns`, which are those that
    the fit reads. With `exact`, ids that differ in case or leading zeros are different ids.
    """
    # From the last table back, so that each is compared with all the rows of the earlier ones.
    for i, later in reversed(list(enumerate(tables))):
        found: dict[int, str] = {}
        for earlier in tables[:i]:
            copies = (
                _copies_without_ids(earlier, later, label)
                if id_column is None
                else _copies_by_id(earlier, later, [label, *columns], id_column, exact)
            )
            found = dict.fromkeys(later.frame.index[copies], earlier.path.name) | found
        later.skip(sorted(found), f"already in {listing(sorted({*found.values()}))}")


def _copies_by_id(
    earlier: Table, later: Table, names: list[str], id_column: str, exact: bool
) -> np.ndarray:
    """Rows with the same id and values, or all the shared ids if one file is the other rounded."""
    tables = earlier, later
    ids = [own.ids(id_column) if exact else loosely(own.ids(id_column)) for own in tables]
    first, second = (_cells(own, names).assign(id=i) for own, i in zip(tables, ids, strict=True))
    equal = _paired(first, second)
    rows, others = (_numbered(own[["id"]]) for own in (second, first))
    places = others.get_indexer(rows)
    if (shared := places >= 0).sum() < max(_FEWEST_ROUNDED, equal.sum() + 1):
        return equal
    for column in first:
        a, b = first[column].to_numpy()[places[shared]], second[column].to_numpy()[shared]
        if (a != b).any() and not _alike_but_for_rounding(a, b):
            return equal
    return shared


def _alike_but_for_rounding(first: np.ndarray, second: np.ndarray) -> bool:
    a, b = (pd.to_numeric(own, errors="coerce") for own in (first, second))
    for decimals in range(7):
        if any(np.allclose(own, own.round(decimals), 2e-7, 0) for own in (a, b)):
            return decimals > 0 and np.allclose(a, b, 2e-7, 0.5 * 10.0**-decimals)
    return np.allclose(a, b, 1e-6, 0)


def _copies_without_ids(earlier: Table, later: Table, label: str) -> np.ndarray:
    """Rows that are equal in every column that both tables have, unless that could be chance.

    Two trials at one dose often have the same outcome, and then both count.
    """
    others = [own for own in later.frame if earlier.has(own) and own != later.find(label)]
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
    columns = {f"{i}": comparable(table, name) for i, name in enumerate(names)}
    # The constant keeps the rows comparable when there are no names.
    return pd.DataFrame(columns, table.frame.index).assign(constant="")


def _paired(earlier: pd.DataFrame, later: pd.DataFrame) -> np.ndarray:
    """Which rows of `later` have an equal row in `earlier`. No row is paired twice."""
    return _numbered(later).isin(_numbered(earlier))


def _numbered(cells: pd.DataFrame) -> pd.MultiIndex:
    """Each row, with the count of equal rows above it."""
    return pd.MultiIndex.from_frame(cells.assign(turn=cells.groupby(list(cells)).cumcount()))
