"""With refine=False, picks are those of brute force, on both paths and in the core."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fisheral as fal
from experiments.benchmarks.selecting import shortfall
from fisheral.arrays import precision
from fisheral.information import criteria
from fisheral.information.dense import DenseState
from fisheral.linalg.factorization import qr_update
from fisheral.pools.averaging import average_root
from fisheral.pools.pool import Pool
from fisheral.pools.positions import Eligible
from fisheral.search import passes
from fisheral.search.constraints import Tracker
from fisheral.search.screening import cached_scores, schedule
from fisheral.search.sweep import Sweep
from tests.support import oracle
from tests.support.models import linear, make_rows

WIDTH = 5
KINDS = ["normal", "duplicates", "heavy", "deficient", "twin rows", "zeros", "graded"]
RULES = {
    "A": (fal.AOptimal, "trace", None),
    "A, targets": (fal.AOptimal, "trace", [0, 3]),
    "D": (fal.DOptimal, "determinant", None),
    "D, targets": (fal.DOptimal, "determinant", [0, 3]),
    "I": (fal.IOptimal, "trace", None),
}


def targets_of(rule, z, target):
    if rule is fal.IOptimal:
        return z.transpose(1, 3, 0, 2).reshape(z.shape[1], WIDTH, -1) / np.sqrt(len(z))
    return np.broadcast_to(
        np.eye(WIDTH)[:, target or slice(None)], (z.shape[1], WIDTH, len(target or range(WIDTH)))
    )


def source_of(scatter):
    """Linear weights with a unit normal prior."""
    guess = fal.assume(linear, np.ones(WIDTH), fal.Gaussian(scatter))
    return guess.condition(scatter * np.eye(WIDTH))


problems = given(
    seed=st.integers(0, 10**6),
    kind=st.sampled_from(KINDS),
    signal=st.sampled_from([1e-3, 1, 10, 1e3, 1e6]),
    dtype=st.sampled_from([np.float32, np.float64]),
    replicates=st.booleans(),
)


def rounding(signal):
    # Rounding the rows moves their span, and with it the brute-force value, in proportion to the
    # signal.
    return 6e-14 * max(1, signal)


@pytest.mark.parametrize("height", [1, 3])
@pytest.mark.parametrize("name", RULES)
@settings(max_examples=12)
@problems
def test_select_is_greedy(either_path, name, height, seed, kind, signal, dtype, replicates):
    rule, criterion, target = RULES[name]
    z = make_rows(seed, kind, (90, 1, height, WIDTH)).astype(dtype)
    scatter = 2.0 ** -round(np.log2(signal))  # a power of two divides without rounding
    picks = fal.select(
        source_of(scatter),
        z[:, 0],
        20,
        target,
        strategy=rule(refine=False),
        replicates=replicates,
        dtype=dtype,
    )
    z = z.astype(np.float64)
    targets = targets_of(rule, z, target)
    oracle.assert_greedy(
        criterion,
        np.eye(WIDTH)[None],
        z / scatter,
        targets,
        picks.indices,
        picks.gains,
        replicates,
        rounding(signal),
    )


@pytest.mark.parametrize("name", ["D", "I"])
@settings(max_examples=10)
@problems
def test_blocks_add(either_path, name, seed, kind, signal, dtype, replicates):
    rule, criterion, _ = RULES[name]
    z = make_rows(seed, kind, (90, 3, 1, WIDTH)).astype(dtype)
    scatter = 2.0 ** -round(np.log2(signal))
    picks = fal.select(
        fal.Factors(scatter), z, 20, strategy=rule(refine=False), replicates=replicates
    )
    z, prior = z.astype(np.float64), np.broadcast_to(np.eye(WIDTH), (3, WIDTH, WIDTH))
    oracle.assert_greedy(
        criterion,
        prior,
        z / scatter,
        targets_of(rule, z, None),
        picks.indices,
        picks.gains,
        replicates,
        rounding(signal),
    )


@pytest.mark.parametrize("height", [1, 3])
@pytest.mark.parametrize("name", RULES)
def test_the_core_is_greedy(strict, name, height):
    rule, criterion, target = RULES[name]
    source = source_of(1.0)
    run = jax.jit(lambda pool: fal.core.greedy(source, pool, 20, rule(), target))
    for seed, kind in enumerate(KINDS):
        for signal in (1, 1e3, 1e6):
            z = signal * make_rows(seed, kind, (90, 1, height, WIDTH))
            indices, gains, status = map(np.asarray, run(z[:, 0]))
            assert status == fal.core.Status.OK
            oracle.assert_greedy(
                criterion,
                np.eye(WIDTH)[None],
                z,
                targets_of(rule, z, target),
                indices,
                gains,
                rounding=rounding(signal),
            )


@pytest.mark.parametrize("name", ["D", "D, targets", "I"])
@pytest.mark.parametrize("kind", ["normal", "heavy", "duplicates"])
def test_the_large_path_at_its_real_sizes(name, kind, monkeypatch):
    """The bound and the replay against the core's plain loop, over several runs and anchors."""
    monkeypatch.setattr(schedule, "PER_LISTED", 250)
    rule, _, target = RULES[name]
    z = make_rows(0, kind, (70_000, 1, 1, WIDTH))[:, 0, 0].astype(np.float32)
    source = source_of(1.0)
    picks = fal.select(source, z, 400, target, strategy=rule(refine=False), dtype=np.float32)
    with jax.enable_x64(True):
        plain = fal.core.greedy(source, z.astype(np.float64), 400, rule(), target)
    np.testing.assert_array_equal(picks.indices, plain.indices)
    np.testing.assert_allclose(picks.gains, plain.gains, rtol=1e-9)


