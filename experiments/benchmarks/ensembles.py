"""Training an ensemble against PyTorch, and selecting from its contrasts."""

import numpy as np
import optax

import fisheral as fal
from experiments.benchmarks.harness import Row, alone, require
from experiments.benchmarks.selecting import factors
from experiments.halves.networks import Convolutional, Perceptron

ADAM = optax.adam(1e-3)


def training(bench, name, job, module, x, y, shards, epochs, **options):
    """A whole call, with one epoch of warm start and the predictions for held-out rows."""
    first, best, ensemble = bench.time(
        lambda: fal.half_sample(
            module,
            x,
            y,
            None,
            shards,
            epochs,
            optimizer=ADAM,
            warm_epochs=1,
            batch_size=32,
            **options,
        ),
        repeats=2,
    )
    members = 2 * (shards - 1)
    baseline = np.std(y if y.dtype.kind == "f" else np.eye(10)[y])
    require(bench.quick or ensemble.residuals.std() < 0.9 * baseline, f"{name} did not learn")
    seconds, _ = bench.peer(job, x[: len(x) // 2], members * epochs * len(x) // 64)
    title = f"half_sample, {members} members of {name}, {epochs} epochs of {len(x) // 2:,} rows"
    return Row(title, first, best, "beats the mean", "PyTorch, one by one", seconds)


def outputs(bench):
    size, count = bench.size((12_288, 768), (600, 12))
    z = factors("contrasts", 10 * size).reshape(10, size, 1, -1).swapaxes(0, 1).copy()
    one, rule = z[:, :1].copy(), fal.IOptimal(refine=False)
    alone = bench.time(lambda: fal.select(fal.Factors(), one, count, strategy=rule))[1]
    first, best, picks = bench.time(lambda: fal.select(fal.Factors(), z, count, strategy=rule))
    rows = z[:, :, 0].swapaxes(0, 1).astype(np.float64)
    taken = rows[:, picks.indices[:-1]]
    moved = rows @ np.linalg.inv(np.eye(63) + taken.mT @ taken)
    gains = (((moved @ (rows.mT @ rows)) * moved).sum(2) / (1 + (moved * rows).sum(2))).sum(0)
    gains[picks.indices[:-1]] = 0
    require(gains.argmax() == picks.indices[-1], "the last pick for ten outputs")
    title = f"I-optimal, {count} of {size:,} x 10 outputs x 63"
    return Row(title, first, best, "last pick exact", "ten times our one output", 10 * alone)


def whole_route(size):
    (first, best), peak = alone(f"""
        import time, numpy as np, fisheral as fal
        from experiments.halves.networks import Perceptron
        x = np.random.default_rng(0).standard_normal(({size} + 512, 8), np.float32)
        source = fal.half_sample(Perceptron(), x[:512], np.sin(x[:512, 0]) + x[:512, 1] ** 2)
        for _ in range(2):
            start = time.perf_counter()
            assert len(set(fal.select(source, x[512:], 768).indices)) == 768
            print(time.perf_counter() - start)
    """)
    return Row(f"select from a 64-64 ensemble, 768 of {size:,}", first, best, f"peak {peak:.2f} GB")


def run(bench):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(bench.size(4096, 128), 8)).astype(np.float32)
    y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + 0.1 * rng.normal(size=len(x))
    for width in bench.size((64, 256), (64,)):
        sizes = bench.size((64, 24), (4, 1))
        yield training(
            bench, f"{width}-{width}", f"train {width}", Perceptron((width,) * 2), x, y, *sizes
        )
    if not bench.quick:
        labels = rng.integers(10, size=1024)
        x = (rng.normal(size=(10, 32, 32, 3))[labels] + rng.normal(size=(1024, 32, 32, 3))).astype(
            "f"
        )
        name, classes = "the paper's network", fal.Categorical()
        yield training(
            bench, name, "train 0", Convolutional(), x, labels, 4, 12, likelihood=classes
        )
    yield outputs(bench)
    yield from map(whole_route, bench.size((10**5, 10**6), ()))
