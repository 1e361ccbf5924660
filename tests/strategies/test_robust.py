"""The default that allows for the model's own error."""

import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fisheral as fal
from fisheral.inference import departures
from fisheral.information.misspecified import MisspecifiedState, Sums, Units
from fisheral.strategies import robust
from tests.support.models import LINE, by_site, decay, line, linear, site_fit, sites

GREEDY = fal.Robust(fal.DOptimal(refine=False))


def bent(x):
    return x + 0.4 * x**3


def campaign(x, y, strategy, rounds=4, batch=15):
    """Return the fit and the last selection after a campaign from the first 20 rows."""
    rows = np.arange(20)
    for _ in range(rounds):
        fit = fal.fit(line, LINE, x[rows], y[rows])
        picks = fal.select(fit, x, batch, "b", strategy=strategy, exclude=rows)
        rows = np.append(rows, picks.indices)
    return fal.fit(line, LINE, x[rows], y[rows]), picks


@pytest.mark.parametrize("is_log_det", [False, True])
@pytest.mark.parametrize("height", [1, 3])
def test_the_criterion_and_its_gains_are_those_of_least_squares(height, is_log_det, rng):
    rows, features = rng.normal(size=(2, height, 4, 12)), rng.normal(size=(height, 5, 12))
    units = Units(rows, features, rng.uniform(0.5, 2, 12))
    coefficients, targets = rng.normal(size=(2, 4, 5)), rng.normal(size=(2, 4, 2))

    def direct(members):
        values = []
        for block in range(2):
            design = np.vstack([rows[block, ..., i] for i in members])
            estimator = np.linalg.pinv(design)
            bias = estimator @ np.vstack([features[..., i] for i in members]) - coefficients[block]
            noise = estimator * units.variances[members].repeat(height) @ estimator.T
            square = targets[block].T @ (noise + bias @ bias.T) @ targets[block]
            values.append(np.linalg.slogdet(square)[1] if is_log_det else np.trace(square))
        return sum(values)

    nothing = Sums(np.zeros((2, 4, 4)), np.zeros((2, 4, 4)), np.zeros((2, 4, 5)))
    state = MisspecifiedState(units, nothing, coefficients, targets, 2, 0.0, is_log_det, False)
    members = [0, 1, 2, 3, 4, 5]
    state = state.given(np.array(members))
    assert_allclose(state.loss(), direct(members))
    running = state.scores().update(7).update(2, -1.0)
    members = [0, 1, 3, 4, 5, 7]
    expected = np.array([direct(members) - direct([*members, i]) for i in range(12)])
    assert_allclose(running.gain(running.scores), np.maximum(expected, -0.999 * running.unit))


def test_the_allowance_is_the_posterior_mean_under_the_restricted_likelihood(rng):
    rows, features = rng.normal(size=(30, 2)), 0.4 * rng.normal(size=(30, 6))
    y, leverages = features @ rng.normal(size=6) + rng.normal(size=30), rng.gamma(2, 0.5, 30)
    contrasts = np.linalg.svd(rows)[0][:, 2:]
    posterior = np.outer(departures._SIZE_PRIOR, departures._SHARE_PRIOR)
    for i, size in enumerate(departures._SIZES):
        for j, share in enumerate(departures._SHARES):
            covariance = np.diag(1 - share + share * leverages) + size * features @ features.T
            covariance, left = contrasts.T @ covariance @ contrasts, contrasts.T @ y
            squares = 2 / (1 + size) + left @ np.linalg.solve(covariance, left)
            posterior[i, j] *= (
                np.linalg.det(covariance) ** -0.5 * squares ** (-(2 + 28) / 2) / (1 + size)
            )
    posterior /= posterior.sum()
    found = departures.learned_allowance(
        rows[:, None], features[:, None], y[:, None], leverages, np.zeros((2, 2)), None
    )
    assert_allclose(found.size, posterior.sum(axis=1) @ departures._SIZES, rtol=1e-6)
    assert_allclose(found.share, posterior.sum(axis=0) @ departures._SHARES, rtol=1e-6)


