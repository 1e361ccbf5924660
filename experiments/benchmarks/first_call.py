"""A first `fit` and `select` in a new process, compilation included, and the next round."""

import json
import subprocess
import sys
import time

import jax
import numpy as np

import fisheral as fal
from experiments.benchmarks.harness import Row, require


def two_rounds():
    rng = np.random.default_rng(7)
    x = rng.normal(size=2000)
    y = 1 + 2 * x + rng.normal(size=2000)
    compiled, rounds = [], []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append("backend_compile" in event)
    )
    for labelled in (1000, 1040):
        compiled.clear()
        start = time.perf_counter()
        fit = fal.fit(
            lambda p, x: p["a"] + p["b"] * x, {"a": 0, "b": 0}, x[:labelled], y[:labelled]
        )
        fal.select(fit, x[labelled:], 40, target="b")
        rounds.append((time.perf_counter() - start, sum(compiled)))
    return rounds


def run(bench):
    output = subprocess.run(
        [sys.executable, "-m", __name__], check=True, stdout=subprocess.PIPE
    ).stdout
    (first, _), (second, compiled) = json.loads(output)
    require(not compiled, "the second round compiled")
    yield Row(
        "fit and select, 1,000 labels and 1,000 candidates",
        first,
        second,
        "round 2 compiles nothing",
    )


if __name__ == "__main__":
    print(json.dumps(two_rounds()))
