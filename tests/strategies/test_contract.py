"""What must hold for every source with every strategy."""

from dataclasses import dataclass, replace
from operator import attrgetter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fisheral as fal
from tests.support.models import LINE, Loudest, decay, line
from tests.support.networks import wave

OPTIMAL = [fal.DOptimal(), fal.AOptimal(), fal.IOptimal(), fal.Robust()]
WEIGHING = [*OPTIMAL, fal.Bald(), fal.AdjustedFisher(), fal.Bait()]
STRATEGIES = [*WEIGHING, fal.MaxVariance(), fal.CoreSet(), fal.Lcmd(), fal.Random()]
SOURCES = ["fit", "guess", "posterior", "process", "ensemble", "linearized", "factors"]
POOL = wave(40, seed=3)[0]
POOL.flags.writeable = False
START = {"a": 1.0, "b": 0.5, "c": 0.3}

every = pytest.mark.parametrize(
    "strategy", [*STRATEGIES, fal.DOptimal(refine=False), Loudest()], ids=repr
)


def curve(params, x):
    return params["a"] * jnp.sin(params["b"] * x[0]) + params["c"] * x[1] ** 2


def kernel(a, b):
    return jnp.exp(-((a[:, None] - b[None]) ** 2).sum(axis=2) / 2)


@pytest.fixture(scope="module", params=SOURCES)
def source(request):
    x, y = wave(12)
    rng = np.random.default_rng(0)
    draws = {name: value + 0.2 * rng.normal(size=64) for name, value in START.items()}
    return {
        "fit": lambda: fal.fit(curve, START, x, y),
        "guess": lambda: fal.assume(curve, START),
        "posterior": lambda: fal.Posterior.from_draws(curve, draws, fal.Gaussian(0.5)),
        "process": lambda: fal.gaussian_process(kernel, x, y, 0.1),
        "ensemble": lambda: request.getfixturevalue("ensemble"),
        "linearized": lambda: request.getfixturevalue("ensemble").linearize(16),
        "factors": fal.Factors,
    }[request.param]()


@pytest.fixture(params=STRATEGIES, ids=lambda rule: type(rule).__name__)
def select(source, request):
    def call(pool, n, **options):
        return fal.select(source, pool, n, strategy=request.param, **options)

    call.rule, call.blank = request.param, getattr(source, "labelled", True) is None
    if isinstance(call.rule, fal.AdjustedFisher | fal.Robust) and not source.parametric:
        with pytest.raises(fal.InputError, match=f"needs a .*; got {type(source).__name__}"):
            call(POOL, 2)
        pytest.skip("this strategy refuses a source without named parameters")
    return call


def test_the_cases(select, tmp_path):
    batch = select(POOL, 6)
    picks = batch.indices
    assert (picks.dtype, batch.gains.shape) == (np.int64, (6,))
    assert batch.efficiency is None or select.rule in OPTIMAL
    assert len(set(select(np.repeat(POOL[: 2 + select.blank], 5, axis=0), 6).indices)) == 6
    assert sorted(select(POOL[:8], 8).indices) == list(range(8))
    assert not len(select(POOL, 0))
    assert len(select(POOL[:3], 5, replicates=True)) == 5
    for size in (3, 0):
        with pytest.raises(fal.InputError, match=f"pick 5 from a pool of {size}"):
            select(POOL[:size], 5)

    np.save(tmp_path / "pool.npy", POOL)
    for same in (POOL.tolist(), np.load(tmp_path / "pool.npy", "r"), iter([POOL[:7], POOL[7:]])):
        assert_array_equal(select(same, 6).indices, picks)
    whole = np.rint(4 * POOL) + 9
    assert_array_equal(select(whole.astype(int), 6).indices, select(whole, 6).indices)

    taken, pending = [], []
    for _ in range(3):
        batch = select(POOL, 6, pending=pending, exclude=taken).indices.tolist()
        assert not {*batch} & {*taken, *pending}
        taken, pending = taken + batch[:3], pending + batch[3:]
    assert select(POOL, 0, pending=pending).stderr < select(POOL, 0, pending=pending[:4]).stderr

    if select.rule in WEIGHING:
        noisy_first = np.repeat([10, 0.1], len(POOL))
        assert select(np.tile(POOL, (2, 1)), 1, error=noisy_first).indices[0] >= len(POOL)
    spoiled = np.where(np.arange(40) == 17, np.nan, 1)
    for pool, error, message in [
        (POOL * spoiled[:, None], None, "pool is not finite at row 17"),
        (POOL, spoiled, "error is not finite at row 17"),
        (POOL, np.nan_to_num(spoiled, nan=-1), "error is negative at row 17"),
        (POOL, np.ones(39), "error has 39 rows but pool has 40"),
    ]:
        with pytest.raises(fal.InputError, match=message):
            select(pool, 2, error=error)


