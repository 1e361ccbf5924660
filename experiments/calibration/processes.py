"""Calibration of Gaussian processes, at one random point of a function drawn from the prior."""

import itertools
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import fisheral as fal
from experiments.calibration.common import BATCH, LABELS, POOL, Outcome, attempts, summary

TRUTH = {"length": 1.0, "size": 1.0, "scatter": 0.3}
SPREAD = 0.5
"""Of the logarithms of those, where they are sampled."""


def kernel(p, xp=jnp):
    return lambda a, b: p["size"] ** 2 * xp.exp(-(((a[:, None] - b[None]) / p["length"]) ** 2) / 2)


def process(kind, x, y):
    if kind == "sampled":
        prior = {name: dist.LogNormal(np.log(value), SPREAD) for name, value in TRUTH.items()}
        options = {"scatter_prior": prior.pop("scatter"), "sampler": fal.Nuts(300, 100, 2)}
        return fal.gaussian_process(kernel, x, y, prior=prior, **options)
    if kind == "fitted":
        return fal.gaussian_process(kernel, x, y, params={"length": 1.0, "size": 1.0})
    return fal.gaussian_process(kernel(TRUTH), x, y)


def two_rounds(kind, count, rng):
    truth = {name: v * rng.lognormal(0, SPREAD * (kind == "sampled")) for name, v in TRUTH.items()}
    x = rng.uniform(0, 6, count + POOL)
    f = np.linalg.cholesky(kernel(truth, np)(x, x) + 1e-9 * np.eye(len(x))) @ rng.normal(
        size=len(x)
    )
    y, point = f + truth["scatter"] * rng.normal(size=len(x)), x[-1:]
    first = process(kind, x[:count], y[:count])
    picks = fal.select(first, x[count:], BATCH)
    used = np.append(np.arange(count), count + picks.indices)
    errors = [one.predict(point)[0] - f[-1] for one in (first, process(kind, x[used], y[used]))]
    return Outcome(errors[0], 1.96 * first.stderr(point)[0], errors[1], picks.stderr)


def rows(quick=False):
    cells = list(itertools.product(enumerate(["fixed", "fitted", "sampled"]), LABELS))
    for (i, kind), count in cells[:1] if quick else cells:
        runs = 4 if quick else 100 if (kind, count) == ("sampled", 200) else 400
        found = attempts(partial(two_rounds, kind, count), runs, i, count)
        yield summary(f"process, kernel {kind}", "Gaussian", count, found)
