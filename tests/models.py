import functools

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
