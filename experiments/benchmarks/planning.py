"""What exchange and the bound add to the greedy pass, and a classical design against pyoptex."""

import jax.numpy as jnp
import numpy as np

import fisheral as fal
from experiments.benchmarks.harness import Row, require
from experiments.benchmarks.selecting import factors


def quadratic(params, x):
    x = jnp.append(1, x)
    return params @ jnp.outer(x, x)[np.triu_indices(len(x))]


def overhead(bench):
    cases = [(12_288, 63, 768), (10**4, 10, 100), (10**6, 63, 768), (10**6, 10, 100)]
    for size, width, count in bench.size(cases, [(300, 10, 20)]):
        z = np.ascontiguousarray(factors("contrasts", size)[:, :width])
        for rule in bench.size((fal.IOptimal, fal.DOptimal), (fal.IOptimal,)):
            (_, greedy, _), (first, best, picks) = (
                bench.time(
                    lambda own=own, z=z, n=count: fal.select(fal.Factors(), z, n, strategy=own), 3
                )
                for own in (rule(refine=False), rule())
            )
            check = f"adds {best / greedy - 1:.1f} greedy passes; proves {picks.efficiency:.4f}"
            yield Row(
                f"{rule.__name__} with exchange and bound, {count} of {size:,} x {width}",
                first,
                best,
                check,
            )


def response_surface(bench):
    levels, source = np.linspace(-1, 1, 10), fal.assume(quadratic, np.zeros(28))
    grid = np.stack(np.meshgrid(*[levels] * 6), axis=-1).reshape(-1, 6)
    first, best, picks = bench.time(
        lambda: fal.select(source, grid, 400, strategy=fal.DOptimal(), replicates=True), 2
    )
    seconds, theirs = bench.peer("pyoptex", levels, 400)
    check = f"proves {picks.efficiency:.4f}"
    if theirs is not None:
        rows = (source.factors(design)[:, 0, 0] for design in (grid[picks.indices], theirs))
        ratio = np.exp(np.diff([np.linalg.slogdet(own.T @ own)[1] for own in rows])[0] / 28)
        require(ratio * picks.efficiency <= 1, "the peer's design beats the bound")
        check += f"; the peer's D-efficiency is {ratio:.4f} of ours"
    return Row(
        "400 runs, quadratic in 6 factors, 1,000,000-point grid",
        first,
        best,
        check,
        "pyoptex",
        seconds,
    )


def run(bench):
    yield from overhead(bench)
    if not bench.quick:
        yield response_surface(bench)
