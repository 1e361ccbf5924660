"""CoreSet, LCMD and BAIT with its backward pass, against bmdal_reg's."""

import numpy as np

import fisheral as fal
from experiments.benchmarks.harness import Row, agreement, require
from experiments.benchmarks.selecting import factors


def spaced(z, count, by_cluster):
    """The first picks of CoreSet or LCMD, plainly and in float64."""
    z = z.astype(np.float64)
    lengths = np.einsum("ij,ij->i", z, z)
    picks, distances, owners = [lengths.argmax()], np.full(len(z), np.inf), np.zeros(len(z), int)
    while len(picks) < count:
        new = lengths - 2 * z @ z[picks[-1]] + lengths[picks[-1]]
        owners[new < distances] = len(picks)
        np.minimum(distances, new, out=distances)
        inside = owners == np.bincount(owners, distances).argmax() if by_cluster else 1
        picks.append((distances * inside).argmax())
    return picks


def run(bench):
    size, count = bench.size((10**6, 768), (5000, 12))
    for kind in bench.size(("contrasts", "isotropic"), ("contrasts",)):
        z = factors(kind, size)
        for rule, job in (
            (fal.CoreSet(), "coreset"),
            (fal.Lcmd(), "lcmd"),
            (fal.Bait(), "bait backward"),
        ):
            first, best, picks = bench.time(
                lambda z=z, rule=rule: fal.select(fal.Factors(), z, count, strategy=rule), repeats=1
            )
            seconds, theirs = bench.peer(job, z, count)
            if job == "bait backward":
                greedy = fal.select(
                    fal.Factors(), z, 2 * count, strategy=fal.IOptimal(refine=False)
                )
                require(set(picks.indices) < set(greedy.indices), "BAIT's picks")
                check = "a subset of the greedy 2n"
            else:
                require(list(picks.indices) == spaced(z, count, job == "lcmd"), f"{job} on {kind}")
                check = "all picks exact" + agreement(theirs, picks.indices)
            yield Row(
                f"{type(rule).__name__}, {count} of {size:,} x 63, {kind}",
                first,
                best,
                check,
                "bmdal_reg",
                seconds,
            )
