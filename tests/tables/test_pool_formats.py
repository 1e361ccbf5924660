"""A sparse matrix or a Parquet folder gives what the plain array gives."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose, assert_array_equal

import fisheral as fal
from fisheral.tables import sparse, spool
from fisheral.tables.columns import Columns
from fisheral.tables.parquet import dataset
from tests.support.models import linear

SPARSE = scipy.sparse.random(200, 4, 0.5, format="csr", random_state=0)
DENSE = SPARSE.toarray()
FRAME = pd.DataFrame(DENSE, columns=list("abcd"))


def picks(pool):
    return list(fal.select(fal.Factors(), pool, 5).indices)


@pytest.mark.parametrize("form", ["csr_matrix", "csc_array", "coo_matrix", "dok_array"])
def test_a_sparse_pool_gives_the_dense_picks(form):
    assert picks(getattr(scipy.sparse, form)(SPARSE)) == picks(DENSE)


def test_sparse_chunks_and_jax_matrices_do_too():
    assert picks(iter([SPARSE[:70], SPARSE[70:]])) == picks(DENSE)
    assert_allclose(Columns.of(BCOO.from_scipy_sparse(SPARSE), "x").leaves[0], DENSE, rtol=1e-6)


def test_a_fit_to_a_sparse_x_is_least_squares(rng):
    y = rng.normal(size=200)
    fit = fal.fit(linear, np.zeros(4), SPARSE, y)
    assert_allclose(fit.params, np.linalg.lstsq(DENSE, y)[0])
    assert_array_equal(fal.select(fit, SPARSE, 3).indices, fal.select(fit, DENSE, 3).indices)


def test_a_large_sparse_matrix_is_never_dense_in_memory(monkeypatch):
    monkeypatch.setattr(sparse, "_BLOCK_NUMBERS", 10_000)
    monkeypatch.setattr(spool, "BYTES_IN_MEMORY", 100_000)
    matrix = scipy.sparse.random(10_050, 100, 0.01, format="csr", random_state=0)
    tracemalloc.start()
    rows = np.asarray(Columns.of({"counts": matrix}, "pool").column("counts"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(rows, matrix.toarray())
    assert peak < rows.nbytes / 8


@pytest.mark.parametrize("room", [64, 10**6])
@pytest.mark.parametrize("dtype", [bool, ">f8", np.float16, "U4", object])
def test_a_spool_returns_its_parts_from_memory_or_from_a_file(dtype, room, monkeypatch):
    monkeypatch.setattr(spool, "BYTES_IN_MEMORY", room)
    whole = np.asfortranarray(DENSE[:50]).astype(dtype)
    assert_array_equal(spool.spooled([whole[:20], whole[:0], whole[20:]]), whole)


@pytest.mark.parametrize("above", ["seed=42", "split=train", "a=1"])
def test_the_folders_above_a_parquet_pool_add_nothing(above, tmp_path):
    (folder := tmp_path / above).mkdir()
    FRAME.to_parquet(folder / "rate=0.1.parquet")
    for path in (folder, folder / "rate=0.1.parquet"):
        assert dataset(path).to_table().to_pandas().equals(FRAME)
        assert picks(path) == picks(DENSE)


@pytest.mark.parametrize("keys", [[3, 50], ["test", "train"]])
def test_a_partition_key_below_the_folder_is_a_column(keys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keyed = FRAME.assign(**{"the part": np.repeat(keys, 100)})
    keyed.to_parquet(path := tmp_path / "seed=42", partition_cols=["the part"])
    for spelling in (path, path.relative_to(tmp_path)):
        assert dataset(spelling).to_table().to_pydict() == keyed.to_dict("list")
    if keys == [3, 50]:
        assert picks(path) == picks(keyed.to_numpy())


def test_a_partitioned_column_of_lists_is_the_matrix(tmp_path):
    keyed = pd.DataFrame({"z": list(DENSE), "split": np.repeat(["test", "train"], 100)})
    keyed.to_parquet(tmp_path / "pool", partition_cols=["split"])
    assert picks(tmp_path / "pool") == picks(DENSE)


def test_a_stored_column_is_not_replaced_by_a_folder_of_its_name(tmp_path):
    (tmp_path / "a=1").mkdir()
    FRAME.to_parquet(tmp_path / "a=1" / "rows.parquet")
    assert dataset(tmp_path).to_table().to_pandas().equals(FRAME)