def test_the_pools_order_changes_no_batch(select, source, rng):
    if isinstance(select.rule, fal.Random):
        pytest.skip("Random draws positions")
    order, error = rng.permutation(len(POOL)), rng.uniform(0.1, 1, len(POOL))
    error.flags.writeable = False
    picks, shuffled = select(POOL, 5, error=error), select(POOL[order], 5, error=error[order])
    assert set(order[shuffled.indices]) == set(picks.indices)
    assert_allclose(shuffled.stderr, picks.stderr, rtol=1e-4)


def test_each_constraint_holds_or_is_refused_with_the_reason(select):
    groups, cost = np.arange(40) % 3, 1 + np.arange(40) % 4
    for options, holds in [
        ({"constraints": fal.Include([3])}, lambda rows: 3 in rows),
        (
            {"constraints": fal.PerGroup(groups, 2)},
            lambda rows: (np.bincount(groups[rows]) == 2).all(),
        ),
        ({"constraints": fal.SameLevel(groups)}, lambda rows: len({*groups[rows]}) == 1),
        (
            {"constraints": fal.Spacing(0.4, POOL[:, 0])},
            lambda rows: np.diff(np.sort(POOL[rows, 0])).min() >= 0.4,
        ),
        ({"cost": cost, "budget": 9}, lambda rows: cost[rows].sum() <= 9),
        ({"value": np.arange(40), "keep": 0}, lambda rows: rows.min() == 34),
    ]:
        if select.rule in OPTIMAL:
            assert len({*(rows := select(POOL, 6, **options).indices)}) == 6
            assert holds(rows), options
        else:
            with pytest.raises(fal.InputError, match="Use DOptimal, AOptimal or IOptimal"):
                select(POOL, 6, **options)
    aim = attrgetter("rmse" if isinstance(select.rule, fal.Robust) else "stderr")
    goal = 1.001 * aim(select(POOL, 8))
    assert aim(select(POOL, None, until=goal)) <= goal * (1 + 1e-5)


TARGETS = {
    "a name": "b",
    "a list": ["c", "a"],
    "a function": lambda params: params["a"] * params["b"],
    "dependent functions": lambda params: jnp.stack(
        [params["a"], params["b"], params["a"] + params["b"]]
    ),
}


def assert_the_core_agrees(source, rule, target):
    """On random pools, errors and exclusions, `select` without exchange is `core.greedy`."""
    if rule in OPTIMAL:
        is_robust = isinstance(rule, fal.Robust)
        rule = fal.Robust(fal.DOptimal(refine=False)) if is_robust else replace(rule, refine=False)
    pure = jax.jit(lambda *given: fal.core.greedy(source, given[0], 5, rule, target, *given[1:]))
    is_single = isinstance(source, fal.Ensemble | fal.Linearized)

    @settings(max_examples=4)
    @given(st.integers(0, 10**6))
    def agree(seed):
        rng = np.random.default_rng([seed, 1])
        pool, error = rng.uniform(-2, 2, (40, 2)), rng.uniform(0.05, 1, 40)
        excluded = rng.random(40) < 0.3
        picks = fal.select(source, pool, 5, target, error, rule, exclude=excluded)
        with jax.enable_x64(True):
            indices, gains, status = map(np.asarray, pure(pool, error, ~excluded))
        assert status == fal.core.Status.OK
        assert_array_equal(indices, picks.indices)
        assert_allclose(gains, picks.gains, rtol=2e-3 if is_single else 1e-5)

    agree()


def test_the_core_makes_the_same_picks(select, source):
    if isinstance(select.rule, fal.Random):
        pytest.skip("select draws positions, and the core scores; each is tested to be uniform")
    assert_the_core_agrees(source, select.rule, None)


@pytest.mark.parametrize("source", ["fit", "guess", "posterior"], indirect=True)
@pytest.mark.parametrize("rule", OPTIMAL[:2], ids=repr)
@pytest.mark.parametrize("kind", TARGETS)
def test_the_core_makes_the_same_picks_for_a_target(source, rule, kind):
    assert_the_core_agrees(source, rule, TARGETS[kind])