@pytest.mark.parametrize("shape", [(1, 1), (2, 2)])
@settings(max_examples=20)
@given(
    seed=st.integers(0, 10**6),
    kind=st.sampled_from(KINDS),
    which=st.integers(0, 3),
    lag=st.integers(0, 30),
)
def test_the_bound_keeps_everyone_who_could_reach_the_bar(shape, seed, kind, which, lag):
    rng = np.random.default_rng(seed)
    rows = make_rows(seed, kind, (300, *shape, WIDTH)) * rng.choice([0.1, 1, 5])
    targets = rng.normal(size=(shape[0], WIDTH, WIDTH))
    criterion = [
        criteria.LCriterion(targets),
        criteria.LCriterion(targets[..., :1]),
        criteria.DCriterion(),
        criteria.DsCriterion(targets[..., :2]),
    ][which]
    pool, root = Pool.of(rows), np.broadcast_to(np.eye(WIDTH), (shape[0], WIDTH, WIDTH))
    with precision():
        stored = cached_scores.CachedScores(criterion, root, pool, Eligible(300), 1)
        root = qr_update(root, rows[:lag])
        state, tracker = DenseState(criterion, root, rows), Tracker(np.ones(300, bool), False)
        run = Sweep(lambda picked: state.given(picked).scores(), tracker).greedy(12)
    scores = np.array(
        [
            passes.exact_scores(
                criterion, qr_update(root, rows[run.members[:t]]), pool, np.arange(300)
            )
            for t in range(12)
        ]
    )
    bars, ends = np.quantile(scores, 0.9, axis=1), np.array([1, 5, 12])
    for end, (limit, _) in zip(
        ends,
        stored.cutoffs(criterion, criterion.whitening(root), run.steps, bars, ends),
        strict=True,
    ):
        strong = np.flatnonzero((scores[:end] >= bars[:end, None]).any(axis=0))
        assert np.isin(strong, np.concatenate(list(stored.unscreened(limit)))).all()


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ["levels", "dependent", "polynomial", "zero column"])
def test_the_mean_information_of_an_ill_conditioned_pool(kind, dtype, exact, rng):
    x = rng.uniform(10, 11, 9000)
    z = {
        "levels": np.column_stack([np.ones(9000), np.eye(5)[rng.integers(5, size=9000)]]),
        "dependent": np.column_stack([x, 2 * x, x**2, 1e6 * x]),
        "polynomial": np.vander(x, 6),
        "zero column": np.column_stack([x, 0 * x, x**0]),
    }[kind].astype(dtype)
    with precision():
        root = average_root(Pool.of(z[:, None, None]), exact=exact)[0]
    scale = np.linalg.norm(z.astype(float), axis=0) + 1e-300
    found, expected = (np.linalg.svd(m / scale, compute_uv=False) for m in (root * 9000**0.5, z))
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=2e-14)


