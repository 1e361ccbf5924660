"""Helpers for text: lists and tables in messages, and whether a word is a number."""

from collections.abc import Iterable


def listing(names: Iterable[object], most: int = 12) -> str:
    """Join the first `most` names with commas, and say how many more there are."""
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


def aligned(table: list[list[str]]) -> list[str]:
    """Return the lines of a table, indented and with its columns aligned."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  " + "  ".join(cell.ljust(w) for cell, w in zip(row, widths, strict=True)).rstrip()
        for row in table
    ]


def is_number(text: str) -> bool:
    """Return whether Python can read the text as a number."""
    try:
        float(text)
    except ValueError:
        return False
    return True
