"""`fisheral select` on a large CSV, beside reading it and calling the library."""

import subprocess
import sys
import tempfile
from pathlib import Path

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
COMMAND = (
    "select --labeled done.csv --pool pool.csv --target x --error err --id name -n 20 -o next.csv"
)


def run(bench):
    for size in bench.size((1000, 10**6), (300,)):
        rng = np.random.default_rng(7)
        pool = pd.DataFrame(rng.uniform(0.1, 1, (size, 3)), columns=["x", "z", "err"])
        pool.insert(0, "name", [f"star {i:07}" for i in range(size)])
        with tempfile.TemporaryDirectory() as folder:

            def launch(*command, folder=folder):
                return lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True)

            pool.to_csv(Path(folder, "pool.csv"), index=False)
            pool[:50].assign(y=rng.normal(size=50)).to_csv(Path(folder, "done.csv"), index=False)
            program = Path(sys.executable).with_name("fisheral")
            first, best, _ = bench.time(
                launch(program, *COMMAND.split(), "--formula", "y ~ x + z"), 3
            )
            seconds = bench.time(launch(sys.executable, "-c", SCRIPT), 3)[1]
            ours, theirs = (
                pd.read_csv(Path(folder, f"{n}.csv")).name for n in ("next", "expected")
            )
        require(ours.equals(theirs), "the command line's picks")
        yield Row(
            f"fisheral select, 20 of a CSV of {size:,} rows, whole process",
            first,
            best,
            "the same picks",
            "read_csv and the library",
            seconds,
        )
