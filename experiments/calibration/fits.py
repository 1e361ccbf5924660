"""Calibration of `fit`, `assume` and `Factors`. The target is the slope or the rate."""

import itertools
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import stats

import fisheral as fal
from experiments.calibration.common import (
    BATCH,
    LABELS,
    LAWS,
    OVERDISPERSED,
    POOL,
    Law,
    Outcome,
    attempts,
    summary,
)

RUNS = 400


class Decay(Law):
    """A nonlinear model, with Gaussian labels."""

    def model(self, p, x):
        return 20 * p[0] * jnp.exp(-p[1] * (x + 1.5) / 2)

    def labels(self, rng, p, x, error, scatter=1.0):
        return self.draw(rng, 20 * p[0] * np.exp(-p[1] * (x + 1.5) / 2), error, scatter)


def two_rounds(law, count, rng, prior=None):
    truth = law.truth if prior is None else np.array([0.5, rng.lognormal(0, 1)])
    (x, error), (pool, pool_error) = law.rows(rng, count), law.rows(rng, POOL)
    y, fit = (
        law.labels(rng, truth, x, error),
        partial(fal.fit, likelihood=law.likelihood, prior=prior),
    )
    first = fit(law.model, law.truth, x, y, error)
    picks = fal.select(first, pool, BATCH, 1, pool_error, fal.DOptimal())
    new, new_error = pool[picks.indices], None if error is None else pool_error[picks.indices]
    y, errors = np.append(y, law.labels(rng, truth, new, new_error)), np.append(error, new_error)
    second = fit(law.model, first.params, np.append(x, new), y, None if error is None else errors)
    critical = stats.t.ppf(0.975, np.inf if first.scatter is None else count - len(truth))
    errors = first.params[1] - truth[1], second.params[1] - truth[1]
    return Outcome(errors[0], critical * first.stderr[1], errors[1], picks.stderr)


def with_x_errors(count, rng):
    """A line whose x is seen with an error of a quarter of its spread, in the pool too."""
    law, true = LAWS["Gaussian"], rng.uniform(-1.5, 1.5, count + POOL)
    x, y = true + 0.22 * rng.normal(size=len(true)), law.labels(rng, law.truth, true, None)
    first = fal.fit(law.model, law.truth, x[:count], y[:count], x_error=0.22)
    picks = fal.select(first, x[count:], BATCH, 1, strategy=fal.DOptimal(), x_error=0.22)
    used = np.append(np.arange(count), count + picks.indices)
    second = fal.fit(law.model, law.truth, x[used], y[used], x_error=0.22)
    half_width = stats.t.ppf(0.975, count - 2) * first.stderr[1]
    return Outcome(first.params[1] - 1, half_width, second.params[1] - 1, picks.stderr)


def planned(law, count, rng):
    """A first design from a guess that is right, and the fit to its labels."""
    pool, error = law.rows(rng, 4 * max(count, POOL))
    picks = fal.select(
        fal.assume(law.model, law.truth, law.known), pool, count, 1, error, fal.DOptimal()
    )
    x, error = pool[picks.indices], None if error is None else error[picks.indices]
    y = law.labels(rng, law.truth, x, error)
    miss = fal.fit(law.model, law.truth, x, y, error, law.known).params[1] - law.truth[1]
    return Outcome(miss, 1.96 * picks.stderr, miss, picks.stderr)


def factors(count, rng):
    """The error at one candidate of the posterior mean of four standard normal weights."""
    weights, z, pool = rng.normal(size=4), rng.normal(size=(count, 4)), rng.normal(size=(POOL, 4))
    source, rule = fal.Factors(1.0).condition(z), fal.IOptimal(pool[:1])
    picks = fal.select(source, pool, BATCH, strategy=rule)
    z = np.vstack([z, pool[picks.indices]])
    y = z @ weights + rng.normal(size=len(z))
    first, second = (
        pool[0] @ (np.linalg.solve(z[:n].T @ z[:n] + np.eye(4), z[:n].T @ y[:n]) - weights)
        for n in (count, len(z))
    )
    return Outcome(first, 1.96 * picks.stderr_path["the predictions"][0], second, picks.stderr)


def rows(quick=False):
    cases = [("fit", name, partial(two_rounds, law)) for name, law in LAWS.items()]
    decay, edged = Decay(*LAWS["Gaussian"]), {1: dist.LogNormal(0.0, 1.0)}
    cases += [
        ("fit", "Poisson, dispersion 4", partial(two_rounds, OVERDISPERSED)),
        ("fit, nonlinear", "Gaussian", partial(two_rounds, decay)),
        ("fit, log-normal prior", "Gaussian", partial(two_rounds, LAWS["Gaussian"], prior=edged)),
        *(("assume", name, partial(planned, law)) for name, law in LAWS.items()),
        ("Factors", "Gaussian", factors),
        ("fit, errors on x", "Gaussian", with_x_errors),
    ]
    for (i, (source, name, one)), count in itertools.product(
        enumerate(cases[:1] if quick else cases), LABELS
    ):
        yield summary(
            source, name, count, attempts(partial(one, count), 8 if quick else RUNS, i, count)
        )
