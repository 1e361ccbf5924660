"""Pools in memory, in files and from a generator, each in a process of its own."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from experiments.benchmarks.harness import Row, alone, require
from experiments.benchmarks.selecting import factors

TIMED = """
import time, jax.numpy as jnp, numpy as np, fisheral as fal
{}
for _ in range({}):
    start = time.perf_counter()
    picks = fal.select({})
    print(time.perf_counter() - start)
print(picks.indices.sum(), picks.efficiency)
"""

ABSORPTION = """
def f(p, t): return p["c"] * (jnp.exp(-p["ke"] * t) - jnp.exp(-p["ka"] * t))
truth, t = dict(c=21.8, ke=0.05884, ka=4.298), np.array([0.2, 0.5, 1, 2, 4, 8, 12, 24])
fit = fal.fit(f, truth, t, np.asarray(f(truth, t)), likelihood=fal.Gaussian(0.3))
def grid(size, step=10**6):
    return (np.arange(i, min(size, i + step)) * 48 / size for i in range(0, size, step))
"""


def run(bench):
    small, large, count = bench.size((10**6, 10**7, 768), (0, 6000, 8))
    with tempfile.TemporaryDirectory() as folder:
        array, table = Path(folder) / "z.npy", Path(folder) / "z.parquet"
        np.save(array, z := factors("contrasts", large))
        columns = pa.table({f"z{i}": column for i, column in enumerate(z.T)})
        pq.write_table(columns, table, use_dictionary=False)
        del z, columns
        pools = {
            (small, "in memory"): f"np.array(np.load({str(array)!r}, 'r')[:{small}])",
            (large, "in memory"): f"np.load({str(array)!r})",
            (large, "memory map"): f"np.load({str(array)!r}, 'r')",
            (large, "Parquet file"): repr(str(table)),
        }
        in_memory = {}
        for (size, place), pool in list(pools.items())[-1 if bench.quick else 0 :]:
            script = TIMED.format(
                f"pool = {pool}", bench.size(3, 2), f"fal.Factors(), pool, {count}"
            )
            (first, *later, total, _), peak = alone(script)
            seconds, expected = in_memory.setdefault(size, (min(later), total))
            require(total == expected, f"the picks from a {place}")
            yield Row(
                f"the default, {count} of {size:,} x 63, {place}",
                first,
                min(later),
                f"peak {peak:.2f} GB",
                *(() if place == "in memory" else ("in memory", seconds)),
            )

    for size in bench.size((10**7, 10**8), ()):
        script = TIMED.format(ABSORPTION, 2, f"fit, grid({size}), 100, strategy=fal.DOptimal()")
        (first, later, _, efficiency), peak = alone(script)
        require(efficiency > 0.99, "the efficiency on a grid")
        yield Row(
            f"DOptimal, 100 of a generated grid of {size:,}, nonlinear model",
            first,
            later,
            f"peak {peak:.2f} GB; proves {efficiency:.4f}",
        )
