import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import linen as nn

import fisheral as fal
from experiments.halves.networks import Convolutional, Perceptron
from fisheral.compat.rewriting import rewritten
from fisheral.sources.networks import features
from tests.support.networks import BRIEF, SMALL, Regularized, algorithm_1, rms, wave

GREEDY = fal.IOptimal(refine=False)
POOL, TRUTH = wave(300, seed=1, noise=0)


def test_algorithm_2_is_algorithm_1(ensemble):
    contrasts = ensemble.contrasts(POOL)[:, None]
    picks = fal.select(ensemble, POOL, 30, strategy=GREEDY)
    assert list(picks.indices) == algorithm_1(contrasts, ensemble.scatter, 30)
    assert ensemble.stderr(POOL) == pytest.approx(np.sqrt((contrasts**2).mean(axis=(1, 2))), 1e-4)
    after = ensemble.condition(POOL[picks.indices]).stderr(POOL)
    assert picks.stderr == pytest.approx(rms(after), 1e-4)


def test_with_ten_outputs_errors_and_separate_points(rng):
    x, _ = wave(256)
    y = np.sin(x @ rng.normal(size=(2, 10))) + 0.1 * rng.normal(size=(256, 10))
    ensemble = fal.half_sample(Perceptron((16,), 10), x, y, **BRIEF)
    points, error = rng.uniform(0, 2, (50, 2)), rng.uniform(0, 0.3, (300, 10))
    picks = fal.select(ensemble, POOL, 25, error=error, strategy=fal.IOptimal(points, refine=False))
    noise = np.hypot(ensemble.scatter, error)
    expected = algorithm_1(ensemble.contrasts(POOL), noise, 25, ensemble.contrasts(points))
    assert list(picks.indices) == expected
    assert ensemble.stderr(POOL).shape == ensemble.predict(POOL).shape == (300, 10)


def test_condition_carries_the_picks_to_a_later_pool(ensemble):
    rule = fal.IOptimal(POOL[:100], refine=False)
    whole = fal.select(ensemble, POOL, 20, strategy=rule).indices
    rest = np.setdiff1d(np.arange(300), whole[:10])
    later = fal.select(ensemble.condition(POOL[whole[:10]]), POOL[rest], 10, strategy=rule)
    assert list(rest[later.indices]) == list(whole[10:])


def test_the_core_gives_the_same_picks(ensemble):
    picks = jax.jit(lambda source, pool: fal.core.greedy(source, pool, 4, GREEDY))(ensemble, POOL)
    assert list(picks.indices) == list(fal.select(ensemble, POOL, 4, strategy=GREEDY).indices)


@pytest.mark.parametrize("order", ["sorted", "periodic"])
@pytest.mark.parametrize("form", ["module", "function"])
def test_a_linear_model_has_the_errors_of_least_squares(order, form, rng):
    x = 1000 + 100 * rng.normal(size=(1280, 3)) @ np.array([[1, 0.99, 0], [0, 0.1, 0], [0, 0, 1]])
    noise = rng.normal(size=1280)
    noise = np.sort(noise) if order == "sorted" else np.sort(noise).reshape(64, 20).T.ravel()
    y, design = x @ [1.0, -2.0, 0.5] + noise, np.column_stack([x, np.ones(1280)])
    if form == "module":
        ensemble = fal.half_sample(nn.Dense(1), x, y)
    else:
        ensemble = fal.half_sample(lambda p, x: p[0] + p[1] @ x, x, y, (0.0, np.zeros(3)))
    solution, (squares,), *_ = np.linalg.lstsq(design, y)
    expected = np.sqrt(squares / 1276 * (design * np.linalg.pinv(design).T).sum(axis=1))
    ratios = ensemble.stderr(x) / expected
    # With 63 degrees of freedom a standard error is known to 9%.
    assert 0.7 < ratios.min() < ratios.max() < 1.3
    assert rms(ratios) == pytest.approx(1, abs=0.13)
    assert ensemble.scatter == pytest.approx(np.sqrt(squares / 1276), 0.02)
    assert rms((ensemble.predict(x) - design @ solution) / expected) < 0.3
    # Each contrast is that of least squares on the two halves.
    signs = fal.orthogonal_array(64)[ensemble.shards]
    exact = [
        [design @ np.linalg.lstsq(design[side], y[side])[0] for side in (column > 0, column < 0)]
        for column in signs.T
    ]
    exact = -np.diff(exact, axis=1)[:, 0].T / 2
    assert rms(ensemble.contrasts(x) - exact) < 0.2 * rms(exact)


