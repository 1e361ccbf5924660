"""Simulations and replays against closed forms and against the checked level, round by round."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats
from scipy.special import expit

import fisheral as fal
from fisheral.studies import campaign
from tests.support.models import LINE, Loudest, decay, line, linear

TRUTH = {"a": 0.0, "b": 1.0}
PAIR = {"ours": fal.DOptimal(), "random": fal.Random()}


def normal(key, m):
    return jax.random.normal(key, (m,))


@pytest.mark.parametrize(
    ("m", "k", "gain"),
    [
        (10, 1, 3.7996),
        (100, 1, 7.7058),
        (200, 1, 8.9546),
        (10**4, 1, 16.2367),
        (10**5, 1, 20.6208),
        (10**4, 10, 12.6048),
        (10**4, 100, 8.4404),
        (10**4, 1000, 4.3921),
        (7, 7, 1),
    ],
)
def test_exact_gains(m, k, gain):
    assert_allclose(fal.theory.exact_gain(m, k), gain, atol=6e-5)


def test_two_targets_have_harmonic_gains():
    """χ² with two degrees of freedom is exponential, whose order statistics have harmonic means."""
    for m, k in [(50, 1), (50, 7), (10**6, 3)]:
        expected = np.mean([(1 / np.arange(j, m + 1)).sum() for j in range(1, k + 1)])
        assert_allclose(fal.theory.exact_gain(m, k, targets=2), expected, rtol=1e-7)


def test_the_densities_integrate_to_one_and_to_the_exact_gain():
    x = np.linspace(-14, 14, 4001)
    density = fal.theory.pick_density(x[:, None], 20, scale=2)
    assert_allclose(
        integrate.trapezoid([density, density * x**2 / 4], x),
        [1, fal.theory.exact_gain(20)],
        rtol=1e-6,
    )
    y = np.linspace(0, 40, 1201)
    pairs = np.stack(np.meshgrid(y, y, indexing="ij"), axis=-1)
    mass = fal.theory.score_density(pairs, 9, targets=3) * (1 - np.eye(len(y)) / 2) * y[1] ** 2
    assert_allclose(
        [mass.sum(), (mass * pairs.mean(axis=-1)).sum() / 3],
        [1, fal.theory.exact_gain(9, 2, 3)],
        rtol=1e-4,
    )


@pytest.fixture(scope="module")
def one_slope():
    rules = {
        **PAIR,
        "paper": fal.AdjustedFisher(centre=False),
        "twin": fal.DOptimal(),
        "own": Loudest(),
    }
    return fal.simulate(line, TRUTH, normal, rules, "b", rounds=60, realizations=3000)


def test_simulated_gains_agree_with_theory(one_slope):
    exact = fal.theory.exact_gain(200)
    value, low, high = one_slope.asymptotic_gain("paper")
    assert abs(value - exact) < 0.75 * (high - low) < 0.03 * exact  # three standard errors
    assert_allclose(one_slope.mse["random"][[10, 60]], [1 / 17, 1 / 67], rtol=0.1)  # 1 / (n - 3)
    value, low, high = (end[-1] for end in one_slope.gain_interval("ours"))
    assert abs(value - (10 + 60 * exact) / 70) < 0.75 * (high - low)
    assert_allclose(one_slope.forecast_gain("ours")[-1], (9 + 60 * exact) / 67, rtol=0.03)
    assert abs(one_slope.bias["ours"][-1]) < 4 * np.sqrt(one_slope.mse["ours"][-1] / 3000)


def test_intervals_cover_in_every_round(one_slope):
    for coverage in one_slope.coverage.values():
        assert ((coverage > 0.93) & (coverage < 0.97)).all()


def test_strategies_share_rows_pools_and_noise(one_slope):
    assert_array_equal(one_slope.errors["ours"][:, 0], one_slope.errors["random"][:, 0])
    assert_array_equal(one_slope.errors["ours"], one_slope.errors["twin"])
    assert_array_equal(one_slope.chosen["own"], one_slope.chosen["paper"])
    assert_array_equal(one_slope.errors["own"], one_slope.errors["paper"])


def test_frames_and_summary(one_slope):
    frame, chosen = one_slope.to_frame(), one_slope.chosen_frame()
    assert_array_equal(frame.query("strategy == 'ours'")["gain"], one_slope.gain("ours"))
    assert_array_equal(
        chosen.query("strategy == 'ours' and realization == 2")["chosen"],
        one_slope.chosen["ours"][2],
    )
    assert f"{one_slope.gain('ours')[-1]:.2f}" in repr(one_slope)
    with pytest.raises(fal.InputError, match="no strategy 'mine'"):
        one_slope.gain("mine")


def test_gain_intervals_cover_the_true_ratio(rng):
    from fisheral.studies.study import _ratio

    shared = rng.normal(size=(500, 2000))
    _, low, high = _ratio(
        (2 * shared) ** 2, (0.6 * shared + 0.8 * rng.normal(size=shared.shape)) ** 2
    )
    assert 0.93 < np.mean((low < 4) & (high > 4)) < 0.97


def test_chunks_change_nothing_and_a_repeat_compiles_nothing(monkeypatch, compilations):
    def run(seed):
        return fal.simulate(
            line,
            TRUTH,
            lambda k, m: normal(k, m),
            {"ours": fal.DOptimal()},
            "b",
            pool_size=20,
            rounds=3,
            batch=2,
            realizations=7,
            seed=seed,
        )

    whole = run(0)
    compilations.clear()
    assert not np.array_equal(run(1).chosen["ours"], whole.chosen["ours"])
    assert not compilations
    monkeypatch.setattr(campaign, "_CPU_NUMBERS", 150)
    assert_allclose(run(0).errors["ours"], whole.errors["ours"], atol=1e-12)


@pytest.mark.parametrize(
    ("likelihood", "f", "error"),
    [
        (fal.StudentT(5, scatter=0.3), line, None),
        (
            fal.Gaussian(0.1, proportional=0.05),
            line,
            lambda key, x: 0.2 * jax.random.uniform(key, x.shape),
        ),
        (fal.Poisson(), line, None),
        (fal.Categorical(), lambda p, x: jnp.array([0, p["a"], p["b"] * x]), None),
    ],
    ids=["student", "errors", "poisson", "categorical"],
)
def test_any_likelihood_is_calibrated(likelihood, f, error):
    study = fal.simulate(
        f,
        {"a": 1.0, "b": 0.5},
        normal,
        {"ours": fal.AOptimal()},
        None,
        likelihood,
        error,
        pool_size=30,
        initial=150,
        rounds=2,
        batch=1,
        realizations=400,
    )
    assert not study.failures["ours"].any()
    assert 0.92 < study.coverage["ours"][-1] < 0.98
    assert_allclose(
        study.mse["ours"][-1], (study.stderr["ours"][:, -1] ** 2).sum(axis=1).mean(), rtol=0.25
    )


def test_failed_fits_are_counted_and_the_learner_never_sees_the_truth():
    options = {
        "target": "b",
        "likelihood": fal.Bernoulli(),
        "initial": 4,
        "rounds": 5,
        "pool_size": 10,
        "realizations": 300,
    }
    study = fal.simulate(line, {"a": 0.0, "b": 3.0}, normal, {"ours": fal.DOptimal()}, **options)
    failed = study.failed["ours"][:, 0]
    assert study.failures["ours"][0] == failed.sum() > study.failures["ours"][-1] > 0
    assert (study.errors["ours"][failed, 0] == -3).all()  # still at its start of zero
    assert study.coverage["ours"][0] <= 1 - failed.mean()
    assert f"{study.failed['ours'].sum()} of 1800" in repr(study)


def by_hand(f, start, x, y, error, chosen, first, batch, strategy, target, **options):
    """Yield each round's fit and picks from the checked level."""
    for done in range(0, len(chosen), batch):
        rows = np.concatenate([first, chosen[:done]])
        fit = fal.fit(f, start, x[rows], y[rows], None if error is None else error[rows], **options)
        yield fit, fal.select(fit, x, batch, target, error, strategy, exclude=rows).indices


