"""Error bars where members could agree too well: they remember, or they hardly move."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import fisheral as fal
from experiments.halves.networks import Perceptron
from tests.support.networks import BRIEF, SMALL, rms, wave

WIDE, ADAM, SLOW = Perceptron((32,)), optax.adam(3e-3), optax.adam(1e-5)
FEW = {"shards": 4, "batch_size": 16, "warm_epochs": 64}


def table(size, seed, noise=0.5):
    """With 20 features, a network can memorise a hundred labels."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(size, 20)).astype("f")
    return x, (np.sin(x[:, 0]) + 0.5 * x[:, 1] + noise * rng.normal(size=size)).astype("f")


TEST_X, TEST_Y = table(1000, 100)


@partial(jax.jit, static_argnums=(0, 3))
def trained(module, x, y, loss=optax.squared_error):
    """As a user would, with nothing to stop it from memorising."""

    def step(_, carry):
        slopes = jax.grad(lambda p: loss(module.apply(p, x)[:, 0], y).mean())(carry[0])
        change, state = ADAM.update(slopes, carry[1])
        return optax.apply_updates(carry[0], change), state

    params = module.init(jax.random.key(0), x)
    return jax.lax.fori_loop(0, 800, step, (params, ADAM.init(params)))[0]


def assert_honest(sources, x, y):
    """For sources from redrawn labels, and rows that none of them saw."""
    predictions = np.array([source.predict(x) for source in sources])
    spread = rms(predictions.std(axis=0, ddof=1))
    for source, own in zip(sources, predictions, strict=True):
        assert 1 / 1.5 < source.scatter / rms(own - y) < 1.5
        assert 1 / 2 < rms(source.stderr(x)) / spread < 2


@pytest.mark.parametrize("given", [True, False], ids=["given", "trained here"])
@pytest.mark.parametrize("classes", [False, True], ids=["regression", "classifier"])
def test_memorised_labels_do_not_shrink_the_error_bars(given, classes):
    def ensemble(x, y):
        y, loss = (y > 0, optax.sigmoid_binary_cross_entropy) if classes else (y, optax.l2_loss)
        params = trained(WIDE, x, y, loss) if given else None
        likelihood = fal.Bernoulli() if classes else fal.Gaussian()
        return fal.half_sample(WIDE, x, y, params, optimizer=ADAM, likelihood=likelihood, **FEW)

    sources = [ensemble(*table(128, seed)) for seed in range(3)]
    assert_honest(sources, TEST_X, TEST_Y > 0 if classes else TEST_Y)


def test_a_flat_vector_of_weights_is_forgotten_too_also_after_an_update(rng):
    def f(w, x):
        return jnp.tanh(x @ w[:640].reshape(20, 32)) @ w[640:]

    first = fal.half_sample(f, *table(128, 0), 0.2 * rng.normal(size=672), **FEW)
    for source in first, first.update(*table(32, 1)):
        assert 1 / 1.5 < source.scatter / rms(source.predict(TEST_X) - TEST_Y) < 1.5


def test_a_known_scatter_does_not_hide_what_members_remember():
    x, y = table(128, 0)
    params, options = trained(WIDE, x, y, optax.l2_loss), {"optimizer": ADAM, **FEW}
    known = fal.half_sample(WIDE, x, y, params, likelihood=fal.Gaussian(0.5), **options)
    estimated = fal.half_sample(WIDE, x, y, params, **options)
    assert known.scatter == 0.5
    assert rms(known.stderr(TEST_X)) == pytest.approx(rms(estimated.stderr(TEST_X)), 0.2)


def test_standardizing_does_not_disguise_memorised_labels():
    x, y = table(128, 0)
    params = trained(WIDE, x, y, optax.l2_loss)
    source = fal.half_sample(WIDE, x, y, params, optimizer=ADAM, standardize=True, **FEW)
    assert 1 / 1.5 < source.scatter / rms(source.predict(TEST_X) - TEST_Y) < 1.5


def test_a_slow_optimizer_does_not_shrink_a_trained_networks_error_bars():
    tables = [wave(256, seed, 0.3) for seed in range(4)]
    sources = [
        fal.half_sample(SMALL, x, y, trained(SMALL, x, y), optimizer=SLOW, **BRIEF)
        for x, y in tables
    ]
    assert_honest(sources, *wave(500, 9, 0.3))