def test_it_learns_and_its_scatter_is_the_error_on_new_rows(ensemble):
    x, y = wave(2000, seed=2)
    assert rms(ensemble.predict(POOL) - TRUTH) < 0.08
    assert ensemble.scatter == pytest.approx(rms(ensemble.predict(x) - y), 0.15)
    assert ensemble.scatter == pytest.approx(rms(ensemble.residuals), 0.1)
    assert "14 members by OA(8), from 256 labels" in repr(ensemble)


def test_a_network_that_could_memorise_noise_does_not(rng):
    x, y = rng.normal(size=(256, 20)), rng.normal(size=256)
    assert fal.half_sample(Perceptron((64,)), x, y, **BRIEF).scatter > 0.7


def test_units_and_offsets_change_nothing_that_matters(ensemble):
    x, y = wave(256)
    shift, stretch = np.array([2_459_000.5, 0]), np.array([0.1, 1e6])
    other = fal.half_sample(SMALL, shift + stretch * x, 1000 * y + 1e9, **BRIEF)
    assert other.scatter == pytest.approx(1000 * ensemble.scatter, 0.02)
    theirs = fal.select(other, shift + stretch * POOL, 20).indices
    after = rms(ensemble.condition(POOL[theirs]).stderr(POOL))
    assert after == pytest.approx(fal.select(ensemble, POOL, 20).stderr, 0.02)


def test_a_member_reads_only_its_half():
    x, y = wave(256)
    options = {**BRIEF, "optimizer": optax.adam(1e-2), "standardize": False}
    params = fal.half_sample(SMALL, x, y, **options).params
    first = fal.half_sample(SMALL, x, y, params, **options)
    assert jax.tree.all(jax.tree.map(np.array_equal, first.params, params))
    second = fal.half_sample(SMALL, x, y + 0.2 * (first.shards == 5), params, **options)
    kernels = [one.members.weights.params["Dense_0"]["kernel"] for one in (first, second)]
    signs = fal.orthogonal_array(8)[5]
    assert list((kernels[0] != kernels[1]).any(axis=(1, 2))) == list(
        np.ravel([signs > 0, signs < 0], "F")
    )


def test_residuals_are_those_of_the_members_that_never_read_each_row():
    x, y = wave(256)
    files = np.digitize(np.arange(256), [10, 40, 90, 150])  # The halves are unequal.
    options = BRIEF | {"shards": files, "standardize": False}
    ensemble = fal.half_sample(SMALL, x, y, **options)
    members = {"params": ensemble.members.weights.params}
    predictions = jax.vmap(SMALL.apply, (0, None))(members, x).reshape(7, 2, 256)
    signs = fal.orthogonal_array(8)[ensemble.shards].T
    held_out = np.where(signs > 0, predictions[:, 1], predictions[:, 0]).mean(axis=0)
    assert ensemble.residuals == pytest.approx(y - held_out, abs=1e-5)


def test_errors_weigh_rows_and_leave_the_scatter(rng):
    x, y = wave(512)
    error = np.where(rng.random(512) < 0.5, 5.0, 0.02)
    ensemble = fal.half_sample(SMALL, x, y + error * rng.normal(size=512), error=error, **BRIEF)
    assert rms(ensemble.predict(POOL) - TRUTH) < 0.15
    assert 0.07 < ensemble.scatter < 0.2
    twins = np.repeat(POOL[:1], 2, axis=0)
    assert fal.select(ensemble, twins, 1, error=[10, 0.1]).indices == [1]
    for call in (lambda: fal.select(ensemble, POOL, 1), lambda: ensemble.update(POOL, TRUTH)):
        with pytest.raises(fal.InputError, match="had errors"):
            call()