@pytest.mark.parametrize("case", ["running", "running, known errors", "nonlinear", "logistic"])
def test_a_replay_is_the_loop_that_a_user_would_write(case, rng):
    x, error = rng.uniform(0, 3, 120), rng.uniform(0.1, 0.5, 120)
    noisy = 5 * np.exp(-x) + 0.5 * rng.normal(size=120)
    f, start, y, error, options, rule = {
        "running": (line, LINE, noisy, None, {"likelihood": fal.Gaussian()}, fal.Bait()),
        "running, known errors": (
            line,
            LINE,
            noisy,
            error,
            {"likelihood": fal.Gaussian(0.2)},
            fal.Lcmd(),
        ),
        "nonlinear": (
            decay,
            {"dose": 4.0, "rate": 2.0},
            noisy,
            error,
            {"likelihood": fal.Gaussian()},
            fal.DOptimal(refine=False),
        ),
        "logistic": (
            line,
            LINE,
            rng.random(120) < expit(x - 1),
            None,
            {"likelihood": fal.Bernoulli(), "prior": dist.Normal(0, 3)},
            fal.AdjustedFisher(),
        ),
    }[case]
    target = list(start)[1]
    study = fal.replay(
        f,
        start,
        x,
        y,
        {"it": rule},
        target,
        error,
        fal.Learner(**options),
        initial=12,
        rounds=3,
        batch=4,
        realizations=3,
        seed=5,
    )
    whole = fal.fit(f, start, x, y, error, **options)
    assert_allclose(study.reference, whole.params[target])
    first, chosen = (
        np.random.default_rng([5, 2]).choice(120, 24, replace=False)[:12],
        study.chosen["it"][2],
    )
    for number, (fit, picks) in enumerate(
        by_hand(f, start, x, y, error, chosen, first, 4, rule, target, **options)
    ):
        assert_array_equal(chosen[4 * number : 4 * number + 4], picks)
        assert_allclose(
            study.errors["it"][2, number], fit.params[target] - whole.params[target], rtol=1e-6
        )
        assert_allclose(
            study.stderr["it"][2, number] ** 2,
            fit.stderr[target] ** 2 - whole.stderr[target] ** 2,
            rtol=1e-5,
        )


