"""Results do not depend on how many devices or processes share the work."""

import pickle
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fisheral as fal
from fisheral.linalg import lapack
from fisheral.runtime import tuning
from fisheral.runtime.devices import Devices
from fisheral.search import sweep
from fisheral.studies import campaign
from tests.support import jobs
from tests.support.models import decay, site_fit
from tests.support.networks import SMALL

accelerator = pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs a GPU or TPU")


def mesh_of(*shape):
    devices = jax.devices("cpu")[: np.prod(shape)]
    return jax.make_mesh(shape, ("data", "model")[: len(shape)], devices=devices)


def program(*arguments):
    command = [sys.executable, "-m", "tests.support.jobs", *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=Path(__file__).parents[2], stderr=subprocess.PIPE, text=True
    )


def assert_same_members(found, expected):
    assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("shape", "name"),
    [((1,), "default"), ((2,), "default"), ((4, 2), "default"), *(((3,), n) for n in jobs.BATCHES)],
)
def test_a_mesh_gives_the_same_batch(shape, name):
    options = jobs.BATCHES[name]
    assert_allclose(jobs.batch(mesh_of(*shape), **options), jobs.batch(None, **options), rtol=1e-9)


def test_blocks_and_rows_in_float32_on_eight_devices_inside_a_users_mesh(rng):
    z = rng.normal(size=(40_001, 2, 2, 5)).astype(np.float32)
    with jax.set_mesh(mesh_of(8)):
        found = fal.select(fal.Factors(), z, 20, mesh=mesh_of(8))
    assert_array_equal(found.indices, fal.select(fal.Factors(), z, 20).indices)


def test_realizations_members_and_chains_that_do_not_divide_evenly(ensemble, rng):
    assert_allclose(jobs.study(mesh_of(8)), jobs.study(None), rtol=1e-9)
    assert_allclose(jobs.draws(mesh_of(2)), jobs.draws(None), atol=1e-6)
    x = rng.normal(size=(3000, 2))
    assert_same_members(jobs.members(mesh_of(3)).contrasts(x), ensemble.contrasts(x))
    assert_array_equal(
        fal.select(ensemble, x, 9, mesh=mesh_of(3)).indices, fal.select(ensemble, x, 9).indices
    )
    with pytest.raises(fal.InputError, match="mesh must be"):
        fal.select(ensemble, x, 9, mesh=jax.devices())


def test_two_processes_agree_with_one(tmp_path, ensemble):
    jobs.TABLE.to_parquet(tmp_path / "pool.parquet", row_group_size=1000)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    processes = [program("as_one_of_two", tmp_path, port, host) for host in (0, 1)]
    try:
        errors = [process.communicate(timeout=220)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], errors
    expected = {name: jobs.batch(None, **options) for name, options in jobs.BATCHES.items()}
    expected |= {
        "own rows": expected["default"],
        "parquet": expected["limits"],
        "chunks": expected["limits"],
        "fisher_scores": fal.fisher_scores(site_fit(), jobs.TABLE, error="err"),
        "study": jobs.study(None),
    }
    for host in (0, 1):
        found = pickle.loads((tmp_path / f"{host}.pickle").read_bytes())
        for name, value in expected.items():
            assert_allclose(found[name], value, rtol=1e-9, err_msg=name)
        assert_allclose(found["draws"], jobs.draws(None), atol=1e-6)
        assert_same_members(found["members"], ensemble.contrasts(np.eye(2)))
        assert "pool[4500:9001]['x'] is not finite at row 3500" in found["bad row"]
        assert "only its own part" in found["same chunks"]
    assert_array_equal(
        fal.Ensemble.load(tmp_path / "saved", SMALL).contrasts(np.eye(2)), found["members"]
    )
    assert_array_equal(jobs.study(None, checkpoint=tmp_path / "study"), found["study"])


