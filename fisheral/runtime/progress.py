"""Progress bars for long jobs."""

from typing import Any

from fisheral.runtime.side_effects import ThreadSafeBar

DELAY = 2.0
"""Seconds before a bar appears, so that short jobs print nothing."""


def progress_bar(title: str, total: int | None, unit: str) -> Any:
    """Return a tqdm bar that appears only after `DELAY` and is erased when it closes."""
    return ThreadSafeBar(total=total, desc=title, unit=unit, delay=DELAY, leave=False)
