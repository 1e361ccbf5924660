"""A call keeps within what the process may use, and leaves the process's settings as they were."""

import math
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

import fisheral as fal
from fisheral.information import assembly
from fisheral.pools import pool
from fisheral.runtime import cgroups, devices, footprint, hosts, resources
from fisheral.runtime.blas import one_host_thread
from fisheral.runtime.devices import Devices
from fisheral.sources.networks import features
from tests.support import jobs
from tests.support.models import decay

MB = 10**6
linux = pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's limits")


def kernel(a, b):
    return jnp.exp(-((a[:, None] - b[None]) ** 2))


def blas_threads():
    return {one["num_threads"] for one in threadpool_info() if one["user_api"] == "blas"}


def printed_by(script):
    """What a script prints in a process of its own."""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def groups(tmp_path, monkeypatch):
    """A function that puts this process into control groups made of ordinary files."""

    def make(membership, mounts, files):
        lines = [
            f"30 20 0:30 {root} {tmp_path}/{folder} rw shared:9 - {kind} none {options}"
            for root, folder, kind, options in mounts
        ]
        files = files | {"cgroup": membership, "mountinfo": "\n".join(lines)}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "PROCESS_FOLDER", tmp_path)
    monkeypatch.setattr(resources, "_cpu_quota", cgroups.cpu_quota)
    return make


@pytest.fixture
def container(groups):
    """A function that leaves this process some bytes."""
    return lambda size: groups("0::/", V2, {"v2/memory.max": int(size)})


