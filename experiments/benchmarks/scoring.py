"""Per-candidate Fisher information of a nonlinear model."""

import jax.numpy as jnp
import numpy as np

import fisheral as fal
from experiments.benchmarks.harness import Row, require


def concentration(params, t):
    return params["c"] * (jnp.exp(-params["ke"] * t) - jnp.exp(-params["ka"] * t))


def run(bench):
    t = np.random.default_rng(7).uniform(0, 48, bench.size(10**7, 10**4))
    source = fal.assume(concentration, {"c": 21.8, "ke": 0.05884, "ka": 4.298})
    first, best, scores = bench.time(lambda: fal.fisher_scores(source, t, "ka"), repeats=9)
    require(np.allclose(scores, (21.8 * t * np.exp(-4.298 * t)) ** 2, rtol=1e-12, atol=0), "scores")
    for job, name in (
        ("tuned scores", "torch.func, one derivative, best chunk size"),
        ("scores", "torch.func, plain vmap(grad)"),
    ):
        seconds, theirs = bench.peer(job, t)
        require(theirs is None or np.allclose(theirs, scores[:48], atol=0), "the peer's scores")
        yield Row(
            f"fisher_scores, {len(t):,} candidates, float64",
            first,
            best,
            "closed form",
            name,
            seconds,
        )
