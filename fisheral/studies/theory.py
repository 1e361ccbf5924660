"""Closed forms for Algorithm 1 of the Fisher paper, on independent normal covariates."""

import numpy as np
import scipy  # which loads its slow submodules on first use
from numpy.typing import ArrayLike
from scipy import special

from fisheral.errors import InputError, checked_count
from fisheral.typing import Float

__all__ = ["exact_gain", "pick_density", "score_density"]


def exact_gain(pool_size: int, batch: int = 1, targets: int = 1) -> float:
    """Return the gain ratio of the paper's Eq. 12 from taking the top `batch` of each pool.

    It is the mean of the largest k of m independent χ² draws with t degrees of freedom, over the
    mean of one draw. It rises with m and falls with k.

    Args:
        pool_size: the number of candidates in each pool, m.
        batch: the number that are picked from it, k.
        targets: the number of parameters of interest, t.
    """
    m, k, t = _sizes(pool_size, batch, targets)
    if k == m:
        return 1.0

    # A draw X is taken if it exceeds c, the k-th largest of the other m - 1, whose upper tail
    # probability is Beta(k, m - k). Given c, E[X; X > c] / t is the tail at c of a χ² with t + 2.
    def share_above(quantile: float) -> float:
        return (
            special.chdtrc(t + 2, special.chdtri(t, special.betaincinv(k, m - k, quantile))) * m / k
        )

    return float(scipy.integrate.quad(share_above, 0, 1, epsrel=1e-9, limit=200)[0])


def pick_density(x: ArrayLike, pool_size: int, scale: float = 1.0) -> Float[np.ndarray, "*point"]:
    """Return the joint density of the k picks from a pool of normal draws (Theorem 2).

    Args:
        x: the picks along the last axis, by rising |x|. In any other order the density is 0.
        pool_size: the number of candidates in the pool.
        scale: their standard deviation. Their mean is 0.
    """
    if not scale > 0:
        raise InputError(f"scale must be positive; got {scale!r}.")
    x = np.atleast_1d(np.asarray(x, float))
    return _top_density((x / scale) ** 2, scipy.stats.norm.logpdf(x, scale=scale), pool_size, 1)


def score_density(y: ArrayLike, pool_size: int, targets: int = 1) -> Float[np.ndarray, "*point"]:
    """Return the joint density of the k highest χ² scores in a pool (Theorem 3).

    Args:
        y: the scores along the last axis, rising. In any other order the density is 0.
        pool_size: the number of candidates in the pool.
        targets: the scores' degrees of freedom.
    """
    y = np.atleast_1d(np.asarray(y, float))
    return _top_density(np.maximum(y, 0), scipy.stats.chi2.logpdf(y, targets), pool_size, targets)


def _top_density(
    scores: Float[np.ndarray, "*point pick"],
    log_density: Float[np.ndarray, "*point pick"],
    pool_size: int,
    targets: int,
) -> Float[np.ndarray, "*point"]:
    """Return the joint density of the top k order statistics of m draws.

    It is m! / (m - k)! × F(s₁)^(m - k) × the product of the k picks' own densities, where F is the
    χ² distribution function and s₁ the lowest of their scores.
    """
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
