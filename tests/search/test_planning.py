import itertools
from functools import partial

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fisheral as fal
from experiments import designs, tables
from tests.support.models import line

LINE = fal.assume(line, {"a": 0.0, "b": 0.0})
GRID = np.linspace(-1, 1, 21)
classical = partial(fal.select, strategy=fal.DOptimal())


def plane(w, x):
    return w @ x


def precision(kind, known, pool, batch):
    """What efficiency compares, by plain algebra."""
    covariance = np.linalg.inv(known + pool[list(batch)].T @ pool[list(batch)] + 1e-11 * np.eye(3))
    if kind == "A":
        return 1 / np.trace(covariance[:2, :2])
    if kind == "I":
        return 1 / np.trace(pool @ covariance @ pool.T)
    size = 3 if kind == "D" else 2
    return np.linalg.det(covariance[:size, :size]) ** (-1 / size)


CRITERIA = {
    "A": {"strategy": fal.AOptimal(), "target": ["0", "1"]},
    "I": {"strategy": fal.IOptimal()},
    "D": {"strategy": fal.DOptimal()},
    "Ds": {"strategy": fal.DOptimal(), "target": ["0", "1"]},
}


@settings(max_examples=60)
@given(
    st.integers(0, 10**6), st.sampled_from(list(CRITERIA)), st.sets(st.sampled_from("lprbfgmsv"))
)
def test_limits_hold_and_the_bound_never_exceeds_the_truth(seed, kind, features):
    rng = np.random.default_rng(seed)
    pool, old = rng.standard_t(3, (9, 3)), rng.normal(size=(3 * ("l" in features), 3))
    cost, groups, levels = rng.uniform(1, 3, 9), np.arange(9) % 3, np.arange(9) < 5
    source = fal.assume(plane, np.zeros(3))
    source, known = source.condition(old) if len(old) else source, old.T @ old
    options, rules, checks, sizes = {"n": 4}, [], [], [4]
    if "p" in features:
        options["pending"], known = [8], known + np.outer(pool[8], pool[8])
        checks.append(lambda b: "r" in features or 8 not in b)
    if "b" in features:
        options |= {"cost": cost, "budget": 7.5}
        checks.append(lambda b: cost[b].sum() <= 7.5)
        if seed % 2:
            options["n"], sizes = None, range(1, 8)
    for letter, rule, check in [
        ("f", fal.Include([1]), lambda b: 1 in b),
        ("g", fal.PerGroup(groups, least={0: 1, 2: 1}), lambda b: {0, 2} <= set(groups[b])),
        ("m", fal.PerGroup(groups, most=2), lambda b: np.bincount(groups[b]).max() <= 2),
        ("s", fal.Spacing(0.2, pool[:, 0]), lambda b: (np.diff(np.sort(pool[b, 0])) >= 0.2).all()),
        ("v", fal.SameLevel(levels), lambda b: len(set(levels[b])) == 1),
    ]:
        if letter in features:
            rules, checks = [*rules, rule], [*checks, check]
    each = itertools.combinations_with_replacement if "r" in features else itertools.combinations
    batches = [b for n in sizes for b in map(list, each(range(9), n)) if all(c(b) for c in checks)]
    options |= {"constraints": rules, "replicates": "r" in features, **CRITERIA[kind]}
    if not batches:
        with pytest.raises(fal.InfeasibleError):
            fal.select(source, pool, **options)
        return
    picks = fal.select(source, pool, **options)
    assert sorted(picks.indices) in batches
    best = max(precision(kind, known, pool, batch) for batch in batches)
    if best > 1e-3:  # some batch determines the target
        truth = precision(kind, known, pool, picks.indices) / best
        assert 0 < picks.efficiency <= truth + 1e-6
        assert truth > 1 - 1e-6  # on nine candidates, the search finds the best batch


@pytest.mark.parametrize("name", designs.KNOWN)
def test_known_optimal_designs(name):
    design = designs.KNOWN[name]
    picks = design.select()
    assert design.value(design.grid[picks.indices]) <= 1.005 * design.best_value()
    assert picks.efficiency > 0.95
    if published := {"compartments, area": 2194, "compartments, time of maximum": 0.02815}.get(
        name
    ):
        assert design.n * picks.stderr**2 == pytest.approx(published, 0.005)
        assert design.n * design.best_value() == pytest.approx(published, 0.005)


