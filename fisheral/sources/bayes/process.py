"""A Gaussian process as a source. It is not of low rank, so it offers columns on demand."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float

from fisheral.arrays import STATIC, Array, PyTree, bucket, pad, precision, pytree
from fisheral.errors import InputError, Row
from fisheral.inference.forecast_scatter import require_freedom
from fisheral.inference.nuts import Diagnostics
from fisheral.information.kernel import ByBlock, CandidateInputs, Inputs, PriorColumn
from fisheral.information.variance_paths import explained
from fisheral.linalg.semidefinite import RESOLUTION, pivoted_whitening
from fisheral.messages import listing
from fisheral.observations.candidates import Candidates, checked_errors, zero_noise_error
from fisheral.observations.response import Response
from fisheral.pools.pool import slices
from fisheral.runtime.devices import check_memory
from fisheral.sources.base import Source
from fisheral.sources.bayes.kernel import Kernel, over_draws
from fisheral.sources.bayes.posterior import thinned
from fisheral.tables.columns import Columns, first_row
from fisheral.typing import Index

BLOCKS = 16
"""How many draws of the hyperparameters a criterion is averaged over."""

MOST_LABELS = 10_000

_CHUNK_NUMBERS = 2**22

_WORKING_MATRICES = 8
"""The working memory that it takes to factor a kernel matrix, in matrices of its size."""


class Known(NamedTuple):
    """Labelled rows, then ordered ones, whose y is NaN. Padding, where `mask` is false, is last."""

    x: Inputs
    y: Array
    error: Array
    weight: Array  # divides a row's noise
    mask: Array

    @classmethod
    def of(cls, x: Inputs, y: np.ndarray, error: np.ndarray, weight: Any = 1.0) -> "Known":
        count = len(y)
        weight = np.broadcast_to(weight, count)
        _check_rows(count)
        size = min(bucket(count, 32), 256 * -(-count // 256))
        padded = jax.tree.map(lambda a: pad(np.array(a), size), (x, y, error, weight))
        return cls._make([*padded, np.arange(size) < count])


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class GaussianProcess(Source):
    """A Gaussian process given its labels, from `gaussian_process`.

    Attributes:
        values: the hyperparameters, as (draw, value), and `scatters` each draw's scatter.
        whiten: for each block W, with W'W the inverse covariance of the known rows' labels.
        weights: for each block, that inverse times the labels less their mean.
        estimated_scatter: if fitted, the one that predictions use. `scatters` then holds a wider
            one, which allows for what the labels cannot rule out.
        plausible: for a kernel fitted to few labels, the process under hyperparameters that those
            leave possible. Error bars and forecasts come from it.
    """

    known: Known
    values: Array
    scatters: Array
    whiten: Array
    weights: Array
    diagnostics: Diagnostics | None
    kernel: Kernel = field(metadata=STATIC)
    estimated_scatter: Array | None = None
    plausible: "GaussianProcess | None" = None

    @classmethod
    def of(
        cls,
        kernel: Kernel,
        known: Known,
        values: np.ndarray,
        scatters: np.ndarray,
        diagnostics: Diagnostics | None = None,
        estimated_scatter: float | None = None,
    ) -> "GaussianProcess":
        draws, size = thinned(values, BLOCKS), len(known.y)
        count, labelled = int(known.mask.sum()), int((known.mask & ~np.isnan(known.y)).sum())
        check_conditioning(len(draws), size)
        whiten, weights = np.zeros((len(draws), size, size)), np.zeros((len(draws), size))
        for i, (own, scatter) in enumerate(
            zip(draws[:, None], thinned(scatters, BLOCKS), strict=True)
        ):
            with precision():
                gram = np.array(over_draws("gram", kernel, own, known.x, known.x))[
                    0, :count, :count
                ]
                centred = (known.y - np.asarray(over_draws("mean", kernel, own, known.x))[0])[
                    :labelled
                ]
            _check_finite(np.diag(gram) + np.pad(centred, (0, count - labelled)), "x")
            _check_finite(gram, "x")
            gram[np.diag_indices(count)] += ((scatter**2 + known.error**2) / known.weight)[:count]
            whiten[i, :count, :count] = part = pivoted_whitening(gram)
            if labelled:
                own = gram[:labelled, :labelled]
                if estimated_scatter is not None:
                    own[np.diag_indices(labelled)] += estimated_scatter**2 - scatter**2
                if estimated_scatter is not None or labelled < count:
                    part = pivoted_whitening(own)
                weights[i, :labelled] = part.T @ (part @ centred)
                _check_consistent(own @ weights[i, :labelled] - centred, centred)
        return cls(known, values, scatters, whiten, weights, diagnostics, kernel, estimated_scatter)

    @property
    def samples(self) -> PyTree:
        """The hyperparameters' draws, as a pytree like the prior; `None` if not sampled."""
        return self.diagnostics and self.kernel.layout and self.kernel.layout.trees(self.values)

    @property
    def params(self) -> PyTree:
        """The hyperparameters as fitted, or their draws' means; `None` for a fixed kernel."""
        return self.kernel.layout and self.kernel.layout.tree(self.values.mean(axis=0))

    @property
    def scatter(self) -> float:
        """The noise's standard deviation: as given, as fitted, or its draws' mean."""
        return self.scatters.mean() if self.estimated_scatter is None else self.estimated_scatter

    @property
    def forecaster(self) -> "GaussianProcess":
        """The process whose variances are the error bars and the forecasts."""
        return self.plausible or self

    def predict(self, x: Any) -> np.ndarray:
        """The posterior mean at each row of `x`."""
        return self.moments(self.kernel.read(x, "x"), "x")[0].mean(axis=0)

    def stderr(self, x: Any) -> np.ndarray:
        """The root of the expected squared error of `predict` for the function, without noise."""
        return np.sqrt(sum(self.error_parts(self.kernel.read(x, "x"), "x")))

    def error_parts(self, x: Inputs, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Split each prediction's mean squared error into two parts.

        Returns:
            The posterior variance if the hyperparameters were known, and the variance that their
            uncertainty adds.
        """
        means, variances = self.forecaster.moments(x, name)
        predicted = (means if self.plausible is None else self.moments(x, name)[0]).mean(axis=0)
        return variances.mean(axis=0), np.mean((means - predicted) ** 2, axis=0)

    def condition(self, x: Any, error: Any = None, x_error: Any = None) -> Self:
        return self.pending(self.read_inputs(x, error, "x", x_error))

    def pending(self, sites: CandidateInputs) -> Self:
        """`condition`, for checked candidates."""
        return replace(self.given(sites), plausible=self.plausible and self.plausible.given(sites))

    def given(self, sites: CandidateInputs, weight: Array = 1.0) -> Self:
        """Condition on rows that are ordered. Unlike `pending`, leave `plausible` as it is."""
        if not len(sites.error):
            return self
        old = jax.tree.map(lambda leaf: leaf[self.known.mask], self.known[:4])
        new = sites.x, np.full(len(sites.error), np.nan), sites.error, weight + 0 * sites.error
        known = Known.of(*jax.tree.map(lambda a, b: np.concatenate([a, b]), old, new))
        whiten = GaussianProcess.of(
            self.kernel, known._replace(y=np.nan * known.y), self.values, self.scatters
        ).whiten
        weights = np.pad(self.weights, ((0, 0), (0, len(known.y) - len(self.known.y))))
        return replace(self, known=known, whiten=whiten, weights=weights)

    def read_inputs(self, x: Any, error: Any, name: str, x_error: Any = None) -> CandidateInputs:
        if x_error is not None:
            self.point_estimate()
        self.require_errors(error, name)
        leaves, table = self.kernel.read(x, name), Columns.of(x, name)
        errors = 0.0 if error is None else checked_errors(error, table, ())
        return CandidateInputs(leaves, np.broadcast_to(errors, table.size).astype(np.float64))

    @property
    def draws(self) -> Array:
        """The hyperparameters of the blocks."""
        return thinned(self.values, BLOCKS)

    def noise(self, error: Array) -> Array:
        """The labels' noise variances, as (block, candidate)."""
        return thinned(self.scatters, BLOCKS)[:, None] ** 2 + error[None] ** 2

    def gram(self, a: Inputs, b: Inputs) -> Array:
        """The prior covariance, as (block, a, b)."""
        return over_draws("gram", self.kernel, self.draws, a, b)

    def with_known(self, x: Inputs) -> Float[Array, "block known example"]:
        """Return the prior covariance of the known rows with `x`."""
        return self.gram(self.known.x, x)

    def prior_column(self, x: Inputs) -> PriorColumn:
        """Return the function from an index into `x` to that column of the prior covariance."""
        return (Partial if self.kernel.traceable else partial)(_column, self.kernel, self.draws, x)

    def mean(self, x: Inputs) -> ByBlock:
        """Return the posterior means, as a pure function."""
        prior = over_draws("mean", self.kernel, self.draws, x)
        return prior + (self.weights[:, None] @ self.with_known(x))[:, 0]

    def covariance(self, a: Inputs, b: Inputs) -> np.ndarray:
        """The posterior covariance of a few rows, likewise."""
        padded = [tuple(pad(leaf, bucket(len(leaf), 128)) for leaf in x) for x in (a, b)]
        left, right = (self.whiten @ np.asarray(self.with_known(x)) for x in padded)
        return (np.asarray(self.gram(*padded)) - left.mT @ right)[:, : len(a[0]), : len(b[0])]

    def check_batch(self, picks: int) -> None:
        _check_rows(int(self.known.mask.sum()) + picks)

    def check_until(self) -> None:
        if self.estimated_scatter is not None:
            labels = np.sum(self.known.mask & ~np.isnan(self.known.y))
            require_freedom(max(0, labels - self.values.shape[1]), "scatter")

    def require_noise(self, sites: CandidateInputs, name: str) -> None:
        if (exact := self.noise(sites.error).T == 0).any():
            raise zero_noise_error(exact, name)

    def diagonal(self, x: Inputs) -> Array:
        return over_draws("diagonal", self.kernel, self.draws, x)

    def chunks(self, x: Inputs, width: int) -> Iterator[tuple[slice, Inputs]]:
        """Padded rows that make a few million numbers at `width` each, and where they lie."""
        count = len(x[0])
        most = 2 ** int(np.log2(max(64, _CHUNK_NUMBERS // (width * len(self.whiten)))))
        size = min(most, bucket(count, 256))
        for which in slices(range(count), size):
            yield which, tuple(pad(leaf[which], size) for leaf in x)

    def moments(self, x: Inputs, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Each block's posterior means and variances, as (block, example)."""
        found = np.empty((3, len(self.whiten), len(x[0])))
        with precision():
            for which, rows in self.chunks(x, len(self.known.y)):
                cross, prior = (
                    np.asarray(self.with_known(rows)),
                    np.asarray(self.diagonal(rows)),
                )
                mean = np.asarray(over_draws("mean", self.kernel, self.draws, rows))
                mean = mean + (self.weights[:, None] @ cross)[:, 0]
                known = np.square(self.whiten @ cross).sum(axis=1)
                found[:, :, which] = np.stack([mean, prior - known, prior])[
                    ..., : which.stop - which.start
                ]
        check_variances(found[1] + 0 * found[0], found[2], name)
        return found[0], np.maximum(found[1], 0)

    def variance_path(self, sites: CandidateInputs, x: Inputs) -> np.ndarray:
        """The mean variance at `x` before the first of `sites` is labelled, and after each."""
        count, start = len(sites.error), self.moments(x, "pool")[1].mean()
        falls = np.zeros(count)
        with precision():
            for which, rows in self.chunks(x, len(self.known.y) + count) if count else ():
                if not which.start:
                    noise = self.noise(sites.error) + 1e3 * RESOLUTION * np.asarray(
                        self.diagonal(sites.x)
                    )
                    own = self.covariance(sites.x, sites.x) + noise[..., None] * np.eye(count)
                cross = self.covariance(sites.x, rows)[..., : which.stop - which.start]
                falls += np.square(explained(own, cross)).sum(axis=2).mean(axis=0) / len(x[0])
        return np.maximum(start - np.append(0, falls.cumsum()), 0)[:, None]

    @property
    def needs_errors(self) -> bool:
        return bool(self.known.error[~np.isnan(self.known.y)].any())

    @property
    def block_weight(self) -> float:
        return 1 / len(self.whiten)

    @property
    def response(self) -> Response:
        raise InputError(_NOT_LOW_RANK)

    def read(self, x: Any, name: str, dtype: np.dtype | None = None) -> tuple[Self, Candidates]:
        raise InputError(_NOT_LOW_RANK)

    def influence(self, points: Any = None) -> np.ndarray:
        labelled = tuple(leaf[self.known.mask] for leaf in self.known.x)
        x = labelled if points is None else self.kernel.read(points, "points")
        inverse, rise = self.whiten.mT @ self.whiten, 0.0
        with precision():
            for which, rows in self.chunks(x, len(self.known.y)):
                cross = np.asarray(self.with_known(rows))[..., : which.stop - which.start]
                rise = rise + np.square(inverse @ cross).sum(axis=2)
        own = np.diagonal(inverse, axis1=1, axis2=2)
        return (rise / np.where(own > 0, own, 1)).mean(axis=0)[self.known.mask] / len(x[0])

    def __repr__(self) -> str:
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(self)):
            return "GaussianProcess"
        count = int((self.known.mask & ~np.isnan(self.known.y)).sum())
        names = [] if self.kernel.layout is None else self.kernel.layout.names
        scatters = self.scatters if self.estimated_scatter is None else np.array([self.scatter])
        settings = zip([*names, "scatter"], [*self.values.T, scatters], strict=True)
        figures = (
            f"{n} {v.mean():.4g}" + f" ± {v.std():.2g}" * bool(np.ptp(v)) for n, v in settings
        )
        return f"Gaussian process on {count:,} labels\n  {listing(figures)}"


_NOT_LOW_RANK = (
    "A Gaussian process has no factor rows of fixed length, which this needs. select takes it with "
    "any strategy, and the core with DOptimal, IOptimal, Bald or MaxVariance."
)


def _column(kernel: Kernel, draws: Array, x: Inputs, index: Index) -> ByBlock:
    return over_draws("gram", kernel, draws, tuple(leaf[index][None] for leaf in x), x)[:, 0]


def check_conditioning(blocks: int, rows: int) -> None:
    """Raise `InputError` unless a kernel matrix of `rows` can be factored and kept per block."""
    check_memory(
        8 * (blocks + _WORKING_MATRICES) * rows**2,
        f"A Gaussian process factors a matrix of {rows:,} rows, labelled or picked. Use fewer.",
        on_device=False,
        copies=1,
    )


def _check_rows(count: int) -> None:
    if count > MOST_LABELS:
        raise InputError(
            f"There are {count:,} rows, labelled or picked, and a Gaussian process takes at most "
            f"{MOST_LABELS:,}: its cost is cubic in them. Use fewer, or half_sample."
        )


def check_variances(variances: np.ndarray, prior: np.ndarray, name: str) -> None:
    """Both are (block, example)."""
    _check_finite(variances.T, name)
    if (negative := (variances < -1e7 * RESOLUTION * abs(prior)).T).any():
        raise InputError(
            "The variance is negative at ",
            Row(first_row(negative), name),
            ", so the kernel is not positive semi-definite on these rows.",
        )


def _check_finite(values: np.ndarray, name: str) -> None:
    if (faults := ~np.isfinite(values)).any():
        raise InputError(
            "The kernel or the mean is not finite at ", Row(first_row(faults), name), "."
        )


def _check_consistent(misses: np.ndarray, centred: np.ndarray) -> None:
    if (faults := abs(misses) > 1e-3 * abs(centred).max()).any():
        raise InputError(
            "The kernel matrix is singular, and the label of ",
            Row(first_row(faults)),
            " contradicts "
            "those that determine it: x is repeated or the length scale is long. Give a scatter.",
        )