def test_a_classifier_has_contrasts_in_probabilities():
    x, y = wave(256)
    labels, classes = np.digitize(y, [0, 0.8]), fal.Categorical()
    ensemble = fal.half_sample(Perceptron((16,), 3), x, labels, likelihood=classes, **BRIEF)
    assert (ensemble.predict(POOL).argmax(axis=1) == np.digitize(TRUTH, [0, 0.8])).mean() > 0.9
    assert ensemble.predict(POOL).sum(axis=1) == pytest.approx(1, 1e-5)
    assert abs(ensemble.contrasts(POOL).sum(axis=1)).max() < 1e-5
    picks = fal.select(ensemble, POOL, 10, strategy=GREEDY).indices
    assert list(picks) == algorithm_1(ensemble.contrasts(POOL), ensemble.scatter, 10)
    assert np.median(abs(TRUTH[picks, None] - [0, 0.8]).min(axis=1)) < 0.15


def stateful():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Stateful(nnx.Module):
        def __init__(self, rngs):
            self.first, self.last = nnx.Linear(2, 16, rngs=rngs), nnx.Linear(16, 1, rngs=rngs)
            self.norm, self.dropout = (
                nnx.BatchNorm(16, momentum=0.9, rngs=rngs),
                nnx.Dropout(0.1, rngs=rngs),
            )

        def __call__(self, x):
            return self.last(self.dropout(nnx.relu(self.norm(self.first(x)))))

    return Stateful(nnx.Rngs(0))


@pytest.mark.parametrize("make", [Regularized, stateful], ids=["linen", "nnx"])
def test_dropout_and_batch_norm_train_and_are_off_in_prediction(make, tmp_path):
    module = make()
    ensemble = fal.half_sample(module, *wave(256), **BRIEF)
    assert rms(ensemble.predict(POOL) - TRUTH) < 0.2
    assert ensemble.predict(POOL[7:8]) == pytest.approx(ensemble.predict(POOL)[7], 1e-5)
    assert all(
        np.ptp(leaf, axis=0).any() for leaf in jax.tree.leaves(ensemble.members.weights.state)
    )
    ensemble.save(tmp_path / "saved")
    assert (
        fal.Ensemble.load(tmp_path / "saved", module).contrasts(POOL) == ensemble.contrasts(POOL)
    ).all()
    if make is stateful:
        assert not module.norm.mean[...].any()


def test_a_plain_function_in_raw_units_with_its_own_loss(rng, tmp_path):
    def f(params, row):
        hidden = jnp.tanh(jnp.stack([row["a"], row["b"]]) @ params["w"] + params["bias"])
        return hidden @ params["v"] + params["c"]

    x, y = wave(256)
    table = pd.DataFrame({"a": 50 * x[:, 0] + 900, "b": x[:, 1], "note": None})
    y = 1000 * np.where(np.arange(256) % 10, y, 9)
    start = {"w": rng.normal(size=(2, 16)), "bias": rng.normal(size=16), "v": np.zeros(16), "c": 0}
    ensemble = fal.half_sample(f, table, y, start, loss=lambda output, y: abs(output - y), **BRIEF)
    pool = {"b": POOL[:, 1], "a": 50 * POOL[:, 0] + 900}
    assert rms(ensemble.predict(pool) / 1000 - TRUTH) < 0.25  # the mean would be 0.9 too high
    ensemble.save(tmp_path / "saved")
    with pytest.raises(fal.InputError, match="your own loss"):
        fal.Ensemble.load(tmp_path / "saved", f).update(pool, TRUTH)


def test_a_data_frame_becomes_a_matrix_with_one_hot_text(rng):
    table = pd.DataFrame({"z": rng.normal(size=256), "site": rng.choice(["n", "s", "w"], 256)})
    y = table["z"] + 2 * (table["site"] == "s")
    ensemble = fal.half_sample(SMALL, table, y + 0.1 * rng.normal(size=256), **BRIEF)
    assert rms(ensemble.predict(table[["site", "z"]].assign(extra="")) - y) < 0.1
    with pytest.raises(fal.InputError, match="'e' at row 0, which the model does not know"):
        ensemble.predict(table.assign(site="e"))


