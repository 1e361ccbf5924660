"""NIST's Statistical Reference Datasets, with JAX at its defaults."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from jax.numpy import cos, exp, pi, sin

import fisheral as fal


def saturation(b, x):
    return b[0] * (1 - exp(-b[1] * x))


def chwirut(b, x):
    return exp(-b[0] * x) / (b[1] + b[2] * x)


def gauss(b, x):
    return b[0] * exp(-b[1] * x) + sum(
        b[i] * exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5)
    )


def lanczos(b, x):
    return sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4))


def rational(b, x):
    top = (len(b) + 1) // 2
    return jnp.polyval(b[:top][::-1], x) / (1 + x * jnp.polyval(b[top:][::-1], x))


def enso(b, x):
    cycles = ((12, b[1], b[2]), (b[3], b[4], b[5]), (b[6], b[7], b[8]))
    return b[0] + sum(c * cos(2 * pi * x / p) + s * sin(2 * pi * x / p) for p, c, s in cycles)


def polynomial(b, x):
    return sum(b[k] * x**k for k in range(len(b)))


NONLINEAR = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": saturation,
    "Chwirut1": chwirut,
    "Chwirut2": chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    **{f"Gauss{i}": gauss for i in (1, 2, 3)},
    "Hahn1": rational,
    "Kirby2": rational,
    **{f"Lanczos{i}": lanczos for i in (1, 2, 3)},
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[0] * exp(-b[2] * x[1]),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / pi,
    "Thurber": rational,
}
LINEAR = {
    **dict.fromkeys(
        ["Filip", "Norris", "Pontius", *(f"Wampler{i}" for i in range(1, 6))], polynomial
    ),
    **dict.fromkeys(["NoInt1", "NoInt2"], lambda b, x: b[0] * x),
    "Longley": lambda b, x: b[0] + b[1:] @ x,
}
VANISHING_RESIDUALS = {"Lanczos1", "Wampler1", "Wampler2"}


def read(path):
    lines = path.read_text().splitlines()
    found = (re.match(r"\s*[bB]\d+\s+=?((\s+[-+.\dE]+){2,4})\s*$", line) for line in lines[:60])
    table = np.loadtxt(lines[60:])
    certified = np.array([match[1].split() for match in found if match], float)
    return table[:, 1:].squeeze(), table[:, 0], certified


def check(name, fit, certified):
    np.testing.assert_allclose(
        fit.params, certified[:, -2], rtol=1e-5 if name == "Wampler5" else 1e-6
    )
    if name not in VANISHING_RESIDUALS:
        np.testing.assert_allclose(fit.stderr, certified[:, -1], rtol=1e-4)


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("name", NONLINEAR)
def test_nonlinear(data, name, start):
    x, y, certified = read(data / "nist" / "nonlinear" / f"{name}.dat")
    y = np.log(y) if name == "Nelson" else y
    check(name, fal.fit(NONLINEAR[name], certified[:, start], x, y), certified)


@pytest.mark.parametrize("name", LINEAR)
def test_linear(data, name):
    x, y, certified = read(data / "nist" / "linear" / f"{name}.dat")
    check(name, fal.fit(LINEAR[name], np.zeros(len(certified)), x, y), certified)
