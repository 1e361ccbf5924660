"""The default for a fit, beside the classical rule that it runs first."""

from functools import partial

import numpy as np

import fisheral as fal
from experiments.benchmarks.harness import Row, require
from experiments.robust.regressions import linear

JOBS = (1000, 3, 15), (10**6, 10, 15), (10**6, 10, 96)


def run(bench):
    for size, inputs, count in bench.size(JOBS, ((200, 2, 4),)):
        rng = np.random.default_rng(7)
        x, pool = rng.normal(size=(200, inputs)), rng.normal(size=(size, inputs))
        y = x[:, 0] + 0.3 * x[:, 0] ** 2 + 2 * rng.normal(size=200)
        start = {"intercept": 0.0, "slope": np.zeros(inputs)}
        models = ("linear", y, fal.Gaussian()), ("logistic", y > 0, fal.Bernoulli())
        for name, labels, likelihood in bench.size(models, models[:1]):
            fit = fal.fit(linear, start, x, labels, likelihood=likelihood)
            select = partial(fal.select, fit, pool, count, ("slope", 0))
            _, seconds, classical = bench.time(partial(select, strategy=fal.DOptimal()))
            first, best, picks = bench.time(select)
            require(picks.rmse < classical.rmse, "the default's forecast")
            yield Row(
                f"Robust, {count} of {size:,} x {inputs}, {name}",
                first,
                best,
                f"rmse {picks.rmse / classical.rmse:.2f} of the classical batch's",
                "our DOptimal",
                seconds,
            )