def test_a_bent_line_is_estimated_far_better_and_the_rmse_tells():
    errors, forecasts = {None: [], fal.DOptimal(): []}, []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=900)
        y = bent(x) + rng.normal(size=900)
        for strategy, found in errors.items():
            fit, picks = campaign(x, y, strategy, rounds=2, batch=25)
            found.append(fit.params["b"] - np.polyfit(x, y, 1)[0])
            forecasts.append(picks.rmse)
    ours, classical = (np.sqrt(np.mean(np.square(found))) for found in errors.values())
    assert ours < classical / 3
    assert ours < 3 * np.mean(forecasts[::2])
    assert np.mean(forecasts[1::2]) > 2 * np.mean(forecasts[::2])


def test_a_correct_model_earns_trust(rng):
    x, pool = rng.normal(size=(2, 1000))
    y, shares = x + rng.normal(size=1000), {}
    for name, labels, count in (("few", y, 15), ("many", y, 1000), ("bent", y + bent(x), 1000)):
        fit = fal.fit(line, LINE, x[:count], labels[:count])
        ours, best = (fal.select(fit, pool, 20, "b", strategy=s) for s in (None, fal.DOptimal()))
        added = [picks.stderr**-2 - fit.stderr["b"] ** -2 for picks in (ours, best)]
        shares[name] = added[0] / added[1]
    assert shares["many"] > 0.85 > max(shares["few"], shares["bent"])


def test_no_allowance_is_the_classical_rule_and_more_costs_more(line_fit, rng):
    pool = rng.normal(1, 1, 200)
    classical = fal.select(line_fit, pool, 12, "b", strategy=fal.DOptimal())
    picks = [
        fal.select(line_fit, pool, 12, "b", strategy=fal.Robust(allowance=size))
        for size in (0, 0.03, 3)
    ]
    assert_array_equal(picks[0].indices, classical.indices)
    assert picks[0].rmse == picks[0].stderr < picks[1].stderr < picks[2].stderr < picks[2].rmse
    # The efficiency is the classical one, so it shows what the insurance costs.
    assert_allclose(
        picks[2].efficiency, classical.efficiency * (classical.stderr / picks[2].stderr) ** 2
    )
    for phrase in ("allowing for its error", "cost of this insurance", "does not prove"):
        assert phrase in repr(picks[2])
    assert pickle.loads(pickle.dumps(classical)).rmse == classical.rmse > classical.stderr


@pytest.mark.parametrize("labels", [0, 25])
def test_units_and_unread_columns_change_no_pick(labels, rng):
    t, error = rng.uniform(0.1, 4, (2, 150))
    y = 5 * np.exp(-0.7 * t) + 0.1 * error * rng.normal(size=150)

    def picks(hours, grams, **more):
        table = pd.DataFrame({"t": t * hours, "error": 0.1 * error * grams, **more})
        start, f = {"dose": 5.0 * grams, "rate": 0.7 / hours}, lambda p, row: decay(p, row["t"])
        source = fal.assume(f, start, fal.Gaussian(0.1 * grams))
        if labels:
            source = fal.fit(f, start, table[:labels], grams * y[:labels], "error")
        return fal.select(source, table[labels:], 10, "rate", "error").indices

    assert_array_equal(picks(1, 1), picks(3600, 1e-6, name=list(map(str, t)), y=y))


def test_a_column_of_ones_changes_no_pick(rng):
    x = rng.normal(size=80)
    rows = np.column_stack([np.ones(80), x])
    plain = fal.select(fal.assume(line, LINE), x, 9, "b")
    assert_array_equal(
        fal.select(fal.assume(linear, np.zeros(2)), rows, 9, 1).indices, plain.indices
    )


