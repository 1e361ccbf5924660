"""The mean information of a pool's candidates, as a root."""

import jax
import numpy as np

from fisheral.arrays import Array, identity_like, keep_rows
from fisheral.linalg.factorization import stacked, triangular
from fisheral.pools.eligible import Eligible
from fisheral.pools.pool import Chunk, Pool
from fisheral.runtime.blas import one_host_thread
from fisheral.runtime.devices import sharded, thread_map


def average_root(pool: Pool, eligible: Eligible | None = None, exact: bool = True) -> np.ndarray:
    """The root of the mean of GG' over the eligible candidates.

    A Gram matrix is many times faster than QR, and as good if it is well conditioned. If it is
    not, it whitens the rows for another pass. Unless `exact`, five digits will do.
    """
    eligible = eligible or Eligible(pool.size)
    count = eligible.count
    if pool.size <= pool.shortlist_size:
        rows = pool.take(eligible.first())
        return triangular(stacked(rows.astype(np.float64))) / np.sqrt(count)
    whiten = undo = unit = identity_like(np.empty((pool.shape[0], pool.shape[2], pool.shape[2])))
    double = np.dtype(np.float64)
    attempts = [(double, 1e-6 if exact else 1e-10), (double, 1e-6)]
    if not exact and pool.dtype != double:
        attempts.insert(0, (pool.dtype, 1e-2))
    for dtype, least in attempts:
        plain = whiten is unit
        gram = _gram(pool, eligible, None if plain else whiten, dtype)
        scale = np.sqrt(np.diagonal(gram, axis1=1, axis2=2))[:, None]
        if dtype != double and not (np.isfinite(gram).all() and scale.min() > 1e-10):
            continue
        # Scaling again would blow a null direction's rounding up into every other.
        scale = np.where((scale > 0) & plain, scale, 1)
        gram = gram / scale / scale.mT
        if _is_definite(gram - least * unit):
            root = np.linalg.cholesky(gram).mT * scale
            return (root if plain else triangular(root @ undo)) / np.sqrt(count)
        if dtype == double:
            values, vectors = np.linalg.eigh(gram)
            back = (vectors.mT * scale) @ undo
            root = np.sqrt(np.maximum(values, 0))[..., None] * back
            stretch = np.sqrt(np.maximum(values, 100 * np.finfo(dtype).eps))[..., None]
            whiten, undo = whiten @ (vectors.mT / scale / stretch).mT, stretch * back
    return triangular(root) / np.sqrt(count)


def _is_definite(matrices: np.ndarray) -> bool:
    try:
        np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return False
    return True


def _gram(pool: Pool, eligible: Eligible, whiten: np.ndarray | None, dtype: np.dtype) -> np.ndarray:
    blocks, _, width = pool.shape

    def arguments(chunk: Chunk) -> tuple[Array, ...]:
        mask = np.pad(eligible[chunk.where], (0, len(chunk.rows) - chunk.used))
        return None if mask.all() else mask, whiten, dtype.type(0)

    def by_host(chunk: Chunk) -> np.ndarray:
        with np.errstate(all="ignore"):
            return _product(np.asarray(chunk.rows), *arguments(chunk))

    def own() -> np.ndarray:
        gram: Array = np.zeros((pool.devices.count, blocks, width, width))
        if pool.devices.is_host:  # BLAS uses the symmetry, and XLA does not
            with one_host_thread():
                return sum(thread_map(by_host, pool.chunks()), gram)
        for chunk in pool.chunks():
            earlier, gram = gram, _added(pool.devices, gram, chunk.rows, *arguments(chunk))
            jax.block_until_ready(earlier)  # or unread chunks would pile up
        return np.asarray(gram)

    return pool.devices.joined(own).sum(axis=0)


def _product(rows: Array, mask: Array | None, whiten: Array | None, like: Array) -> Array:
    rows = rows.astype(like.dtype, copy=False)
    stack = stacked(rows if mask is None else keep_rows(mask, rows))
    stack = stack if whiten is None else stack @ whiten
    return (stack.mT @ stack)[None]


@sharded((0, 0, 0, None, None), 0)
def _added(gram: Array, *arguments: Array) -> Array:
    return gram + _product(*arguments)
