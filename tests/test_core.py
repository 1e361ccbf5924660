"""The pure core inside a user's own transformations."""

from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fisheral as fal
from fisheral.arrays import pytree
from fisheral.compat.jaxprs import decomposes_stacks
from fisheral.core import Status
from fisheral.information.criteria import DCriterion, DsCriterion, LCriterion
from tests.support import oracle
from tests.support.models import LINE, decay, line, linear, product

START = {"dose": 4.0, "rate": 2.0}


@pytest.mark.parametrize("x64", [True, False])
def test_campaigns_under_jit_vmap_scan_match_the_checked_level(x64, rng):
    pools, noises = rng.uniform(0, 4, (2, 3, 4, 50)), 0.2 * rng.normal(size=(2, 3, 16))
    rule = fal.DOptimal(refine=False)

    def campaign(pools, noise):
        def one_round(carry, step):
            (t, count), pool = carry, step
            y = 5 * jnp.exp(-t) + noise
            fit, fitted = fal.core.fit(decay, START, t, y, mask=jnp.arange(16) < count)
            picks = fal.core.greedy(fit, pool, 2, rule, target="rate")
            t = jax.lax.dynamic_update_slice(t, pool[picks.indices], (count,))
            return (t, count + 2), (picks.indices, fit.stderr["rate"], fitted | picks.status)

        t = jnp.full(16, jnp.nan, pools.dtype).at[:8].set(jnp.linspace(0, 3, 8))
        return jax.lax.scan(one_round, (t, 8), pools)[1]

    chex.clear_trace_counter()
    with jax.enable_x64(x64), jax.numpy_rank_promotion("raise"):
        run = jax.jit(jax.vmap(chex.assert_max_traces(campaign, n=1)))
        run(pools[0], noises[0])
        indices, errors, statuses = map(np.asarray, run(pools[1], noises[1]))
    assert (statuses == Status.OK).all()
    for own_pools, noise, own_indices, own_errors in zip(
        pools[1], noises[1], indices, errors, strict=True
    ):
        t = np.linspace(0, 3, 8)
        for pool, picked, error in zip(own_pools, own_indices, own_errors, strict=True):
            fit = fal.fit(decay, START, t, 5 * np.exp(-t) + noise[: len(t)])
            assert_array_equal(picked, fal.select(fit, pool, 2, "rate", strategy=rule).indices)
            assert_allclose(error, fit.stderr["rate"], rtol=1e-7 if x64 else 2e-3)
            t = np.append(t, pool[picked])


def test_the_pure_fit_takes_errors_priors_bounds_and_frozen(strict, rng):
    x, error = rng.normal(size=40), rng.uniform(0.1, 1, 40)
    y = 1 + 2 * x + rng.normal(size=40)
    for options in (
        {"prior": {"a": dist.Normal(0, 0.1)}, "bounds": {"b": (None, 1.0)}},
        {"frozen": "a"},
    ):
        pure, status = jax.jit(
            lambda x, y, e, options=options: fal.core.fit(line, LINE, x, y, e, **options)
        )(x, y, error)
        checked = fal.fit(line, LINE, x, y, error, **options)
        assert status == Status.OK
        chex.assert_trees_all_close((pure.params, pure.stderr), (checked.params, checked.stderr))


def test_failures_are_statuses(strict):
    x = jnp.arange(6.0)
    logistic = jax.jit(lambda y: fal.core.fit(line, LINE, x, y, likelihood=fal.Bernoulli())[1])
    assert logistic(jnp.array([0.0, 1, 0, 1, 0, 1])) == Status.OK
    assert logistic(jnp.array([0.0, 0, 0, 1, 1, 1])) == Status.NO_OPTIMUM
    assert logistic(jnp.array([0.0, 1, 0, 1, 0, jnp.nan])) == Status.NOT_FINITE
    tangled = fal.assume(product, {"a": 1.0, "b": 2.0})
    assert fal.core.greedy(tangled, x, 2, fal.DOptimal(), "a").status == Status.OUT_OF_REACH
    picks = fal.core.greedy(tangled, x, 2, fal.DOptimal(), lambda p: p["a"] * p["b"])
    assert (picks.status, list(picks.indices)) == (Status.OK, [5, 4])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU deadlocks")
def test_no_stack_of_matrices_reaches_lapack_on_a_cpu(strict, rng):
    """Concurrent batched calls deadlock jaxlib 0.10's thread pool."""

    def one(x, y):
        fit, _ = fal.core.fit(lambda w, x: x @ w, np.zeros(6), x, y, prior=dist.Normal(0, 1))
        return [fal.core.greedy(fit, x, 2, rule, [0, 1]) for rule in (fal.DOptimal(), fal.Bait())]

    program = jax.make_jaxpr(jax.vmap(one))(rng.normal(size=(3, 20, 6)), rng.normal(size=(3, 20)))
    assert not decomposes_stacks(program)
    assert decomposes_stacks(jax.make_jaxpr(jax.vmap(jnp.linalg.qr))(np.ones((3, 6, 6))))


def test_sources_are_pytrees(strict, rng):
    z = rng.normal(size=(30, 4))
    scatters = np.array([0.01, 30.0])
    picks = jax.vmap(lambda source: fal.core.greedy(source, z, 6, fal.IOptimal()).indices)(
        fal.Factors(scatters)
    )
    for scatter, indices in zip(scatters, picks, strict=True):
        assert_array_equal(
            indices,
            fal.select(fal.Factors(scatter), z, 6, strategy=fal.IOptimal(refine=False)).indices,
        )


def test_criteria_with_like_fields_never_share_a_program():
    targets = np.ones((1, 3, 2))
    assert jax.tree.structure(LCriterion(targets)) != jax.tree.structure(DsCriterion(targets))
    weigh = jax.jit(lambda node: node.number * node.value)
    for number in range(64):  # enough for their hashes to collide
        members = {"__annotations__": {"value": float}, "number": number}
        assert weigh(pytree(dataclass(type("Node", (), members)))(1.0)) == number


def test_rounding_never_hides_the_winner_in_float32(rng):
    scores = rng.lognormal(0, 3, (500, 9)).astype(np.float32)
    found = [DCriterion().winner(row, 1) for row in scores]
    assert_array_equal(found, scores.argmax(axis=1))


@pytest.mark.parametrize(
    "target",
    [
        lambda w: jnp.stack([w[0], w[1], w[0] + w[1]]),
        lambda w: jnp.outer(jnp.arange(1, 4), w[:2]),
        [0, 1, 0],
    ],
    ids=["a sum", "more than the parameters", "named twice"],
)
def test_dependent_targets_are_their_independent_part(strict, target, rng):
    x, pool = rng.normal(size=(12, 4)), rng.normal(size=(30, 4))
    source, rule = fal.assume(linear, np.ones(4)).condition(x), fal.DOptimal(refine=False)
    pure = jax.jit(lambda pool: fal.core.greedy(source, pool, 5, rule, target))(pool)
    for picks in (pure, fal.select(source, pool, 5, target, strategy=rule)):
        found = np.asarray(picks.indices), np.asarray(picks.gains)
        oracle.assert_greedy("log det", x[None], pool[:, None, None], np.eye(4, 2)[None], *found)
