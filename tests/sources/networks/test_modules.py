"""Unusual modules, functions and optimizers either work or are refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import fisheral as fal
from tests.support.networks import SMALL, rms, wave

X, Y = wave(48)
PAIR = {"shards": 2, "warm_epochs": 64}
ADAM = optax.adam(1e-2)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(ADAM, optax.contrib.reduce_on_plateau(accumulation_size=20)),
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
        optax.contrib.sophia(1e-2),
    ],
    ids=["the loss", "a line search", "a Hessian"],
)
def test_an_optimizer_gets_what_it_needs(optimizer):
    ensemble = fal.half_sample(SMALL, X, Y, optimizer=optimizer, **PAIR)
    assert rms(ensemble.predict(X) - Y) < 0.6 * Y.std()


def test_an_optimizer_that_cannot_work_is_named():
    for optimizer, name in [
        (optax.lookahead(ADAM, 5, 0.5), "lookahead"),
        (optax.contrib.dpsgd(1e-2, 1.0, 1.0, 0), "DifferentiallyPrivate"),
    ]:
        with pytest.raises(fal.InputError, match=f"The optimizer .*{name}"):
            fal.half_sample(SMALL, X, Y, optimizer=optimizer, **PAIR)


class LinenSows(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.tanh(nn.Dense(8, param_dtype=jnp.bfloat16)(x))
        self.sow("losses", "hidden", hidden)
        return nn.Dense(1)(hidden)


class NnxSows(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(2, 8, param_dtype=jnp.float16, rngs=rngs)
        self.last = nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, x):
        self.sow(nnx.Intermediate, "hidden", hidden := nnx.tanh(self.first(x)))
        return self.last(hidden)


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_sown_values_and_half_precision_train_and_are_saved(library, tmp_path):
    module = LinenSows() if library == "linen" else NnxSows(nnx.Rngs(0))
    params = module.init(jax.random.key(0), X) if library == "linen" else None
    ensemble = fal.half_sample(module, X, Y, params, **PAIR)
    assert rms(ensemble.predict(X) - Y) < 0.6 * Y.std()
    ensemble.save(tmp_path)
    assert np.array_equal(fal.Ensemble.load(tmp_path, module).stderr(X), ensemble.stderr(X))


def test_a_plain_column_of_numbers_is_one_feature():
    params = {"kernel": np.array([[2.0]]), "bias": np.ones(1)}
    x = X[:, 0]
    source = fal.linearize(nn.Dense(1), params, x, 2 * x + 1, likelihood=fal.Gaussian(0.1))
    assert source.predict(x) == pytest.approx(2 * x + 1, abs=1e-5)


def test_complex_numbers_are_refused_by_name():
    def rotated(w, x):
        return jnp.exp(1j * (w @ x))

    for f, params, x in [
        (rotated, np.ones(2), X),
        (lambda w, row: rotated(w, row["x"]), np.ones(2), {"x": X}),
        (nn.Sequential([nn.Dense(1), lambda h: h * 1j]), None, X),
        (nn.Sequential([nn.Dense(1, param_dtype=jnp.complex64), abs]), None, X),
        (lambda w, x: abs(w @ x), np.ones(2, complex), X),
    ]:
        with pytest.raises(fal.InputError, match=r"complex (numbers|parameters)|must be real"):
            fal.half_sample(f, x, Y, params, **PAIR)
        with pytest.raises(fal.InputError, match=r"complex (numbers|parameters)|must be real"):
            fal.linearize(f, params, x, Y)


@pytest.mark.parametrize("kind", ["function", "module"])
def test_the_network_stays_the_one_that_was_trained(kind, rng):
    settings, shift, scale = {"gain": 1.0}, np.zeros(2, "f"), np.ones(2, "f")
    scaled = jax.jit(lambda x: x * scale)

    def prepared(x):
        return scaled(x + shift) * settings["gain"]

    def f(w, x):
        return jnp.tanh(prepared(x) @ w[:2]) @ w[2]

    network, params = f, rng.normal(size=(3, 8))
    if kind == "module":
        network, params = nn.Sequential([prepared, nn.Dense(8), nn.tanh, nn.Dense(1)]), None
    ensemble = fal.half_sample(network, X, Y, params, **PAIR)
    before = ensemble.predict(X)
    settings["gain"], shift[:], scale[:] = 3.0, 1, 2
    # Another number of rows needs a new program.
    mean = jax.jit(lambda source, x: source.response.over(x, None).mean)(ensemble, X[:5])
    assert mean == pytest.approx(before[:5], abs=1e-5)
    assert ensemble.predict(X) == pytest.approx(before)
    with pytest.raises(fal.InputError, match="no longer the one that was trained"):
        ensemble.update(X, Y)


def test_a_callback_that_changes_is_refused():
    gain = [1.0]

    def f(w, x):
        form = jax.ShapeDtypeStruct(x.shape, x.dtype)
        x = jax.pure_callback(lambda x: x * gain[0], form, x, vmap_method="expand_dims")
        return w @ x

    source = fal.linearize(f, np.array([0.6, 0.0]), X, X[:, 0], likelihood=fal.Gaussian(0.1))
    assert source.predict(X) == pytest.approx(0.6 * X[:, 0], abs=1e-6)
    gain[0] = 2.0
    with pytest.raises(fal.InputError, match="The network has changed since it was fitted"):
        source.predict(X)
