import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import fisheral as fal
from experiments.halves.networks import Perceptron
from tests.support.networks import BRIEF, SMALL, rms, wave

X, Y = wave(256)
POOL = wave(120, seed=1)[0]


@pytest.fixture(scope="module")
def params():
    return fal.half_sample(SMALL, X, Y, standardize=False, **BRIEF).params


def jacobian(module, params, x, keep=lambda path: True):
    """The whole Jacobian, with each leaf in units of its prior's width."""

    def width(path, leaf):
        floor = 0.125 if leaf.ndim == 1 else 0.5 / len(leaf) ** 0.5
        return np.full(leaf.shape, max(rms(leaf), floor) * keep(jax.tree_util.keystr(path)))

    flat, restore = ravel_pytree(params)
    slopes = jax.jit(jax.jacfwd(lambda flat: module.apply({"params": restore(flat)}, x)))(flat)
    return np.asarray(slopes * ravel_pytree(jax.tree.map_with_path(width, params))[0], float)


@pytest.mark.parametrize("last_layer", [False, True])
def test_at_full_rank_it_is_the_gaussian_process_of_the_gradients(params, last_layer):
    source = fal.linearize(SMALL, params, X, Y, last_layer=last_layer)
    both = np.concatenate([X, POOL])
    slopes = jacobian(SMALL, params, both, lambda path: not last_layer or "Dense_1" in path)[:, 0]
    kernel = slopes @ slopes.T
    gain = np.linalg.solve(kernel[:256, :256] + source.scatter**2 * np.eye(256), kernel[:256, 256:])
    covariance = kernel[256:, 256:] - kernel[256:, :256] @ gain
    assert source.stderr(POOL) == pytest.approx(np.diag(covariance) ** 0.5, 2e-3)
    gains = (covariance**2).sum(axis=0) / (source.scatter**2 + np.diag(covariance))
    assert fal.select(source, POOL, 1).indices == [gains.argmax()]
    assert source.scatter == pytest.approx(0.12, 0.25)
    assert source.predict(POOL) == pytest.approx(
        np.ravel(SMALL.apply({"params": params}, POOL)), abs=1e-5
    )


def test_the_sketch_keeps_inner_products_on_average(params):
    slopes = jacobian(SMALL, params, POOL)[:, 0]
    sources = [fal.linearize(SMALL, params, X, Y, 16, seed=seed) for seed in range(16)]
    sketches = np.array([source.factors(POOL)[:, 0, 0] for source in sources])
    assert sketches.shape == (16, 120, 16)
    gaps = sketches @ sketches.mT - slopes @ slopes.T
    assert rms(gaps.mean(axis=0)) < 0.5 * rms(gaps) < 0.3 * rms(slopes @ slopes.T)


def test_a_classifier_has_its_fisher_information():
    module, labels, classes = Perceptron((16,), 3), np.digitize(Y, [0, 0.8]), fal.Categorical()
    options = {"likelihood": classes, "standardize": False}
    params = fal.half_sample(module, X, labels, **options, **BRIEF).params
    source = fal.linearize(module, params, X, labels, likelihood=classes)
    p, slopes = source.predict(POOL), jacobian(module, params, POOL)
    information = np.einsum(
        "nkp,nkl,nlp->n", slopes, p[:, None] * (np.eye(3) - p[..., None]), slopes
    )
    assert fal.fisher_scores(source, POOL) == pytest.approx(information, rel=1e-2, abs=1e-4)


def test_an_untrained_network_is_refused_or_trained():
    with pytest.raises(fal.InputError, match="Train it first"):
        fal.linearize(SMALL, SMALL.init(jax.random.key(0), X), X, Y + 50)
    assert rms(fal.linearize(SMALL, None, X, Y + 50).predict(X) - Y - 50) < 0.15


def test_influence_is_the_rise_in_variance_without_a_row(rng):
    x, error = rng.normal(size=(12, 3)), rng.uniform(0.5, 2, 12)
    x[1:, 2] = 0
    points, exact = rng.normal(size=(7, 3)), fal.Gaussian(scatter=0)
    fit = fal.fit(lambda w, x: w @ x, np.zeros(3), x, rng.normal(size=12), error, exact)

    def variance(rows, where):
        weighted = x[rows] / error[rows, None]
        return np.trace(where @ np.linalg.inv(weighted.T @ weighted) @ where.T) / len(where)

    for where, found in ((x, fit.influence()), (points, fit.influence(points))):
        rises = [
            variance(np.arange(12) != i, where) - variance(slice(None), where) for i in range(1, 12)
        ]
        assert found == pytest.approx([np.inf, *rises])


def test_an_ensemble_has_influences_by_eq_5(ensemble):
    contrasts = ensemble.contrasts(X).astype(float)
    covariance = contrasts @ contrasts.T / 7
    expected = (covariance**2).mean(axis=0) / (ensemble.scatter**2 - np.diag(covariance))
    assert ensemble.influence() == pytest.approx(np.where(expected > 0, expected, np.inf), 1e-3)
