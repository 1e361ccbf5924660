import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import tinygp
from scipy import integrate, special, stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel

import fisheral as fal
from fisheral.information import assembly
from fisheral.problems import process_gain
from tests.support.networks import wave

X, Y = wave(20)
POOL = wave(60, seed=1)[0]
KERNEL, SAME = 2.0 * tinygp.kernels.ExpSquared(0.8), 2.0 * RBF(0.8)


def family(params):
    return params["size"] ** 2 * tinygp.kernels.ExpSquared(params["scale"])


def posterior(kernel, noise, x, known=X, y=Y):
    gain = np.linalg.solve(
        kernel(known) + np.diag(np.broadcast_to(noise, len(known))), kernel(known, x)
    )
    return y @ gain, kernel(x) - kernel(x, known) @ gain


@pytest.fixture(scope="module")
def process():
    return fal.gaussian_process(KERNEL, X, Y, scatter=0.1)


@pytest.fixture(scope="module")
def sampled():
    prior = {"size": dist.LogNormal(0.0, 0.3), "scale": dist.LogNormal(0.0, 0.5)}
    return fal.gaussian_process(family, X[:8], Y[:8], 0.1, prior=prior, sampler=fal.Nuts(256, 100))


def test_it_matches_tinygp_and_scikit_learn(rng):
    error = rng.uniform(0, 0.3, 20)
    ours = fal.gaussian_process(KERNEL, X, Y, 0.1, error=error, mean=lambda x: 1 + x[0])
    with jax.enable_x64(True):
        theirs = tinygp.GaussianProcess(KERNEL, X, diag=0.01 + error**2, mean=lambda x: 1 + x[0])
        mean, variance = map(np.asarray, theirs.predict(Y, POOL, return_var=True))
    assert ours.predict(POOL) == pytest.approx(mean, 1e-9)
    assert ours.stderr(POOL) ** 2 == pytest.approx(variance, abs=1e-7)
    theirs = GaussianProcessRegressor(SAME, alpha=0.01, optimizer=None).fit(X, Y)
    ours = fal.gaussian_process(SAME, X, Y, 0.1)  # a kernel in NumPy
    assert np.array([ours.predict(POOL), ours.stderr(POOL)]) == pytest.approx(
        np.array(theirs.predict(POOL, True))
    )


def test_fitted_hyperparameters_match_scikit_learn():
    x, y = wave(50)
    best = GaussianProcessRegressor(1.0 * RBF() + WhiteKernel(0.1), alpha=0).fit(x, y).kernel_
    size, scale, scatter = np.exp(best.theta) ** [0.5, 1, 0.5]
    ours = fal.gaussian_process(family, x, y, params={"size": 1.0, "scale": 30.0})
    assert np.abs([ours.params["size"], ours.params["scale"], ours.scatter]) == pytest.approx(
        [size, scale, scatter], 2e-3
    )
    assert fal.gaussian_process(best.k1, x, y).scatter == pytest.approx(scatter, 2e-3)


def test_sampled_hyperparameters_match_quadrature(sampled):
    sizes, scales = np.exp(np.meshgrid(np.linspace(-1.2, 1.2, 25), np.linspace(-2, 2, 41)))
    logs = [
        stats.multivariate_normal.logpdf(Y[:8], cov=a**2 * RBF(b)(X[:8]) + 0.01 * np.eye(8))
        for a, b in zip(sizes.flat, scales.flat, strict=True)
    ]
    weights = special.softmax(
        logs - (np.log(sizes) ** 2 / 0.18 + np.log(scales) ** 2 / 0.5).ravel()
    )
    assert sampled.params["size"] == pytest.approx(weights @ sizes.ravel(), 0.05)
    assert sampled.params["scale"] == pytest.approx(weights @ scales.ravel(), 0.06)


RULES = {
    "information": (fal.DOptimal(refine=False), lambda c, noise: np.log1p(np.diag(c) / noise)),
    "nats": (fal.Bald(), lambda c, noise: np.log1p(np.diag(c) / noise) / 2),
    "integrated": (
        fal.IOptimal(refine=False),
        lambda c, noise: (c**2).mean(axis=0) / (np.diag(c) + noise),
    ),
    "variance": (fal.MaxVariance(), lambda c, noise: np.diag(c).copy()),
}


