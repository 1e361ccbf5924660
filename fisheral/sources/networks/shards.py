"""Two-level orthogonal arrays, and the shards of rows that they split into halves."""

import hashlib
import heapq
from typing import Any, NamedTuple

import numpy as np

from fisheral.arrays import bucket
from fisheral.errors import InputError
from fisheral.tables.columns import Columns, named_codes

MOST_SHARDS = 4096


def orthogonal_array(shards: int) -> np.ndarray:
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
    """Each row's shard, and a code for the group that it must stay with."""

    numbers: np.ndarray
    groups: np.ndarray

    @classmethod
    def of(
        cls, shards: Any, groups: Any, table: Columns, rng: np.random.Generator
    ) -> tuple["Shards", int]:
        """From a count, or from the user's own shard for each row. Also gives the array's size."""
        if np.ndim(shards) or isinstance(shards, str):
            if groups is not None:
                raise InputError("Pass groups or each row's own shard, not both.")
            codes = group_codes(shards, table, "shards")
            _, first, which = np.unique(codes, return_index=True, return_inverse=True)
            if not 2 <= len(first) <= MOST_SHARDS:
                raise InputError(
                    f"shards names {len(first)} shard(s), and 2 to {MOST_SHARDS} are needed. "
                    "Pass many small sets as groups."
                )
            count = bucket(len(first), 2)
            # A half has count / 2 places, so it never holds every shard.
            places = rng.permutation(count)[np.argsort(np.argsort(first))]
            return cls(places[which], codes), count
        orthogonal_array(shards)
        codes = group_codes(groups, table, "groups")
        if (units := table.size if groups is None else len(np.unique(codes))) < shards:
            raise InputError(
                f"There are {units} {'rows' if groups is None else 'groups'} for {shards} shards. "
                "Each shard needs one: label more, or pass a smaller power of two as shards."
            )
        nothing = np.empty(0, np.int64)
        return cls(nothing, nothing).extended(codes, int(shards), rng), int(shards)

    def extended(self, groups: np.ndarray, count: int, rng: np.random.Generator) -> "Shards":
        """With more rows. A known group keeps its shard; the others go to the smallest shards."""
        codes, first, which, sizes = np.unique(
            np.where(groups < 0, -1 - np.arange(len(groups)), groups), True, True, True
        )
        known = dict(zip(self.groups.tolist(), self.numbers.tolist(), strict=True))
        known.pop(-1, None)
        homes = np.array([known.get(code, -1) for code in codes.tolist()], np.int64)
        placed = np.concatenate([self.numbers, homes[which][homes[which] >= 0]])
        loads = np.bincount(placed, minlength=count).tolist()
        heap = sorted(zip(loads, rng.permutation(count).tolist(), range(count), strict=True))
        waiting = np.flatnonzero(homes < 0)
        waiting = rng.permutation(waiting[np.argsort(first[waiting])])
        for group in waiting[np.argsort(-sizes[waiting], kind="stable")].tolist():
            load, rank, homes[group] = heap[0]
            heapq.heapreplace(heap, (load + int(sizes[group]), rank, heap[0][2]))
        return Shards(np.append(self.numbers, homes[which]), np.append(self.groups, groups))

    def half(self, array: np.ndarray, member: int) -> np.ndarray:
        """A member's rows. Members 2j and 2j + 1 take the + and − halves of column j."""
        return np.flatnonzero(array[self.numbers, member // 2] == 1 - 2 * (member % 2))

    def balance(self, array: np.ndarray) -> np.ndarray:
        """2√(n₊n₋) / n for each column, which undoes the extra variance of unequal halves."""
        share = np.bincount(self.numbers, minlength=len(array)) @ (array > 0) / len(self.numbers)
        return 2 * np.sqrt(share * (1 - share))


def group_codes(groups: Any, table: Columns, name: str) -> np.ndarray:
    """A code for each row that is the same for the same name in any table; -1 without groups."""
    if groups is None:
        return np.full(table.size, -1)
    codes, names = named_codes(groups, table, name)
    texts = (str(int(one) if isinstance(one, float) and one.is_integer() else one) for one in names)
    digests = (hashlib.blake2b(text.encode(), digest_size=7).digest() for text in texts)
    return np.array([int.from_bytes(digest) for digest in digests], np.int64)[codes]
