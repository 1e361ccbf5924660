"""Lists and tables in messages and summaries."""

from collections.abc import Iterable
from typing import Any


def listing(names: Iterable[Any], most: int = 12) -> str:
    names = list(names)
    return ", ".join(map(str, names[:most])) + f" and {len(names) - most:,} more" * (
        len(names) > most
    )


def aligned(table: list[list[str]]) -> list[str]:
    """A table's lines, indented."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  " + "  ".join(cell.ljust(w) for cell, w in zip(row, widths, strict=True)).rstrip()
        for row in table
    ]
