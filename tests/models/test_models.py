"""The kinds of model that people write: loops, ODE solvers, networks, pytrees."""

from typing import NamedTuple

import diffrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import fisheral as fal
from tests.support.models import decay

STATE = jnp.array([1.0])  # float32, as a module-level constant is by default


def by_scan(p, t, state=STATE):
    def step(y, _):
        h = p["rate"] * t / 40
        return y * (1 - h + h**2 / 2 - h**3 / 6 + h**4 / 24), None

    return p["dose"] * jax.lax.scan(step, state, length=40)[0][0]


def by_while(p, t):
    def step(carry):
        k, term, total = carry
        return k + 1, -term * p["rate"] * t / k, total + term

    return (
        p["dose"]
        * jax.lax.while_loop(lambda c: abs(c[1]) > 1e-14, step, (1.0, 1 + 0 * t, 0 * t))[2]
    )


def by_odeint(p, t):
    return (
        p["dose"]
        * odeint(lambda y, _, rate: -rate * y, STATE, jnp.array([0.0, t]), p["rate"])[1, 0]
    )


def by_diffrax(p, t):
    term = diffrax.ODETerm(lambda _, y, rate: -rate * y)
    control = diffrax.PIDController(1e-7, 1e-7)
    solution = diffrax.diffeqsolve(
        term, diffrax.Tsit5(), 0, t, None, STATE, p["rate"], stepsize_controller=control
    )
    return p["dose"] * solution.ys[0, 0]


@pytest.mark.parametrize(
    "f", [by_scan, lambda p, t: by_scan(p, t, np.ones(1)), by_while, by_odeint, by_diffrax]
)
def test_a_solver_inside_gives_the_closed_forms_result(f, rng):
    t, pool = rng.uniform(0.1, 3, 25), np.linspace(0.1, 4, 14)
    y, start = 5 * np.exp(-0.7 * t) + 0.1 * rng.normal(size=25), {"dose": 3.0, "rate": 1.0}
    fit, reference = fal.fit(f, start, t, y), fal.fit(decay, start, t, y)
    for name in start:
        assert_allclose(fit.params[name], reference.params[name], rtol=1e-4)
        assert_allclose(fit.stderr[name], reference.stderr[name], rtol=1e-3)
    rule = None if f is by_odeint else fal.DOptimal()  # the default compiles the solver twice more
    picks, expected = (fal.select(s, pool, 4, "rate", strategy=rule) for s in (fit, reference))
    assert list(picks.indices) == list(expected.indices)


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, image):
        return nn.Dense(1)(nn.tanh(nn.Conv(2, (3, 3))(image)).mean(axis=(0, 1)))


def test_a_convolutional_network_is_a_source(rng):
    module, images = Convolutional(), rng.normal(size=(60, 5, 5, 1)).astype(np.float32)
    params = module.init(jax.random.key(0), images[0])
    source = fal.assume(module, params, fal.Gaussian(0.1), prior=dist.Normal(0, 1))
    gradients = jax.vmap(jax.grad(lambda p, x: module.apply(p, x)[0]), (None, 0))(params, images)
    z = np.column_stack([leaf.reshape(60, -1) for leaf in jax.tree.leaves(gradients)])
    expected = fal.select(fal.Factors(0.1), z, 5, strategy=fal.DOptimal())
    assert list(fal.select(source, images, 5, strategy=fal.DOptimal()).indices) == list(
        expected.indices
    )
    assert fal.select(source, images, 5, target="params.Dense_0.kernel").stderr.shape == (2, 1)


def test_an_nnx_module_is_a_model(rng):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    module, x = nnx.Linear(2, 1, rngs=nnx.Rngs(0)), rng.normal(size=(30, 2))
    y = x @ [1, -2] + rng.normal(size=30)
    fit = fal.fit(module, nnx.state(module, nnx.Param), x, y)
    design = np.column_stack([x, np.ones(30)])
    assert_allclose(fit.predict(x)[:, 0], design @ np.linalg.lstsq(design, y)[0], atol=1e-6)
    assert fal.select(fit, x, 2, target="kernel").stderr.shape == (2, 1)


class Parameters(NamedTuple):
    offset: float
    layer: dict


def test_pytrees_and_paths(rng):
    def f(p, x):
        return p.offset + p.layer["w"] @ x["pair"][0] + p.layer["v"] * x["pair"][1]

    x = {"pair": (rng.normal(size=(30, 2)), rng.normal(size=30))}
    fit = fal.fit(
        f, Parameters(0, {"w": [0, 0], "v": 0}), x, rng.normal(size=30), likelihood=fal.Gaussian(1)
    )
    assert fit.names == ["offset", "layer.v", "layer.w[0]", "layer.w[1]"]
    errors = fit.stderr
    for target, expected in [
        ("offset", errors.offset),
        ("layer.w", errors.layer["w"]),
        ("layer/w/1", errors.layer["w"][1]),
        (("layer", "w", 0), errors.layer["w"][0]),
        ("layer", [errors.layer["v"], *errors.layer["w"]]),
        (["layer.w[-1]", "offset"], [errors.layer["w"][1], errors.offset]),
    ]:
        assert_allclose(fal.select(fit, x, 0, target=target).stderr, expected, strict=False)
    doubled = fal.select(fit, x, 0, target=lambda p: {"twice": 2 * p.layer["w"]}).stderr
    assert_allclose(doubled["twice"], 2 * errors.layer["w"])


def test_a_changed_array_or_callback_is_never_served_from_a_stale_cache():
    x = np.linspace(1, 2, 20)
    for gain in (1.0, 2.0):
        table = np.full(5000, gain)

        def f(p, x, table=table):
            return jax.lax.fori_loop(0, 2, lambda _, c: c + p * (x * table).mean(), 0 * x)

        assert_allclose(fal.fit(f, 0.0, x, 6 * x, 0.1).params, 3 / gain)
    for curve in (np.sin, np.exp):

        def g(p, x, curve=curve):
            return p * jax.pure_callback(curve, x, x, vmap_method="expand_dims")

        assert_allclose(fal.fit(g, 0.0, x, 3 * curve(x), 0.1).params, 3, rtol=1e-6)


def test_a_changed_constant_is_never_served_from_a_stale_cache():
    constants = {"gain": 1.0}

    def f(p, x):
        return constants["gain"] * p * x

    x, y = np.arange(1.0, 5), np.array([2.1, 3.9, 6.2, 7.9])
    first = fal.fit(f, 0.0, x, y).params
    constants["gain"] = 2.0
    assert_allclose(fal.fit(f, 0.0, x, y).params, first / 2)