def test_a_replay_on_a_frame_with_levels_that_the_start_has_not_met(rng):
    table = pd.DataFrame(
        {"site": rng.choice(list("abcdefgh"), 300), "x": rng.normal(size=300), "note": None}
    )
    y = table["x"] + table["site"].map(ord) + rng.normal(size=300)
    study = fal.replay(
        lambda p, r: p["offset"][r["site"]] + p["b"] * r["x"],
        {"offset": np.zeros(8), "b": 0},
        table,
        y,
        PAIR,
        lambda p: 2 * p["b"],
        initial=10,
        rounds=2,
        batch=10,
        realizations=60,
    )
    assert not study.failed["ours"].any()
    assert all(len(set(picks)) == 20 for picks in study.chosen["ours"])
    assert study.forecast_gain("ours")[-1] > 2
    assert study.asymptotic_gain("ours").low > 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strategies": [fal.Random()]}, "must be a dict"),
        ({"strategies": {"r": fal.Random}}, "a dict of instances"),
        ({"draw": lambda key, m: jax.random.normal(key, (3,))}, "must return m rows"),
        ({"draw": lambda key, m: np.random.default_rng(key).normal(size=m)}, "draw.* failed"),
        ({"error": lambda key, x: jnp.ones(2)}, "one error per row"),
        ({"error": -1.0}, "error must be"),
        ({"error": 1.0, "likelihood": fal.Bernoulli()}, "takes no error"),
        ({"likelihood": fal.Gaussian()}, "scatter"),
        ({"likelihood": fal.Gaussian}, "must be an instance"),
        ({"batch": 201}, "201 from a pool of 200"),
        ({"initial": 2}, "2 initial rows"),
        ({"realizations": 0}, "realizations must be"),
        ({"target": "c"}, "not a parameter"),
        ({"learner": fal.Learner(params={"a": 0})}, "same names and shapes"),
        ({"learner": LINE}, "must be a Learner"),
    ],
)
def test_simulate_names_the_cause(changes, message):
    with pytest.raises(fal.InputError, match=message):
        fal.simulate(**{"f": line, "truth": TRUTH, "draw": normal, "strategies": PAIR, **changes})


