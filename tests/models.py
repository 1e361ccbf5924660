import jax.numpy as jnp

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