@pytest.mark.parametrize("source", ["process"], indirect=True)
def test_a_users_strategy_sees_the_predictions_and_the_pool(source):
    @dataclass(frozen=True)
    class Highest(Loudest):
        def init(self, problem):
            return problem.measure().mean + problem.pool[:, 0], fal.core.Status.OK

    expected = np.argsort(-source.predict(POOL) - POOL[:, 0])[:3]
    assert_array_equal(fal.select(source, POOL, 3, strategy=Highest()).indices, expected)
    assert_the_core_agrees(source, Highest(), None)


@every
def test_the_forecast_is_the_refit_with_the_batch_added(either_path, strategy, rng):
    t, pool, errors = rng.uniform(0, 3, 20), rng.uniform(0, 5, 60), rng.uniform(0.05, 0.5, 80)
    y = 5 * np.exp(-t) + 0.6 * rng.normal(size=20)
    fit = fal.fit(decay, {"dose": 4, "rate": 2}, t, y, errors[:20])
    picks = fal.select(
        fit, pool, 7, ["rate", "dose"], errors[20:], strategy, pending=[3, 4], exclude=[5]
    )
    assert not {3, 4, 5} & set(picks.indices)
    rows = np.concatenate([np.arange(20), 20 + picks.indices, [23, 24]])
    times, noise = np.concatenate([t, pool])[rows], np.hypot(fit.forecast_scatter, errors[rows])
    curve = np.exp(-fit.params["rate"] * times) / noise
    jacobian = np.column_stack([-fit.params["dose"] * times * curve, curve])
    assert_allclose(
        picks.stderr, np.sqrt(np.diag(np.linalg.inv(jacobian.T @ jacobian))), rtol=1e-10
    )


@every
def test_a_bad_row_is_named_even_if_nobody_would_pick_it(strategy):
    source = fal.assume(lambda p, x: p["a"] + jnp.sqrt(p["b"] + x), {"a": 1, "b": 0})
    with pytest.raises(fal.InputError, match="gradient is not finite at row 2"):
        fal.select(source, [1.0, 2.0, 0.0, 3.0], 2, "b", strategy=strategy)
    silent = fal.assume(line, LINE, fal.Gaussian(scatter=0))
    with pytest.raises(fal.InputError, match="both zero at row 1 "):
        fal.select(silent, [1.0, 2.0, 3.0], 2, error=[1, 0, 1], strategy=strategy)


@every
def test_the_core_masks_and_reports(strict, line_fit, strategy, rng):
    pool, mask = rng.normal(size=40), np.arange(40) % 3 > 0
    run = jax.jit(lambda pool, mask: fal.core.greedy(line_fit, pool, 5, strategy, "b", mask=mask))
    indices, _, status = run(pool, mask)
    assert status == fal.core.Status.OK
    assert len(set(np.asarray(indices))) == 5
    assert mask[indices].all()
    assert run(pool, np.arange(40) < 4).status == fal.core.Status.TOO_FEW_CANDIDATES
    if strategy != fal.Random():
        assert run(np.where(mask, np.nan, pool), mask).status == fal.core.Status.NOT_FINITE
        if not getattr(strategy, "refine", False):
            assert_array_equal(
                indices,
                fal.select(line_fit, pool, 5, "b", strategy=strategy, exclude=~mask).indices,
            )


def test_what_cannot_fit_is_refused_at_once(line_fit):
    x, wide = np.arange(3.0), np.broadcast_to(np.float32(1), (600, 500, 1, 4000))
    gp = fal.gaussian_process(lambda a, b: jnp.exp(-abs(a[:, None] - b[None])), x, x, 0.1)
    tall = np.broadcast_to(1.0, (10**8, 5000))
    for call, message in [
        (lambda: fal.select(line_fit, x, 10**7, replicates=True), "10,000,000 picks.*1,000,000"),
        (
            lambda: fal.select(line_fit, x, cost=1, budget=1e9, replicates=True),
            "1,000,000,000 picks",
        ),
        (lambda: fal.select(gp, x, 20_000, replicates=True), "20,003 rows.*10,000"),
        (lambda: fal.select(fal.Factors(), wide, 2), r"needs about [\d,]+ GB"),
        (lambda: fal.select(fal.Factors(), np.ones((2, 9000)), 1), "9,000 columns.*8,192"),
        (
            lambda: fal.fit(lambda w, x: x @ w, np.zeros(5000), tall, tall[:, 0]),
            r"needs about [\d,]+ GB",
        ),
        (
            lambda: fal.simulate(
                curve, START, lambda key, m: jnp.ones((m, 2)), {"d": OPTIMAL[0]}, realizations=10**9
            ),
            r"needs about [\d,]+ GB",
        ),
    ]:
        with pytest.raises(fal.InputError, match=message):
            call()
