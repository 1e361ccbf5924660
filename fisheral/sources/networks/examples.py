"""The labelled rows of a network, and the units and the noise that they imply."""

import operator
from typing import NamedTuple

import jax
import numpy as np

from fisheral.arrays import precision
from fisheral.errors import InputError
from fisheral.models.binding import check_float32
from fisheral.observations.candidates import checked_errors
from fisheral.observations.likelihoods.base import Likelihood, Scattered
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.likelihoods.poisson import Poisson
from fisheral.observations.likelihoods.student_t import StudentT
from fisheral.sources.fits.fitting import checked_labels, fit
from fisheral.sources.networks.network import HostLeaves, Network, PerOutput, Predictions, Scaling
from fisheral.tables.columns import Columns
from fisheral.typing import Bool, Float, PerRow, Positions, Shaped, TableLike

_MAD_TO_DEVIATION = 1.48
"""For normal data, the standard deviation is this multiple of the median absolute deviation."""

_SUBTRACT = "Networks run in float32, so subtract an offset, or pass standardize=True."


class Examples(NamedTuple):
    """Labelled rows, in the user's units. Saves and checkpoints depend on the fields' order.

    Attributes:
        x: the columns that the network reads.
        y: the labels, as the likelihood takes them.
        observed: the labels on the scale of their mean, which for classes is one-hot.
        error: each label's known standard deviation, or 0.
        mask: true for every row. Only the stored formats need it.
    """

    x: HostLeaves
    y: Shaped[np.ndarray, "example ..."]
    observed: Float[np.ndarray, "example output"]
    error: Float[np.ndarray, "example output"]
    mask: Bool[np.ndarray, " example"]

    @classmethod
    def read(
        cls, network: Network, likelihood: Likelihood, x: TableLike, y: PerRow, error: PerRow
    ) -> "Examples":
        """Check the user's arguments, and copy them, since the user may reuse those arrays."""
        leaves, table = network.read(x, "x"), Columns.of(x, "x")
        labels = checked_labels(y, x, likelihood, network.output_shape)
        if labels.shape[1:] == network.output_shape:
            labels = labels.reshape(table.size, -1)
        errors = np.zeros((table.size, network.outputs))
        with precision():
            observed = np.asarray(jax.vmap(likelihood.observed)(errors, labels))
        if error is not None:
            shape = network.result_shape if isinstance(likelihood, Scattered) else None
            given = np.atleast_1d(checked_errors(error, table, shape))
            errors += given.reshape(len(given), -1)
        return cls(
            tuple(map(np.array, leaves)), labels, observed, errors, np.ones(table.size, bool)
        )

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.y)

    @property
    def spread(self) -> PerOutput:
        """The standard deviation of each output's labels, or 1 if they are all equal."""
        return np.where(np.ptp(self.observed, axis=0) > 0, self.observed.std(axis=0), 1)

    def take(self, rows: Positions | slice) -> "Examples":
        """Return some of the rows."""
        return jax.tree.map(lambda column: column[rows], self)

    def joined(self, later: "Examples") -> "Examples":
        """Return these rows followed by the `later` ones."""
        return jax.tree.map(lambda a, b: np.concatenate([a, b]), self, later)

    def standardized(self, network: Network, likelihood: Likelihood) -> Scaling:
        """Return the scaling to zero mean and unit spread, for each feature, channel and output.

        Columns of 0 and 1 keep their spread, since stretching a rare one would let it dominate.
        Counts get the logarithm of their mean as an offset, and logits are not scaled.
        """
        centres, spreads, offset, unit = Scaling.identity(network)
        for leaf, centre, spread in zip(self.x, centres, spreads, strict=True):
            sample = leaf[:: max(1, leaf.size // 2**24)].reshape(-1, centre.size).astype(np.float64)
            unscaled = (np.ptp(sample, axis=0) == 0) | ((sample == 0) | (sample == 1)).all(axis=0)
            centre[...] = sample.mean(axis=0).reshape(centre.shape)
            spread[...] = np.where(unscaled, 1, sample.std(axis=0)).reshape(centre.shape)
        if likelihood.is_plain:
            offset, unit = self.observed.mean(axis=0), self.spread
            if isinstance(likelihood, StudentT):  # Outliers must not set the units.
                offset = np.median(self.observed, axis=0)
                unit = _positive_median(_MAD_TO_DEVIATION * abs(self.observed - offset), unit)
        elif isinstance(likelihood, Poisson):
            offset = np.log(self.y.mean(axis=0) + 0.5 / self.size)
        return Scaling(centres, spreads, offset, unit)

    def check_resolution(self, network: Network, scaling: Scaling) -> None:
        """Refuse columns whose spread float32 has lost, or would lose inside the network."""
        for form, leaf, centre in zip(network.inputs.used, self.x, scaling.centres, strict=True):
            is_rounded = form.dtype == "float32" and not np.any(centre)
            check_float32(leaf, f"x{form.key}", is_rounded, _SUBTRACT)
        if (abs(self.observed.mean(axis=0) - scaling.offset) > 1e4 * self.spread).any():
            raise InputError(f"y varies too little about its mean for float32. {_SUBTRACT}")

    def scatter(self, likelihood: Likelihood, predictions: Predictions) -> PerOutput:
        """Estimate each output's scatter, from predictions that were made without these rows.

        If all rows have the same weight, this is the root mean square of the residuals. Otherwise
        `fit` estimates it under the likelihood, with a constant bias for each output, and allows
        for a scatter that large known errors could hide.
        """
        unit = self.spread
        rms = np.sqrt(((self.observed - predictions) ** 2).mean(axis=0))
        rms = np.maximum(rms, np.finfo(np.float32).eps * unit)
        if self.weigh_equally(likelihood):
            return rms
        y, predictions, error = (part / unit for part in (self.y, predictions, self.error))
        residual_fit = fit(operator.add, np.zeros(len(unit)), predictions, y, error, likelihood)
        # A network's own error is never nil, and an estimate of 0 would let one row outweigh all.
        robust = _positive_median(_MAD_TO_DEVIATION * abs(y - predictions) * unit, rms)
        least = 0.1 * np.minimum(robust, _positive_median(self.error, rms))
        return np.maximum(residual_fit.forecast_scatter * unit, least)

    def weigh_equally(self, likelihood: Likelihood) -> bool:
        """Whether all rows have the same weight, so that training does not depend on a scatter."""
        return not isinstance(likelihood, Scattered) or (
            likelihood == Gaussian() and not self.error.any()
        )


def is_location_scale(likelihood: Likelihood) -> bool:
    """Whether shifting and scaling labels, outputs and noise together changes no estimate."""
    return likelihood == Gaussian() or type(likelihood) is StudentT


def _positive_median(sizes: Float[np.ndarray, "example output"], fallback: PerOutput) -> PerOutput:
    median = np.median(sizes, axis=0)
    return np.where(median > 0, median, fallback)
