"""What the parts of the calibration study share: its sizes, its noise laws and one table row."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

import fisheral as fal

LABELS, POOL, BATCH = (5, 20, 200), 100, 10


class Outcome(NamedTuple):
    """One run: an error with its 95% half-width, and one after the batch with its forecast.

    Each may also be an array, for several points of a function.
    """

    error: float
    half_width: float
    later_error: float
    forecast: float


class Law(NamedTuple):
    """A likelihood, the same with its noise known, and labels drawn from it in NumPy."""

    likelihood: object
    known: object
    draw: Callable
    has_errors: bool = False
    classes: bool = False

    def model(self, p, x):
        output = p[0] + p[1] * x
        return (
            output * np.array([0.0, 1, 0]) + p[2] * np.array([0.0, 0, 1])
            if self.classes
            else output
        )

    @property
    def truth(self):
        return np.array([0.5, 1.0, 0.2])[: 2 + self.classes]

    def rows(self, rng, count):
        """Inputs, and their errors if this law has them."""
        return rng.uniform(-1.5, 1.5, count), rng.lognormal(
            0, 0.7, count
        ) if self.has_errors else None

    def labels(self, rng, p, x, error, scatter=1.0):
        return self.draw(rng, np.array([self.model(p, one) for one in x]), error, scatter)


def _normal(rng, mean, error, scatter):
    return rng.normal(mean, np.hypot(scatter, 0 if error is None else error))


def _classes(rng, logits, *_):
    return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


LAWS = {
    "Gaussian": Law(fal.Gaussian(), fal.Gaussian(1.0), _normal),
    "Gaussian with errors": Law(fal.Gaussian(), fal.Gaussian(1.0), _normal, has_errors=True),
    "StudentT": Law(
        fal.StudentT(4),
        fal.StudentT(4, scatter=1.0),
        lambda rng, mean, _, scatter: mean + scatter * rng.standard_t(4, len(mean)),
    ),
    "Bernoulli": Law(
        fal.Bernoulli(),
        fal.Bernoulli(),
        lambda rng, logit, *_: rng.binomial(1, special.expit(logit)),
    ),
    "Categorical": Law(fal.Categorical(), fal.Categorical(), _classes, classes=True),
    "Poisson": Law(fal.Poisson(), fal.Poisson(), lambda rng, log, *_: rng.poisson(np.exp(log))),
}

OVERDISPERSED = Law(
    fal.Poisson(),
    fal.Poisson(dispersion=4),
    lambda rng, log, *_: rng.negative_binomial(np.exp(log + 2) / 3, 1 / 4),
)
"""Counts some 7 times as large as the Poisson ones, which changes only the intercept."""


def attempts(one, runs, *seed):
    """`one(rng)` for each run, or `None` where fisheral refuses."""
    found = []
    for run in range(runs):
        try:
            found.append(one(np.random.default_rng([*seed, run])))
        except fal.FisheralError:
            found.append(None)
    return found


def summary(source, likelihood, labels, outcomes):
    """The forecast over the realised error is one over the root mean square of their ratio."""
    kept = [np.broadcast_arrays(*one) for one in outcomes if one is not None]
    row = {"source": source, "likelihood": likelihood, "labels": labels, "runs": len(outcomes)}
    row["refused"] = len(outcomes) - len(kept)
    if kept:
        error, half_width, later_error, forecast = np.swapaxes(kept, 0, 1)
        row["coverage"] = np.mean(abs(error) <= half_width)
        row["forecast_coverage"] = np.mean(abs(later_error) <= 1.96 * forecast)
        row["forecast_over_realised"] = np.mean((later_error / forecast) ** 2) ** -0.5
    return row
