"""Studies whose learner fits another model than the one that makes the labels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from scipy.special import expit

import fisheral as fal
from fisheral.studies import campaign, population
from tests.support.models import LINE, line

PAIR = {"ours": fal.DOptimal(), "random": fal.Random()}
STRAIGHT = fal.Learner(f=line, params=LINE)
TINY = {"strategies": {"random": fal.Random()}, "rounds": 0, "realizations": 2}


def cubic(coefficients, x):
    return jnp.polyval(coefficients, x)


def uniform(key, m):
    return jax.random.uniform(key, (m,), minval=-1, maxval=1)


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr(population, "_ROWS", 2**15)


@pytest.fixture
def no_campaigns(monkeypatch):
    """Spare a test of the reference the time that it takes to compile the campaigns."""
    ones = np.ones((2, 1, 1))
    track = campaign.Track(ones, ones, np.zeros((2, 1), bool), np.zeros((2, 0), int))
    monkeypatch.setattr(campaign.Campaign, "run", lambda *_: {"random": track})


def test_the_classical_design_is_biased_under_a_cubic_and_random_rows_are_not():
    """For x³ on uniform x, the population's slope is E x⁴ / E x² = 3/5, and the ends give 1."""
    truth, noise = np.array([1.0, 0, 0, 0]), fal.Gaussian(0.3)
    sizes = {"initial": 4, "rounds": 30, "batch": 2, "realizations": 200}
    study = fal.simulate(cubic, truth, uniform, PAIR, "b", noise, learner=STRAIGHT, **sizes)
    assert_allclose(study.reference, 0.6, atol=0.005)
    assert abs(study.bias["random"][-1]) < 0.025
    # The 4 initial rows add E x⁴ and E x², and each pick is the largest |x| of about 100.
    slope = (4 / 5 + 60 * 100 / 104) / (4 / 3 + 60 * 100 / 102)
    assert_allclose(study.bias["ours"][-1], slope - 0.6, atol=0.015)
    assert study.gain("ours")[-1] < 0.1 < 2 < study.forecast_gain("ours")[-1]
    assert study.coverage["ours"][-1] < 0.02 < 0.85 < study.coverage["random"][-1]
    assert_allclose(study.asymptotic_gain("ours").value, 3 * 100 / 102, rtol=0.04)


def test_the_reference_weighs_rows_by_the_scatter_that_noisy_labels_give(no_campaigns):
    """A constant is fitted to two equal groups, with the means 0 and 1 and errors 0.1 and 2."""

    def loss(point):
        variance = point[1] ** 2 + np.array([0.01, 4])
        squares = (np.array([0, 1]) - point[0]) ** 2 + 1 + np.array([0.01, 4])
        return (squares / variance + np.log(variance)).sum()

    study = fal.simulate(
        lambda means, group: means[group],  # an index for the truth, and unused by the learner
        np.array([0.0, 1.0]),
        lambda key, m: jnp.arange(m) % 2,
        error=lambda key, group: 0.1 + 1.9 * group,
        learner=fal.Learner(f=lambda level, _: level, params=0.0),
        **TINY,
    )
    assert_allclose(study.reference, optimize.minimize(loss, [0.5, 1]).x[0], atol=0.005)


def test_a_logistic_learner_that_omits_a_covariate_has_the_marginal_odds(no_campaigns):
    def draw(key, m):
        return dict(zip(("arm", "frail"), jax.random.randint(key, (2, m), 0, 2), strict=True))

    study = fal.simulate(
        lambda p, row: p["treated"] * row["arm"] + p["frailty"] * row["frail"],
        {"treated": 2.0, "frailty": -4.0},
        draw,
        target=lambda logits: jax.nn.sigmoid(logits),
        likelihood=fal.Bernoulli(),
        learner=fal.Learner(f=lambda logits, row: logits[row["arm"]], params=np.zeros(2)),
        initial=100,
        **TINY,
    )
    assert_allclose(study.reference, expit([[0, -4], [2, -2]]).mean(axis=1), atol=0.012)


def test_mirrored_noise_leaves_a_right_model_at_the_truth(no_campaigns):
    study = fal.simulate(cubic, np.array([2.0, 1.0]), uniform, learner=STRAIGHT, **TINY)
    assert_allclose(study.reference, [1, 2], rtol=1e-9)


def test_a_replay_fits_the_learners_model(rng, no_campaigns):
    x, y = rng.normal(size=(2, 100))
    study = fal.replay(cubic, np.zeros(4), x, y, target="b", learner=STRAIGHT, **TINY)
    assert_allclose(study.reference, np.polyfit(x, y, 1)[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learner": fal.Learner(f=line)}, "needs starting values"),
        ({"learner": fal.Learner(f=line, params={"a": 0})}, "learner's model: f looks up 'b'"),
        ({"learner": fal.Learner(f=lambda p, x: p * x, params=np.ones(2))}, r"shape \(\), but"),
        ({"target": "c"}, "not a parameter"),
        (
            {"learner": fal.Learner(LINE, likelihood=fal.Bernoulli(), f=line)},
            "that fit failed.* 0 or 1",
        ),
    ],
)
def test_a_learner_that_cannot_work_is_refused_with_the_cause(changes, message):
    with pytest.raises(fal.InputError, match=message):
        fal.simulate(cubic, np.ones(4), uniform, **{"learner": STRAIGHT, **TINY, **changes})
