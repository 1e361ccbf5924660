"""Turn rows of text into a table: name the columns, and leave out rows that are not data."""

from collections import Counter
from pathlib import Path

import pandas as pd

from fisheral.cli import layout
from fisheral.cli.layout import RULE, SAMPLE_LINES, Header
from fisheral.cli.table import BLANKS, UNCALCULATED, Table
from fisheral.errors import InputError


def tidy(
    path: Path, frame: pd.DataFrame, header: Header, names: list[str], separator: str = ","
) -> Table:
    """Name the columns, and leave out blank rows, rules, comments, repeated headers and units.

    Args:
        path: the file that the rows come from.
        frame: the cells below the header as text, indexed by their row in the file.
        header: the header that was found.
        names: the names from `--columns`, which serve if the header has none.
        separator: the file's separator.
    """
    given = header.names or names
    while len(given) > header.width and not given[-1]:
        given = given[:-1]
    unnamed = frame.iloc[:, len(given) :] if given else frame.iloc[:, :0]
    if len(given) > header.width or (unnamed != "").any(axis=None):
        where = f"{path}, row {header.start} names" if header.names else "--columns names"
        raise InputError(
            f"{where} {len(given)} columns, but the rows of {path.name} have {header.width}."
        )
    frame = frame.iloc[:, : len(given) or None]
    frame.columns = distinct(given or [""] * header.width)
    filled = frame != ""
    table = Table(path, frame[filled.any(axis=1)], separator, has_names=bool(given))
    if not len(table):
        return table

    first = table.frame.iloc[:, int(filled.any().to_numpy().argmax())]
    ruled = table.frame[first.str.fullmatch(f"{RULE}|-*")]
    table.leave_out(
        ruled.index[ruled.apply(lambda column: column.str.fullmatch(f"{RULE}|-*")).all(axis=1)],
        "rules",
    )
    remarks = table.frame.loc[first.index[first.str.startswith("#")]]
    table.leave_out(remarks.index[(remarks != "").sum(axis=1) < min(2, frame.shape[1])], "comments")
    if header.names:
        repeats = table.frame[table.frame.iloc[:, -1] == given[-1]]
        table.leave_out(repeats.index[(repeats == given).all(axis=1)], "repeats of the header")

    # A first row without any number, above columns of numbers, gives their units.
    sample = table.frame[:SAMPLE_LINES]
    numeric = sample.apply(lambda column: column.str.fullmatch(layout.NUMBER.pattern))
    numeric_columns = numeric.columns[numeric[1:].mean() > 0.5]
    if (
        header.names
        and len(numeric_columns)
        and not numeric.iloc[0].any()
        and not sample[numeric_columns].iloc[0].isin(BLANKS).all()
        and UNCALCULATED not in sample.iloc[0].tolist()
    ):
        table.leave_out(sample.index[:1], "units")
    return table


def distinct(names: list[str]) -> list[str]:
    """Return a different name for each column.

    A name that is there twice is numbered both times, so that neither is taken by mistake.
    """
    names = [" ".join(name.split()) or f"col{i + 1}" for i, name in enumerate(names)]
    counts = Counter(names)
    return [
        name if counts[name] == 1 else f"{name}_{names[: i + 1].count(name)}"
        for i, name in enumerate(names)
    ]