def test_integer_codes_reach_an_embedding(rng):
    codes = rng.integers(4, size=256)
    module = nn.Sequential([nn.Embed(4, 8), nn.tanh, nn.Dense(1)])
    ensemble = fal.half_sample(module, codes, codes**2 + 0.1 * rng.normal(size=256), **BRIEF)
    assert ensemble.predict(np.arange(4)) == pytest.approx([0, 1, 4, 9], abs=0.3)
    with pytest.raises(fal.InputError, match="row 1"):
        ensemble.predict([0, 4])


def test_update_learns_the_new_region_and_compiles_nothing(compilations):
    x, y = wave(400)
    left = x[:, 0] < 0
    ensemble = fal.half_sample(SMALL, x[left], y[left], **BRIEF)
    fal.select(ensemble, POOL, 5)
    compilations.clear()
    later = ensemble.update(x[~left], y[~left])
    fal.select(later, POOL[:250], 5)
    assert len(compilations) == 0
    assert rms(later.predict(POOL) - TRUTH) < 0.6 * rms(ensemble.predict(POOL) - TRUTH)
    assert (later.shards[: left.sum()] == ensemble.shards).all()
    assert np.ptp(np.bincount(later.shards)) == 0


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_rewritten_convolutions_have_the_same_gradients(padding, rng):
    def loss(image, kernel):
        image = jax.lax.conv(image, kernel, (2, 1), padding).transpose(0, 2, 3, 1)
        return (nn.max_pool(nn.relu(image) + 1, (2, 2), (2, 2)) ** 2).sum()

    arguments = (
        rng.normal(size=(2, 3, 11, 9)).astype("f"),
        rng.normal(size=(4, 3, 3, 2)).astype("f"),
    )
    gradient = jax.grad(loss, (0, 1))
    for ours, theirs in zip(
        jax.jit(rewritten(gradient))(*arguments), jax.jit(gradient)(*arguments), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-3)


def test_a_convolutional_network_learns_from_bytes(rng):
    labels = rng.integers(2, size=128)
    images = (rng.integers(100, size=(128, 12, 12, 3)) + 100 * labels[:, None, None, None]).astype(
        np.uint8
    )
    options = {"likelihood": fal.Categorical(), "shards": 2, "warm_epochs": 8, "epochs": 4}
    ensemble = fal.half_sample(Convolutional(4, 16), images, labels, **options)
    assert (ensemble.predict(images).argmax(axis=1) == labels).mean() > 0.95
    assert len(set(fal.select(ensemble.linearize(8), images, 3).indices)) == 3


def test_a_pool_that_spills_to_disk_gives_the_same_picks(ensemble, monkeypatch):
    expected = fal.select(ensemble, POOL, 5).indices
    monkeypatch.setattr(features, "_BYTES_IN_MEMORY", 0)
    assert (fal.select(ensemble, POOL, 5).indices == expected).all()


@pytest.mark.parametrize(
    "strategy",
    [fal.DOptimal(), fal.MaxVariance(), fal.Bait(), fal.CoreSet(), fal.Lcmd(), fal.Random()],
    ids=lambda strategy: type(strategy).__name__,
)
def test_every_strategy_gives_distinct_rows(strategy, ensemble):
    twins = np.repeat(POOL[:2], 5, axis=0)
    picks = fal.select(ensemble, twins, 6, strategy=strategy, pending=[0])
    assert len(set(picks.indices) - {0}) == 6


def test_divergence_is_reported():
    x, y = wave(256)
    wild = {**BRIEF, "optimizer": optax.sgd(1e3), "standardize": False}
    with pytest.raises(fal.ConvergenceError, match="warm start diverged"):
        fal.half_sample(SMALL, x, y, **wild)
    params = fal.half_sample(SMALL, x, y, standardize=False, **BRIEF).params
    with pytest.raises(fal.ConvergenceError, match=r"14 of 14 members diverged \(numbers 0, 1"):
        fal.half_sample(SMALL, x, y, params, **wild)


