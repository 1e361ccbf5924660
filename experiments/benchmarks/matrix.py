"""Every source with every strategy, and shapes that nothing was tuned to."""

import jax.numpy as jnp
import numpy as np

import fisheral as fal
from experiments.benchmarks.harness import Row, require
from experiments.halves.networks import Perceptron

STRATEGIES = [
    "DOptimal",
    "AOptimal",
    "IOptimal",
    "Bald",
    "AdjustedFisher",
    "Bait",
    "MaxVariance",
    "CoreSet",
    "Lcmd",
    "Random",
]


def curve(p, x):
    return p["level"] + p["height"] * jnp.exp(-((x - p["centre"]) ** 2).sum()) + p["slope"] @ x


def kernel(a, b):
    return jnp.exp(a @ b.T - (a**2).sum(axis=1)[:, None] / 2 - (b**2).sum(axis=1)[None] / 2)


def sources(rng):
    x = rng.normal(size=(200, 3))
    y = 2 * np.exp(-(x**2).sum(axis=1)) + x[:, 0] + 0.1 * rng.normal(size=200)
    fit = fal.fit(
        curve, {"level": 0, "height": 1, "centre": np.zeros(3), "slope": np.zeros(3)}, x, y
    )
    yield "fit", fit
    draws = {
        k: v + fit.stderr[k] * rng.normal(size=(2048, *np.shape(v))) for k, v in fit.params.items()
    }
    yield "posterior", fal.Posterior.from_draws(curve, draws, fal.Gaussian(0.1))
    yield "process", fal.gaussian_process(kernel, x, y, 0.1)
    yield "ensemble", (ensemble := fal.half_sample(Perceptron(), x, y))
    yield "linearized", ensemble.linearize()


def pools(rng, bench):
    def rows(*shape, dtype=np.float32):
        return rng.standard_normal(shape, dtype) * rng.lognormal(
            -1, 0.5, (shape[0],) + (1,) * (len(shape) - 1)
        ).astype(dtype)

    yield "50 x 2", rows(50, 2), 1
    if bench.quick:
        return
    yield "10,000,000 x 2", rows(10**7, 2), 100
    yield "1,000,000 x 20, float64", rows(10**6, 20, dtype=np.float64), 1
    yield "100,000 x 20", rows(10**5, 20), 8000
    yield "100,000 x 300", rows(10**5, 300), 300
    yield "20,000 x 2,000", rows(20_000, 2000), 100
    yield "100,000 x 10 coupled outputs x 30", rows(10**5, 10, 30), 50
    near = rows(500, 20)[rng.integers(500, size=10**6)]
    yield "1,000,000 x 20, near-duplicates of 500", near * (1 + 1e-6 * rows(10**6, 20)), 300
    x = rng.normal(size=(512, 8))
    ensemble = fal.half_sample(
        Perceptron(), x, np.sin(x[:, :3].sum(axis=1)) + 0.1 * rng.normal(size=512)
    )
    contrasts = ensemble.factors(rng.normal(size=(10**6, 8)))[:, 0, 0] / np.float32(
        ensemble.scatter
    )
    yield "1,000,000 x 63, an ensemble's contrasts", contrasts, 768


def run(bench):
    rng = np.random.default_rng(11)
    for name, z, count in pools(rng, bench):
        for criterion, rule, job in (("I", fal.IOptimal, "bait"), ("D", fal.DOptimal, "maxdet")):
            first, best, picks = bench.time(
                lambda z=z, n=count, rule=rule: fal.select(
                    fal.Factors(), z, n, strategy=rule(refine=False)
                ),
                3,
            )
            require(len(set(picks.indices)) == count, name)
            job += " kernel" * (job == "maxdet" and count <= 2 * z.shape[-1])
            seconds = bench.peer(job, z, count)[0] if z.ndim == 2 else None
            yield Row(
                f"{criterion}-optimal, {count:,} of {name}",
                first,
                best,
                "",
                f"bmdal_reg {job}",
                seconds,
            )
    for name, source in () if bench.quick else sources(rng):
        for size, count in ((300, 10), (20_000, 96)):
            pool = rng.normal(size=(size, 3))
            for rule in (
                rule for rule in STRATEGIES if rule != "AdjustedFisher" or source.parametric
            ):
                first, best, picks = bench.time(
                    lambda s=source, x=pool, n=count, rule=rule: fal.select(
                        s, x, n, strategy=getattr(fal, rule)()
                    ),
                    1,
                )
                require(len(set(picks.indices)) == count, name)
                yield Row(f"{name}, {rule}, {count} of {size:,}", first, best, "")
