"""Condition a Gaussian process on its known rows, by factoring their covariance on the host."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from fisheral.arrays import bucket, pad, precision
from fisheral.errors import InputError, Row
from fisheral.information.kernel import KernelInputs
from fisheral.linalg.semidefinite import pivoted_whitening
from fisheral.runtime.devices import check_memory
from fisheral.sources.bayes.kernel import Draws, Kernel, over_draws
from fisheral.tables.columns import first_row
from fisheral.typing import Array

MOST_ROWS = 10_000

_WORKING_MATRICES = 8
"""The working memory that it takes to factor a kernel matrix, in matrices of its size."""

ByRow = Float[Array, " known"]


class Known(NamedTuple):
    """The labelled rows, then the pending ones, and then padding.

    Attributes:
        x: the inputs.
        y: the labels, which are NaN for pending rows.
        error: the labels' known standard deviations.
        weight: how often each row is measured, which divides its noise variance.
        mask: false for the padding.
    """

    x: KernelInputs
    y: ByRow
    error: ByRow
    weight: ByRow
    mask: Bool[Array, " known"]

    @classmethod
    def of(cls, x: KernelInputs, y: ByRow, error: ByRow, weight: ByRow | float = 1.0) -> "Known":
        """Pad the rows to one of a few sizes, so that more labels seldom need new compiled code."""
        check_rows(count := len(y))
        size = min(bucket(count, 32), 256 * -(-count // 256))
        columns = x, y, error, np.broadcast_to(weight, count)
        padded = jax.tree.map(lambda column: pad(np.array(column), size), columns)
        return cls._make([*padded, np.arange(size) < count])

    @property
    def labelled(self) -> int:
        """The number of rows that have a label."""
        return int(np.sum(self.mask & ~np.isnan(self.y)))


def whitenings(
    kernel: Kernel, known: Known, draws: Draws, scatters: Float[Array, " draw"]
) -> Float[np.ndarray, "draw known known"]:
    """Compute for each draw a W such that W'W is the inverse covariance of the known labels."""
    size, count = len(known.y), int(known.mask.sum())
    check_conditioning(len(draws), size)
    whiten = np.zeros((len(draws), size, size))
    for i, scatter in enumerate(scatters):
        covariance = label_covariance(kernel, known, draws[i], scatter, count)
        whiten[i, :count, :count] = pivoted_whitening(covariance)
    return whiten


def label_covariance(
    kernel: Kernel, known: Known, values: Array, scatter: Array | float, count: int
) -> Float[np.ndarray, "count count"]:
    """Compute the covariance of the first `count` labels, for one set of hyperparameters."""
    with precision():
        gram = np.array(over_draws("gram", kernel, values[None], known.x, known.x)[0])
    check_finite(np.diag(gram)[:count], "x")  # so that the row at fault is named, not row 0
    check_finite(gram[:count, :count], "x")
    gram[np.diag_indices(len(gram))] += (scatter**2 + known.error**2) / known.weight
    return gram[:count, :count]


def centred_labels(kernel: Kernel, known: Known, values: Array) -> Float[np.ndarray, " labelled"]:
    """Subtract the prior mean from the labels, for one set of hyperparameters."""
    with precision():
        mean = np.asarray(over_draws("mean", kernel, values[None], known.x))[0]
    check_finite(centred := np.asarray(known.y - mean)[: known.labelled], "x")
    return centred


def kriging_weights(
    kernel: Kernel, known: Known, values: Array, scatter: Array | float, whiten: Array | None
) -> Float[np.ndarray, " known"]:
    """Solve for the weights whose product with the kernel's columns is the posterior mean.

    Args:
        kernel, known, values, scatter: the process, for one set of hyperparameters.
        whiten: the result of `whitenings` for them, if no row is pending and it is at hand.

    Raises:
        InputError: if a label contradicts others that determine it.
    """
    centred, count = centred_labels(kernel, known, values), known.labelled
    covariance = label_covariance(kernel, known, values, scatter, count)
    whiten = pivoted_whitening(covariance) if whiten is None else whiten[:count, :count]
    weights = whiten.T @ (whiten @ centred)
    if (faults := abs(covariance @ weights - centred) > 1e-3 * abs(centred).max(initial=0)).any():
        raise InputError(
            "The kernel matrix is singular, and the label of ",
            Row(first_row(faults)),
            " contradicts those that determine it: x is repeated or the length scale is long. "
            "Give a scatter.",
        )
    return np.pad(weights, (0, len(known.y) - count))


def check_conditioning(blocks: int, rows: int) -> None:
    """Raise `InputError` unless a kernel matrix of `rows` can be factored and kept per block."""
    check_memory(
        8 * (blocks + _WORKING_MATRICES) * rows**2,
        f"A Gaussian process factors a matrix of {rows:,} rows, labelled or picked. Use fewer.",
        on_device=False,
        copies=1,
    )


def check_rows(count: int) -> None:
    """Refuse more known rows than a process takes."""
    if count > MOST_ROWS:
        raise InputError(
            f"There are {count:,} rows, labelled or picked, and a Gaussian process takes at most "
            f"{MOST_ROWS:,}: its cost is cubic in them. Use fewer, or half_sample."
        )


def check_finite(values: Float[Array, "example ..."], name: str) -> None:
    """Name the first row of the table `name` for which the kernel or the mean gave no number."""
    if (faults := ~np.isfinite(values)).any():
        raise InputError(
            "The kernel or the mean is not finite at ", Row(first_row(faults), name), "."
        )