def test_a_trained_line_has_the_errors_of_least_squares_under_a_slow_optimizer(rng):
    design = np.column_stack([rng.normal(size=(256, 2)), np.ones(256)])
    y = design.sum(axis=1) + rng.normal(size=256)
    w = np.linalg.lstsq(design, y)[0]
    params = {"kernel": w[:2, None], "bias": w[2:]}
    ensemble = fal.half_sample(nn.Dense(1), design[:, :2], y, params, optimizer=SLOW)
    assert rms(ensemble.stderr(design[:, :2])) == pytest.approx(np.sqrt(3 / 256), 0.2)


def test_what_a_network_learnt_from_other_rows_is_kept_if_its_error_is_given(rng):
    params = jax.jit(WIDE.init)(jax.random.key(1), TEST_X)
    x = table(128, 0)[0]
    y, test_y = (
        np.ravel(WIDE.apply(params, rows)) + 0.05 * rng.normal(size=len(rows))
        for rows in (x, TEST_X)
    )
    vouched = fal.half_sample(WIDE, x, y, params, likelihood=fal.Gaussian(0.05), **FEW)
    doubted = fal.half_sample(WIDE, x, y, params, **FEW)
    assert rms(vouched.predict(TEST_X) - test_y) < 0.7 * rms(doubted.predict(TEST_X) - test_y)
    assert 1 / 1.5 < doubted.scatter / rms(doubted.predict(TEST_X) - test_y) < 1.5


def test_linearize_sees_through_memorised_labels():
    x, y = table(128, 0)
    source = fal.linearize(WIDE, trained(WIDE, x, y, optax.l2_loss), x, y, 128)
    assert rms(source.predict(x) - y) < 0.1
    assert 1 / 1.5 < source.scatter / rms(source.predict(TEST_X) - TEST_Y) < 1.5


def test_a_linearized_classifier_is_not_sure_just_because_it_is_saturated():
    def source(x, y):
        params = trained(WIDE, x, y > 0, optax.sigmoid_binary_cross_entropy)
        return fal.linearize(WIDE, params, x, y > 0, likelihood=fal.Bernoulli())

    sources = [source(*table(128, seed)) for seed in range(6)]
    spread = np.std([one.predict(TEST_X) for one in sources], axis=0, ddof=1)
    assert 1 / 2 < np.median(sources[0].stderr(TEST_X) / spread) < 2


def test_linearize_allows_for_overdispersed_counts(rng):
    x = wave(256)[0]
    y = 9 * rng.poisson(np.exp(1 + 0.3 * x[:, 0]))
    estimated, textbook = (
        fal.linearize(nn.Dense(1), None, x, y, likelihood=fal.Poisson(dispersion)).stderr(x)
        for dispersion in (None, 1)
    )
    assert estimated == pytest.approx(3 * textbook, 0.2)


def test_a_small_tables_members_differ():
    sources = [fal.half_sample(SMALL, *wave(12, seed, 0.5), **BRIEF) for seed in range(6)]
    x = wave(200, 9)[0]
    spread = np.std([source.predict(x) for source in sources], axis=0, ddof=1)
    assert 0.8 < rms([source.stderr(x) for source in sources]) / rms(spread) < 2


def test_a_pretrained_classifier_is_built_on_and_never_silently_unfrozen():
    (x, y), (other_x, other_y) = table(64, 0, 0.1), table(2000, 1, 0.1)
    params = trained(WIDE, other_x, other_y > 0, optax.sigmoid_binary_cross_entropy)
    head = jax.tree.map_with_path(lambda path, _: "Dense_1" in str(path), params["params"])
    optimizer = optax.multi_transform(
        {True: ADAM, False: optax.set_to_zero()},
        lambda tree: jax.tree.unflatten(jax.tree.structure(tree), jax.tree.leaves(head)),
    )
    options = FEW | {"optimizer": optimizer, "likelihood": fal.Bernoulli()}
    ensemble = fal.half_sample(WIDE, x, y > 0, params, pretrained=True, **options)
    test_x, test_y = table(1000, 2, 0.1)
    assert np.mean((ensemble.predict(test_x) > 0.5) == (test_y > 0)) > 0.88
    with pytest.raises(fal.InputError, match="pretrained=True"):
        fal.half_sample(WIDE, x, y > 0, params, **options)


def test_large_errors_do_not_make_an_ensembles_precise_candidates_exact():
    x = np.linspace(-1, 1, 32)
    y = x + 0.8 * np.resize([1, -1, -1, 1], 32)
    ensemble = fal.half_sample(lambda p, x: p[0] + p[1] * x, x, y, np.ones(2), shards=8, error=1.0)
    assert 0.2 < ensemble.scatter < 0.7
