"""Find where the table is in a file: its separator, its header, and the lines above it."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

SAMPLE_LINES = 400
WHITESPACE = " "

_SEPARATORS = "\t", ";", ",", "|", WHITESPACE
NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
RULE = r"[-=_+|*\s]*[-=_]{3,}[-=_+|*\s]*"
"""A line or cell that is only drawn, such as dashes under a header."""


class Header(NamedTuple):
    """The names of a table's columns, and where its rows begin.

    Attributes:
        names: the names, or an empty list if the file has none.
        start: the first row of data, counted from 0.
        width: the usual number of cells in a row.
    """

    names: list[str]
    start: int
    width: int


def name_key(name: str) -> str:
    """Return a name without case, spaces or underscores, which is how names are compared."""
    return re.sub(r"[\s_]+", "", name).casefold()


def cells(line: str, separator: str) -> list[str]:
    """Split a line into its cells, respecting quotes."""
    text = " ".join(line.split()) if separator == WHITESPACE else line
    return [cell.strip() for cell in next(csv.reader([text], delimiter=separator), [])]


def separator_of(lines: list[str], expected: Iterable[str]) -> str:
    """Return the separator that gives the most lines the same number of cells.

    Args:
        lines: the first lines of the file.
        expected: names that the header may have. A first line that is just one of them shows that
            the table has a single column, for which a tab is returned.
    """
    lines = [line for line in lines if line.strip() and not _is_comment_or_rule(line)]

    if lines and name_key(lines[0].strip('"')) in map(name_key, expected):
        return "\t"  # one column, whose cells may hold spaces or decimal commas

    def agreement(separator: str) -> tuple[float, int]:
        counts = Counter(len(cells(line, separator)) for line in lines)
        width, agreeing = max(counts.items(), key=lambda item: item[::-1], default=(1, 0))
        if separator == WHITESPACE and len(lines) - agreeing > max(8, len(lines) // 4):
            return 0, 0  # one column of words
        return (agreeing, -_SEPARATORS.index(separator)) if width > 1 else (0, 0)

    best = max(_SEPARATORS, key=agreement)
    # One name above lines such as 1,5 is a single column with decimal commas.
    one_column = (
        any(len(cells(line, best)) == 1 for line in lines[:1])
        and best == ","
        and all(NUMBER.fullmatch(line.strip()) for line in lines[1:])
    )
    return "\t" if one_column else best


def header_of(rows: list[list[str]], expected: Iterable[str], given: list[str]) -> Header:
    """Find the header among the first rows of a file.

    It is the row that has most of the expected names. Failing that, it is the fullest row of words
    above the data, or a comment just above the data that has a word for each column.

    Args:
        rows: the cells of the first rows, comments among them.
        expected: names that the header may have.
        given: the names from `--columns`. With them, only the expected names can mark a header.
    """
    expected = {name_key(name) for name in expected}
    body = [i for i, row in enumerate(rows) if any(row) and not _is_comment_or_rule(" ".join(row))]
    if not body:
        return Header([], len(rows), 0)
    width = max(Counter(len(rows[i]) for i in body).items(), key=lambda item: item[::-1])[0]
    usual = sorted(_count_filled(rows[i]) for i in body)[len(body) // 2]
    full = [
        i
        for i in body
        if abs(len(rows[i]) - width) <= 1 and _count_filled(rows[i]) >= min(usual, 2)
    ]
    enough_numbers = max(1, _usual_count_of_numbers(rows, body)) / 2
    data = next(
        (i for i in full if len(rows[i]) == width and _count_numbers(rows[i]) >= enough_numbers),
        len(rows),
    )
    hits = {
        i: len(expected & set(map(name_key, names)))
        for i, names in enumerate(map(_uncommented, rows))
        if abs(len(names) - width) <= 1
    }
    best = max(hits, key=hits.__getitem__)
    # Below the first row of data, or against given names, one word is too little: it may be a cell.
    if hits[best] >= min(2, width) or (hits[best] and best <= data and not given):
        return Header(_uncommented(rows[best]), best + 1, width)
    if given:
        first = next(
            (i for i, row in enumerate(rows) if len(row) == width and _could_be_data(row)), 0
        )
        # pandas writes 0, 1, 2 and so on above columns that have no names.
        return Header([], first + (rows[first] == list(map(str, range(width)))), width)
    if words := [i for i in full if i < data]:
        first = max(words[:8], key=lambda i: (len(rows[i]) == width, _count_filled(rows[i]), -i))
        return Header(rows[first], first + 1, width)
    above = _uncommented(rows[data - 1]) if 0 < data < len(rows) else []
    if (
        len(above) == width
        and all(above)
        and not _count_numbers(above)
        and not re.fullmatch(RULE, above[0])
    ):
        return Header(above, data, width)
    return Header([], min(data, *full, len(rows)), width)


def passed_over(rows: list[list[str]], header: Header) -> list[int]:
    """Return the rows above the table that a user could take for data, counted from 1."""
    if not header.names:
        return [i + 1 for i, row in enumerate(rows[: header.start]) if any(row)]
    above = enumerate(rows[: header.start - 1])
    return [i + 1 for i, row in above if _count_filled(row) == header.width and _count_numbers(row)]


def _is_comment_or_rule(line: str) -> bool:
    return line.lstrip().startswith("#") or bool(re.fullmatch(RULE, line))


def _could_be_data(row: list[str]) -> bool:
    return any(row) and row[0] != "#" and not row[0].startswith("# ")


def _uncommented(row: list[str]) -> list[str]:
    """Return a row without the # that starts a comment."""
    if not row or not row[0].startswith("#"):
        return row
    return row[1:] if row[0] == "#" else [row[0].lstrip("# "), *row[1:]]


def _count_filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _count_numbers(row: list[str]) -> int:
    return sum(bool(NUMBER.fullmatch(cell)) for cell in row)


def _usual_count_of_numbers(rows: list[list[str]], body: list[int]) -> int:
    """Return the median count of numeric cells in the last few rows of `body`."""
    return sorted(_count_numbers(rows[i]) for i in body[-9:])[len(body[-9:]) // 2]