@pytest.mark.parametrize("name", RULES)
def test_picks_are_those_of_the_whole_covariance(name, process, rng):
    strategy, rule = RULES[name]
    error = rng.uniform(0, 1, 60)
    covariance, noise, picks, scores = posterior(SAME, 0.01, POOL)[1], 0.01 + error**2, [], []
    for _ in range(12):
        found = rule(covariance, noise)
        found[picks] = -1
        picks, scores = [*picks, c := found.argmax()], [*scores, found.max()]
        covariance = covariance - np.outer(covariance[c], covariance[c]) / (
            covariance[c, c] + noise[c]
        )
    for source in (process, fal.gaussian_process(SAME, X, Y, 0.1)):
        ours = fal.select(source, POOL, 12, error=error, strategy=strategy)
        assert list(ours.indices) == picks
        assert [*ours.gains, ours.stderr] == pytest.approx(
            [*scores, np.diag(covariance).mean() ** 0.5]
        )
    assert (
        list(fal.select(process, POOL, 7, None, error, strategy, pending=picks[:5]).indices)
        == picks[5:]
    )
    with jax.enable_x64(True):
        pure = jax.jit(lambda source: fal.core.greedy(source, POOL, 12, strategy, error=error))(
            process
        )
    assert pure.indices.tolist() == picks


def test_separate_points_draw_the_picks_to_them(process):
    points = POOL[:, ::-1][:9] / 10 + 1.5
    picks = fal.select(process, POOL, 1, strategy=fal.IOptimal(points))
    covariance = posterior(SAME, 0.01, np.concatenate([POOL, points]))[1]
    assert (
        picks.indices
        == ((covariance[60:, :60] ** 2).sum(axis=0) / (np.diag(covariance)[:60] + 0.01)).argmax()
    )


@pytest.mark.parametrize(
    "strategy", [fal.Random(), fal.CoreSet(), fal.Lcmd(), fal.Bait()], ids=repr
)
def test_the_baselines_work_on_it(strategy, process):
    picks = fal.select(process, POOL, 6, strategy=strategy)
    assert len(set(picks.indices)) == 6
    known = np.concatenate([X, POOL[picks.indices]])
    variances = np.diag(posterior(SAME, 0.01, POOL, known, np.zeros(len(known)))[1])
    assert picks.stderr**2 == pytest.approx(variances.mean(), 1e-5)
    if not isinstance(strategy, fal.Random):
        draws = [fal.select(process, POOL, 6, strategy=fal.Random(), seed=s) for s in range(5)]
        assert picks.stderr < np.median([one.stderr for one in draws])


def test_one_point_gains_as_its_variance_ranks_only_under_constant_noise(process):
    variances = process.stderr(POOL) ** 2
    each = [fal.information_gain(process, row[None]) for row in POOL]
    assert each == pytest.approx(np.log1p(variances / 0.01) / 2)
    top = variances.argmax()
    assert fal.select(process, POOL, 1, strategy=fal.Bald()).indices == top
    error = 3.0 * (np.arange(60) == top)
    assert (
        fal.select(process, POOL, 1, None, error, fal.Bald()).indices == np.argsort(variances)[-2]
    )
    assert fal.select(process, POOL, 1, None, error, fal.MaxVariance()).indices == top


def normals(sampled, x):
    draws = (
        sampled.samples[name][np.linspace(0, 1023, 256).astype(int)] for name in ("size", "scale")
    )
    found = [posterior(a**2 * RBF(b), 0.01, x, X[:8], Y[:8]) for a, b in zip(*draws, strict=True)]
    return np.array([m for m, _ in found]), np.array([c for _, c in found]) + 0.01 * np.eye(len(x))


def test_the_identity_holds_for_a_point_with_each_term_by_its_own_route(sampled):
    means, variances = (part.ravel() for part in normals(sampled, POOL[:1]))

    def weights(y):
        return stats.norm.pdf(y, means, variances**0.5) / 256

    def surprise(y):  # how far a label moves the draws' weights, times its density
        return special.rel_entr(weights(y), weights(y).sum() / 256).sum()

    entropy = integrate.quad(lambda y: special.entr(weights(y).sum()), -12, 12, limit=200)[0]
    predictive, parameter = (
        entropy - stats.norm(0, 0.1).entropy(),
        integrate.quad(surprise, -12, 12)[0],
    )
    conditional = np.log(variances / 0.01).mean() / 2
    assert parameter == pytest.approx(predictive - conditional, 1e-5)
    gain = fal.information_gain(sampled, POOL[:1])
    assert (gain, gain.parameter, gain.conditional) == pytest.approx(
        (predictive, parameter, conditional), 1e-3
    )