@pytest.mark.parametrize("name", ["power plant", "Pantheon+", "wells"])
def test_real_tables_are_proven_near_optimal(name, data):
    plain, priced = designs.efficiencies(tables.TABLES[name](), ["the target"])
    assert plain > 0.99
    assert priced > 0.97


def test_a_large_pool_gets_a_true_bound_and_keeps_its_limits(tiny_shortlist, rng):
    pool, groups = rng.standard_t(4, (200, 3)), rng.integers(3, size=200)
    picks = fal.select(fal.Factors(), pool, 2, strategy=fal.DOptimal())
    best = max(
        precision("D", np.eye(3), pool, pair) for pair in itertools.combinations(range(200), 2)
    )
    assert 0.4 < picks.efficiency <= precision("D", np.eye(3), pool, picks.indices) / best
    rules = [fal.PerGroup(groups, least=3, most=5), fal.Spacing(1.0), fal.Include([0])]
    picks = fal.select(fal.Factors(), pool, cost=1 + groups, budget=24, constraints=rules)
    assert set(np.bincount(groups[picks.indices])) <= {3, 4, 5}
    assert 0 in picks.indices
    assert picks.cost == (1 + groups[picks.indices]).sum() <= 24
    assert (
        min(np.linalg.norm(a - b) for a, b in itertools.combinations(pool[picks.indices], 2)) >= 1
    )


def test_replicates_on_a_line_are_proven_best():
    picks = classical(LINE, GRID, 10, replicates=True)
    assert sorted(GRID[picks.indices]) == [-1] * 5 + [1] * 5
    assert picks.efficiency > 0.999
    assert "proven efficiency" in repr(picks)


def test_a_spacing_on_a_dense_grid_also_when_it_barely_fits():
    times = 2_459_000 + np.linspace(0, 7, 701)
    for minimum in (0.5, 1.0):
        picks = classical(LINE, times, 8, "b", constraints=fal.Spacing(minimum))
        expected = [0, 0.5, 1, 1.5, 5.5, 6, 6.5, 7] if minimum < 1 else range(8)
        assert np.sort(times[picks.indices]) - 2_459_000 == pytest.approx(expected)


def test_a_plate_takes_the_best_temperature():
    pool = pd.DataFrame(
        {"dose": np.tile(np.linspace(0, 1, 120), 3), "heat": np.repeat([20, 60, 40], 120)}
    )
    source = fal.assume(lambda p, row: p[0] + p[1] * row["dose"] * row["heat"], np.zeros(2))
    picks = classical(source, pool, 96, constraints=[fal.SameLevel("heat")])
    assert set(pool["heat"][picks.indices]) == {60}
    assert len(set(picks.indices)) == 96
    assert picks.efficiency > 0.99


def test_until_takes_the_fewest_or_the_cheapest_or_says_what_is_reachable():
    for goal in (0.9, 0.5, 0.4):
        squares = np.cumsum(np.sort(GRID**2)[::-1])[1::2]  # pairs of opposite points are best
        enough = 2 * (np.argmax(squares >= goal**-2) + 1)
        picks = classical(LINE, GRID, target="b", until=goal)
        assert picks.stderr <= goal
        assert len(picks) in (enough - 1, enough)
        assert len(picks) == 2 or classical(LINE, GRID, len(picks) - 1, "b").stderr > goal
    assert len(classical(LINE, GRID, target="b", until=0.1, replicates=True)) == 100
    assert len(classical(LINE.condition(GRID), GRID, target="b", until=0.5)) == 0
    pool, cost = GRID[::2], 1 + 10 * GRID[::2] ** 4
    subsets = (list(b) for n in range(2, 12) for b in itertools.combinations(range(11), n))
    least = min(cost[b].sum() for b in subsets if len(b) * pool[b].var() >= 0.9**-2)
    picks = classical(LINE, pool, target="b", until=0.9, cost=cost)
    assert picks.stderr <= 0.9
    assert picks.cost == pytest.approx(least, 0.1)
    with pytest.raises(
        fal.InfeasibleError, match=f"all 21 candidates.* {(GRID @ GRID) ** -0.5:.3g} for b"
    ):
        classical(LINE, GRID, target="b", until=0.1)
    with pytest.raises(fal.InfeasibleError, match=r"3 picks.* 0.707 for b"):
        classical(LINE, GRID, target="b", until=0.5, constraints=fal.Spacing(1.0))


