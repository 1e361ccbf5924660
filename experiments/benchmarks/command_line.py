"""`fisheral select` beside reading a CSV and calling the library, and in every pairing."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from timeit import timeit

import numpy as np
import pandas as pd

from experiments.benchmarks.harness import Row, require

SCRIPT = """
import pandas as pd, fisheral as fal
done, pool = (pd.read_csv(name, engine="pyarrow") for name in ("done.csv", "pool.csv"))
def f(p, row): return p[0] + p[1] * row["x"] + p[2] * row["z"]
fit = fal.fit(f, [0, 0, 0], done, done.y, "err")
picks = fal.select(fit, pool, 20, 1, "err", exclude=pool.name.isin(done.name))
pool.iloc[picks.indices].to_csv("expected.csv")
"""
COMMAND = "select --labeled done.csv --pool pool.csv --error err --id name -n 20 -o next.csv"


MODEL = """
import jax.numpy as jnp
start = {"height": 1.0, "rate": 1.0, "x": 0.0}
def f(p, row): return p["height"] * jnp.exp(-p["rate"] * row["z"]) + p["x"] * row["x"]
"""
SOURCES = {
    "formula": ["--formula", "y ~ x + z", "--target", "x"],
    "model file": ["--model", "model.py:f", "--label", "y", "--target", "x"],
    "network": ["--formula", "y ~ x + z", "--network", "64,64"],
}
STRATEGIES = "d-optimal a-optimal i-optimal adjusted-fisher bait max-variance core-set lcmd random"
PROGRAM = Path(sys.executable).with_name("fisheral")


@contextmanager
def tables(size):
    """A folder with a pool, 200 labels and a model."""
    rng = np.random.default_rng(7)
    pool = pd.DataFrame(rng.uniform(0.1, 1, (size, 3)), columns=["x", "z", "err"])
    pool.insert(0, "name", [f"star {i:07}" for i in range(size)])
    done = pool[:200].assign(y=lambda t: 9 * np.exp(-3 * t.z) + t.x + rng.normal(0, t.err))
    with tempfile.TemporaryDirectory() as name:
        pool.to_csv((folder := Path(name)) / "pool.csv", index=False)
        done.to_csv(folder / "done.csv", index=False)
        (folder / "model.py").write_text(MODEL)
        yield folder


def launch(folder, *command):
    return lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True)


def run(bench):
    select = PROGRAM, *COMMAND.split()
    for size in bench.size((1000, 10**6), (300,)):
        with tables(size) as folder:
            first, best, _ = bench.time(launch(folder, *select, *SOURCES["formula"]), 3)
            seconds = bench.time(launch(folder, sys.executable, "-c", SCRIPT), 3)[1]
            ours, theirs = (pd.read_csv(folder / f"{n}.csv").name for n in ("next", "expected"))
        require(ours.equals(theirs), "the command line's picks")
        name = f"fisheral select, 20 of a CSV of {size:,} rows, whole process"
        yield Row(name, first, best, "the same picks", "read_csv and the library", seconds)
    with tables(bench.size(20_000, 300)) as folder:
        for source, options in bench.size(SOURCES, {}).items():
            for strategy in STRATEGIES.split():
                if (source, strategy) != ("network", "adjusted-fisher"):
                    seconds = timeit(
                        launch(folder, *select, *options, "--strategy", strategy), number=1
                    )
                    require(pd.read_csv(folder / "next.csv").name.nunique() == 20, strategy)
                    yield Row(f"fisheral select, {source}, {strategy}", seconds, seconds, "")
