"""A checkpoint belongs to a call, and outlives an upgrade."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fisheral as fal
from fisheral.studies import campaign
from tests.support.models import line

STORED = Path(__file__).parents[1] / "stored"


def study(f=line, truth=1.0, spread=1.0, **options):
    """The call that wrote the stored folders, which hold 6 of its 9 realizations."""
    return fal.simulate(
        f,
        {"a": 0.0, "b": truth},
        lambda key, m: spread * jax.random.normal(key, (m,)),
        {"ours": fal.DOptimal(), "random": fal.Random()},
        "b",
        **({"pool_size": 20, "rounds": 3, "realizations": 9} | options),
    )


@pytest.fixture
def computed(monkeypatch):
    """The realizations that are run, in groups of three."""
    monkeypatch.setattr(campaign, "_CPU_NUMBERS", 250)
    found, run = [], campaign.thread_map

    def counted(job, groups, *rest):
        found.extend(number for group in groups for number in group)
        return run(job, groups, *rest)

    monkeypatch.setattr(campaign, "thread_map", counted)
    return found


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_study_resumes(version, computed, tmp_path):
    folder = shutil.copytree(STORED / f"study-version-{version}", tmp_path / "run")
    resumed = study(checkpoint=folder)
    assert computed[-3:] == [6, 7, 8]
    assert not {3, 4, 5} & set(computed)
    for name, errors in study().errors.items():
        assert_allclose(resumed.errors[name], errors, rtol=1e-9)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"truth": 2.0}, {"spread": 2.0}, {"realizations": 4}], ids=str
)
def test_another_calls_folder_is_refused_and_left_alone(version, change, computed, tmp_path):
    folder = shutil.copytree(STORED / f"study-version-{version}", tmp_path / "run")
    before = contents(folder)
    with pytest.raises(fal.InputError, match="other data, settings"):
        study(checkpoint=folder, **change)
    assert contents(folder) == before


def test_a_change_to_our_own_program_orphans_nothing(computed, tmp_path, monkeypatch):
    first, stderr = study(checkpoint=tmp_path), campaign.Campaign.stderr
    monkeypatch.setattr(campaign.Campaign, "stderr", lambda *own: 2 * stderr(*own))
    computed.clear()
    again = study(lambda p, x: line(p, x), checkpoint=tmp_path)
    assert not computed
    assert np.array_equal(again.stderr["ours"], first.stderr["ours"])
