import hashlib
import io
import tarfile

import numpy as np
import pytest
from flax import linen as nn

import fisheral as fal
from experiments.halves import claims, images
from tests.support.networks import BRIEF, SMALL, wave


def test_efficiency_inverts_the_random_curve(rng):
    def error(added, *shape):
        return np.exp(0.01 * rng.normal(size=shape)) / (100 + added)

    added = np.array([10, 20, 40, 80])
    worth = {"thrice": 30, "harmful": -20, "beyond": 500}
    study = fal.Efficiency(
        100,
        added,
        error(0, 50, 2),
        error(added, 50, 3, 4),
        {name: error(labels, 50, 2) for name, labels in worth.items()},
        dict.fromkeys(worth, np.zeros((50, 10))),
    )
    value, low, high = study.efficiency("thrice")
    assert low < 3 < high < low + 0.1
    assert value == pytest.approx(3, 0.02)
    assert study.efficiency("harmful") == pytest.approx((0, 0, 0), abs=1e-9)
    assert "at least 8.00" in repr(study)


def test_a_line_gains_what_its_information_says(rng):
    x = rng.standard_t(5, (6000, 4))
    routes = {"ours": fal.IOptimal(), "first": lambda ensemble, pool, n, error: np.arange(n)}
    y = x.sum(axis=1) + rng.normal(size=6000)
    sizes = {"initial": 16, "batch": 16, "pool_size": 500, "test": 1000, "realizations": 12}
    study = fal.relative_efficiency(nn.Dense(1), x, y, routes, shards=8, **sizes)
    assert study.efficiency("ours").value > 1.5
    assert study.efficiency("first").low < 1 < study.efficiency("first").high
    assert (study.random[..., -1].mean()) == pytest.approx(1 + 5 / 208, 0.05)
    assert study.chosen["ours"].shape == (12, 16)


def test_a_study_resumes_without_training(tmp_path, monkeypatch):
    def run():
        sizes = {"initial": 256, "batch": 16, "multiples": [2], "realizations": 1, "draws": 2}
        routes = {"ours": fal.IOptimal()}
        return fal.relative_efficiency(
            SMALL, *wave(600), routes, checkpoint=tmp_path, **sizes, **BRIEF
        )

    first = run()
    monkeypatch.setattr("fisheral.sources.networks.training._advance", None)
    assert repr(run()) == repr(first)
    with pytest.raises(fal.InputError, match="leave a pool of 0"):
        fal.relative_efficiency(SMALL, *wave(600), {})


def test_the_smaller_claims_hold():
    for name, claimed, value, spread in claims.results(20_000):
        assert abs(value - claimed) < 4 * spread + 0.05 * claimed, name


def test_the_official_archive_is_read_in_the_papers_split(tmp_path, monkeypatch, rng):
    pixels = rng.integers(256, size=(8, 32, 32, 3), dtype=np.uint8)
    records = np.column_stack(
        [np.arange(8, dtype=np.uint8), pixels.transpose(0, 3, 1, 2).reshape(8, -1)]
    )
    path = tmp_path / "cifar-10-binary.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        for i, name in enumerate(["data_batch_1", "data_batch_2", "data_batch_3", "test_batch"]):
            entry = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            entry.size = 2 * 3073
            archive.addfile(entry, io.BytesIO(records[2 * i : 2 * i + 2].tobytes()))
    with pytest.raises(SystemExit, match="not the official archive"):
        images.load(tmp_path)
    monkeypatch.setattr(images, "MD5", hashlib.md5(path.read_bytes()).hexdigest())
    monkeypatch.setattr(images, "ROWS", 3)
    parts = images.load(tmp_path)
    assert [labels.tolist() for _, labels in parts] == [[0, 1, 2], [3, 4, 5], [6, 7]]
    assert (np.concatenate([part for part, _ in parts]) == pixels).all()
