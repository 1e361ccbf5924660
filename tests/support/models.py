import functools
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pandas as pd

import fisheral as fal

LINE = {"a": 0.0, "b": 0.0}


def line(params, x):
    return params["a"] + params["b"] * x


def linear(weights, x):
    return x @ weights


def product(params, x):
    return params["a"] * params["b"] * x


def decay(params, t):
    return params["dose"] * jnp.exp(-params["rate"] * t)


def absorption(params, t):
    return params["c"] * (jnp.exp(-params["ke"] * t) - jnp.exp(-params["ka"] * t))


def by_site(params, row):
    return (
        params["level"][row["site"]] + params["slope"] * row["x"] + params["bend"] * row["x"] ** 2
    )


def sites(size, seed=0):
    """A table with text that the model reads, and text and blanks that it does not."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "name": [f"n{i}" for i in range(size)],
            "x": rng.normal(size=size),
            "site": rng.choice(["west", "east", "north"], size),
            "err": rng.uniform(0.2, 1, size),
            "note": np.nan,
        }
    )


@functools.cache
def site_fit():
    done = sites(40, seed=1)
    y = done.x + np.random.default_rng(2).normal(size=40)
    return fal.fit(by_site, {"level": np.zeros(3), "slope": 0.0, "bend": 0.0}, done, y, "err")


def make_rows(seed, kind, shape):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=shape)
    if kind == "duplicates":
        rows = rows[rng.integers(7, size=len(rows))]
    if kind == "heavy":
        rows *= np.clip(rng.standard_cauchy(len(rows)), -30, 30)[:, None, None, None] / 10
    if kind == "deficient":
        rows = rows[..., :3] @ rng.normal(size=(3, shape[-1]))
    if kind == "twin rows":
        rows[:, :, -1] = 2 * rows[:, :, 0]
    if kind == "zeros":
        rows[rng.random(len(rows)) < 0.5] = 0
    return rows * np.logspace(0, -3, shape[-1]) if kind == "graded" else rows


@dataclass(frozen=True)
class Loudest(fal.Strategy):
    """A user's own rule, which knows only the pure protocol."""

    def init(self, problem):
        return (problem.measure().weighted ** 2).sum(axis=(1, 2, 3)), fal.core.Status.OK

    def score(self, state):
        return state
