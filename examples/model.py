"""A model for the made-up tables beside this file."""

start = {"scale": 1.0, "power": 1.0}


def f(params, row):
    return params["scale"] * row["x"] ** params["power"]


def at_ten(params):
    return f(params, {"x": 10.0})
