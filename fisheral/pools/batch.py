"""What every way of choosing returns."""

from typing import NamedTuple

import numpy as np


class Batch(NamedTuple):
    """Positions in a pool, and what each adds to those before it."""

    positions: np.ndarray
    gains: np.ndarray

    @classmethod
    def empty(cls) -> "Batch":
        return cls(np.empty(0, np.int64), np.empty(0))