def test_a_batch_by_monte_carlo_and_by_curvature(sampled, rng):
    means, covariances = normals(sampled, POOL[:4])
    parts = [stats.multivariate_normal(m, c) for m, c in zip(means, covariances, strict=True)]
    labels = np.concatenate([part.rvs(40, rng) for part in parts])
    logs = special.logsumexp([part.logpdf(labels) for part in parts], axis=0) - np.log(256)
    gain = fal.information_gain(sampled, POOL[:4])
    assert gain == pytest.approx(-logs.mean() - 4 * stats.norm(0, 0.1).entropy(), abs=0.06)
    assert gain.conditional == pytest.approx(np.linalg.slogdet(covariances / 0.01)[1].mean() / 2)
    with jax.enable_x64(True):
        curved = process_gain._by_curvature(sampled, sampled.read_inputs(POOL, None, "batch"))
    assert curved == pytest.approx(fal.information_gain(sampled, POOL).parameter, 0.25)


def test_sampled_hyperparameters_average_the_gains(sampled):
    picks = fal.select(sampled, POOL, 1, strategy=fal.Bald())
    assert picks.gains[0] == pytest.approx(
        fal.information_gain(sampled, POOL[picks.indices]).conditional, 0.1
    )


def test_a_singular_kernel_matrix_is_right_or_a_clear_error():
    twice = fal.gaussian_process(KERNEL, np.tile(X, (2, 1)), np.tile(Y, 2), scatter=0)
    mean, covariance = posterior(SAME, 0, POOL)
    assert twice.predict(POOL) == pytest.approx(mean, abs=1e-7)
    assert twice.stderr(POOL) ** 2 == pytest.approx(np.diag(covariance), abs=1e-9)
    assert sorted(fal.select(twice, np.concatenate([X, POOL[:2], POOL[:2]]), 4).indices[:2]) == [
        20,
        21,
    ]
    flat = tinygp.kernels.ExpSquared(1e5)
    assert fal.gaussian_process(flat, X, Y, 0.1).predict(POOL) == pytest.approx(
        Y.sum() / 20.01, 1e-4
    )
    for call, message in [
        (lambda: fal.gaussian_process(KERNEL, np.tile(X, (2, 1)), np.append(Y, -Y), 0), "singular"),
        (lambda: fal.gaussian_process(flat, X, Y, 0), "singular"),
        (lambda: fal.select(twice, POOL, 2, strategy=fal.DOptimal()), "infinite information"),
        (
            lambda: fal.gaussian_process(lambda a, b: jnp.sin(3 * a @ b.T), X, Y, 0.1),
            "semi-definite",
        ),
        (lambda: fal.gaussian_process(lambda a, b: a[:, 0], X, Y, 0.1), "Gram matrix"),
        (lambda: fal.gaussian_process(KERNEL, X, Y * np.inf, 0.1), "y is not finite at row 0"),
        (lambda: fal.select(twice, POOL * np.inf, 1), "pool is not finite at row 0"),
        (lambda: fal.select(twice, POOL, 1, target="a"), "no named parameters"),
    ]:
        with pytest.raises(fal.InputError, match=message):
            call()


def test_data_frames_no_labels_and_influence(process):
    def frame(x):
        return pd.DataFrame(x, columns=["v", "u"])

    def by_name(a, b):
        return KERNEL(*(jnp.stack([rows["v"], rows["u"]], axis=1) for rows in (a, b)))

    for kernel, x in ((KERNEL, frame(X)), (by_name, frame(X).assign(note=None))):
        assert fal.gaussian_process(kernel, x, Y, 0.1).predict(frame(POOL)) == pytest.approx(
            process.predict(POOL)
        )
    noisy = fal.gaussian_process(KERNEL, frame(X).assign(sd=0.1), Y, 0, error="sd")
    assert noisy.predict(frame(POOL)) == pytest.approx(process.predict(POOL))
    blank = fal.gaussian_process(KERNEL, POOL, scatter=0.1)
    assert blank.stderr(POOL) == pytest.approx(2**0.5)
    assert blank.condition(X).stderr(POOL) == pytest.approx(process.stderr(POOL))
    without = np.diag(posterior(SAME, 0.01, POOL, X[1:], Y[1:])[1])
    assert process.influence(POOL)[0] == pytest.approx((without - process.stderr(POOL) ** 2).mean())


@pytest.mark.parametrize("library", [jnp, np])
@pytest.mark.parametrize("strategy", [fal.IOptimal(refine=False), fal.MaxVariance()])
def test_a_pool_too_large_for_one_piece_gives_the_same_batch(monkeypatch, rng, library, strategy):
    def bell(a, b):
        return library.exp(-((a[:, None] - b[None]) ** 2))

    process = fal.gaussian_process(bell, np.arange(5.0), np.zeros(5), 0.1)
    x = rng.uniform(0, 9, 600)
    expected = fal.select(process, x, 4, strategy=strategy)
    monkeypatch.setattr(assembly, "_PIECE", 400)
    picks = fal.select(process, x, 4, strategy=strategy)
    assert list(picks.indices) == list(expected.indices)
    assert picks.gains == pytest.approx(expected.gains, rel=1e-10)
