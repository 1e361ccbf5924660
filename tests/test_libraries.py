"""Places where another library does something else than one would assume."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pyarrow as pa
import pytest
from astropy.utils.masked import Masked
from flax import linen as nn
from numpy.testing import assert_allclose
from pyarrow import parquet

import fisheral as fal
from fisheral.cli.reading import read
from fisheral.inference.latent import Latent
from fisheral.linalg import lapack
from fisheral.sources.networks.network import Network
from fisheral.sources.networks.probing import inputs_of
from tests.support.models import linear

X = np.random.default_rng(0).normal(size=(40, 2))


def by_group(params, row):
    return params[row["g"]]


class Direction(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(x / jnp.linalg.norm(x))


def test_a_module_for_one_row_is_not_given_a_batch_that_happens_to_fit():
    weights = {"Dense_0": {"kernel": np.array([[1.0], [2.0]]), "bias": np.zeros(1)}}
    y = X @ [1, 2] / np.linalg.norm(X, axis=1)
    source = fal.linearize(Direction(), weights, X, y, likelihood=fal.Gaussian(0.1))
    assert_allclose(source.predict(X), y, atol=1e-5)


def test_networks_that_differ_only_in_gradient_or_start_share_no_code():
    def network(module, params=None):
        return Network.of(module, params, inputs_of(module, params, X, ()))

    params = {"w": np.ones(2), "v": np.ones(2)}
    plain, again, stopped = (
        network(lambda p, x, hold=hold: (x * hold(p["w"])) @ p["v"], params)
        for hold in (jnp.asarray, jnp.asarray, jax.lax.stop_gradient)
    )
    assert plain == again != stopped
    narrow, wide = (network(nn.Dense(1, kernel_init=nn.initializers.normal(s))) for s in (1, 10))
    assert_allclose(wide.start(0).params["kernel"], 10 * narrow.start(0).params["kernel"], 1e-6)


def test_an_nnx_model_is_fitted_without_dropout():
    nnx = pytest.importorskip("flax.nnx", exc_type=Exception)
    layer = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    module = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(1)), layer)
    guess = fal.assume(module, nnx.state(module, nnx.Param))
    assert_allclose(guess.predict(X), layer(X), atol=1e-5)
    assert not module.layers[0].deterministic


def test_arrow_categories_keep_their_order_and_their_nulls():
    table = pa.Table.from_pandas(pd.DataFrame({"g": pd.Categorical(["lo", "hi"], ["lo", "hi"])}))
    for pool in (table, table.to_pandas(types_mapper=pd.ArrowDtype)):
        assert list(fal.assume(by_group, [1, 10]).predict(pool)) == [1, 10]
    blank = pa.table({"g": pa.array(["a", "b", None]).dictionary_encode()})
    with pytest.raises(fal.InputError, match="row 2 is None"):
        fal.fit(by_group, [0, 0], blank, [0, 1, 100], 1.0)


def test_masked_values_are_never_read():
    with pytest.raises(fal.InputError, match="y is not finite at row 1"):
        fal.fit(linear, [0, 0], X[:3], Masked([1.0, 0, 1], mask=[0, 1, 0]), 1.0)
    groups = fal.PerGroup(np.ma.array([1, 2, 3], mask=[0, 0, 1]))
    with pytest.raises(fal.InputError, match="blank at row 2"):
        fal.select(fal.Factors(), X[:3], 1, constraints=groups)


def test_byte_order_does_not_change_the_precision():
    def wave(height, t):
        return height * jnp.sin(t)

    t = np.linspace(0, 3e6, 50)
    fit = fal.fit(wave, 0.0, t.astype(">f8"), np.sin(t).astype(">f8"), 0.1)
    assert_allclose(fit.predict(t.astype(">f8")), np.sin(t), atol=1e-9)
    with pytest.raises(fal.InputError, match="float64"):
        fal.fit(wave, 0.0, (2459000 + t / 3e6).astype(">f4"), t, 0.1)


def test_a_parquet_folder_keeps_every_files_digits_and_its_folders_zeros(tmp_path):
    for plate, x in (("007", pa.array([1], "float32")), ("7", [2459000.123])):
        (folder := tmp_path / f"plate={plate}").mkdir()
        parquet.write_table(pa.table({"x": x}), folder / "part.parquet")
    table = read(tmp_path, ["x"], None, [])
    assert table.numbers("x").tolist() == [1, 2459000.123]
    assert table.text("plate").tolist() == ["007", "7"]


def test_a_multivariate_prior_has_its_own_width_and_keeps_its_digits():
    root = Latent.of(dist.MultivariateStudentT(6.0, np.zeros(2), np.eye(2))).root()
    assert_allclose(np.linalg.inv(root.T @ root), 1.5 * np.eye(2), atol=0.2)
    with pytest.raises(fal.InputError, match="centre in float32"):
        fal.assume(
            linear, [0, 0], prior=dist.MultivariateNormal(jnp.full(2, 2459e3), jnp.eye(2) / 100)
        )


def test_an_svd_that_does_not_converge_is_taken_another_way(monkeypatch, rng):
    def fail(*_, **__):
        raise np.linalg.LinAlgError

    monkeypatch.setattr(np.linalg, "svd", fail)
    left, values, right = lapack.svd(matrix := rng.normal(size=(2, 5, 3)), full=False)
    assert_allclose(left * values[:, None] @ right, matrix)
