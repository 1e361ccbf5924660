"""Precision, units, chunking and compilation: what must be right without any option."""

import tracemalloc
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fisheral as fal
from fisheral.pools import pool as pools
from fisheral.runtime import devices, progress
from tests.support.models import LINE, decay, line, linear

EPOCH = 2_459_000


def test_precision_follows_the_input(rng):
    x, y = rng.normal(size=(2, 30))
    single = x.astype(np.float32), y.astype(np.float32)
    for data, options, dtype in [
        ((x, y), {}, np.float64),
        (single, {}, np.float32),
        (single, {"dtype": jnp.float64}, np.float64),
        ((x, y), {"dtype": "float32"}, np.float32),
    ]:
        fit = fal.fit(line, LINE, *data, **options)
        results = (
            fit.params["b"],
            fit.covariance,
            fit.predict(data[0]),
            fal.select(fit, data[0], 2).stderr,
        )
        assert {result.dtype for result in results} == {np.dtype(dtype)}
        assert_allclose(
            fit.params["b"],
            np.polyfit(x, y, 1)[0],
            rtol=1e-12 if data[0] is x and not options else 1e-4,
        )
    assert fal.fisher_scores(fal.fit(line, LINE, *single), x).dtype == np.float64
    assert not jax.config.jax_enable_x64
    assert jax.config.jax_default_matmul_precision is None


def test_float32_input_is_promoted_where_float32_would_fail(rng):
    x = rng.uniform(10, 12, 50).astype(np.float32)
    y = (x**3 + rng.normal(size=50)).astype(np.float32)
    fit = fal.fit(lambda p, x: jnp.polyval(p, x), np.zeros(5), x, y)
    assert_allclose(fit.params, np.polyfit(x.astype(float), y.astype(float), 4), rtol=1e-6)


@pytest.mark.parametrize("strategy", [None, fal.IOptimal(), fal.AdjustedFisher()], ids=repr)
@pytest.mark.parametrize("labels", [True, False])
def test_julian_dates(either_path, strategy, labels, rng):
    x, pool = np.split(rng.random(300) + EPOCH, [20])
    y = x - EPOCH + rng.normal(size=20)

    def picks(shift):
        source = fal.fit(line, LINE, x - shift, y) if labels else fal.assume(line, LINE)
        return fal.select(source, pool - shift, 9, "b", strategy=strategy)

    raw, shifted = picks(0), picks(EPOCH)
    assert sorted(raw.indices) == sorted(shifted.indices)
    assert_allclose(raw.stderr, shifted.stderr, rtol=1e-6)


def test_dates_rounded_to_float32_are_refused(rng):
    x = rng.random(50) + EPOCH
    with pytest.raises(fal.InputError, match=r"5 distinct .* float64"):
        fal.fit(line, LINE, x.astype(np.float32), rng.normal(size=50))
    with pytest.raises(fal.InputError, match=r"pool .* float64"):
        fal.select(fal.assume(line, LINE), jnp.array(x), 2)
    with pytest.raises(fal.InputError, match="float64"):
        fal.select(fal.assume(line, LINE), x, 2, dtype=np.float32)


@pytest.mark.parametrize("labelled", [0, 2, 20])
@pytest.mark.parametrize("target", [None, [0, 2]])
def test_units_change_no_pick(either_path, labelled, target, rng):
    x, units = rng.normal(size=(120, 4)), np.array([1e-12, 1.0, 1e15, 3e4])

    def picks(x, scatter):
        source = fal.assume(linear, np.ones(4), fal.Gaussian(scatter))
        return fal.select(source.condition(x[:labelled]) if labelled else source, x[20:], 8, target)

    assert_array_equal(picks(x, 1.0).indices, picks(x * units, 1e-7).indices)


@pytest.mark.parametrize(
    "strategy",
    [fal.DOptimal(refine=False), fal.IOptimal(refine=False), fal.AdjustedFisher()],
    ids=repr,
)
def test_the_chunk_size_changes_no_pick(monkeypatch, strategy, rng):
    source = fal.assume(decay, {"dose": 2.0, "rate": 1.0}).condition([0.5, 1.0])
    pool = np.round(rng.uniform(0, 5, 3000), 2)
    expected = fal.select(source, pool, 60, "rate", strategy=strategy)
    for shortlist, chunk in [(16, 64), (128, 128)]:
        monkeypatch.setattr(pools, "SHORTLIST_ROWS", shortlist)
        monkeypatch.setattr(pools, "CHUNK_ROWS", chunk)
        assert_array_equal(
            fal.select(source, pool, 60, "rate", strategy=strategy).indices, expected.indices
        )


def test_a_memory_map_is_read_in_chunks(tmp_path, monkeypatch, rng):
    z = rng.normal(size=(300_000, 48)) * rng.lognormal(-2, 0.5, size=(300_000, 1))
    np.save(tmp_path / "pool.npy", z)
    expected = fal.select(fal.Factors(0.5), z, 30)
    monkeypatch.setattr(pools, "CACHE_BYTES", 2**23)
    mapped = np.load(tmp_path / "pool.npy", mmap_mode="r")
    tracemalloc.start()
    picks = fal.select(fal.Factors(0.5), mapped, 30)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(picks.indices, expected.indices)
    assert peak < z.nbytes


@pytest.mark.parametrize("size", [1030, 70_000])
def test_a_further_round_compiles_nothing(compilations, size, rng):
    x = rng.uniform(0, 3, 250 + size)
    y = 5 * np.exp(-x) + rng.normal(size=len(x))
    for labelled, n in [(250, 20), (270, 7), (330, 40)]:
        compilations.clear()
        fit = fal.fit(
            lambda p, t: decay(p, t), {"dose": 4, "rate": 2}, x[:labelled], y[:labelled], 0.1
        )
        picks = fal.select(
            fit,
            x[labelled:],
            n,
            lambda p: p["dose"] / p["rate"],
            lambda t: 0.1 + t / 10,
            pending=np.arange(n),
        )
        assert len(picks) == n
        assert bool(compilations) <= (labelled == 250)
    jax.jit(lambda v: v + size)(1.0)
    assert compilations  # the counter does count


def test_long_selections_show_progress(monkeypatch, capsys, line_fit):
    fal.select(line_fit, [1.0, 2.0], 1)
    capsys.readouterr()
    monkeypatch.setattr(progress, "DELAY", 0)
    fal.select(line_fit, [1.0, 2.0], 1)
    assert "selecting" in capsys.readouterr().err
    monkeypatch.setattr(progress, "DELAY", 1e9)
    fal.select(line_fit, [1.0, 2.0], 1)
    assert not capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs a GPU or TPU")
@pytest.mark.parametrize(
    "strategy", [fal.DOptimal(refine=False), fal.IOptimal(refine=False)], ids=repr
)
def test_an_accelerator_picks_as_the_cpu_does_in_float64(strategy, rng):
    z = rng.normal(size=(200_000, 63)).astype(np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = fal.select(fal.Factors(), z, 100, strategy=strategy, dtype=np.float64)
    assert_array_equal(
        fal.select(fal.Factors(), z, 100, strategy=strategy).indices, expected.indices
    )


def test_the_rows_of_the_picks_count_towards_the_memory_that_is_needed(monkeypatch):
    monkeypatch.setattr(devices, "host_memory", lambda: SimpleNamespace(size=2e9, limited_by="it"))
    with pytest.raises(fal.InputError, match="It holds 1,001,024 rows of 100 numbers"):
        fal.select(fal.Factors(), np.eye(100), 10**6, replicates=True)
