"""Where the table is in a file: its separator, its header, and the lines that are not rows."""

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
    """`names` is empty if there is none. The table's rows begin at `start`, counted from 0."""

    names: list[str]
    start: int
    width: int


def plain(name: str) -> str:
    """What is left of a name when case and spacing do not count."""
    return re.sub(r"[\s_]+", "", name).casefold()


def cells(line: str, separator: str) -> list[str]:
    text = " ".join(line.split()) if separator == WHITESPACE else line
    return [cell.strip() for cell in next(csv.reader([text], delimiter=separator), [])]


def separator_of(lines: list[str], wanted: Iterable[str]) -> str:
    """The one that gives most lines the same number of cells."""
    lines = [line for line in lines if line.strip() and not _is_aside(line)]

    if lines and plain(lines[0].strip('"')) in map(plain, wanted):
        return "\t"  # one column, whose cells may hold spaces or decimal commas

    def agreement(separator: str) -> tuple[float, int]:
        counts = Counter(len(cells(line, separator)) for line in lines)
        width, agreeing = max(counts.items(), key=lambda item: item[::-1], default=(1, 0))
        if separator == WHITESPACE and len(lines) - agreeing > max(8, len(lines) // 4):
            return 0, 0  # one column of words
        return (agreeing, -_SEPARATORS.index(separator)) if width > 1 else (0, 0)

    best = max(_SEPARATORS, key=agreement)
    one_column = (
        sum(len(cells(line, best)) == 1 for line in lines[:1])
        and best == ","
        and all(NUMBER.fullmatch(line.strip()) for line in lines[1:])
    )
    return "\t" if one_column else best  # then its commas are decimal ones


def header_of(rows: list[list[str]], wanted: Iterable[str], given: list[str]) -> Header:
    """The row that has most of the `wanted` names, else the fullest row of words above the data.

    `rows` are the first ones, with comment lines among them. `given` names rule out a guess.
    """
    wanted = {plain(name) for name in wanted}
    body = [i for i, row in enumerate(rows) if any(row) and not _is_aside(" ".join(row))]
    if not body:
        return Header([], len(rows), 0)
    width = max(Counter(len(rows[i]) for i in body).items(), key=lambda item: item[::-1])[0]
    usual = sorted(_filled(rows[i]) for i in body)[len(body) // 2]
    full = [i for i in body if abs(len(rows[i]) - width) <= 1 and _filled(rows[i]) >= min(usual, 2)]
    data = next(
        (
            i
            for i in full
            if len(rows[i]) == width and 2 * _numbers(rows[i]) >= max(1, _usual_numbers(rows, body))
        ),
        len(rows),
    )
    named = [
        (len(wanted & {plain(cell) for cell in _uncommented(row)}), -i)
        for i, row in enumerate(rows)
    ]
    eligible = [own for own in named if abs(len(_uncommented(rows[-own[1]])) - width) <= 1]
    best = max(eligible, default=(0, 0))
    # Below numbers, or against given names, one word is too little: it may be a cell.
    if best[0] >= min(2, width) or (best[0] and -best[1] <= data and not given):
        return Header(_uncommented(rows[-best[1]]), 1 - best[1], width)
    if given:
        first = next((i for i, row in enumerate(rows) if len(row) == width and _is_row(row)), 0)
        return Header([], first + (rows[first] == list(map(str, range(width)))), width)
    if words := [i for i in full if i < data]:
        first = max(words[:8], key=lambda i: (len(rows[i]) == width, _filled(rows[i]), -i))
        return Header(rows[first], first + 1, width)
    above = _uncommented(rows[data - 1]) if 0 < data < len(rows) else []
    if (
        len(above) == width
        and all(above)
        and not _numbers(above)
        and not re.fullmatch(RULE, above[0])
    ):
        return Header(above, data, width)
    return Header([], min(data, *full, len(rows)), width)


def passed_over(rows: list[list[str]], header: Header) -> list[int]:
    """The rows above the table, from 1, that a user could take for part of it."""
    if not header.names:
        return [i + 1 for i, row in enumerate(rows[: header.start]) if any(row)]
    above = enumerate(rows[: header.start - 1])
    return [i + 1 for i, row in above if _filled(row) == header.width and _numbers(row)]


def _is_aside(line: str) -> bool:
    return line.lstrip().startswith("#") or bool(re.fullmatch(RULE, line))


def _is_row(row: list[str]) -> bool:
    return any(row) and row[0] != "#" and not row[0].startswith("# ")


def _uncommented(row: list[str]) -> list[str]:
    if not row or not row[0].startswith("#"):
        return row
    return row[1:] if row[0] == "#" else [row[0].lstrip("# "), *row[1:]]


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _numbers(row: list[str]) -> int:
    return sum(bool(NUMBER.fullmatch(cell)) for cell in row)


def _usual_numbers(rows: list[list[str]], body: list[int]) -> int:
    return sorted(_numbers(rows[i]) for i in body[-9:])[len(body[-9:]) // 2]