def test_until_aims_at_the_rmse(line_fit, rng):
    pool = rng.normal(1, 1, 200)
    goal = 0.6 * line_fit.stderr["b"]
    ours = fal.select(line_fit, pool, None, "b", until=goal)
    classical = fal.select(line_fit, pool, None, "b", strategy=fal.DOptimal(), until=goal)
    assert classical.stderr <= goal < classical.rmse
    assert ours.rmse <= goal < fal.select(line_fit, pool, len(ours) - 2, "b").rmse


@pytest.mark.parametrize("scale", ["linear", "logarithmic"])
def test_a_plate_from_a_guess_beats_a_dilution_series(scale):
    def curve(p, dose):
        middle = p["ec50"] if scale == "linear" else jnp.exp(p["ec50"] - 1)
        return p["low"] + (p["high"] - p["low"]) / (1 + (middle / dose) ** p["slope"])

    def stderr(doses, factor):
        truth = guess | {"ec50": factor if scale == "linear" else 1 + np.log(factor)}
        return fal.assume(curve, truth).condition(doses).stderr["ec50"]

    guess, series = {"low": 0.0, "high": 9.0, "ec50": 1.0, "slope": 1.0}, 3.0 ** np.arange(-5.5, 6)
    pool = np.geomspace(series[0], series[-1], 56)
    plate = pool[fal.select(fal.assume(curve, guess), pool, 96, "ec50", replicates=True).indices]
    for factor, most in ((1.0, 0.85), (2.0, 1), (0.5, 1)):
        assert stderr(plate, factor) <= most * stderr(series.repeat(8), factor)


def test_a_target_and_the_predictions_are_followed_to_each_draw():
    """At other parameters than the guess, a product's gradient is another."""
    guess = fal.assume(lambda p, x: p["a"] * jnp.sin(p["b"] * x), {"a": 1.0, "b": 0.3})
    pool = np.linspace(0, 2, 40)
    for target in (lambda p: p["a"] * p["b"], None):
        picks = fal.select(guess, pool, 10, target)
        assert picks.stderr <= picks.rmse < 1.5 * picks.stderr
    named, scaled = (
        fal.select(guess, pool, 6, t, strategy=GREEDY) for t in ("a", lambda p: 3 * p["a"])
    )
    assert_array_equal(named.indices, scaled.indices)


def three_classes(p, x):
    return jnp.append(0, p["a"] + p["b"] * x)


def spectrum(p, x):
    return p["a"] + p["b"] * x * jnp.linspace(1, 2, 9)


@pytest.mark.parametrize(
    ("f", "start", "likelihood", "labels"),
    [
        (line, LINE, fal.StudentT(4), lambda x, noise: x + noise),
        (line, LINE, fal.Poisson(), lambda x, noise: np.rint(np.exp(1 + x / 2 + noise / 2))),
        (
            spectrum,
            LINE,
            fal.Gaussian(),
            lambda x, noise: np.sin(np.outer(noise, np.arange(1, 10))),
        ),
        (
            three_classes,
            {"a": np.zeros(2), "b": np.zeros(2)},
            fal.Categorical(),
            lambda x, noise: np.digitize(x + 2 * noise, [-1, 1]),
        ),
    ],
    ids=["student", "counts", "outputs", "classes"],
)
def test_other_likelihoods_hedge_in_select_and_in_the_core(f, start, likelihood, labels, rng):
    x, noise, pool = rng.normal(size=(3, 60))
    fit = fal.fit(f, start, x, labels(x, noise), likelihood=likelihood, prior=dist.Normal(0, 9))
    picks = fal.select(fit, pool, 8, "b", strategy=GREEDY)
    with jax.enable_x64(True):
        pure = jax.jit(lambda pool: fal.core.greedy(fit, pool, 8, GREEDY, "b"))(pool)
    assert_array_equal(pure.indices, picks.indices)
    assert_allclose(pure.gains, picks.gains, rtol=1e-6)
    assert np.all((picks.stderr <= picks.rmse) & (picks.rmse < 3 * picks.stderr))


