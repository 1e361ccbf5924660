"""A replay gives a gain only while enough of its table is left."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import fisheral as fal
from fisheral.studies.campaign import Campaign, Track
from fisheral.studies.table_size import leaves_too_little, row_information
from tests.support.models import LINE, line


def test_gains_end_once_the_picks_hold_nine_tenths_of_the_information(rng, monkeypatch):
    x, y = rng.normal(size=(2, 400))

    def run(campaign, pools, shared, orders, checkpoint):
        """Pick the largest |x| or random rows, which spares compiling the campaigns."""
        ranked, ones = np.argsort(-abs(x)), np.ones((10, 18, 1))
        ends = np.array([ranked[~np.isin(ranked, order[:20])][:340] for order in orders])
        picks = {"ours": ends, "random": orders[:, 20:]}
        return {name: Track(ones, ones, ones[..., 0] == 0, rows) for name, rows in picks.items()}

    monkeypatch.setattr(Campaign, "run", run)
    pair = {"ours": fal.DOptimal(), "random": fal.Random()}
    study = fal.replay(line, LINE, x, y, pair, "b", rounds=17, batch=20, realizations=10)
    # The outer 44% of a normal sample hold 90% of its sum of squares.
    assert_array_equal(study.too_small["ours"], study.labels >= 200)
    assert_array_equal(study.too_small["random"], study.labels > 350)
    for values in (*study.gain_interval("ours"), study.forecast_gain("ours")):
        assert_array_equal(np.isnan(values), study.labels >= 200)
    assert_array_equal(np.isnan(study.gain("random", "ours")), study.labels >= 200)
    assert "stop at 180 labels" in repr(study)
    assert repr(study).count("table too small") == 2


def test_a_rows_part_in_a_slope_is_its_squared_distance_from_the_mean(rng):
    x, y = rng.normal(3, size=(2, 60))
    fit, table = fal.fit(line, LINE, x, y, likelihood=fal.Gaussian(1.0)).candidates(x, None, "x")
    squares = (x - x.mean()) ** 2
    assert_allclose(row_information(fit, "b", table), squares / squares.sum() ** 2)


def test_fifty_rows_must_be_left_however_little_the_labelled_ones_hold():
    marked = leaves_too_little(np.ones(60), np.arange(11)[None], np.array([1, 10, 11]))
    assert_array_equal(marked, [False, False, True])
