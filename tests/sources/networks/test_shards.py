import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fisheral as fal
from fisheral.sources.networks.shards import deal_shards, group_codes
from fisheral.tables.columns import Columns


def deal(size, shards, groups=None, seed=0):
    return deal_shards(shards, groups, Columns.of(np.zeros(size), "x"), np.random.default_rng(seed))


@pytest.mark.parametrize("size", [4, 16, 128])
def test_every_pair_of_columns_holds_each_pair_of_signs_equally_often(size):
    array = fal.orthogonal_array(size)
    assert array.shape == (size, size - 1)
    for a in (1, -1):
        for b in (1, -1):
            counts = (array == a).T.astype(int) @ (array == b)
            assert (counts[~np.eye(size - 1, dtype=bool)] == size // 4).all()
    smaller = fal.orthogonal_array(size // 2)
    assert (array[:, : size // 2 - 1] == smaller[np.arange(size) % (size // 2)]).all()


@settings(max_examples=25)
@given(st.integers(16, 300), st.integers(0, 99))
def test_shards_are_even_and_halves_are_complementary(size, seed):
    shards, count = deal(size, 16, seed=seed)
    assert np.ptp(np.bincount(shards.numbers, minlength=16)) <= 1
    array = fal.orthogonal_array(count)
    assert sorted([*shards.half(array, 6), *shards.half(array, 7)]) == list(range(size))


def test_the_seed_shuffles():
    first, again, other = (deal(640, 64, seed=seed)[0].numbers for seed in (0, 0, 1))
    assert (first == again).all()
    assert (first == other).mean() < 0.1
    assert (first[:64] == first[64:128]).mean() < 0.2


def test_groups_stay_together_also_when_more_rows_come(rng):
    groups = rng.integers(40, size=500)
    shards, _ = deal(500, 8, groups)
    later = np.array([3.0, 7.0, 99.0, 99.0])
    codes = group_codes(later, Columns.of(later, "x"), "groups")
    numbers = shards.extended(codes, 8, rng).numbers
    assert (numbers[:500] == shards.numbers).all()
    assert len(set(zip([*groups, *later], numbers, strict=True))) == 41
    assert np.ptp(np.bincount(numbers)) < 15


@pytest.mark.parametrize("files", [3, 5, 8, 33])
def test_own_shards_of_any_count_and_size_give_unbiased_variances(files, rng):
    names = np.array([f"part-{i}" for i in rng.integers(files, size=400) ** 2 // files])
    shards, count = deal(400, names)
    assert len(set(zip(names, shards.numbers, strict=True))) == len(set(shards.numbers))
    array = fal.orthogonal_array(count)
    for column, balance in enumerate(shards.balance(array)):
        plus, minus = (len(shards.half(array, 2 * column + side)) for side in (0, 1))
        assert balance**2 * (1 / plus + 1 / minus) / 4 == pytest.approx(1 / 400)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((40, 64), "40 rows for 64 shards"),
        ((40, 8, np.arange(40) % 3), "3 groups for 8 shards"),
        ((40, 12), "power of two"),
        ((40, 8.0), "power of two"),
        ((40, np.zeros(40)), "1 shard"),
        ((40, np.arange(39)), r"\(39,\), but x has 40"),
        ((40, np.arange(40), np.arange(40)), "not both"),
        ((4, 2, [1, 2, np.nan, 3]), "blank at row 2"),
    ],
)
def test_bad_shards_are_named(arguments, message):
    with pytest.raises(fal.InputError, match=message):
        deal(*arguments)
