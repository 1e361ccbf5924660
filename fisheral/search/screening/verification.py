"""Replay a run of picks against many candidates at once, to find any that would have won."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, pad
from fisheral.information.criteria import Criterion, QuadraticForms, UpdateVectors, project
from fisheral.information.woodbury import TIE, tie_edge
from fisheral.pools.pool import Chunk, Pool
from fisheral.runtime.devices import sharded
from fisheral.search.passes import RoundedBasis, forms_of
from fisheral.search.shortlist import SLOTS

STRIDE = 16
"""Picks per matrix product."""

NEVER = SLOTS

_FLOOR = 8.0
"""In units of the smallest float: added to scores so that zeros tie, too."""


class SpeculativePicks(NamedTuple):
    """Picks that are the best of a shortlist, and not yet known to be the best of the pool."""

    positions: np.ndarray
    scores: np.ndarray
    tops: np.ndarray  # the highest score at each pick, with which that pick ties
    steps: UpdateVectors

    def head(self, count: int) -> "SpeculativePicks":
        return jax.tree.map(lambda column: column[:count], self)


def first_violated(violations: np.ndarray) -> np.ndarray:
    """The first pick that each threat may beat, or `NEVER`."""
    return (NEVER - np.maximum(violations, 0).astype(np.int16)).astype(np.int16)


def verify(
    criterion: Criterion,
    rounded: RoundedBasis,
    run: SpeculativePicks,
    pool: Pool,
    positions: Iterable[np.ndarray] | None = None,
    forms: dict[int, QuadraticForms] | None = None,
) -> Iterator[tuple[Chunk, np.ndarray]]:
    """The threat from this process's candidates, or those at `positions`. Rounding only raises it.

    Below 1, a threat is the candidate's highest score relative to a pick's. From 1 up, its whole
    part tells the first pick that it may beat, and its fraction by how much. One number holds both
    because XLA fuses the loop only if it has one result.

    `rounded` is the frame before the first pick, and `forms` are the chunks' if already known.
    """
    dtype, count, devices = rounded.dtype, len(run.positions), pool.devices
    ties = (run.tops, -TIE), (run.scores, TIE)
    edges = np.stack([tie_edge(criterion, own, pool.terms, width) for own, width in ties], axis=1)
    inverses = np.zeros((SLOTS, 2), dtype)
    inverses[:count] = 1 / np.maximum(
        edges, np.array([_FLOOR / 2, _FLOOR * 2]) * np.finfo(dtype).tiny
    )
    steps = np.zeros((SLOTS, len(run.steps), *pool.shape), dtype)
    steps[:count] = np.stack(run.steps, axis=1)
    picks = pad(run.positions, SLOTS)
    shards = pool.chunk_size // devices.count * np.arange(devices.count)[:, None]
    fixed = devices.copy(
        (criterion, rounded.whitening.weights, steps, inverses, count, dtype.type(rounded.rounding))
    )

    def work(chunk: Chunk) -> Array:
        if forms:
            rows, own = chunk.rows, forms[chunk.span.start]
        else:
            own = _forms(devices, rounded.whitening, rows := devices.shard(chunk.rows))
        return _verify(devices, rows, own, (chunk.before(picks) - shards).astype(np.int32), *fixed)

    return pool.scan(work, positions)


_forms = sharded((None, 0), 3)(forms_of)


@sharded((0, 3, 0, *[None] * 6), 0)
def _verify(
    rows: Array,
    forms: QuadraticForms,
    cuts: Array,
    criterion: Criterion,
    weights: Array,
    steps: Array,
    inverses: Array,
    count: Array,
    margin: Array,
) -> Array:
    """Rows before `cuts[0, t]` beat pick t by a tie, 1 / `inverses[t, 0]`; later rows need more."""
    rows = rows.astype(steps.dtype)
    size, blocks, height, width = rows.shape
    order = jnp.arange(size, dtype=jnp.int32)
    slack = margin * criterion.leverage(forms)
    padding = jnp.eye(height, dtype=rows.dtype)[None, :, :, None] * slack[None, None, None]
    forms = (forms[0] + weights[0].max() * padding, *(form - padding for form in forms[1:]))
    floor = _FLOOR * float(jnp.finfo(rows.dtype).tiny)
    codes = NEVER - jnp.arange(SLOTS, dtype=rows.dtype)

    def one_pick(
        state: tuple[QuadraticForms, Array], pick: tuple[Array, ...]
    ) -> tuple[tuple[QuadraticForms, Array], None]:
        (forms, violation), (seen, inverse, cut, code) = state, pick
        ratio = (criterion.score(forms) + floor) * jnp.where(order < cut, inverse[0], inverse[1])
        mark = jnp.where(ratio < 1, ratio, code + jnp.minimum((ratio - 1) / 4, 0.99))
        return (criterion.advance(forms, tuple(seen)), jnp.maximum(violation, mark)), None

    def one_stride(i: Array, state: tuple[QuadraticForms, Array]) -> tuple[QuadraticForms, Array]:
        vectors, *rest = (
            jax.lax.dynamic_slice_in_dim(a, i * STRIDE, STRIDE)
            for a in (steps, inverses, cuts[0], codes)
        )
        seen = project(jnp.moveaxis(vectors, 2, 0).reshape(blocks, -1, width), rows)
        seen = jnp.moveaxis(seen.reshape(blocks, STRIDE, -1, height, height, size), 0, 2)
        return jax.lax.scan(one_pick, state, (seen, *rest), unroll=blocks * height == 1)[0]

    violation = jax.lax.fori_loop(
        0, -(-count // STRIDE), one_stride, (forms, jnp.zeros_like(slack))
    )[1]
    # With this much rounding, the forms of several rows say nothing.
    return jnp.where(((slack < 0.1) | (height == 1)) & ~jnp.isnan(violation), violation, NEVER)
