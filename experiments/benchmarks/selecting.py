"""Greedy selection from a matrix of factors."""

import numpy as np

import fisheral as fal
from experiments.benchmarks.harness import Row, agreement, require


def factors(kind, size, width=63):
    """Float32 rows at a noise of 1.

    `contrasts` imitates an ensemble's: correlated columns with a falling spectrum, and rows of
    very unequal length. `isotropic` is the hardest kind for any bound, since all rows are alike.
    """
    rng = np.random.default_rng(7)
    z = rng.standard_normal((size, width), dtype=np.float32)
    if kind == "isotropic":
        return z / np.float32(width**0.5)
    mixing = (
        np.arange(1, width + 1)[:, None] ** -0.7 * np.linalg.qr(rng.normal(size=(width, width)))[0]
    )
    return z @ mixing.astype(np.float32) * rng.lognormal(-1, 0.5, (size, 1)).astype(np.float32)


def shortfall(z, picks, criterion):
    """In float64, by what share the worst pick trails the best candidate at its turn."""
    chosen = z[picks].astype(np.float64)
    parts = np.array_split(np.arange(len(z)), max(1, len(z) // 256))
    weight = sum(z[part].T.astype(np.float64) @ z[part] for part in parts)
    information, shrinks, pulls = np.eye(z.shape[1]), [], []
    for row in chosen:
        covariance = np.linalg.inv(information)
        v = covariance @ row / np.sqrt(1 + row @ covariance @ row)
        shrinks.append(v)
        pulls.append(covariance @ weight @ v - v * (v @ weight @ v) / 2)
        information += np.outer(row, row)
    shrinks, pulls = np.array(shrinks), np.array(pulls)
    turn = np.full(len(z), len(picks))
    turn[picks] = np.arange(len(picks))

    def gains(rows):
        def running(start, changes):
            return start[:, None] - changes.cumsum(axis=1) + changes

        along = rows @ shrinks.T
        leverage = running((rows**2).sum(axis=1), along**2)
        if criterion == "D":
            return leverage
        return running((rows @ weight * rows).sum(axis=1), 2 * along * (rows @ pulls.T)) / (
            1 + leverage
        )

    best = np.zeros(len(picks))
    for part in parts:
        still_open = turn[part, None] >= np.arange(len(picks))
        best = np.maximum(best, (gains(z[part].astype(np.float64)) * still_open).max(axis=0))
    return (1 - np.diagonal(gains(chosen)) / best).max()


def run(bench):
    count = bench.size(768, 24)
    for size in bench.size((12_288, 10**6), (5000,)):
        for kind in bench.size(("contrasts", "isotropic"), ("contrasts",)):
            z = factors(kind, size)
            for criterion, rule, job, name in (
                ("I", fal.IOptimal, "bait", "BAIT"),
                ("D", fal.DOptimal, "maxdet", "MaxDet"),
            ):
                first, best, picks = bench.time(
                    lambda z=z, rule=rule: fal.select(
                        fal.Factors(), z, count, strategy=rule(refine=False)
                    ),
                    repeats=5 if size > 10**5 else 15,
                )
                require(
                    shortfall(z, picks.indices, criterion) < 1e-8, f"{criterion} picks on {kind}"
                )
                seconds, theirs = bench.peer(job, z, count)
                check = "all picks exact" + agreement(theirs, picks.indices)
                yield Row(
                    f"{criterion}-optimal, {count} of {size:,} x 63, {kind}",
                    first,
                    best,
                    check,
                    f"bmdal_reg {name}",
                    seconds,
                )

    size, count = bench.size((2 * 10**6, 8000), (6000, 300))
    z = np.random.default_rng(7).normal(size=(size, 10))
    first, best, picks = bench.time(lambda: fal.select(fal.Factors(), z, count), repeats=1)
    information = np.eye(10) + z[picks.indices].T @ z[picks.indices]
    require(
        np.isclose(picks.stderr**2, np.trace(np.linalg.solve(information, z.T @ z)) / size),
        "forecast",
    )
    yield Row(
        f"the default with exchange, {count:,} of {size:,} x 10, float64",
        first,
        best,
        "forecast exact",
    )
