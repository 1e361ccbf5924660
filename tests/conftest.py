import gc
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import fisheral as fal
from fisheral.pools import pool
from fisheral.search.screening import schedule
from tests.support import networks
from tests.support.models import line

jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(100_000)  # each collection walks all of JAX's caches

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    folder = os.environ.get("FISHERAL_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set FISHERAL_DATA to the folder of reference tables")
    return Path(folder)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def line_fit():
    rng = np.random.default_rng(1)
    x = rng.normal(1, 1, 30)
    return fal.fit(line, {"a": 0.0, "b": 0.0}, x, 1 + 2 * x + rng.normal(size=30))


@pytest.fixture
def tiny_shortlist(monkeypatch):
    """Send small pools down the large-pool path, in many chunks, with the bound in use."""
    monkeypatch.setattr(pool, "SHORTLIST_ROWS", 16)
    monkeypatch.setattr(pool, "CHUNK_ROWS", 16)
    monkeypatch.setattr(schedule, "PER_LISTED", 0)
    monkeypatch.setattr(schedule, "PER_BOUND_CUBED", 0)


@pytest.fixture(params=["whole", "screened"])
def either_path(request):
    if request.param == "screened":
        request.getfixturevalue("tiny_shortlist")


@pytest.fixture
def compilations():
    """A list that grows by one for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def strict():
    with jax.numpy_rank_promotion("raise"), jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def ensemble():
    return fal.half_sample(networks.SMALL, *networks.wave(256), **networks.BRIEF)
