"""The one-slope study against a NumPy loop that refits each round."""

import time

import jax
import jax.numpy as jnp
import numpy as np

import fisheral as fal
from experiments.benchmarks.harness import Row, require

INITIAL, ROUNDS = 10, 100


def line(params, x):
    return params["a"] + params["b"] * x


def numpy_loop(pool_size, realizations):
    """Seconds per campaign, written for this one problem with nothing to spare."""
    rng, start = np.random.default_rng(0), time.perf_counter()
    design, y = np.ones((INITIAL + ROUNDS, 2)), np.empty(INITIAL + ROUNDS)
    for _ in range(realizations):
        design[:INITIAL, 1] = rng.standard_normal(INITIAL)
        y[:INITIAL] = design[:INITIAL, 1] + rng.standard_normal(INITIAL)
        for count in range(INITIAL, len(y)):
            np.linalg.lstsq(design[:count], y[:count])
            pool = rng.standard_normal(pool_size)
            design[count, 1] = pool[np.abs(pool - design[:count, 1].mean()).argmax()]
            y[count] = design[count, 1] + rng.standard_normal()
    return (time.perf_counter() - start) / realizations


def run(bench):
    for pool_size, realizations in bench.size(
        ((100, 50_000), (1000, 10_000), (10_000, 1000)), ((100, 300),)
    ):
        baseline = realizations * min(numpy_loop(pool_size, bench.size(30, 1)) for _ in range(3))
        for dtype in bench.size((jnp.float32, jnp.float64), (jnp.float32,)):

            def study(dtype=dtype, pool_size=pool_size, realizations=realizations):
                def draw(key, m):
                    return jax.random.normal(key, (m,), dtype)

                return fal.simulate(
                    line,
                    {"a": 0, "b": 1},
                    draw,
                    {"ours": fal.DOptimal()},
                    "b",
                    pool_size=pool_size,
                    realizations=realizations,
                )

            first, best, result = bench.time(study, repeats=1)
            expected = 1 / (INITIAL - 1 + ROUNDS * fal.theory.exact_gain(pool_size))
            require(
                abs(result.mse["ours"][-1] / expected - 1) < 0.02 + 4 * (2 / realizations) ** 0.5,
                "the study's error",
            )
            name = (
                f"simulate, {realizations:,} x {ROUNDS} rounds, pools of {pool_size:,} drawn in "
                f"{dtype.__name__}"
            )
            yield Row(name, first, best, "error as in theory", "NumPy loop", baseline)
