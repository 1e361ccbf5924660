"""Each baseline against a plain transcription of its rule, on both paths and in the core."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import fisheral as fal
from tests.support import oracle
from tests.support.models import LINE, line, make_rows


def spaced(z, labelled, error, n, by_cluster):
    z, labelled, picks = z.reshape(len(z), -1), labelled.reshape(len(labelled), z[0].size), []
    for _ in range(n):
        centres = np.vstack([labelled, z[picks]])
        gaps = cdist(z, centres if len(centres) else 0 * z[:1], "sqeuclidean")
        distances, owners = gaps.min(axis=1), gaps.argmin(axis=1)
        if by_cluster:
            distances = distances * (owners == np.bincount(owners, distances).argmax())
        distances[picks] = -1
        picks.append(int(distances.argmax()))
    return picks


def information(rows):
    return np.einsum("crd,cre->de", rows, rows)


def most_uncertain(z, labelled, error, n, diverse):
    picks = []
    for _ in range(n):
        known = (
            np.eye(z.shape[2]) + information(labelled) + diverse * information((z / error)[picks])
        )
        variances = np.einsum("crd,de,cre->c", z, np.linalg.inv(known), z)
        variances[picks] = -1
        picks.append(int(np.argmax(variances >= variances.max() * (1 - 1e-9))))
    return picks


def bait(z, labelled, error, n):
    rows, known = z / error, np.eye(z.shape[2]) + information(labelled)
    mean = information(np.concatenate([labelled, rows]))

    def risk(batch):
        return np.trace(np.linalg.solve(known + information(rows[batch]), mean))

    batch = []
    for _ in range(min(2 * n, len(z))):
        batch.append(min(set(range(len(z))) - set(batch), key=lambda c: risk([*batch, c])))
    while len(batch) > n:
        batch.remove(min(batch, key=lambda c: risk([b for b in batch if b != c])))
    return sorted(batch, key=lambda c: -risk([b for b in batch if b != c]))


RULES = {
    fal.CoreSet(): lambda *a: spaced(*a, by_cluster=False),
    fal.Lcmd(): lambda *a: spaced(*a, by_cluster=True),
    fal.MaxVariance(): lambda *a: most_uncertain(*a, diverse=True),
    fal.MaxVariance(diverse=False): lambda *a: most_uncertain(*a, diverse=False),
    fal.Bait(): bait,
}


def problem(seed, kind, height, labels):
    z = make_rows(seed, kind, (70 + labels, 1, height, 5))[:, 0].astype(np.float32).astype(float)
    error = 2.0 ** np.random.default_rng(seed).integers(-2, 3, 70)
    source = fal.Factors(0.0).condition(z[:labels], 1.0) if labels else fal.Factors(0.0)
    return source, z[labels:], z[:labels], error


@pytest.mark.parametrize("height", [1, 2])
@pytest.mark.parametrize("strategy", RULES, ids=repr)
@settings(max_examples=8)
@given(
    seed=st.integers(0, 10**6),
    kind=st.sampled_from(["normal", "heavy", "duplicates", "zeros"]),
    labels=st.sampled_from([0, 6]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_select_follows_the_rule(either_path, strategy, height, seed, kind, labels, dtype):
    kind = "normal" if kind == "duplicates" and strategy == fal.Bait() else kind  # twins tie
    source, z, labelled, error = problem(seed, kind, height, labels)
    picks = fal.select(source, z.astype(dtype), 9, error=error, strategy=strategy)
    assert list(picks.indices) == RULES[strategy](z, labelled, error[:, None, None], 9)


@pytest.mark.parametrize("labels", [0, 6])
@pytest.mark.parametrize("strategy", RULES, ids=repr)
def test_the_core_follows_the_rule(strict, strategy, labels):
    source, z, labelled, error = problem(0, "heavy", 1, labels)
    picks = jax.jit(lambda source: fal.core.greedy(source, z, 9, strategy, error=error))(source)
    assert list(picks.indices) == RULES[strategy](z, labelled, error[:, None, None], 9)
    assert_allclose(picks.gains, fal.select(source, z, 9, error=error, strategy=strategy).gains)


def test_bait_takes_8_of_10(rng):
    z = rng.normal(size=(10, 1, 3))
    assert list(fal.select(fal.Factors(), z, 8, strategy=fal.Bait()).indices) == bait(
        z, z[:0], 1, 8
    )


def test_bait_weighs_a_classifiers_rows(rng):
    x, pool = rng.normal(size=(2, 40))
    source = fal.assume(line, {"a": 0.5, "b": 2.0}, fal.Bernoulli()).condition(x)
    rows = [
        np.column_stack([0 * v + 1, v])[:, None] / (2 * np.cosh(0.25 + v))[:, None, None]
        for v in (pool, x)
    ]
    # Scaling the rows up leaves the oracle's unit prior no weight.
    assert list(fal.select(source, pool, 5, strategy=fal.Bait()).indices) == bait(
        1e5 * rows[0], 1e5 * rows[1], 1, 5
    )


@pytest.mark.parametrize("strategy", [fal.CoreSet(), fal.Lcmd()], ids=repr)
def test_four_distant_clusters_get_one_each(either_path, strategy, rng):
    corners = 100 * np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])
    z = np.repeat(corners, 25, axis=0) + rng.normal(size=(100, 2))
    assert sorted(fal.select(fal.Factors(), z, 4, strategy=strategy).indices // 25) == [0, 1, 2, 3]


@pytest.mark.parametrize("strategy", [fal.CoreSet(), fal.Lcmd(), fal.MaxVariance()], ids=repr)
def test_labelled_and_pending_rows_are_kept_away_from(either_path, strategy, rng):
    x, pool = np.split(rng.random(210), [10])
    y = rng.normal(size=10)
    whole = fal.select(fal.fit(line, LINE, x, y), pool, 12, strategy=strategy).indices
    dated = fal.fit(line, LINE, x + 2_459_000, y)
    later = fal.select(dated, pool + 2_459_000, 7, strategy=strategy, pending=whole[:5]).indices
    assert_array_equal(later, whole[5:])


def test_pruning_a_batch_that_barely_determines_the_parameters(rng):
    z = 1e3 * rng.normal(size=(30, 1, 1, 4))
    picks = fal.select(fal.Factors(), z, 4, strategy=fal.Bait())
    assert list(picks.indices) == bait(z[:, 0], z[:0, 0], 1, 4)
    assert (
        oracle.value("trace", oracle.with_rows(np.eye(4)[None], z[picks.indices]), np.eye(4)[None])
        < 1e-4
    )


@pytest.mark.parametrize("scale", [2.0**-70, 2.0**63])
@pytest.mark.parametrize(
    ("rule", "width"), [(fal.Lcmd(), 4), (fal.MaxVariance(), 4), (fal.DOptimal(refine=False), 256)]
)
def test_float32_rows_whose_squares_leave_its_range(rng, rule, width, scale):
    z = rng.normal(size=(4100, width)).astype(np.float32)
    plain, scaled = (fal.select(fal.Factors(s), z * s, 9, strategy=rule) for s in (1.0, scale))
    assert list(scaled.indices) == list(plain.indices)
    assert scaled.stderr / scale == pytest.approx(plain.stderr, 1e-4)
