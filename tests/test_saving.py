from pathlib import Path

import numpy as np
import optax
import pytest
from flax import linen as nn

import fisheral as fal
from experiments.halves.networks import Perceptron
from fisheral.design import checkpoints
from fisheral.sources.networks import archive, training
from tests.networks import BRIEF, SMALL, wave

POOL, TRUTH = wave(100, seed=1)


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
    run, trained = training.Trainer.run, []

    def interrupted(self, start, data, lanes, *rest):
        for weights in run(self, start, data, lanes, *rest):
            trained.append(len(lanes))
            yield weights
            if trained.count(14) == 1:
                raise KeyboardInterrupt

    monkeypatch.setattr(training.Trainer, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fal.half_sample(SMALL, x, y, checkpoint=tmp_path, **BRIEF)
    before = len(trained)
    resumed = fal.half_sample(SMALL, x, y, checkpoint=tmp_path, **BRIEF)
    assert trained[before:] == [14]  # the second of two groups, and no warm start
    assert np.array_equal(resumed.contrasts(POOL), ensemble.contrasts(POOL))
    for labels, options in [(-y, {}), (y, {"optimizer": optax.adam(1e-3)}), (y, {"seed": 1})]:
        with pytest.raises(fal.InputError, match="other data, settings"):
            fal.half_sample(SMALL, x, labels, checkpoint=tmp_path, **BRIEF, **options)


def test_an_ensemble_of_format_version_1_opens():
    """Never save this folder again: users' files of that version must keep opening."""
    stored, (x, y) = Path(__file__).parent / "stored", wave(64)
    loaded = fal.Ensemble.load(stored / "ensemble-version-1", SMALL)
    found = np.column_stack([loaded.predict(x[:8]), loaded.stderr(x[:8]), loaded.residuals[:8]])
    np.testing.assert_allclose(found, np.loadtxt(stored / "ensemble-version-1.txt"), atol=1e-4)
    assert len(loaded.update(x + 0.1, y).residuals) == 128
