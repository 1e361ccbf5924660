from datetime import date
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import linen as nn

import fisheral as fal
from experiments.halves.networks import Perceptron
from fisheral.runtime import checkpoints
from fisheral.sources.networks import archive, storage, training
from tests.support.networks import BRIEF, SMALL, wave

POOL, TRUTH = wave(100, seed=1)
STORED = Path(__file__).parents[2] / "stored"


def test_a_loaded_ensemble_selects_and_updates_as_the_saved_one(ensemble, tmp_path):
    ordered = ensemble.condition(POOL[:5])
    ensemble.save(tmp_path / "plate")
    ordered.save(tmp_path / "plate")
    assert [path.name for path in (tmp_path / "plate").iterdir()] == ["ensemble-2"]
    loaded = fal.Ensemble.load(tmp_path / "plate", SMALL)
    for read in (
        lambda source: source.stderr(POOL),
        lambda source: source.influence(),
        lambda source: fal.select(source, POOL, 8).indices,
        lambda source: source.update(POOL, TRUTH).contrasts(POOL),
    ):
        assert (read(loaded) == read(ordered)).all()


class Tanh(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.tanh(nn.Dense(16)(x))
        return nn.Dense(1)(x)


def test_nothing_is_overwritten_or_misread(ensemble, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    ensemble.save(tmp_path)
    ensemble.save(tmp_path)
    (tmp_path / "ensemble-7").mkdir()
    with pytest.raises(fal.InputError, match="ensemble-7 does not hold"):
        ensemble.save(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(fal.InputError, match="Check that it is a folder"):
        ensemble.save(tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "mine"
    ensemble.save(tmp_path / "saved")
    for path, module, message in [
        ("missing", SMALL, "does not hold"),
        ("saved", Perceptron((8,)), "not the network.*Dense_0"),
        ("saved", Tanh(), "predicts otherwise"),
    ]:
        with pytest.raises(fal.InputError, match=message):
            fal.Ensemble.load(tmp_path / path, module)
    monkeypatch.setattr(archive, "VERSION", 0)
    with pytest.raises(fal.InputError, match="format version 2"):
        fal.Ensemble.load(tmp_path / "saved", SMALL)


def test_an_interrupted_run_resumes_to_the_same_result(ensemble, tmp_path, monkeypatch):
    x, y = wave(256)
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 0)
    train, trained = training.Trainer.train, []

    def interrupted(self, start, data, runs, *rest):
        for weights in train(self, start, data, runs, *rest):
            trained.append(len(runs))
            yield weights
            if trained.count(14) == 1:
                raise KeyboardInterrupt

    monkeypatch.setattr(training.Trainer, "train", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fal.half_sample(SMALL, x, y, checkpoint=tmp_path, **BRIEF)
    before = len(trained)
    resumed = fal.half_sample(SMALL, x, y, checkpoint=tmp_path, **BRIEF)
    assert trained[before:] == [14]  # the second of two groups, and no warm start
    assert np.array_equal(resumed.contrasts(POOL), ensemble.contrasts(POOL))
    for labels, options in [(-y, {}), (y, {"optimizer": optax.adam(1e-3)}), (y, {"seed": 1})]:
        with pytest.raises(fal.InputError, match="other data, settings"):
            fal.half_sample(SMALL, x, labels, checkpoint=tmp_path, **BRIEF, **options)


class Layers(NamedTuple):
    first: np.ndarray
    last: np.ndarray


def test_parameters_of_a_type_of_your_own_are_loaded_by_their_form(tmp_path, rng):
    def f(layers, x):
        return jnp.tanh(x @ layers.first) @ layers.last

    start = Layers(rng.normal(size=(2, 8)), rng.normal(size=8))
    likelihood = fal.StudentT(np.float32(5))
    ensemble = fal.half_sample(f, *wave(48), start, 2, warm_epochs=16, likelihood=likelihood)
    ensemble.save(tmp_path)
    loaded = fal.Ensemble.load(tmp_path, f, params=Layers(np.zeros((2, 8)), np.zeros(8)))
    assert np.array_equal(loaded.stderr(POOL), ensemble.stderr(POOL))
    with pytest.raises(fal.InputError, match="as params="):
        fal.Ensemble.load(tmp_path, f)
    with pytest.raises(fal.InputError, match="not the network"):
        fal.Ensemble.load(tmp_path, f, Layers(np.zeros((2, 4)), np.zeros(4)))


def test_a_save_that_could_not_be_loaded_is_not_written(tmp_path):
    x, y = wave(48)
    days = pd.Categorical(["first", "last"] * 24, ["first", "last", date(2020, 1, 1)])
    ensemble = fal.half_sample(SMALL, pd.DataFrame({"x": x[:, 0], "day": days}), y, shards=2)
    with pytest.raises(fal.InputError, match=r"categories of x\['day'\]"):
        ensemble.save(tmp_path / "saved")
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("capsys")  # the limit on file sizes would hit pytest's own capture too
def test_a_full_disk_is_named_and_leaves_the_earlier_save_alone(ensemble, tmp_path):
    resource = pytest.importorskip("resource")
    ensemble.save(tmp_path / "old")
    before, limits = sorted(tmp_path.rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    for folder in "old", "new/deeper":
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            with pytest.raises(fal.InputError, match=r"Nothing was saved.*disk has room"):
                ensemble.save(tmp_path / folder)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(tmp_path.rglob("*")) == before
    assert fal.Ensemble.load(tmp_path / "old", SMALL).scatter == ensemble.scatter


def test_counts_of_format_version_1_have_no_dispersion(monkeypatch):
    read = archive.read

    def as_counts(*arguments):
        note, trees = read(*arguments)
        trees["probe"] = [np.exp(trees["probe"][0])]
        return note | {"likelihood": "Poisson", "options": {}}, trees

    monkeypatch.setattr(archive, "read", as_counts)
    trained, _ = storage.load(STORED / "ensemble-version-1", SMALL, None, None, None, None)
    assert trained.recipe.likelihood == fal.Poisson(dispersion=1)


@pytest.mark.parametrize("version", [1, 2])
def test_an_ensemble_of_each_format_version_opens(version):
    """Never save these folders again: users' files of those versions must keep opening."""
    stored, (x, y) = STORED / f"ensemble-version-{version}", wave(64)
    loaded = fal.Ensemble.load(stored, SMALL)
    found = np.column_stack([loaded.predict(x[:8]), loaded.stderr(x[:8]), loaded.residuals[:8]])
    np.testing.assert_allclose(found, np.loadtxt(stored.with_suffix(".txt")), atol=1e-4)
    assert len(loaded.update(x + 0.1, y).residuals) == 128
