"""The rule for ties, which makes picks independent of rounding, chunk sizes and devices."""

import numpy as np

from fisheral.arrays import namespace
from fisheral.typing import Index, PerCandidate, Scalar

TIE = 1e-9
"""Gains within this relative distance count as tied, and the lowest index among them wins."""


def first_best(scores: PerCandidate) -> Index:
    """Return the lowest index among the scores within `TIE` of the highest."""
    best = scores.max()
    return first_at_least(scores, best - TIE * abs(best))


def first_at_least(scores: PerCandidate, threshold: Scalar) -> Index:
    """Return the lowest index whose score reaches `threshold`, which must tie with the highest.

    On a CPU this is far faster than `argmax`. Float32 cannot resolve ties, and its rounding can
    lift the threshold above every score, so there `argmax` is used after all.
    """
    xp = namespace(scores)
    if scores.dtype != np.float64:
        return scores.argmax().astype(xp.int32)
    last = len(scores) - 1
    order = xp.arange(len(scores), dtype=xp.float32 if last < 2**24 else xp.int32)
    return xp.where(scores >= threshold, order, last).min().astype(xp.int32)
