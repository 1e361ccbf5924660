"""Build a large pool's kernel covariance a piece at a time, within the memory that is left."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from fisheral.information.kernel import KernelCovariance, KernelState
from fisheral.runtime.devices import check_memory
from fisheral.typing import Array, Index

_PIECE = 4096
"""The number of candidates for which the kernel is evaluated at a time."""

_WORKING_PIECES, _WORKING_ROWS = 4, 8
"""Working memory besides the result: to build a piece, and to make a pick."""

_BYTES_TO_COMPILE = 2**27


def assembled(state: KernelState) -> KernelCovariance:
    """Compute `state.covariance()` in place.

    Building it at once would take up to four times its size, and more if the kernel has large
    intermediate results.

    Raises:
        InputError: if memory cannot hold the result.
    """
    blocks, known, _ = state.process.whiten.shape
    size, rows = state.size, known + state.room + (len(state.points[0]) if state.points else 0)
    numbers = (rows + _WORKING_ROWS) * size + _WORKING_PIECES * rows * min(size, _PIECE)
    compiling = _BYTES_TO_COMPILE if size > _PIECE else 0
    check_memory(
        8 * blocks * numbers + compiling + sum(leaf.nbytes for leaf in state.candidates.x),
        "Select in smaller batches or from fewer rows.",
        copies=1,
    )
    if size <= _PIECE:
        return state.covariance()

    def piece(start: int) -> KernelCovariance:
        candidates = state.candidates.take(slice(start, start + _PIECE))
        return replace(state, candidates=candidates).covariance()

    covariance = _widened(piece(0), size)
    for start in range(_PIECE, size, _PIECE):
        start = min(start, size - _PIECE)  # the last piece overlaps, so that all have one shape
        # Without the wait, pieces would pile up faster than they are written.
        covariance = _written(jax.block_until_ready(covariance), piece(start), start)
    return covariance


@partial(jax.jit, static_argnums=1)
def _widened(first: KernelCovariance, size: int) -> KernelCovariance:
    """Pad the first piece with zeros to make room for `size` candidates."""

    def widen(array: Array, axis: int) -> Array:
        widths = [(0, (size - _PIECE) * (i == axis)) for i in range(array.ndim)]
        return array if axis < 0 else jnp.pad(array, widths)

    return jax.tree.map(widen, first, _candidate_axes(first))


@partial(jax.jit, donate_argnums=0)
def _written(
    covariance: KernelCovariance, piece: KernelCovariance, start: Index
) -> KernelCovariance:
    """Write `piece` into the covariance from the candidate `start` on.

    The covariance is donated, so it is changed in place and the caller must not use it again.
    """

    def write(whole: Array, part: Array, axis: int) -> Array:
        return whole if axis < 0 else jax.lax.dynamic_update_slice_in_dim(whole, part, start, axis)

    return jax.tree.map(write, covariance, piece, _candidate_axes(piece))


def _candidate_axes(covariance: KernelCovariance) -> KernelCovariance:
    """Give the axis of each array that runs over the candidates, or -1 if it has none."""
    axes = {"prior": 1, "variance": 1, "noise": 1, "stack": 2, "signs": -1, "used": -1}
    return KernelCovariance._make([*axes.values(), None if covariance.cross is None else 1])
