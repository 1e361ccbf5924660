"""A selection's path of forecasts, and the plots."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import fisheral as fal
from tests.support.models import LINE, line, linear, site_fit, sites
from tests.support.networks import wave


def axes():
    return Figure().subplots()


@pytest.mark.parametrize("labels", [0, 2, 30])
def test_the_path_is_the_forecast_of_each_beginning(labels, rng):
    x = rng.normal(size=(200 + labels, 4)) * [1, 1e4, 1e-3, 1]
    error = 10 ** rng.uniform(-5, 1, len(x))
    source = fal.assume(linear, np.zeros(4), fal.Gaussian(0.0))
    source = source.condition(x[200:], error[200:]) if labels else source
    picks = fal.select(source, x[:200], 150, [1, 2], error[:200], fal.Random())
    rows = (x / error[:, None])[[*range(200, len(x)), *picks.indices]]
    expected = [
        np.linalg.norm(np.linalg.inv(np.linalg.qr(rows[:n], "r")), axis=1)[1:3]
        if n >= 4
        else [np.inf] * 2
        for n in range(labels, len(rows) + 1)
    ]
    assert_allclose(np.transpose(list(picks.stderr_path.values())), expected, rtol=1e-6)


def test_paths_of_blocks_and_processes_end_at_the_forecast_and_pickle(rng):
    x, grid = rng.uniform(0, 5, 6), np.linspace(0, 5, 50)
    gp = fal.gaussian_process(
        lambda a, b: jnp.exp(-((a[:, None] - b[None]) ** 2)), x, np.sin(x), 0.1
    )
    picks = pickle.loads(pickle.dumps(fal.select(gp, grid, 4)))
    between = np.sqrt(np.mean(gp.condition(grid[picks.indices[:2]]).stderr(grid) ** 2))
    assert_allclose(picks.to_frame().stderr_predictions[[2, 4]], [between, picks.stderr], rtol=1e-5)
    picks = fal.select(fal.Factors(), rng.normal(size=(99, 2, 3, 5)), 70)
    assert_allclose(picks.stderr_path["the predictions"][-1], picks.stderr)


def test_picks_and_forecasts_are_drawn_where_they_are():
    pool = sites(200)
    picks = fal.select(site_fit(), pool, 6, "slope", "err", cost="err")
    ax = axes()
    assert fal.plots.picks(picks, pool, "x", "err", ax) is ax
    assert_array_equal(ax.collections[1].get_offsets(), pool[["x", "err"]].iloc[picks.indices])
    alone = fal.plots.picks(picks, pool.x.to_numpy(), ax=axes())
    assert_array_equal(alone.collections[0].get_offsets()[:, 0], pool.x[picks.indices])
    assert_allclose(
        fal.plots.forecast(picks, True, axes()).lines[0].get_xydata()[-1],
        [picks.cost, picks.stderr],
    )
    with pytest.raises(fal.InputError, match="network or a Gaussian process"):
        fal.plots.uncertainty(site_fit(), pool, ax=axes())


def test_uncertainty_and_gains_are_drawn_as_computed(ensemble, rng):
    x = wave(50)[0]
    assert_allclose(
        fal.plots.uncertainty(ensemble, x, 0, 1, axes()).collections[0].get_array(),
        ensemble.stderr(x),
    )
    assert_allclose(
        fal.plots.uncertainty(ensemble, x, ax=axes()).lines[0].get_ydata(),
        ensemble.predict(x)[x[:, 0].argsort()],
    )
    study = fal.replay(
        line, LINE, *rng.normal(size=(2, 200)), {"d": fal.DOptimal(), "r": fal.Random()}
    )
    assert_array_equal(fal.plots.gains(study, ax=axes()).lines[0].get_ydata(), study.gain("d"))
    assert_array_equal(fal.plots.errors(study, axes()).lines[1].get_ydata(), study.mse["r"] ** 0.5)


def test_a_printed_selection_repeats_its_fits_doubts(rng):
    x = np.linspace(-1, 1, 60)
    fit = fal.fit(line, LINE, x, x + x**2 + 0.05 * rng.normal(size=60), bounds={"b": (None, 0.5)})
    picks = fal.select(fit, x, 2, "b")
    for text in map(repr, (fit, picks, pickle.loads(pickle.dumps(picks)))):
        assert "lack of fit" in text
        assert "at a bound, which standard errors take no account of: b" in text
