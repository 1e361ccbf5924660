"""Closed forms for Algorithm 1 of the Fisher paper, on independent normal covariates."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from fisheral.errors import InputError, checked_count

__all__ = ["exact_gain", "pick_density", "score_density"]


def exact_gain(pool_size: int, batch: int = 1, targets: int = 1) -> float:
    """The gain ratio of Eq. 12 from taking the top `batch` of each pool.

    It is the mean of the top k of m χ² draws with `targets` degrees of freedom, over their plain
    mean. It rises with m and falls with k.
    """
    from scipy.integrate import quad  # slow to import

    m, k, t = _sizes(pool_size, batch, targets)
    if k == m:
        return 1.0

    # A draw is taken if it beats the k-th best of the other m - 1, whose tail probability is Beta.
    def share_above(quantile: float) -> float:
        return (
            special.chdtrc(t + 2, special.chdtri(t, special.betaincinv(k, m - k, quantile))) * m / k
        )

    return float(quad(share_above, 0, 1, epsrel=1e-9, limit=200)[0])


def pick_density(x: ArrayLike, pool_size: int, scale: float = 1.0) -> np.ndarray:
    """Theorem 2: the joint density of the k picks from a pool of N(0, scale²) draws.

    The last axis of `x` holds the k picks, by rising |x|. In any other order the density is 0.
    """
    if not scale > 0:
        raise InputError(f"scale must be positive; got {scale!r}.")
    z = np.atleast_1d(np.asarray(x, float)) / scale
    log_density = -(z**2) / 2 - np.log(scale * np.sqrt(2 * np.pi))
    return _top_density(z**2, log_density, pool_size, 1)


def score_density(y: ArrayLike, pool_size: int, targets: int = 1) -> np.ndarray:
    """Theorem 3: the joint density of a pool's top k χ² scores, rising along the last axis."""
    y = np.atleast_1d(np.asarray(y, float))
    half, inside = targets / 2, np.maximum(y, 0)
    log_density = (
        special.xlogy(half - 1, inside / 2) - inside / 2 - special.gammaln(half) - np.log(2)
    )
    return _top_density(inside, np.where(y < 0, -np.inf, log_density), pool_size, targets)


def _top_density(
    scores: np.ndarray, log_density: np.ndarray, pool_size: int, targets: int
) -> np.ndarray:
    m, k, t = _sizes(pool_size, scores.shape[-1], targets)
    rest = special.xlog1py(m - k, -special.chdtrc(t, scores[..., 0]))
    orderings = np.log(m - np.arange(k)).sum()
    rising = (np.diff(scores, axis=-1) >= 0).all(axis=-1)
    return np.where(rising, np.exp(orderings + log_density.sum(axis=-1) + rest), 0)


def _sizes(pool_size: int, batch: int, targets: int) -> tuple[int, int, int]:
    m, k = checked_count(pool_size, "pool_size", 1), checked_count(batch, "batch", 1)
    if k > m:
        raise InputError(f"Cannot pick {k} from a pool of {m}.")
    return m, k, checked_count(targets, "targets", 1)
