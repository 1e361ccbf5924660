"""A Gaussian process's posterior covariance over a pool, for greedy picks and exchange.

The full matrix is never formed. Only its diagonal is stored, and a column is computed when its
candidate is picked, as in a pivoted Cholesky decomposition. The covariance is held as the prior
covariance minus S'S, where S has a row for each labelled and each picked candidate.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, PyTree
from fisheral.errors import InputError
from fisheral.runtime.devices import check_memory

RESOLUTION = 1e-12
"""A variance below this share of the prior variance counts as rounding error."""

_PIECE = 4096
"""The number of candidates for which the kernel is evaluated at a time."""

_WORKING_PIECES, _WORKING_ROWS, _WORKING_MATRICES = 4, 8, 8
"""Working memory besides the result: to build a piece, to make a pick and to factor a matrix."""

_BYTES_TO_COMPILE = 2**27


class KernelCovariance(NamedTuple):
    """The posterior covariance of the candidates, given the labels and the picks so far.

    Attributes:
        prior: the prior variances, as (block, candidate).
        variance: the posterior variances, as (block, candidate).
        noise: the labels' noise variances, as (block, candidate).
        stack: S, as (block, row, candidate).
        signs: for each row of S, -1 if it removed an earlier pick and 1 otherwise.
        count: the number of rows of S that are in use.
        cross: the posterior covariance with the prediction points, as (block, candidate, point), or
            `None` unless the goal is to lower the variance at such points.
    """

    prior: Array
    variance: Array
    noise: Array
    stack: Array
    signs: Array
    count: Array
    cross: Array | None

    def uncertainty(self) -> Array:
        """Return each candidate's posterior variance, summed over blocks."""
        return self.variance.sum(axis=0)

    def information(self) -> Array:
        """Return each candidate's D-criterion gain, log(1 + variance / noise), over all blocks.

        It is the rise in log det(I + N⁻¹K), for the batch's noise N and covariance K.
        """
        return jnp.log1p(self.variance / self.noise).sum(axis=0)

    def reach(self) -> Array:
        """Return the mean squared covariance with the prediction points, as (block, candidate)."""
        assert self.cross is not None
        return (self.cross[..., None, :] @ self.cross[..., None])[..., 0, 0] / self.cross.shape[-1]

    def integrated(self) -> Array:
        """Return each candidate's I-criterion gain, the fall in the points' mean variance."""
        return (self.reach() * self._inverse(self.variance, self.noise, self.prior)).sum(axis=0)

    def step(
        self, index: Array, prior_column: Array, sign: Array = 1.0
    ) -> tuple[Array, Array | None]:
        """Compute the rank-one update of the covariance for a pick or its removal.

        Args:
            index: the candidate.
            prior_column: its prior covariance with all candidates, as (block, 1, candidate).
            sign: 1 for a pick, or -1 for a removal.

        Returns:
            The update vector at the candidates, as (block, candidate), and at the prediction
            points, as (block, point) or `None`. For a pick, it is the posterior covariance with the
            candidate divided by the standard deviation of its label.
        """
        explained = (self.stack[:, :, index] * self.signs[None])[:, None] @ self.stack
        variance, *rest = (part[:, index, None] for part in (self.variance, self.noise, self.prior))
        scale = jnp.sqrt(self._inverse(sign * variance, *rest))
        points = None if self.cross is None else self.cross[:, index] * scale
        return (prior_column - explained)[:, 0] * scale, points

    def after(self, step: Array, points: Array | None, sign: Array = 1.0) -> "KernelCovariance":
        """Return the covariance after the update that `step` computed.

        The two are separate so that this one, when compiled alone, can write in place.
        """
        return self._replace(
            variance=jnp.maximum(self.variance - sign * step**2, 0),
            stack=self.stack.at[:, self.count].set(step),
            signs=self.signs.at[self.count].set(sign),
            count=self.count + 1,
            cross=None
            if points is None
            else self.cross - step[..., None] * (sign * points)[:, None],
        )

    @staticmethod
    def _inverse(variance: Array, noise: Array, prior: Array) -> Array:
        """Return the reciprocal of a label's variance, or 0 if the label is already determined."""
        floor = max(RESOLUTION, 10 * float(jnp.finfo(prior.dtype).eps)) * prior
        return jnp.where(variance + noise > floor, 1 / jnp.maximum(variance + noise, floor), 0)


