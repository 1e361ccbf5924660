"""Two-level orthogonal arrays, and the shards of rows that they split into halves."""

import hashlib
import heapq
from typing import NamedTuple

import numpy as np

from fisheral.arrays import bucket
from fisheral.errors import InputError
from fisheral.tables.columns import Columns, named_codes
from fisheral.typing import Float, Int, PerRow, Positions

MOST_SHARDS = 4096

_Signs = Int[np.ndarray, "shard pair"]


def orthogonal_array(shards: int) -> _Signs:
    """OA(M): M rows of M − 1 balanced, mutually orthogonal columns of ±1. M is a power of two.

    The arrays nest: the first m − 1 columns are OA(m) on the row's number modulo m.
    """
    from scipy.linalg import hadamard

    if not isinstance(shards, int | np.integer) or shards not in 2 ** np.arange(1, 13):
        raise InputError(
            f"shards must be a power of two from 2 to {MOST_SHARDS}, such as 64; got {shards!r}."
        )
    return hadamard(int(shards), np.int8)[:, 1:]


class Shards(NamedTuple):
    """The assignment of labelled rows to the rows of an orthogonal array.

    Attributes:
        numbers: each labelled row's shard.
        groups: a code for the group that it must stay with, or −1 if there are no groups.
    """

    numbers: Int[np.ndarray, " example"]
    groups: Int[np.ndarray, " example"]

    def extended(
        self, groups: Int[np.ndarray, " new_example"], count: int, rng: np.random.Generator
    ) -> "Shards":
        """Add rows with these group codes to the `count` shards.

        A group that is already known keeps its shard. The others go, largest first, each to the
        shard that has the fewest rows so far. Ties are broken at random.
        """
        units = np.where(groups < 0, -1 - np.arange(len(groups)), groups)
        codes, first, unit_of_row, sizes = np.unique(
            units, return_index=True, return_inverse=True, return_counts=True
        )
        known = dict(zip(self.groups.tolist(), self.numbers.tolist(), strict=True)) | {-1: -1}
        shards = np.array([known.get(code, -1) for code in codes.tolist()], np.int64)
        placed = np.concatenate([self.numbers, shards[unit_of_row]])
        loads = np.bincount(placed[placed >= 0], minlength=count).tolist()
        heap = sorted(zip(loads, rng.permutation(count).tolist(), range(count), strict=True))
        waiting = np.flatnonzero(shards < 0)
        waiting = rng.permutation(waiting[np.argsort(first[waiting])])
        for unit in waiting[np.argsort(-sizes[waiting], kind="stable")].tolist():
            load, tie_breaker, shard = heap[0]
            shards[unit] = shard
            heapq.heapreplace(heap, (load + int(sizes[unit]), tie_breaker, shard))
        return Shards(np.append(self.numbers, shards[unit_of_row]), np.append(self.groups, groups))

    def half(self, array: _Signs, member: int) -> Positions:
        """Return a member's rows. Members 2j and 2j + 1 take the + and − halves of column j."""
        return np.flatnonzero(array[self.numbers, member // 2] == 1 - 2 * (member % 2))

    def balance(self, array: _Signs) -> Float[np.ndarray, " pair"]:
        """2√(n₊n₋) / n for each column, which undoes the extra variance of unequal halves."""
        share = np.bincount(self.numbers, minlength=len(array)) @ (array > 0) / len(self.numbers)
        return 2 * np.sqrt(share * (1 - share))


def deal_shards(
    shards: PerRow, groups: PerRow, table: Columns, rng: np.random.Generator
) -> tuple[Shards, int]:
    """Assign the rows of a table to shards, given the arguments of `half_sample`.

    Returns:
        The assignment, and the number M of rows of the orthogonal array. If the user named each
        row's shard, M is the next power of two, and some of its shards may be empty.
    """
    if np.ndim(shards) or isinstance(shards, str):
        if groups is not None:
            raise InputError("Pass groups or each row's own shard, not both.")
        codes = group_codes(shards, table, "shards")
        _, first, shard_of_row = np.unique(codes, return_index=True, return_inverse=True)
        if not 2 <= len(first) <= MOST_SHARDS:
            raise InputError(
                f"shards names {len(first)} shard(s), and 2 to {MOST_SHARDS} are needed. "
                "Pass many small sets as groups."
            )
        count = bucket(len(first), 2)
        # A half has count / 2 places, so it never holds every shard.
        places = rng.permutation(count)[np.argsort(np.argsort(first))]
        return Shards(places[shard_of_row], codes), count
    count = len(orthogonal_array(shards))
    codes = group_codes(groups, table, "groups")
    if (units := table.size if groups is None else len(np.unique(codes))) < count:
        raise InputError(
            f"There are {units} {'rows' if groups is None else 'groups'} for {count} shards. "
            "Each shard needs one: label more, or pass a smaller power of two as shards."
        )
    empty = np.empty(0, np.int64)
    return Shards(empty, empty).extended(codes, count, rng), count


def group_codes(groups: PerRow, table: Columns, name: str) -> Int[np.ndarray, " example"]:
    """Return a code for each row's group, or −1 throughout if `groups` is `None`.

    A code is a hash of the group's name, so that a later table gives a group the same code.
    """
    if groups is None:
        return np.full(table.size, -1)
    codes, names = named_codes(groups, table, name)
    texts = (str(int(one) if isinstance(one, float) and one.is_integer() else one) for one in names)
    digests = (hashlib.blake2b(text.encode(), digest_size=7).digest() for text in texts)
    return np.array([int.from_bytes(digest) for digest in digests], np.int64)[codes]
