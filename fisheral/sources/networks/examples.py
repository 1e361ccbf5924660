"""The labelled rows of a network, and the units and noise that they imply."""

from typing import Any, NamedTuple

import jax
import numpy as np

from fisheral.arrays import Array, precision
from fisheral.errors import InputError
from fisheral.models.binding import is_single
from fisheral.models.inputs import Leaves
from fisheral.observations.candidates import checked_errors
from fisheral.observations.likelihoods.base import Likelihood, Scattered
from fisheral.observations.likelihoods.gaussian import Gaussian
from fisheral.observations.likelihoods.poisson import Poisson
from fisheral.observations.likelihoods.student_t import StudentT
from fisheral.sources.fits.fitting import checked_labels, fit
from fisheral.sources.networks.network import Network, Scaling
from fisheral.tables.columns import Columns, check_resolution


class Examples(NamedTuple):
    """In the user's units. `observed` is y on the scale of the mean: one-hot for classes."""

    x: Leaves
    y: Array
    observed: Array  # (example, output), as is `error`
    error: Array
    mask: Array

    @classmethod
    def of(cls, network: Network, likelihood: Likelihood, x: Any, y: Any, error: Any) -> "Examples":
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
        # Copied, since they outlive the call and the caller may reuse its arrays.
        return cls(
            tuple(map(np.array, leaves)), labels, observed, errors, np.ones(table.size, bool)
        )

    @property
    def size(self) -> int:
        return len(self.y)

    def take(self, rows: Any) -> "Examples":
        return jax.tree.map(lambda column: column[rows], self)

    def joined(self, later: "Examples") -> "Examples":
        return jax.tree.map(lambda a, b: np.concatenate([a, b]), self, later)

    def as_written(self, network: Network) -> Scaling:
        """The scaling that changes nothing."""
        shapes = [own.shape[-1:] for own in network.inputs.used]
        zeros, ones = (tuple(map(fill, shapes)) for fill in (np.zeros, np.ones))
        return Scaling(zeros, ones, np.zeros(network.outputs), np.ones(network.outputs))

    def standardized(self, network: Network, likelihood: Likelihood) -> Scaling:
        """Zero mean and unit spread for each feature or channel, and for each output.

        Columns of 0 and 1 keep their spread: stretching a rare one would let it dominate.
        """
        centres, spreads, offset, unit = self.as_written(network)
        for leaf, centre, spread in zip(self.x, centres, spreads, strict=True):
            sample = leaf[:: max(1, leaf.size // 2**24)].reshape(-1, centre.size).astype(np.float64)
            plain = (np.ptp(sample, axis=0) == 0) | ((sample == 0) | (sample == 1)).all(axis=0)
            centre[...] = sample.mean(axis=0).reshape(centre.shape)
            spread[...] = np.where(plain, 1, sample.std(axis=0)).reshape(centre.shape)
        if likelihood.is_plain:
            offset, unit = self.observed.mean(axis=0), self.spread
            if isinstance(likelihood, StudentT):  # outliers must not set the units
                offset = np.median(self.observed, axis=0)
                unit = _typical(1.48 * abs(self.observed - offset), unit)
        elif isinstance(likelihood, Poisson):
            offset = np.log(self.y.mean(axis=0) + 0.5 / self.size)
        return Scaling(centres, spreads, offset, unit)

    def check_resolution(self, network: Network, scaling: Scaling) -> None:
        """Refuse columns whose spread float32 has lost, or would lose inside the network."""
        for own, leaf, centre in zip(network.inputs.used, self.x, scaling.centres, strict=True):
            if is_single(leaf):
                check_resolution(leaf, f"x{own.key}", "Pass it as float64 from where it is read.")
            elif own.dtype == "float32" and leaf.dtype.kind != "b" and not np.any(centre):
                check_resolution(leaf.astype(np.float64), f"x{own.key}", _SUBTRACT)
        if (abs(self.observed.mean(axis=0) - scaling.offset) > 1e4 * self.spread).any():
            raise InputError(f"y varies too little about its mean for float32. {_SUBTRACT}")

    @property
    def spread(self) -> np.ndarray:
        """Each output's standard deviation, or 1 if it has none."""
        return np.where(np.ptp(self.observed, axis=0) > 0, self.observed.std(axis=0), 1)

    def scatter(self, likelihood: Likelihood, predictions: np.ndarray) -> np.ndarray:
        """Each output's scatter about predictions that did not use these rows."""
        unit = self.spread
        rms = np.sqrt(((self.observed - predictions) ** 2).mean(axis=0))
        rms = np.maximum(rms, np.finfo(np.float32).eps * unit)
        if not isinstance(likelihood, Scattered) or self.weigh_equally(likelihood):
            return rms
        y, predictions, error = (part / unit for part in (self.y, predictions, self.error))
        # Large errors can hide a scatter, so this allows for what they cannot rule out.
        found = fit(
            _shifted, np.zeros(len(unit)), predictions, y, error, likelihood
        ).forecast_scatter
        # A network's own error is never nil, and an estimate of 0 would let one row outweigh all.
        typical = _typical(1.48 * abs(y - predictions) * unit, rms)
        return np.maximum(found * unit, 0.1 * np.minimum(typical, _typical(self.error, rms)))

    def weigh_equally(self, likelihood: Likelihood) -> bool:
        """Whether training does not depend on the scatter."""
        return not isinstance(likelihood, Scattered) or (
            likelihood == Gaussian() and not self.error.any()
        )


def has_no_units(likelihood: Likelihood) -> bool:
    """Whether shifting and scaling labels, outputs and noise together changes no estimate."""
    return likelihood == Gaussian() or type(likelihood) is StudentT


def _typical(error: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    median = np.median(error, axis=0)
    return np.where(median > 0, median, otherwise)


def _shifted(bias: Array, prediction: Array) -> Array:
    return prediction + bias


_SUBTRACT = "Networks run in float32, so subtract an offset, or pass standardize=True."
