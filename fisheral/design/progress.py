"""Progress bars for long jobs."""

from typing import Any

from tqdm import tqdm

DELAY = 2.0
"""Seconds before a bar appears, so that short jobs print nothing."""


def progress_bar(title: str, total: int | None, unit: str) -> Any:
    return tqdm(total=total, desc=title, unit=unit, delay=DELAY, leave=False)
