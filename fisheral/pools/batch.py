"""The result that every search returns."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from fisheral.typing import Positions


class Batch(NamedTuple):
    """The picked candidates, in order.

    Attributes:
        positions: their positions in the pool.
        gains: what each pick adds, given the picks before it.
    """

    positions: Positions
    gains: Float[np.ndarray, " pick"]

    @classmethod
    def empty(cls) -> "Batch":
        return cls(np.empty(0, np.int64), np.empty(0))
