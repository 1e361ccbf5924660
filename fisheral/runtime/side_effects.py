"""Keep the libraries that fisheral calls from changing global settings of the user's program."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def logging_left_alone() -> Iterator[None]:
    """Show warnings as Python does by default, so that no library sets up logging to show them.

    orbax does so whenever the root logger has no handler. The user's later call of
    `logging.basicConfig` would then do nothing.
    """
    handler = logging.StreamHandler()
    handler.setLevel(logging.WARNING)
    if not logging.root.handlers:
        logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