def test_bad_input_is_named(ensemble):
    x, y = wave(64)
    holed = np.where(np.arange(64)[:, None] == 9, np.nan, x)
    for call, message in [
        (lambda: fal.half_sample(SMALL, holed, y), "x is not finite at row 9"),
        (lambda: fal.half_sample(SMALL, x, holed[:, 0]), "y is not finite at row 9"),
        (lambda: fal.half_sample(SMALL, x, y[1:]), "63 rows but x has 64"),
        (lambda: fal.half_sample(SMALL, x, 0 * y), "labels are equal"),
        (lambda: fal.half_sample(SMALL, x[:40], y[:40]), "40 rows for 64 shards"),
        (lambda: fal.half_sample(SMALL, x, y, likelihood=fal.Bernoulli()), "0 or 1"),
        (lambda: fal.half_sample(SMALL, x, y, optimizer=optax.adam), "optimizer must be"),
        (lambda: fal.half_sample(SMALL, x, y, epochs=0), "epochs must be"),
        (lambda: fal.half_sample(lambda p, x: p @ x, x, y), "starting values"),
        (lambda: fal.half_sample(SMALL, (x / 4 + 2_459_000.5).astype("f"), y), "float64"),
        (lambda: fal.select(ensemble, holed, 2), "pool is not finite at row 9"),
        (lambda: fal.select(ensemble, x[:, :1], 2), r"shape \(1,\), but a labelled row had \(2,\)"),
        (lambda: fal.select(ensemble, x, 2, target="a"), "no named parameters"),
    ]:
        with pytest.raises(fal.InputError, match=message):
            call()


def test_columns_that_are_other_arguments_are_no_input(ensemble):
    x, y = wave(256)
    table = pd.DataFrame(
        {"u": x[:, 0], "v": x[:, 1], "y": y, "sd": 0.05, "file": np.arange(256) // 32}
    )
    source = fal.half_sample(SMALL, table, table["y"], shards="file", error="sd", batch_size=16)
    assert rms(source.predict(pd.DataFrame(POOL, columns=["u", "v"])) - TRUTH) < 0.1
    with pytest.raises(fal.InputError, match="standardized units"):
        _ = ensemble.params


def test_a_last_activation_and_layers_that_no_flag_reaches():
    x, y = wave(256)
    layers = (
        nn.Dense(16),
        nn.BatchNorm(),
        nn.relu,
        nn.Dropout(0.05, deterministic=False),
        nn.Dense(1),
    )
    positive = fal.half_sample(nn.Sequential([*layers, nn.softplus]), x, 100 * (y + 2), **BRIEF)
    assert rms(positive.predict(POOL) / 100 - 2 - TRUTH) < 0.25
    with pytest.raises(fal.InputError, match="must return logits"):
        fal.half_sample(nn.Sequential([*layers, nn.sigmoid]), x, y > 0, likelihood=fal.Bernoulli())


def test_student_labels_shrug_off_huge_outliers():
    x, y = wave(256)
    y[:4] = 1e4
    ensemble = fal.half_sample(SMALL, x, y, likelihood=fal.StudentT(), **BRIEF)
    assert rms(ensemble.predict(POOL) - TRUTH) < 0.2
    assert ensemble.scatter < 0.2


def test_the_scatter_is_honest_where_members_could_remember(data):
    table = pd.read_csv(data / "tabular" / "buchwald_hartwig.csv")
    table = (
        table[["base", "ligand", "aryl_halide", "additive"]]
        .fillna("none")
        .astype("category")
        .assign(y=table["yield"])
    )
    done, network = (
        table.iloc[np.random.default_rng(0).permutation(len(table))[:200]],
        Perceptron((32,)),
    )
    for options in ({}, {"optimizer": optax.adam(1e-2)}):
        ensemble = fal.half_sample(network, done, "y", shards=16, **options)
        assert 0.7 < ensemble.scatter / rms(ensemble.predict(table) - table.y) < 1.3