def test_a_replay_needs_rows_to_spare(rng):
    with pytest.raises(fal.InputError, match=r"80 labels.* 50"):
        fal.replay(line, LINE, *rng.normal(size=(2, 50)), PAIR)


def test_lack_of_fit_is_calibrated_and_finds_each_fault(rng):
    x = np.column_stack([np.ones(200), rng.normal(size=200)])

    def verdict(noise, scatter=None):
        return fal.fit(
            linear, np.zeros(2), x, x[:, 1] + noise, likelihood=fal.Gaussian(scatter)
        ).lack_of_fit

    sound = [verdict(rng.normal(size=200), 1.0) for _ in range(100)]
    for name in ("p_spread", "p_trend"):
        assert stats.kstest([getattr(one, name) for one in sound], "uniform").pvalue > 0.01
    assert sum(bool(one.findings) for one in sound) <= 4
    noise = rng.normal(size=200)
    assert "χ² is" in verdict(1.3 * noise, 1.0).findings[0]
    assert "trend" in verdict(noise + 0.4 * x[:, 1] ** 2).findings[0]
    assert "outliers" in verdict(noise + 9 * (np.arange(200) == 7)).findings[-1]
    assert verdict(0.0) is None
    error = rng.lognormal(0, 0.3, 200)
    for tilt in (0, 2):
        fit = fal.fit(linear, np.zeros(2), x, error * noise + tilt * np.log(error), error)
        assert ("follow the quoted errors" in repr(fit)) == bool(tilt)
    counts = fal.fit(
        linear, np.zeros(2), x, rng.negative_binomial(2, 0.2, 200), likelihood=fal.Poisson(1)
    )
    assert "lack of fit" in repr(counts)


def test_a_learner_selects_from_its_own_source_and_a_checkpoint_knows_it(tmp_path):
    class KnownIntercept(fal.Learner):
        """It selects as if the intercept were known."""

        def source(self, fit):
            return replace(fit, root=jnp.diag(jnp.array([1e6, 1.0]))[None], root_at_estimate=None)

    def study(learner, **options):
        def draw(key, m):
            return 3 + normal(key, m)

        sizes = {"pool_size": 8, "rounds": 3, "realizations": 4}
        strategies = {"ours": fal.DOptimal()}
        return fal.simulate(line, TRUTH, draw, strategies, "b", learner=learner, **sizes, **options)

    plain, own = study(None, checkpoint=tmp_path), study(KnownIntercept())
    assert_array_equal(own.stderr["ours"][:, 0], plain.stderr["ours"][:, 0])
    # With the intercept known, the largest x is best. Otherwise the smallest is as good.
    assert (own.chosen["ours"] >= plain.chosen["ours"]).all()
    assert (own.chosen["ours"] > plain.chosen["ours"]).any()
    with pytest.raises(fal.InputError, match="other data, settings"):
        study(KnownIntercept(), checkpoint=tmp_path)


def test_only_a_users_own_stacked_decompositions_keep_groups_apart(monkeypatch):
    def solving(params, x):
        return line(params, jnp.linalg.solve(jnp.eye(2) * (1 + x**2), jnp.ones(2))[0])

    limits, run = [], campaign.thread_map
    monkeypatch.setattr(campaign, "thread_map", lambda *a: limits.append(a[-1]) or run(*a))
    sizes = {"pool_size": 8, "rounds": 1, "realizations": 4}
    fal.simulate(linear, np.ones(5), lambda key, m: jax.random.normal(key, (m, 5)), PAIR, **sizes)
    fal.simulate(solving, TRUTH, normal, {"random": fal.Random()}, **sizes)
    assert limits == [4, 1]