def test_the_core_evaluates_what_select_lowers(line_fit, rng):
    pool, rule = rng.normal(1, 1, 50), fal.Robust(fal.AOptimal(refine=False))
    picks = fal.select(line_fit, pool, 6, strategy=rule)
    with jax.enable_x64(True):
        value = jax.jit(lambda w: fal.core.criterion(line_fit, pool, rule, weights=w))
        before, after = value(np.zeros(50)), value(np.bincount(picks.indices, np.ones(6), 50))
    assert_allclose(picks.gains.sum(), float(before) - float(after), rtol=1e-6)


def test_a_large_pool_is_sampled_with_little_loss_and_meets_its_constraints(tmp_path, monkeypatch):
    pool, fit = sites(12_000), site_fit()
    pool.loc[[5, 11_000], "site"] = "south"
    fit = fal.fit(by_site, fit.params | {"level": np.zeros(4)}, pool[:40], pool.x[:40] ** 3, "err")
    pool.to_parquet(tmp_path / "pool.parquet")
    options = {"target": "slope", "error": "err", "constraints": fal.PerGroup("site", 2)}
    picks = fal.select(fit, pool, 12, **options)
    assert {5, 11_000} <= set(picks.indices)
    assert_array_equal(
        fal.select(fit, tmp_path / "pool.parquet", 12, **options).indices, picks.indices
    )
    monkeypatch.setattr(robust, "capacity", lambda request: len(pool))
    assert_allclose(picks.rmse, fal.select(fit, pool, 12, **options).rmse, rtol=0.1)


def test_pending_rows_count_as_they_do_in_a_conditioned_source(line_fit, rng):
    pool = rng.normal(1, 1, 80)
    whole = fal.select(line_fit, pool, 10, "b", strategy=GREEDY).indices
    rest = fal.select(line_fit, pool, 6, "b", strategy=GREEDY, pending=whole[:4])
    assert_array_equal(rest.indices, whole[4:])
    conditioned = line_fit.condition(pool[whole[:4]])
    same = fal.select(conditioned, pool, 6, "b", strategy=GREEDY, exclude=whole[:4])
    assert_array_equal(same.indices, whole[4:])


def test_a_further_round_compiles_nothing(compilations, rng):
    t = rng.uniform(0.1, 4, 1030)
    y, rows = 5 * np.exp(-0.7 * t) + rng.normal(size=1030), np.arange(5)
    for number in range(3):
        fit, before = (
            fal.fit(decay, {"dose": 5.0, "rate": 1.0}, t[rows], y[rows]),
            len(compilations),
        )
        left = np.setdiff1d(np.arange(1030), rows)
        rows = np.append(rows, left[fal.select(fit, t[left], 15, "rate").indices])
        assert not number or len(compilations) == before


def test_a_study_of_a_wrong_model_shows_the_difference():
    study = fal.simulate(
        lambda p, x: p * bent(x),
        1.0,
        lambda key, size: jax.random.normal(key, (size,)),
        {"default": fal.Robust(), "classical": fal.DOptimal(), "random": fal.Random()},
        "b",
        learner=fal.Learner(f=line, params=LINE),
        initial=20,
        rounds=4,
        batch=15,
        pool_size=300,
        realizations=24,
    )
    assert study.gain("default")[-1] > 1 > 0.5 > study.gain("classical")[-1]


def test_what_it_cannot_take_is_named(line_fit):
    for make, message in [
        (lambda: fal.Robust(fal.Random()), "Robust needs DOptimal"),
        (lambda: fal.Robust(allowance=-1), "allowance must be a number from 0 up"),
        (lambda: replace(GREEDY, allowance="much"), "allowance must be a number"),
        (lambda: fal.select(fal.Factors(), np.eye(3), 1, strategy=GREEDY), "got Factors"),
    ]:
        with pytest.raises(fal.InputError, match=message):
            make()
