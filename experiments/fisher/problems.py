"""The paper's problems. A study that two figures share runs once."""

from functools import cache

import jax
import jax.numpy as jnp

import fisheral as fal

TRUTH = {"intercept": 0.0, "slope": 1.0}
RIVALS = {
    "classical": fal.DOptimal(),
    "Algorithm 1": fal.AdjustedFisher(),
    "BAIT": fal.Bait(),
    "CoreSet": fal.CoreSet(),
}


def line(params, x):
    return params["intercept"] + params["slope"] * x


def plane(params, x):
    return params["intercept"] + params["slopes"] @ x


def normal(mean=0.0, scale=1.0):
    return lambda key, m: mean + scale * jax.random.normal(key, (m,))


def lognormal_errors(key, x):
    """The paper's LogNormal(1, 2), read as log error ~ N(1, 2²)."""
    return jnp.exp(1 + 2 * jax.random.normal(key, x.shape))


def report(title, study):
    print(f"\n{title}\n{study}")
    if {"classical", "Algorithm 1"} <= set(study.mse):
        for rival in ("Algorithm 1", "BAIT"):
            value, low, high = (end[-1] for end in study.gain_interval("classical", rival))
            print(f"  classical over {rival}: {value:.3f} ({low:.3f} to {high:.3f})")
    return study


@cache
def one_slope(run, pool_size):
    study = run.simulate(
        line, TRUTH, normal(), run.against_random(RIVALS), "slope", pool_size=pool_size
    )
    return report(f"One slope, pools of {pool_size}", study)


@cache
def shifted(run):
    strategies = run.against_random(
        RIVALS | {"Algorithm 1, not centred": fal.AdjustedFisher(centre=False)}
    )
    return report(
        "One slope, x ~ N(2, 1)", run.simulate(line, TRUTH, normal(2.0), strategies, "slope")
    )


@cache
def with_errors(run):
    ablations = {
        "Algorithm 1, errors ignored": fal.AdjustedFisher(errors=False),
        "Algorithm 1, literal variance": fal.AdjustedFisher(literal_variance=True),
    }
    study = run.simulate(
        line,
        TRUTH,
        normal(),
        run.against_random(RIVALS | ablations),
        "slope",
        2500,
        error=lognormal_errors,
    )
    return report("One slope, log-normal errors", study)


def picked(run, f, truth, draw, target, pool_size, error=None):
    """The points that Algorithm 1 takes in one campaign of 1,000 rounds."""
    strategies = {"paper": fal.AdjustedFisher()}
    return run.simulate(
        f, truth, draw, strategies, target, 1, 1000, pool_size=pool_size, error=error
    ).chosen["paper"][0]