def assembled(
    build: Callable[[PyTree, Array], KernelCovariance],
    x: PyTree,
    error: Array,
    blocks: int,
    rows: int,
) -> KernelCovariance:
    """Compute `build(x, error)` for a whole pool, a piece at a time and in place.

    Building it at once would take up to four times its size, and more if the kernel has large
    intermediate results.

    Args:
        build: returns the covariance for some candidates' inputs and errors.
        x, error: the pool's inputs and label errors, with the candidate as the first axis.
        blocks: the number of blocks.
        rows: how many numbers each candidate has in each block.

    Raises:
        InputError: if memory cannot hold the result.
    """
    size = len(error)
    numbers = (rows + _WORKING_ROWS) * size + _WORKING_PIECES * rows * min(size, _PIECE)
    compiling = _BYTES_TO_COMPILE if size > _PIECE else 0
    check_memory(
        8 * blocks * numbers + compiling + sum(leaf.nbytes for leaf in jax.tree.leaves(x)),
        "Select in smaller batches or from fewer rows.",
        copies=1,
    )
    if size <= _PIECE:
        return build(x, error)

    def piece(start: int) -> KernelCovariance:
        return build(*jax.tree.map(lambda leaf: leaf[start : start + _PIECE], (x, error)))

    covariance = _widened(piece(0), size)
    for start in range(_PIECE, size, _PIECE):
        start = min(start, size - _PIECE)  # the last piece overlaps, so that all have one shape
        # Without the wait, pieces would pile up faster than they are written.
        covariance = _written(jax.block_until_ready(covariance), piece(start), start)
    return covariance


@partial(jax.jit, static_argnums=1)
def _widened(first: KernelCovariance, size: int) -> KernelCovariance:
    """Pad the first piece with zeros to make room for `size` candidates."""

    def widen(name: str, axis: int) -> Array:
        array = getattr(first, name)
        return jnp.pad(
            array, [(0, (size - _PIECE) * (other == axis)) for other in range(array.ndim)]
        )

    return _map_candidate_arrays(first, widen)


@partial(jax.jit, donate_argnums=0)
def _written(
    covariance: KernelCovariance, piece: KernelCovariance, start: Array
) -> KernelCovariance:
    """Write `piece` into the covariance in place, from the candidate `start` on."""

    def write(name: str, axis: int) -> Array:
        whole, part = getattr(covariance, name), getattr(piece, name)
        return jax.lax.dynamic_update_slice_in_dim(whole, part, start, axis)

    return _map_candidate_arrays(covariance, write)


def _map_candidate_arrays(
    covariance: KernelCovariance, change: Callable[[str, int], Array]
) -> KernelCovariance:
    """Replace each array that has a candidate axis by `change(name, axis)`."""
    axes = {"prior": 1, "variance": 1, "noise": 1, "stack": 2}
    if covariance.cross is not None:
        axes["cross"] = 1
    return covariance._replace(**{name: change(name, axis) for name, axis in axes.items()})


def check_conditioning(blocks: int, rows: int) -> None:
    """Raise `InputError` unless a kernel matrix of `rows` can be factored and kept per block."""
    check_memory(
        8 * (blocks + _WORKING_MATRICES) * rows**2,
        f"A Gaussian process factors a matrix of {rows:,} rows, labelled or picked. Use fewer.",
        on_device=False,
        copies=1,
    )


def pivoted_whitening(covariance: np.ndarray) -> np.ndarray:
    """Compute a square W such that W'W is a generalised inverse of `covariance`.

    A pivoted Cholesky decomposition leaves out the variables that the others determine, so the rows
    of W beyond the rank are zero.

    Raises:
        InputError: if the matrix is not symmetric and positive semi-definite.
    """
    from scipy.linalg import lapack, solve_triangular

    whiten, diagonal = np.zeros_like(covariance), np.diag(covariance)
    if not (diagonal > 0).any() and not (diagonal < 0).any():
        return whiten
    scale = np.sqrt(np.where(diagonal > 0, diagonal, 1))
    correlation = covariance / scale / scale[:, None]
    factor, order, rank, _ = lapack.dpstrf(correlation, RESOLUTION, lower=True)
    factor, order = np.tril(factor)[:, :rank], order - 1
    schur_complement = (
        correlation[np.ix_(order[rank:], order[rank:])] - factor[rank:] @ factor[rank:].T
    )
    if (
        not np.allclose(correlation, correlation.T, atol=1e-6)
        or (abs(schur_complement) > 1e7 * RESOLUTION).any()
    ):
        raise InputError(
            "The kernel is not symmetric and positive semi-definite on these rows. tinygp's Matérn "
            "kernels need distance=L2Distance() for that in more than one dimension."
        )
    whiten[:rank, order[:rank]] = solve_triangular(
        factor[:rank], np.diag(1 / scale[order[:rank]]), lower=True
    )
    return whiten