@pytest.mark.parametrize("spectrum", [0, 8])
@pytest.mark.parametrize("rule", [fal.IOptimal, fal.DOptimal])
def test_many_dimensions(rule, spectrum, rng, tiny_shortlist):
    """From 128 on, other LAPACK routines serve, and one only if the spectrum is narrow."""
    z = (30 * rng.normal(size=(400, 130)) * np.logspace(0, -spectrum, 130)).astype(np.float32)
    picks = fal.select(fal.Factors(), z, 20, strategy=rule(refine=False))
    assert shortfall(z, picks.indices, rule.__name__[0]) < 1e-6
    rows = z.astype(float)
    covariance = np.linalg.inv(np.eye(130) + rows[picks.indices].T @ rows[picks.indices])
    assert picks.stderr**2 == pytest.approx((rows @ covariance * rows).sum() / 400, 1e-4)


@pytest.mark.parametrize("kind", ["normal", "duplicates", "deficient"])
@pytest.mark.parametrize("scatter", [8.0, 2.0**-14])
@pytest.mark.parametrize("known", [0, 3])
def test_few_picks_in_many_dimensions_are_greedy_and_forecast_exactly(kind, scatter, known):
    z = make_rows(0, kind, (4300, 1, 1, 256))[:, 0, 0].astype(np.float32)
    picks = fal.select(
        fal.Factors(scatter), z, 30, strategy=fal.DOptimal(refine=False), pending=range(known)
    )
    z = z.astype(np.float64)

    def variances(taken):
        _, sizes, directions = np.linalg.svd(z[taken] / scatter, full_matrices=False)
        inside = z @ directions.T
        return ((z - inside @ directions) ** 2).sum(axis=1) + (inside**2 / (1 + sizes**2)).sum(1)

    taken = list(range(known))
    for pick, gain in zip(picks.indices, picks.gains, strict=True):
        gains = np.log1p(variances(taken) / scatter**2)
        gains[taken] = 0
        assert pick == np.argmax(gains >= gains.max() * (1 - 1e-9))
        assert gain == pytest.approx(gains[pick], 1e-8)
        taken.append(pick)
    assert picks.stderr == pytest.approx(variances(taken).mean() ** 0.5, 1e-3)


@pytest.mark.parametrize("size", [40, 9000])
def test_a_single_pick_is_the_best_and_known_to_be(size):
    z = make_rows(0, "heavy", (size, 1, 1, WIDTH))
    picks = fal.select(fal.Factors(), z, 1)
    spread = np.linalg.cholesky(z[:, 0, 0].T @ z[:, 0, 0] / size)[None]
    oracle.assert_greedy("trace", np.eye(WIDTH)[None], z, spread, picks.indices, picks.gains)
    assert picks.efficiency == 1


def test_a_fine_grid_is_exact_where_hundreds_of_neighbours_tie():
    t = np.append(np.linspace(0.995, 1.005, 200_000), 0)
    z = np.exp(-t)[:, None] * np.column_stack([np.ones_like(t), t])
    picks = fal.select(fal.Factors(1e-3), z, 24, strategy=fal.DOptimal(refine=False)).indices
    root = 1e-3 * np.eye(2)
    for step, pick in enumerate(picks):
        gains = np.log1p(np.square(z @ np.linalg.inv(root)).sum(axis=1))
        gains[picks[:step]] = 0
        assert pick == np.argmax(gains >= gains.max() * (1 - 1e-9)), step
        root = np.linalg.qr(np.vstack([root, z[pick]]), "r")
