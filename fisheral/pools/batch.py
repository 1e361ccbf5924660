"""The result that every search returns."""

from typing import NamedTuple

import numpy as np


class Batch(NamedTuple):
    """The picked candidates, in order.

    Attributes:
        positions: their positions in the pool, as (pick,).
        gains: what each pick adds, given the picks before it, as (pick,).
    """

    positions: np.ndarray
    gains: np.ndarray

    @classmethod
    def empty(cls) -> "Batch":
        return cls(np.empty(0, np.int64), np.empty(0))
