"""Many small posteriors against NumPyro's own loop, and a Gaussian process against BoTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import fisheral as fal
from experiments.benchmarks.harness import Row, agreement, alone, require

PRIOR = dist.Normal(0.0, 1.0).expand([2])


def logit(params, x):
    return params[0] + params[1] * x


def model(x, y):
    numpyro.sample("y", dist.Bernoulli(logits=logit(numpyro.sample("params", PRIOR), x)), obs=y)


def posteriors(bench):
    """One chain of 200 + 500 steps on 50 labels, in float32 on both sides."""
    rng, count = np.random.default_rng(0), 256
    x = rng.normal(10, 10, (count, 50)).astype(np.float32)
    y = (rng.logistic(size=x.shape) < 0.2 * x - 1).astype(np.float32)
    keys, sampler = jax.random.split(jax.random.key(0), count), fal.Nuts(500, 200, 1)

    @jax.jit
    @jax.vmap
    def ours(x, y, key):
        return fal.core.sample_posterior(logit, PRIOR, x, y, key, fal.Bernoulli(), sampler=sampler)[
            0
        ].values

    first, best, draws = bench.time(lambda: np.asarray(ours(x, y, keys)), repeats=3)
    for name, jitted in (("one reused MCMC", False), ("the same with jit_model_args", True)):
        loop = MCMC(
            NUTS(model), num_warmup=200, num_samples=500, progress_bar=False, jit_model_args=jitted
        )
        sets = iter(range(count))

        def theirs(loop=loop, sets=sets):
            loop.run(keys[i := next(sets)], x[i], y[i])
            return i, np.asarray(loop.get_samples()["params"])

        _, seconds, (i, samples) = bench.time(theirs)
        require((abs(samples.mean(0) - draws[i].mean(0)) < 0.4 * samples.std(0)).all(), "the means")
        yield Row(
            f"{count} logistic posteriors by NUTS",
            first,
            best,
            "means agree",
            name,
            count * seconds,
        )


def kernel(a, b):
    return jnp.exp(-((a[:, None] - b[None]) ** 2).sum(axis=2) / (2 * 0.3**2))


def process(bench):
    table, count = np.random.default_rng(0).random((356 + bench.size(2000, 50), 5)), 16
    x, y, points, pool = table[:100, :-1], table[:100, -1], table[100:356, :-1], table[356:, :-1]
    source = fal.gaussian_process(kernel, x, y, scatter=0.1)
    seconds, theirs = bench.peer("botorch", table, count)
    for refine in bench.size((False, True), (False,)):
        rule = fal.IOptimal(points, refine=refine)
        first, best, picks = bench.time(
            lambda rule=rule: fal.select(source, pool, count, strategy=rule)
        )
        check = f"variance {picks.stderr**2:.5f}"
        if theirs is not None:
            reached = np.mean(source.condition(pool[theirs]).stderr(points) ** 2)
            require(picks.stderr**2 <= reached * (1 + 1e-9), "the final variance")
            check += f", the peer's {reached:.5f}" + agreement(theirs, picks.indices) * (not refine)
        title = f"Gaussian process, {count} of {len(pool):,}, " + (
            "with exchange" if refine else "greedy"
        )
        yield Row(title, first, best, check, "BoTorch", seconds)


def large_process():
    (first, best), peak = alone("""
        import time, numpy as np, fisheral as fal
        from experiments.benchmarks.bayes import kernel
        x = np.random.default_rng(0).random((100_100, 4))
        source = fal.gaussian_process(kernel, x[:100], x[:100, 0], scatter=0.1)
        for _ in range(2):
            start = time.perf_counter()
            assert len(set(fal.select(source, x[100:], 256).indices)) == 256
            print(time.perf_counter() - start)
    """)
    return Row("Gaussian process, 256 of 100,000, the default", first, best, f"peak {peak:.2f} GB")


def run(bench):
    yield from process(bench)
    if not bench.quick:
        yield from posteriors(bench)
        yield large_process()