def test_a_killed_study_resumes(tmp_path, monkeypatch):
    process = program("killed_while_saving", tmp_path)
    errors = process.communicate(timeout=200)[1]
    assert process.returncode == -signal.SIGKILL, errors
    monkeypatch.setattr(campaign, "_CPU_NUMBERS", 500)
    counts, run = [], campaign.thread_map
    monkeypatch.setattr(
        campaign,
        "thread_map",
        lambda job, groups, *rest: counts.append(len(groups)) or run(job, groups, *rest),
    )
    assert_array_equal(jobs.study(None, checkpoint=tmp_path), jobs.study(None))
    assert counts[0] == counts[1] - 2
    for change in ({"seed": 1}, {"error": 0.5}, {"rounds": 6}):
        with pytest.raises(fal.InputError, match="other data, settings"):
            jobs.study(None, checkpoint=tmp_path, **change)


def test_the_main_programs_lower_for_cuda_and_tpu_without_callbacks(monkeypatch, rng):
    programs, split = {}, Devices.split

    def recorded(function):
        def run(*arguments):
            shapes = jax.tree.map(
                lambda a: jax.ShapeDtypeStruct(np.shape(a), jax.typeof(a).dtype), arguments
            )
            name = getattr(function, "func", function).__qualname__
            programs[name] = function, shapes, jax.config.jax_enable_x64
            return function(*arguments)

        return run

    monkeypatch.setattr(Devices, "split", lambda self, f, *axes: split(self, recorded(f), *axes))
    monkeypatch.setattr(sweep, "_compiled_sweep", recorded(sweep._compiled_sweep))
    # A mesh that no other test uses, so that everything is traced afresh.
    mesh = jax.make_mesh((1,), ("all",), devices=jax.devices("cpu")[-1:])
    guess = fal.assume(decay, {"dose": 1.0, "rate": 1.0}, dtype=np.float32)
    fal.select(guess, rng.uniform(0, 5, 5000), 30, strategy=fal.IOptimal(), mesh=mesh)
    jobs.study(mesh)
    jobs.draws(mesh)
    fal.select(jobs.members(mesh), np.eye(2), 1, mesh=mesh)
    monkeypatch.setattr(lapack, "tuning", lambda: tuning.GPU)
    for name in [
        "_measure",
        "_added",
        "_score",
        "_verify",
        "_sweep",
        "Campaign",
        "_steps",
        "_features",
        "_sample",
    ]:
        key = next((key for key in programs if key.startswith(name)), name)
        function, shapes, x64 = programs[key]
        with jax.enable_x64(x64), jax.default_matmul_precision("highest" if x64 else None):
            fresh = jax.jit(lambda *arguments, function=function: function(*arguments))
            text = jax.export.export(fresh, platforms=("cuda", "tpu"))(*shapes).mlir_module()
        assert not re.search(r"@\w*callback|stablehlo.(infeed|outfeed|send|recv)", text), name


def test_products_that_feed_a_covariance_ask_for_the_highest_precision(rng):
    seen = []

    def f(w, x):
        seen.append(jax.config.jax_default_matmul_precision)
        return x @ w

    x = rng.normal(size=(30, 2))
    fal.select(fal.fit(f, np.zeros(2), x, x[:, 0] + rng.normal(size=30)), x, 2)
    assert set(seen) == {"highest"}


@pytest.mark.gpu
@accelerator
@pytest.mark.parametrize("name", jobs.BATCHES)
def test_accelerators_pick_and_forecast_as_the_cpu_does_in_float64(name):
    mesh = jax.make_mesh((jax.local_device_count(),), ("all",), devices=jax.local_devices())
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jobs.batch(None, **jobs.BATCHES[name])
    assert_allclose(jobs.batch(mesh, **jobs.BATCHES[name]), expected, rtol=1e-8)


@pytest.mark.gpu
@accelerator
def test_accelerators_simulate_as_the_cpu_does():
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jobs.study(None)
    assert_allclose(jobs.study(None), expected, rtol=1e-6)
