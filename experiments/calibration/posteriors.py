"""Calibration of posteriors, with each run's truth and scatter drawn from the prior."""

import itertools

import jax
import numpy as np
import numpyro.distributions as dist

import fisheral as fal
from experiments.calibration.common import BATCH, LABELS, LAWS, POOL, Outcome, summary

RUNS = 150
SAMPLER = fal.Nuts(draws=500, warmup=200, chains=1)


def outcomes(law, count, runs, rng):
    size, scattered = len(law.truth), isinstance(law.likelihood, fal.Scattered)
    truths, scatters = rng.normal(size=(runs, size)), rng.lognormal(0, 0.5, runs)

    @jax.jit
    @jax.vmap
    def sample(key, x, y, error, mask):
        return fal.core.sample_posterior(
            law.model,
            dist.Normal(np.zeros(size), 1),
            x,
            y,
            key,
            law.likelihood,
            error=error if law.has_errors else None,
            mask=mask,
            scatter_prior=dist.LogNormal(0.0, 0.5) if scattered else None,
            sampler=SAMPLER,
        )

    x, error = (np.zeros((runs, count + POOL)) for _ in range(2))
    y, keys = np.zeros_like(x), jax.random.split(jax.random.key(0), runs)
    for i in range(runs):
        x[i], own = law.rows(rng, count + POOL)
        y[i], error[i] = (
            law.labels(rng, truths[i], x[i], own, scatters[i]),
            0 if own is None else own,
        )
    used = np.tile(np.arange(count + BATCH), (runs, 1))

    def posteriors(labelled):
        rows = (np.take_along_axis(column, used, axis=1) for column in (x, y, error))
        with jax.enable_x64(True):
            return jax.device_get(sample(keys, *rows, np.tile(labelled, (runs, 1))))

    first, statuses = posteriors(np.arange(count + BATCH) < count)
    forecasts = np.full(runs, np.nan)
    for i in np.flatnonzero(statuses == fal.core.Status.OK):
        source = jax.tree.map(lambda leaf, i=i: leaf[i], first)
        picks = fal.select(
            source,
            x[i, count:],
            BATCH,
            1,
            error[i, count:] if law.has_errors else None,
            fal.DOptimal(),
        )
        used[i, count:], forecasts[i] = count + picks.indices, picks.stderr
    second, statuses = posteriors(np.ones(count + BATCH, bool))
    for i in range(runs):
        draws, later = (one.values[i, :, 1] - truths[i, 1] for one in (first, second))
        refused = statuses[i] != fal.core.Status.OK or np.isnan(forecasts[i])
        yield (
            None
            if refused
            else Outcome(draws.mean(), 1.96 * draws.std(), later.mean(), forecasts[i])
        )


def rows(quick=False):
    cells = list(itertools.product(enumerate(LAWS.items()), LABELS))
    for (i, (name, law)), count in cells[:1] if quick else cells:
        found = outcomes(law, count, 4 if quick else RUNS, np.random.default_rng([i, count]))
        yield summary("posterior", name, count, list(found))
