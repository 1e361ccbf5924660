"""Progress bars for long jobs."""

from typing import Any

from fisheral.runtime.side_effects import ThreadSafeBar

DELAY = 2.0
"""Seconds before a bar appears, so that short jobs print nothing."""


def progress_bar(title: str, total: int | None, unit: str) -> Any:
    return ThreadSafeBar(total=total, desc=title, unit=unit, delay=DELAY, leave=False)
