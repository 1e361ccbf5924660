"""A pool gives the same picks wherever it lies, and however little of it is remembered."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fisheral as fal
from fisheral.arrays import pad, precision
from fisheral.information.criteria import DCriterion
from fisheral.pools import pool
from fisheral.pools.positions import Eligible
from fisheral.runtime import tuning
from fisheral.search.constraints import Constraints
from fisheral.search.dense import DenseDesignProblem
from fisheral.search.exchange import exchange
from fisheral.search.greedy import greedy, in_greedy_order
from fisheral.search.screening import cached_scores, speculation
from fisheral.tables import spool
from tests.support.models import site_fit, sites

TABLE = sites(6000)
OPTIONS = {"target": "slope", "error": "err", "pending": [7, 5999], "exclude": range(100, 900)}


@pytest.fixture(autouse=True)
def on_disk(monkeypatch):
    monkeypatch.setattr(spool, "BYTES_IN_MEMORY", 1000)
    monkeypatch.setattr(spool, "RESIDENT_BYTES", 1000)


def parquet_file(folder):
    TABLE.sample(frac=1, random_state=0).sort_index().set_axis(TABLE.name.rename("id")).to_parquet(
        folder / "pool.parquet", row_group_size=700
    )
    return str(folder / "pool.parquet")


def parquet_folder(folder):
    for start in range(0, len(TABLE), 2500):
        TABLE[start : start + 2500].astype({"site": "category"}).to_parquet(
            folder / f"{start:05}.pq"
        )
    (folder / "_SUCCESS").touch()
    return folder


def frames(_):
    return (TABLE[start : start + 999] for start in range(0, 8000, 999))


def csv_chunks(folder):
    TABLE.to_csv(folder / "pool.csv", index=False)
    return pd.read_csv(folder / "pool.csv", chunksize=1111)


@pytest.mark.parametrize(
    "make", [parquet_file, parquet_folder, frames, csv_chunks, lambda _: lambda: frames(None)]
)
def test_files_and_chunks_give_what_the_frame_gives(make, tmp_path):
    fit = site_fit()
    for options in (
        {"n": 12},
        {"cost": "err", "budget": 4, "constraints": fal.PerGroup("site", 2)},
    ):
        expected = fal.select(fit, TABLE, **OPTIONS, **options)
        found = fal.select(fit, make(tmp_path), **OPTIONS, **options)
        assert_array_equal(found.indices, expected.indices)
        assert_allclose([found.stderr, found.efficiency], [expected.stderr, expected.efficiency])
    assert_allclose(
        fal.fisher_scores(fit, make(tmp_path), error="err"),
        fal.fisher_scores(fit, TABLE, error="err"),
    )


def test_factors_from_a_map_columns_lists_and_a_reused_buffer(tmp_path, rng):
    z = rng.normal(size=(9000, 4))
    expected = fal.select(fal.Factors(), z, 20).indices
    np.save(tmp_path / "z.npy", z)
    pd.DataFrame(z, columns=list("dcba")).to_parquet(tmp_path / "columns.parquet")
    pq.write_table(pa.table({"z": list(z)}), tmp_path / "lists.parquet", row_group_size=2000)

    def refilled():
        buffer = np.empty((100, 4))
        for start in range(0, len(z), 100):
            buffer[:] = z[start : start + 100]
            yield buffer

    changed = np.load(tmp_path / "z.npy", mmap_mode="c")
    changed *= 3
    for given in (
        np.load(tmp_path / "z.npy", mmap_mode="r"),
        tmp_path / "columns.parquet",
        tmp_path / "lists.parquet",
        refilled(),
        [pd.DataFrame(part) for part in np.split(z, 3)],
    ):
        assert_array_equal(fal.select(fal.Factors(), given, 20).indices, expected)
    fal.select(fal.Factors(), changed, 20)
    assert_array_equal(changed, 3 * z)


def test_whole_numbers_in_the_first_chunk_do_not_round_later_ones(line_fit):
    chunks = [np.arange(300), np.arange(300) + 0.5, np.float32([0.25])]
    assert_array_equal(
        fal.fisher_scores(line_fit, iter(chunks)),
        fal.fisher_scores(line_fit, np.concatenate(chunks)),
    )


def test_a_category_keeps_its_order_in_files_and_chunks(tmp_path):
    frame = pd.DataFrame({"dose": pd.Categorical(["low", "high", "low"], ["low", "mid", "high"])})
    frame.assign(tags=[[], ["a"], None]).to_parquet(tmp_path / "pool.parquet")
    guess = fal.assume(lambda p, row: p * jnp.array([1.0, 2, 9])[row["dose"]], 1.0)
    for given in (frame, tmp_path / "pool.parquet", [frame[:1], frame[1:]]):
        assert_array_equal(fal.fisher_scores(guess, given), [1, 81, 1])


def test_lists_of_another_length_in_a_later_file_are_refused(tmp_path):
    for width in (4, 5):
        pq.write_table(pa.table({"z": list(np.ones((90, width)))}), tmp_path / f"{width}.parquet")
    with pytest.raises(fal.InputError, match=r"\(4,\), but from row 90 on \(5,\)"):
        fal.select(fal.Factors(), tmp_path, 1)


def test_bad_sources_are_named(tmp_path, line_fit):
    (tmp_path / "pool.csv").write_text("x\n1\n2\n3\n4\n")
    broken = TABLE.assign(x=TABLE.x.where(TABLE.index != 4321))
    broken.to_parquet(tmp_path / "broken.parquet", row_group_size=1000)
    for source, given, message in [
        (line_fit, tmp_path / "missing", "does not exist"),
        (line_fit, tmp_path / "pool.csv", "pool.csv is not a Parquet"),
        (line_fit, iter([]), "yielded no rows"),
        (line_fit, iter([np.ones(3), np.ones((3, 2))]), r"chunk 1 of pool has .*\(2,\)"),
        (line_fit, iter([np.ones(3), np.array([1, np.inf])]), "not finite at row 4"),
        (site_fit(), tmp_path / "broken.parquet", r"\['x'\] is not finite at row 4321"),
    ]:
        with pytest.raises(fal.InputError, match=message):
            fal.select(source, given, 1, error=0.1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ["spread", "twins", "grid"])
def test_picks_survive_a_coarse_summary_and_forgotten_suspects(
    kind, dtype, rng, tiny_shortlist, monkeypatch
):
    z = {
        "spread": rng.normal(size=(700, 3)) * rng.lognormal(size=(700, 1)),
        "twins": rng.normal(size=(9, 3))[rng.integers(9, size=700)],
        "grid": np.vander(np.linspace(-1, 1, 700), 3),
    }[kind].astype(dtype)

    def picks():
        return fal.select(fal.Factors(), z, 25, strategy=fal.IOptimal(refine=False), exclude=[0, 9])

    with monkeypatch.context() as whole:
        whole.setattr(pool, "SHORTLIST_ROWS", 4096)
        whole.setattr(pool, "CHUNK_ROWS", 16384)
        expected = picks().indices
    monkeypatch.setattr(cached_scores, "SUMMARY_BYTES", 3000)
    monkeypatch.setattr(speculation, "MOST_UNSCREENED", 17)
    monkeypatch.setattr(pool, "CACHE_BYTES", 0)
    assert_array_equal(picks().indices, expected)


def test_an_accelerators_chunk_sizes_give_the_same_batch(rng, monkeypatch):
    z = rng.normal(size=(140_000, 4))
    expected = fal.select(fal.Factors(), z, 20)
    monkeypatch.setattr(pool, "tuning", lambda: tuning.GPU)
    for memory, size in ((8e10, 131_072), (1e9, 16_384)):
        monkeypatch.setattr(pool, "device_memory", lambda free=False, memory=memory: int(memory))
        assert pool.Pool.of(z[:, None, None]).chunk_size == size
        assert_array_equal(fal.select(fal.Factors(), z, 20).indices, expected.indices)


def test_positions_past_two_to_the_31(rng):
    """The last part of a pool of 2³³, with the rest left to processes that are not there."""
    z, start = rng.normal(size=(20_000, 1, 1, 4)), 2**33 - 20_000

    def launch(which, size, _):
        places = np.arange(which.start, which.stop) if isinstance(which, slice) else which
        return lambda: pad(z[places - start], size)

    class Last(Eligible):
        def __getitem__(self, which):
            inside = True if isinstance(which, slice) else which >= start
            return super().__getitem__(which) & inside

        def after(self, picks, replicates=False):
            return Last(self.size, super().after(picks, replicates).excluded)

    far = pool.Pool(launch, 2**33, z.shape[1:], z.dtype, range(start, 2**33))
    root, rule = np.eye(4)[None], DCriterion()
    with precision():
        near, far = (DenseDesignProblem(rule, [root], rows) for rows in (pool.Pool.of(z), far))
        expected = greedy(near, Constraints(30, Eligible(len(z))))
        found = greedy(far, constraints := Constraints(30, Last(2**33)))
        better = in_greedy_order(far, exchange(far, constraints, found.positions))
    assert_array_equal(found.positions, start + expected.positions)
    assert_allclose(better.gains.sum(), expected.gains.sum(), rtol=0.01)
    assert better.positions.min() >= start


def test_eligible_agrees_with_a_mask(rng):
    mask = rng.random(200) < 0.6
    eligible, picks = Eligible.of(mask), rng.integers(200, size=40)
    left = eligible.after(picks)
    mask[picks] = False
    assert_array_equal(left.mask, mask)
    assert_array_equal(left[50:300], mask[50:])
    assert_array_equal(left[np.arange(200)], mask)
    assert_array_equal(left.first(), np.flatnonzero(mask))


def test_a_pool_too_large_for_dense_rules_is_refused_at_once(line_fit):
    endless = np.broadcast_to(1.0, 10**12)
    for options in ({"strategy": fal.CoreSet()}, {"cost": 1, "budget": 5}):
        with pytest.raises(fal.InputError, match=r"needs about 80,000 GB.*DOptimal"):
            fal.select(line_fit, endless, 5, **options)
