"""The mean information matrix of a pool's candidates, as an information root.

It gives the weight matrix of the I-criterion, and the regularization with which a selection starts
when the labels leave some directions unidentified.
"""

import jax
import numpy as np

from fisheral.arrays import identity_like, keep_rows
from fisheral.linalg.factorization import stacked, triangular
from fisheral.pools.pool import Pool
from fisheral.pools.positions import Eligible
from fisheral.runtime.devices import sharded
from fisheral.typing import Array, Float, InformationRoot, Mask, Rows, Square


def average_root(
    pool: Pool, eligible: Eligible | None = None, exact: bool = True
) -> InformationRoot:
    """Compute the factor R for which R'R is the mean of G'G over the candidates' rows G.

    A small pool is factored by QR. For a large one the Gram matrix is many times faster, and as
    accurate if it is well conditioned. If it is not, it is used to whiten the rows for another
    pass, as in the repeated Cholesky QR algorithm.

    Args:
        pool: the candidates.
        eligible: which of them to average over; by default all.
        exact: if false, about five correct digits are enough, which may save time.

    Returns:
        An upper-triangular float64 array.
    """
    eligible = eligible or Eligible(pool.size)
    count = eligible.count
    if pool.size <= pool.shortlist_size:
        rows = pool.take(eligible.first())
        return triangular(stacked(rows.astype(np.float64))) / np.sqrt(count)
    whiten = unwhiten = identity = identity_like(
        np.empty((pool.shape[0], pool.shape[2], pool.shape[2]))
    )
    double = np.dtype(np.float64)
    attempts = [(double, 1e-6 if exact else 1e-10), (double, 1e-6)]
    if not exact and pool.dtype != double:
        attempts.insert(0, (pool.dtype, 1e-2))
    for dtype, least_eigenvalue in attempts:
        unwhitened = whiten is identity
        gram = _gram(pool, eligible, None if unwhitened else whiten, dtype)
        scale = np.sqrt(np.diagonal(gram, axis1=1, axis2=2))[:, None]
        if dtype != double and not (np.isfinite(gram).all() and scale.min() > 1e-10):
            continue
        # Scale only unwhitened rows. Scaling again would magnify the rounding error in a null
        # direction and spread it to all the others.
        scale = np.where((scale > 0) & unwhitened, scale, 1)
        gram = gram / scale / scale.mT
        if _is_definite(gram - least_eigenvalue * identity):
            root = np.linalg.cholesky(gram).mT * scale
            return (root if unwhitened else triangular(root @ unwhiten)) / np.sqrt(count)
        if dtype == double:
            values, vectors = np.linalg.eigh(gram)
            rotated_back = (vectors.mT * scale) @ unwhiten
            root = np.sqrt(np.maximum(values, 0))[..., None] * rotated_back
            stretch = np.sqrt(np.maximum(values, 100 * np.finfo(dtype).eps))[..., None]
            whiten, unwhiten = whiten @ (vectors.mT / scale / stretch).mT, stretch * rotated_back
    return triangular(root) / np.sqrt(count)


def _is_definite(matrices: Square) -> bool:
    try:
        np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return False
    return True


def _gram(pool: Pool, eligible: Eligible, whiten: Square | None, dtype: np.dtype) -> Square:
    """Sum the Gram matrices of the eligible rows in one pass, after whitening them if asked."""
    blocks, _, width = pool.shape

    def local_gram() -> Float[np.ndarray, "device block dimension dimension"]:
        gram = np.zeros((pool.devices.count, blocks, width, width))
        for chunk in pool.chunks():
            mask = np.pad(eligible[chunk.where], (0, len(chunk.rows) - chunk.used))
            arguments = chunk.rows, None if mask.all() else mask, whiten, dtype.type(0)
            earlier, gram = gram, _added(pool.devices, gram, *arguments)
            jax.block_until_ready(earlier)  # or else chunks would queue up in memory
        return np.asarray(gram)

    return pool.devices.joined(local_gram).sum(axis=0)


@sharded((0, 0, 0, None, None), 0)
def _added(
    gram: Square, rows: Rows, mask: Mask | None, whiten: Square | None, like: Array
) -> Square:
    """Add one chunk's Gram matrix, computed in the dtype of `like`, to each device's sum."""
    rows = rows.astype(like.dtype)
    stack = stacked(rows if mask is None else keep_rows(mask, rows))
    stack = stack if whiten is None else stack @ whiten
    return gram + (stack.mT @ stack)[None]
