"""A Gaussian process as a source. It has no finite rank, so it offers its covariance on demand."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import jax
import numpy as np
from jax.tree_util import Partial

from fisheral.arrays import STATIC, bucket, namespace, pad, precision, pytree
from fisheral.errors import InputError, Row
from fisheral.inference.forecast_scatter import require_freedom
from fisheral.inference.nuts import Diagnostics
from fisheral.information.kernel import ByBlock, CandidateInputs, KernelInputs, PriorColumn
from fisheral.linalg.semidefinite import RESOLUTION, explained, pivoted_whitening
from fisheral.messages import listing
from fisheral.observations.candidates import checked_errors, zero_noise_error
from fisheral.runtime.devices import check_memory
from fisheral.sources.base import Source
from fisheral.sources.bayes.kernel import Draws, Kernel, over_draws
from fisheral.sources.bayes.posterior import thinned
from fisheral.tables.columns import Columns, first_row
from fisheral.typing import (
    Array,
    Bool,
    Float,
    Index,
    PerCandidate,
    PerRow,
    PyTree,
    Scalar,
    TableLike,
)

BLOCKS = 16
"""How many draws of the hyperparameters a criterion is averaged over."""

_CHUNK_NUMBERS = 2**22

MOST_ROWS = 10_000

_WORKING_MATRICES = 8
"""The working memory that it takes to factor a kernel matrix, in matrices of its size."""

ByExample = Float[np.ndarray, " example"]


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
    y: Float[Array, " known"]
    error: Float[Array, " known"]
    weight: Float[Array, " known"]
    mask: Bool[Array, " known"]

    @classmethod
    def of(
        cls,
        x: KernelInputs,
        y: Float[Array, " known"],
        error: Float[Array, " known"],
        weight: Float[Array, " known"] | float = 1.0,
    ) -> "Known":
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


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class GaussianProcess(Source):
    """A Gaussian process given its labels, from `gaussian_process`.

    Attributes:
        known: the labelled and the pending rows.
        values: the hyperparameters. There is one draw unless they were sampled.
        scatters: each draw's scatter.
        whiten: for each block a W, with W'W the inverse covariance of the known rows' labels.
        weights: for each block, that inverse times the labels less their mean.
        diagnostics: the sampler's, if the hyperparameters were sampled.
        kernel: the kernel and the mean function.
        estimated_scatter: if fitted, the one that predictions use. `scatters` then holds a wider
            one, which allows for what the labels cannot rule out.
        plausible: for a kernel fitted to few labels, the process under hyperparameters that those
            leave possible. Error bars and forecasts come from it.
    """

    known: Known
    values: Draws
    scatters: Float[Array, " draw"]
    whiten: Float[Array, "block known known"]
    weights: Float[Array, "block known"]
    diagnostics: Diagnostics | None
    kernel: Kernel = field(metadata=STATIC)
    estimated_scatter: Scalar | None = None
    plausible: "GaussianProcess | None" = None

    @classmethod
    def conditioned(
        cls,
        kernel: Kernel,
        known: Known,
        values: Draws,
        scatters: Float[Array, " draw"],
        diagnostics: Diagnostics | None = None,
        estimated_scatter: float | None = None,
    ) -> Self:
        """Condition the process on the known rows, for up to `BLOCKS` of the draws.

        Each draw of the hyperparameters gives a factor of the labels' covariance K + S, and the
        kriging weights (K + S)⁻¹y of its mean (Rasmussen and Williams 2006, algorithm 2.1).

        Args:
            kernel, known: the covariance function, and the labelled and pending rows.
            values, scatters: the draws of the hyperparameters, and of the scatter for forecasts.
            diagnostics: those of the sampler, if the draws were sampled.
            estimated_scatter: the scatter for the mean, if forecasts use a wider one.
        """
        blocks = thinned(values, BLOCKS), thinned(scatters, BLOCKS)
        whiten = _whitenings(kernel, known, *blocks)
        is_reusable = estimated_scatter is None and known.labelled == known.mask.sum()
        weights = [
            _kriging_weights(
                kernel,
                known,
                draw,
                scatter if estimated_scatter is None else estimated_scatter,
                factor if is_reusable else None,
            )
            for draw, scatter, factor in zip(*blocks, whiten, strict=True)
        ]
        return cls(
            known,
            values,
            scatters,
            whiten,
            np.array(weights),
            diagnostics,
            kernel,
            estimated_scatter,
        )

    @property
    def samples(self) -> PyTree:
        """The hyperparameters' draws, as a pytree like the prior; `None` if not sampled."""
        return self.diagnostics and self.kernel.layout and self.kernel.layout.trees(self.values)

    @property
    def params(self) -> PyTree:
        """The hyperparameters as fitted, or their draws' means; `None` for a fixed kernel."""
        return self.kernel.layout and self.kernel.layout.tree(self.values.mean(axis=0))

    @property
    def scatter(self) -> Scalar:
        """The noise's standard deviation: as given, as fitted, or its draws' mean."""
        return self.scatters.mean() if self.estimated_scatter is None else self.estimated_scatter

    @property
    def forecaster(self) -> "GaussianProcess":
        """The process whose variances are the error bars and the forecasts."""
        return self.plausible or self

    def predict(self, x: TableLike) -> ByExample:
        """Return the posterior mean at each row of `x`."""
        return self.moments(self.kernel.read(x, "x"), "x")[0].mean(axis=0)

    def stderr(self, x: TableLike) -> ByExample:
        """Return the root mean squared error of `predict` for the function, without noise."""
        return np.sqrt(sum(self.error_parts(self.kernel.read(x, "x"), "x")))

    def error_parts(self, x: KernelInputs, name: str) -> tuple[ByExample, ByExample]:
        """Split each prediction's mean squared error into two parts.

        Returns:
            The posterior variance if the hyperparameters were known, and the variance that their
            uncertainty adds.
        """
        means, variances = self.forecaster.moments(x, name)
        predicted = (means if self.plausible is None else self.moments(x, name)[0]).mean(axis=0)
        return variances.mean(axis=0), np.mean((means - predicted) ** 2, axis=0)

    def condition(self, x: TableLike, error: PerRow = None, x_error: PerRow = None) -> Self:
        return self.with_pending(self.read_inputs(x, error, "x", x_error))

    def with_pending(self, inputs: CandidateInputs) -> Self:
        """Do what `condition` does, for candidates that are already checked."""
        return replace(
            self.given(inputs), plausible=self.plausible and self.plausible.given(inputs)
        )

    def given(self, inputs: CandidateInputs, weight: PerCandidate | float = 1.0) -> Self:
        """Condition on rows without labels. Unlike `with_pending`, leave `plausible` as it is."""
        if not len(inputs.error):
            return self
        old = jax.tree.map(lambda leaf: leaf[self.known.mask], self.known[:4])
        new = inputs.x, np.full(len(inputs.error), np.nan), inputs.error, weight + 0 * inputs.error
        known = Known.of(*jax.tree.map(lambda a, b: np.concatenate([a, b]), old, new))
        whiten = _whitenings(self.kernel, known, self.draws, thinned(self.scatters, BLOCKS))
        weights = np.pad(self.weights, ((0, 0), (0, len(known.y) - len(self.known.y))))
        return replace(self, known=known, whiten=whiten, weights=weights)

    def read_inputs(
        self, x: TableLike, error: PerRow, name: str, x_error: PerRow = None
    ) -> CandidateInputs:
        """Check a user's table and its errors. `name` is what error messages call it."""
        if x_error is not None:
            raise InputError("x_error needs a fit or a posterior; got GaussianProcess.")
        self.require_errors(error, name)
        leaves, table = self.kernel.read(x, name), Columns.of(x, name)
        errors = 0.0 if error is None else checked_errors(error, table, ())
        return CandidateInputs(leaves, np.broadcast_to(errors, table.size).astype(np.float64))

    @property
    def draws(self) -> Draws:
        """The hyperparameters of the blocks."""
        return thinned(self.values, BLOCKS)

    def noise(self, error: PerCandidate) -> ByBlock:
        """Return the labels' noise variances."""
        return thinned(self.scatters, BLOCKS)[:, None] ** 2 + error[None] ** 2

    def diagonal(self, x: KernelInputs) -> ByBlock:
        """Return the prior variances."""
        return over_draws("diagonal", self.kernel, self.draws, x)

    def gram(self, a: KernelInputs, b: KernelInputs) -> Float[Array, "block a b"]:
        """Return the prior covariance of two sets of inputs."""
        return over_draws("gram", self.kernel, self.draws, a, b)

    def with_known(self, x: KernelInputs) -> Float[Array, "block known example"]:
        """Return the prior covariance of the known rows with `x`."""
        return self.gram(self.known.x, x)

    def prior_column(self, x: KernelInputs) -> PriorColumn:
        """Return the function from an index into `x` to that column of the prior covariance."""
        return (Partial if self.kernel.traceable else partial)(_column, self.kernel, self.draws, x)

    def mean(self, x: KernelInputs, with_known: Float[Array, "block known candidate"]) -> ByBlock:
        """Return the posterior means at `x`, given the result of `with_known` for it."""
        prior = over_draws("mean", self.kernel, self.draws, x)
        return namespace(with_known).asarray(prior) + (self.weights[:, None] @ with_known)[:, 0]

    def covariance(self, a: KernelInputs, b: KernelInputs) -> Float[np.ndarray, "block a b"]:
        """Return the posterior covariance of two small sets of inputs."""
        padded = [tuple(pad(leaf, bucket(len(leaf), 128)) for leaf in x) for x in (a, b)]
        left, right = (self.whiten @ np.asarray(self.with_known(x)) for x in padded)
        return (np.asarray(self.gram(*padded)) - left.mT @ right)[:, : len(a[0]), : len(b[0])]

    def moments(self, x: KernelInputs, name: str) -> Float[np.ndarray, "2 block example"]:
        """Compute the posterior means and variances, and name any row of `name` that has none."""

        def of_chunk(rows: KernelInputs) -> Float[np.ndarray, "3 block example"]:
            cross, prior = np.asarray(self.with_known(rows)), np.asarray(self.diagonal(rows))
            variances = prior - np.square(self.whiten @ cross).sum(axis=1)
            return np.stack([self.mean(rows, cross), variances, prior])

        with precision():
            results = np.concatenate(list(self.in_chunks(of_chunk, x)), axis=2)
        means, variances, prior = results
        _check_finite(results.T, name)
        if (negative := (variances < -1e7 * RESOLUTION * abs(prior)).T).any():
            raise InputError(
                "The variance is negative at ",
                Row(first_row(negative), name),
                ", so the kernel is not positive semi-definite on these rows.",
            )
        return np.stack([means, np.maximum(variances, 0)])

    def in_chunks(
        self, work: Callable[[PyTree], Array], inputs: PyTree, width: int = 0
    ) -> Iterator[np.ndarray]:
        """Apply `work` to padded chunks of `inputs`, and yield its results without the padding.

        Args:
            work: returns an array whose last axis runs over the chunk's examples.
            inputs: arrays whose first axis runs over all examples.
            width: how many rows `work` compares each example with, besides the known ones.
        """
        count = len(jax.tree.leaves(inputs)[0])
        numbers = len(self.whiten) * (len(self.known.y) + width)
        size = min(2 ** int(np.log2(max(64, _CHUNK_NUMBERS // numbers))), bucket(count, 256))
        for start in range(0, count, size):
            chunk = jax.tree.map(lambda leaf, i=start: pad(leaf[i : i + size], size), inputs)
            yield np.asarray(work(chunk))[..., : count - start]

    def variance_path(
        self, picks: CandidateInputs, x: KernelInputs
    ) -> Float[np.ndarray, "pick+1 1"]:
        """Compute the mean variance at `x` before the first pick is labelled, and after each."""
        count, start = len(picks.error), self.moments(x, "pool")[1].mean()
        if not count:
            return np.array([[start]])
        falls = np.zeros(count)
        with precision():
            noise = self.noise(picks.error) + 1e3 * RESOLUTION * np.asarray(self.diagonal(picks.x))
            of_labels = self.covariance(picks.x, picks.x) + noise[..., None] * np.eye(count)
            for cross in self.in_chunks(partial(self.covariance, picks.x), x, count):
                falls += np.square(explained(of_labels, cross)).sum(axis=2).mean(axis=0) / len(x[0])
        return np.maximum(start - np.append(0, falls.cumsum()), 0)[:, None]

    def influence(self, points: TableLike = None) -> Float[np.ndarray, " known"]:
        """With P the labels' inverse covariance, row i's rise at x is (P·k(x))ᵢ² / Pᵢᵢ."""
        labelled = tuple(leaf[self.known.mask] for leaf in self.known.x)
        x = labelled if points is None else self.kernel.read(points, "points")
        inverse = self.whiten.mT @ self.whiten
        with precision():
            crosses = self.in_chunks(self.with_known, x)
            rise = sum(np.square(inverse @ cross).sum(axis=2) for cross in crosses) / len(x[0])
        diagonal = np.diagonal(inverse, axis1=1, axis2=2)
        return (rise / np.where(diagonal > 0, diagonal, 1)).mean(axis=0)[self.known.mask]

    def check_until(self) -> None:
        if self.estimated_scatter is not None:
            require_freedom(max(0, self.known.labelled - self.values.shape[1]), "scatter")

    def require_noise(self, inputs: CandidateInputs, name: str) -> None:
        """Refuse a row of the table `name` whose label would be exact."""
        if (exact := self.noise(inputs.error).T == 0).any():
            raise zero_noise_error(exact, name)

    @property
    def needs_errors(self) -> bool:
        return bool(self.known.error[~np.isnan(self.known.y)].any())

    @property
    def block_weight(self) -> float:
        return 1 / len(self.whiten)

    def __repr__(self) -> str:
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(self)):
            return "GaussianProcess"
        names = [] if self.kernel.layout is None else self.kernel.layout.names
        scatters = self.scatters if self.estimated_scatter is None else np.array([self.scatter])
        figures = (
            f"{name} {draws.mean():.4g}" + (f" ± {draws.std():.2g}" if np.ptp(draws) else "")
            for name, draws in zip([*names, "scatter"], [*self.values.T, scatters], strict=True)
        )
        return f"Gaussian process on {self.known.labelled:,} labels\n  {listing(figures)}"


def _column(kernel: Kernel, draws: Draws, x: KernelInputs, index: Index) -> ByBlock:
    return over_draws("gram", kernel, draws, tuple(leaf[index][None] for leaf in x), x)[:, 0]


def _whitenings(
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
    _check_finite(np.diag(gram)[:count], "x")  # so that the row at fault is named, not row 0
    _check_finite(gram[:count, :count], "x")
    gram[np.diag_indices(len(gram))] += (scatter**2 + known.error**2) / known.weight
    return gram[:count, :count]


def centred_labels(kernel: Kernel, known: Known, values: Array) -> Float[np.ndarray, " labelled"]:
    """Subtract the prior mean from the labels, for one set of hyperparameters."""
    with precision():
        mean = np.asarray(over_draws("mean", kernel, values[None], known.x))[0]
    _check_finite(centred := np.asarray(known.y - mean)[: known.labelled], "x")
    return centred


def _kriging_weights(
    kernel: Kernel, known: Known, values: Array, scatter: Array | float, whiten: Array | None
) -> Float[np.ndarray, " known"]:
    """Solve for the weights whose product with the kernel's columns is the posterior mean.

    Args:
        kernel, known, values, scatter: the process, for one set of hyperparameters.
        whiten: the result of `_whitenings` for them, if no row is pending and it is at hand.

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


def _check_finite(values: Float[Array, "example ..."], name: str) -> None:
    """Name the first row of the table `name` for which the kernel or the mean gave no number."""
    if (faults := ~np.isfinite(values)).any():
        raise InputError(
            "The kernel or the mean is not finite at ", Row(first_row(faults), name), "."
        )