@pytest.mark.parametrize("keep", [0.0, 0.6, 0.9, 1.0])
def test_value_is_traded_against_a_share_of_the_information(keep, rng):
    pool, value = rng.normal(size=(14, 3)), rng.normal(size=14)
    batches = list(map(list, itertools.combinations(range(14), 4)))
    gains = np.array([precision("D", np.eye(3), pool, batch) for batch in batches]) - 1
    kept = [
        batch
        for batch, gain in zip(batches, gains, strict=True)
        if gain >= keep * gains.max() - 1e-9
    ]
    picks = fal.select(fal.Factors(), pool, 4, strategy=fal.DOptimal(), value=value, keep=keep)
    assert sorted(picks.indices) in kept
    assert value[picks.indices].sum() >= max(value[batch].sum() for batch in kept) - 0.3


def test_a_gaussian_process_gets_constraints_exchange_and_a_bound():
    def kernel(a, b):
        return jnp.exp(-((a[:, None] - b[None]) ** 2) / 0.5)

    pool, source = np.linspace(-1, 1, 11), fal.gaussian_process(kernel, [0.35], [1.0], scatter=0.5)
    errors = {
        b: np.mean(source.condition(pool[list(b)]).stderr(pool) ** 2)
        for b in itertools.combinations(range(11), 2)
    }
    picks = fal.select(source, pool, 2)
    assert picks.stderr**2 == pytest.approx(min(errors.values()))
    assert picks.efficiency > 0.7
    apart = fal.select(source, pool, 2, constraints=fal.Spacing(1.9))  # which the bound ignores
    assert 0.5 < apart.efficiency <= min(errors.values()) / apart.stderr**2 < 0.95
    picks = fal.select(source, pool, 2, constraints=[fal.Spacing(1.7), fal.Include([10])])
    assert tuple(sorted(picks.indices)) == min([(0, 10), (1, 10)], key=errors.get)
    assert len(fal.select(source, pool, until=min(errors.values()) ** 0.5 + 1e-4)) == 2


def test_an_ensemble_gets_them_too(ensemble, rng):
    pool = rng.uniform(-2, 2, (100, 2))
    picks = fal.select(ensemble, pool, 10, constraints=fal.PerGroup(pool[:, 0] > 0, most=5))
    assert (pool[picks.indices, 0] > 0).sum() == 5
    assert picks.efficiency > 0.9


GROUPS = np.arange(21) % 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"n": 5, "constraints": [fal.PerGroup(GROUPS, least=2), fal.Spacing(0.01)]},
            r"meets PerGroup\(least=2\) together with n = 5\.",
        ),
        (
            {"n": 4, "constraints": [fal.Spacing(1), fal.Include([0])]},
            r"meets Spacing\(1\) together with n = 4\.",
        ),
        (
            {"n": 3, "constraints": [fal.Spacing(1), fal.Include([0, 1])]},
            r"included rows together with Spacing\(1\)\.",
        ),
        ({"n": 3, "cost": 2, "budget": 5}, "budget of 5 together with n = 3"),
        ({"cost": 2, "budget": 1}, "meets the budget of 1"),
        ({"n": 8, "constraints": fal.SameLevel(GROUPS)}, "largest has 7 candidates, and n is 8"),
        ({"n": 2, "constraints": fal.Include([3]), "exclude": [3]}, "must include row 3, but"),
        ({"n": 2, "constraints": fal.PerGroup(GROUPS, least={7: 1})}, "group 7"),
        ({"n": 2, "constraints": fal.Spacing(0.1), "strategy": fal.Random()}, "Random takes no"),
        ({"n": 2, "constraints": ["spacing"]}, "A constraint must be"),
        ({"budget": 3}, "Pass cost="),
        ({"budget": 3, "cost": GRID}, "cost must be positive.*row 0"),
        ({"until": -1}, "until must be"),
        ({"n": 2, "value": GRID}, "keep="),
        ({}, "how many"),
    ],
)
def test_a_clash_or_a_bad_argument_is_named(options, message):
    with pytest.raises(fal.InputError, match=message):
        classical(LINE, GRID, **options)


def test_a_budget_buys_enough_cheap_picks_and_no_useless_ones():
    pool = np.vstack([10 * np.eye(3), np.eye(3) + 0.1, np.zeros((5, 3))])
    cost = np.array([3, 3, 3, 2, 2, 2, *[0.1] * 5])
    picks = fal.select(fal.assume(plane, np.zeros(3)), pool, cost=cost, budget=6.4)
    assert sorted(picks.indices) == [3, 4, 5]
