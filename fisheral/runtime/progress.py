"""Progress bars for long jobs."""

from tqdm.std import TqdmDefaultWriteLock, tqdm

DELAY = 2.0
"""Seconds before a bar appears, so that short jobs print nothing."""


class ThreadSafeBar(tqdm):  # type: ignore[misc]
    """A progress bar that takes only tqdm's lock for threads.

    tqdm's other lock comes from `multiprocessing`. Making it fixes the start method, and the
    user's later call of `set_start_method` would fail.
    """


ThreadSafeBar.set_lock(TqdmDefaultWriteLock.th_lock)


def progress_bar(title: str, total: int | None, unit: str) -> tqdm:
    """Return a tqdm bar that appears only after `DELAY` and is erased when it closes."""
    return ThreadSafeBar(total=total, desc=title, unit=unit, delay=DELAY, leave=False)