V2 = [("/", "v2", "cgroup2", "rw")]
V1 = [("/", "memory", "cgroup", "rw,memory"), ("/", "cpu", "cgroup", "rw,cpu,cpuacct")]
UNLIMITED = 2**63 - 4096
LAYOUTS = {
    "no groups": ("0::/", [], {}, math.inf),
    "v2 without a limit": ("0::/a", V2, {"v2/a/memory.max": "max"}, math.inf),
    "v2 less what is in use, but not cached files": (
        "0::/",
        V2,
        {
            "v2/memory.max": 900,
            "v2/memory.current": 700,
            "v2/memory.stat": "anon 200\nactive_file 100\ninactive_file 400",
        },
        700,
    ),
    "v2 throttled": ("0::/", V2, {"v2/memory.max": 900, "v2/memory.high": 600}, 600),
    "v2 in a job that other tasks fill": (
        "0::/job/step/task",
        V2,
        {
            "v2/job/step/task/memory.max": 500,
            "v2/job/step/memory.max": "max",
            "v2/job/memory.max": 900,
            "v2/job/memory.current": 800,
            "v2/other/memory.max": 1,
        },
        100,
    ),
    "v1 without a limit": ("4:memory:/", V1, {"memory/memory.limit_in_bytes": UNLIMITED}, math.inf),
    "v1 nested, beside an empty v2": (
        "4:memory:/job/task\n3:cpu,cpuacct:/other\n0::/",
        V1 + V2,
        {
            "memory/job/task/memory.limit_in_bytes": UNLIMITED,
            "memory/job/memory.limit_in_bytes": 900,
            "memory/job/memory.usage_in_bytes": 500,
            "memory/job/memory.stat": "inactive_file 0\ntotal_inactive_file 300",
            "memory/other/memory.limit_in_bytes": 1,
        },
        700,
    ),
    "v1 in a container that cannot see the limited group": (
        "4:memory:/pods/one",
        [("/pods/one", r"my\040groups", "cgroup", "rw,memory")],
        {
            "my groups/memory.limit_in_bytes": UNLIMITED,
            "my groups/memory.stat": "hierarchical_memory_limit 800",
        },
        800,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_control_group_decides(groups, layout):
    *files, expected = LAYOUTS[layout]
    groups(*files)
    assert cgroups.memory_left() == expected


@linux
@pytest.mark.parametrize(("kind", "use"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_resource_limit_counts_less_what_is_in_use(monkeypatch, kind, use):
    limits = {getattr(psutil, kind): getattr(psutil.Process().memory_info(), use) + 300 * MB}
    monkeypatch.setattr(
        psutil.Process, "rlimit", lambda _, which: (limits.get(which, psutil.RLIM_INFINITY),) * 2
    )
    left = resources.host_memory()
    assert left.size == pytest.approx(300 * MB, rel=0.3)
    assert "ulimit" in left.limited_by


def test_every_guard_names_the_limit_of_a_container(container, line_fit):
    x, many = np.linspace(0, 9, 1000), np.broadcast_to(1.0, 10**6)
    gp = fal.gaussian_process(kernel, x[:5], x[:5], 1.0)
    container(20 * MB)

    def scaled(length):
        return lambda a, b: kernel(a / length, b / length)

    for call in [
        lambda: fal.select(line_fit, many, 5, cost=1, budget=5),
        lambda: fal.select(fal.Factors(), np.ones((2, 1000)), 1),
        lambda: fal.select(gp, many, 5),
        lambda: fal.select(gp, np.tile(x, 4), 5),
        lambda: gp.condition(x),
        lambda: fal.gaussian_process(kernel, x, x),
        lambda: fal.gaussian_process(scaled, x, x, 1.0, params=1.0),
        lambda: jobs.study(None, realizations=10**6),
    ]:
        with pytest.raises(fal.InputError, match=r"container or batch job leaves 0\.02 GB"):
            call()


@pytest.mark.parametrize("error", [MemoryError(), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")])
def test_memory_that_runs_out_on_the_way_names_the_limit(container, monkeypatch, error):
    def fail(*_):
        raise error

    container(100 * MB)
    monkeypatch.setattr(pool.Pool, "chunks", fail)
    with pytest.raises(fal.InputError, match="more memory than the limit of this container"):
        fal.select(fal.Factors(), np.ones((5000, 1)), 1)


@linux
def test_a_gaussian_process_states_the_memory_that_it_then_takes():
    printed = printed_by("""
import resource, jax.numpy as jnp, numpy as np, psutil, fisheral as fal
x, pool = np.arange(100.0), np.linspace(0, 99, 2**18)
gp = fal.gaussian_process(lambda a, b: jnp.exp(-(a[:, None] - b[None]) ** 2), x, 0 * x, 1.0)
fal.select(gp, pool[:5000], 3, strategy=fal.MaxVariance())
before, limits = psutil.Process().memory_info(), resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (before.vms + 2**28, limits[1]))
try:
    fal.select(gp, pool, 3, strategy=fal.MaxVariance())
except fal.InputError as error:
    print(error)
resource.setrlimit(resource.RLIMIT_AS, limits)
fal.select(gp, pool, 3, strategy=fal.MaxVariance())
peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
print("It took", (1024 * int(peak) - before.rss) / 1e9, "GB")
""")
    stated, _, taken = map(float, re.findall(r"([\d.]+) GB", printed))
    assert "ulimit -v" in printed
    assert 0.6 * stated < taken < stated


@pytest.mark.parametrize("strategy", [fal.IOptimal(refine=False), fal.DOptimal(refine=False)])
def test_a_field_in_pieces_gives_the_same_batch(monkeypatch, rng, strategy):
    gp = fal.gaussian_process(kernel, np.arange(5.0), np.zeros(5), 0.1)
    x, error = rng.uniform(0, 9, 600), rng.uniform(0, 1, 600)
    expected = fal.select(gp, x, 6, error=error, strategy=strategy)
    monkeypatch.setattr(assembly, "_PIECE", 200)
    found = fal.select(gp, x, 6, error=error, strategy=strategy)
    assert_array_equal(found.indices, expected.indices)
    assert_allclose(found.gains, expected.gains, rtol=1e-10)


def test_rows_are_kept_only_where_there_is_room(container):
    for left, kept in ((1000 * MB, True), (80 * MB, False)):
        container(left)
        rows = pool.Pool.of(np.ones((10**5, 1, 1, 32)))
        rows.cache = True
        rows.check()
        assert bool(rows._kept) == kept
        assert isinstance(features._allocate((10**5, 64)), np.memmap) != kept


def test_a_study_runs_fewer_realizations_at_once_to_fit(monkeypatch):
    needs, measure = [], footprint.bytes_to_run
    monkeypatch.setattr(
        footprint, "bytes_to_run", lambda program: needs.append(measure(program)) or needs[-1]
    )
    expected = jobs.study(None)
    left = resources.Memory(needs[0], "the test")
    monkeypatch.setattr(footprint, "free_memory", lambda: left)
    assert_allclose(jobs.study(None), expected, rtol=1e-9)
    assert needs[-1] < left.size / 2


def test_threads_follow_affinity_quota_and_memory(monkeypatch, groups, container):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert devices.thread_count() == 8
    groups("0::/job/task", V2, {"v2/job/cpu.max": "250000 100000", "v2/job/task/cpu.max": "max 1"})
    assert devices.thread_count() == 3
    for quota, count in ((-1, 8), (200, 2)):
        files = {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": 100}
        groups("3:cpu,cpuacct:/", V1, files)
        assert devices.thread_count() == count
    sizes = []
    monkeypatch.setattr(
        devices, "ThreadPoolExecutor", lambda size: sizes.append(size) or ThreadPoolExecutor(size)
    )
    container(900 * MB)
    for job_bytes in (0, 900 * MB):
        assert list(devices.thread_map(abs, range(9), job_bytes=job_bytes)) == list(range(9))
    assert sizes == [3, 1]


def test_processes_with_unequal_cores_cut_their_jobs_alike(monkeypatch):
    found = []
    for host, threads, others in ((0, 2, 8), (1, 8, 2)):
        monkeypatch.setattr(hosts, "_exchange", lambda own, n=others: [own, (own[0], (50, n))])
        found.append(Devices(host=host, hosts=2).groups(37, 50, threads))
    assert found[0] == found[1]


def test_processes_refuse_together_if_one_lacks_room(monkeypatch):
    def with_a_full_process(own):
        return [own, (own[0], fal.InputError("It lacks room."))]

    monkeypatch.setattr(hosts, "_exchange", with_a_full_process)
    with devices.using(Devices(hosts=2)), pytest.raises(fal.InputError, match="lacks room"):
        devices.check_memory(20 * MB, "")


def test_processes_with_other_arguments_are_refused(monkeypatch, line_fit):
    """This process is its own neighbour: each call meets what the one before it sent."""
    sent, x = [], np.arange(9.0)

    def exchange(own):
        sent.append(own)
        if len(sent) % 2:
            raise TimeoutError
        return sent[-2:]

    monkeypatch.setattr(hosts, "_exchange", exchange)
    monkeypatch.setattr(Devices, "of", lambda _: Devices(hosts=2))
    fits = line_fit, line_fit.condition(x)
    for call in [
        lambda i: fal.select(fits[i], x, 2),
        lambda i: fal.select(line_fit, x, 2, target="ab"[i]),
        lambda i: fal.fisher_scores(fal.assume(decay, {"dose": 1.0, "rate": 1.0 + i}), x),
        lambda i: jobs.study(None, seed=i, rounds=0),
    ]:
        with pytest.raises(TimeoutError):
            call(0)
        with pytest.raises(fal.InputError, match="Process 1 was given other data"):
            call(1)


def test_threads_multiply_at_the_callers_precision_or_else_the_highest():
    def seen():
        return set(devices.thread_map(lambda _: jax.config.jax_default_matmul_precision, [0, 1]))

    assert seen() == {"highest"}
    with jax.default_matmul_precision("tensorfloat32"):
        assert seen() == {"tensorfloat32"}


@pytest.mark.skipif(sys.platform == "darwin", reason="Apple's BLAS has no number of threads")
@pytest.mark.parametrize("wanted", [True, False])
def test_blas_threads_survive_overlapping_and_failed_calls(wanted):
    """The first call to begin is also the first to end, and the second one fails."""
    steps = threading.Barrier(2, timeout=60)

    def second():
        steps.wait()
        with one_host_thread(wanted):
            steps.wait()
            steps.wait()
            fal.select(fal.Factors(), np.full((3, 2), np.nan), 1)

    with one_host_thread():  # this loads SciPy's BLAS
        pass
    with threadpool_limits(3, "blas"), ThreadPoolExecutor(1) as other:
        failing = other.submit(second)
        with one_host_thread():
            during = blas_threads()
            steps.wait()
            steps.wait()
        steps.wait()
        assert isinstance(failing.exception(), fal.InputError)
        assert (during, blas_threads()) == ({1}, {3})
        with pytest.raises(fal.InputError):
            fal.select(fal.Factors(), np.full((3, 2), np.nan), 1)
        assert blas_threads() == {3}


def test_the_start_method_and_logging_are_still_the_users_to_choose(tmp_path):
    printed = printed_by(f"""
import logging, multiprocessing, numpy as np, fisheral as fal
from tests.support.networks import SMALL
fal.select(fal.Factors(), np.eye(2), 1)
fal.Ensemble.load("tests/stored/ensemble-version-1", SMALL).save({str(tmp_path / "saved")!r})
print(multiprocessing.get_start_method(allow_none=True), logging.root.handlers)
""")
    assert printed.strip() == "None []"
