"""Verify speculative greedy picks against many candidates at once.

The picks' update vectors are known, so matrix products give each candidate's score at every pick of
the run. A candidate that would have beaten a pick is a violator. Margins for rounding err towards
reporting a violation, which the caller then decides in float64.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import pad
from fisheral.information.criteria import Criterion, QuadraticForms, UpdateVectors, project
from fisheral.information.state import TIE
from fisheral.pools.pool import Chunk, Pool
from fisheral.runtime.devices import sharded
from fisheral.search.passes import RoundedBasis, forms_of
from fisheral.search.sweep import SLOTS
from fisheral.typing import Array, Float, Index, Int, PerCandidate, Positions, Rows, Scalar

STRIDE = 16
"""The number of picks that one matrix product verifies."""

NEVER = SLOTS
"""What `first_violated` returns for a candidate that beats no pick."""


_FLOOR = 8.0
"""This multiple of the smallest normal float is added to scores, so that zeros also tie."""


class SpeculativePicks(NamedTuple):
    """A run of greedy picks from a shortlist, not yet known to be the best of the whole pool.

    Attributes:
        positions: their positions in the pool.
        scores: each one's score when it was picked.
        top_scores: the shortlist's highest score at each pick, with which that pick ties.
        steps: the update vectors, each as (pick, block, row, dimension).
    """

    positions: Positions
    scores: Float[Array, " pick"]
    top_scores: Float[Array, " pick"]
    steps: UpdateVectors

    def head(self, count: int) -> "SpeculativePicks":
        """Return the first `count` picks."""
        return jax.tree.map(lambda column: column[:count], self)


def first_violated(violations: Float[np.ndarray, "..."]) -> Int[np.ndarray, "..."]:
    """Decode violations from `verify` into the first pick that each may beat, or `NEVER`."""
    return (NEVER - np.maximum(violations, 0).astype(np.int16)).astype(np.int16)


def verify(
    criterion: Criterion,
    rounded: RoundedBasis,
    run: SpeculativePicks,
    pool: Pool,
    positions: Iterable[Positions] | None = None,
    forms: dict[int, QuadraticForms] | None = None,
) -> Iterator[tuple[Chunk, Float[np.ndarray, " candidate"]]]:
    """Compute how close each of this process's candidates comes to beating a pick of `run`.

    The result for a candidate is its violation, which rounding can only raise. Below 1, it is the
    largest ratio of its score to the score that would beat a pick. From 1 up, its whole part is
    `NEVER` minus the index of the first pick that it may beat, and its fraction grows with the
    margin. One number holds both because XLA fuses the loop only if it has a single result.

    Args:
        criterion: what the picks minimise.
        rounded: the whitening basis before the first pick.
        run: the picks.
        pool: the candidates' rows.
        positions: arrays of ascending positions to verify against; by default all.
        forms: the chunks' quadratic forms by their first position, if they are already known.

    Returns:
        An iterator over chunks, each with its violations, padding included.
    """
    dtype, count, devices = rounded.dtype, len(run.positions), pool.devices
    ties = (run.top_scores, -TIE), (run.scores, TIE)
    thresholds = np.stack(
        [criterion.tie_edge(scores, pool.terms, width) for scores, width in ties], axis=1
    )
    inverse_thresholds = np.zeros((SLOTS, 2), dtype)
    inverse_thresholds[:count] = 1 / np.maximum(
        thresholds, np.array([_FLOOR / 2, _FLOOR * 2]) * np.finfo(dtype).tiny
    )
    steps = np.zeros((SLOTS, len(run.steps), *pool.shape), dtype)
    steps[:count] = np.stack(run.steps, axis=1)
    picks = pad(run.positions, SLOTS)
    shard_starts = pool.chunk_size // devices.count * np.arange(devices.count)[:, None]
    on_devices = devices.copy(
        (
            criterion,
            rounded.whitening.weights,
            steps,
            inverse_thresholds,
            count,
            dtype.type(rounded.rounding),
        )
    )

    def work(chunk: Chunk) -> Array:
        if forms:
            rows, chunk_forms = chunk.rows, forms[chunk.span.start]
        else:
            chunk_forms = _forms(devices, rounded.whitening, rows := devices.shard(chunk.rows))
        return _verify(
            devices,
            rows,
            chunk_forms,
            (chunk.before(picks) - shard_starts).astype(np.int32),
            *on_devices,
        )

    return pool.scan(work, positions)


_forms = sharded((None, 0), 3)(forms_of)


@sharded((0, 3, 0, *[None] * 6), 0)
def _verify(
    rows: Rows,
    forms: QuadraticForms,
    cuts: Int[Array, "1 slot"],
    criterion: Criterion,
    weights: Float[Array, "form block dimension"],
    steps: Float[Array, "slot form block row dimension"],
    inverse_thresholds: Float[Array, "slot 2"],
    count: Index,
    margin: Scalar,
) -> PerCandidate:
    """Compute the violations of one chunk; see `verify`.

    The rows before `cuts[0, t]` precede pick t in the pool, so they beat it with a tie, at the
    score 1 / `inverse_thresholds[t, 0]`. Later rows must exceed a tie, with the score in column 1.
    """
    rows = rows.astype(steps.dtype)
    size, blocks, height, width = rows.shape
    order = jnp.arange(size, dtype=jnp.int32)
    slack = margin * criterion.leverage(forms)
    allowance = jnp.eye(height, dtype=rows.dtype)[None, :, :, None] * slack[None, None, None]
    forms = (forms[0] + weights[0].max() * allowance, *(form - allowance for form in forms[1:]))
    floor = _FLOOR * float(jnp.finfo(rows.dtype).tiny)
    codes = NEVER - jnp.arange(SLOTS, dtype=rows.dtype)

    def one_pick(
        state: tuple[QuadraticForms, Array], pick: tuple[Array, ...]
    ) -> tuple[tuple[QuadraticForms, Array], None]:
        (forms, violation), (projections, inverse, cut, code) = state, pick
        ratio = (criterion.score(forms) + floor) * jnp.where(order < cut, inverse[0], inverse[1])
        encoded = jnp.where(ratio < 1, ratio, code + jnp.minimum((ratio - 1) / 4, 0.99))
        return (criterion.advance(forms, tuple(projections)), jnp.maximum(violation, encoded)), None

    def one_stride(i: Array, state: tuple[QuadraticForms, Array]) -> tuple[QuadraticForms, Array]:
        vectors, *rest = (
            jax.lax.dynamic_slice_in_dim(a, i * STRIDE, STRIDE)
            for a in (steps, inverse_thresholds, cuts[0], codes)
        )
        projections = project(jnp.moveaxis(vectors, 2, 0).reshape(blocks, -1, width), rows)
        projections = jnp.moveaxis(
            projections.reshape(blocks, STRIDE, -1, height, height, size), 0, 2
        )
        return jax.lax.scan(one_pick, state, (projections, *rest), unroll=blocks * height == 1)[0]

    violation = jax.lax.fori_loop(
        0, -(-count // STRIDE), one_stride, (forms, jnp.zeros_like(slack))
    )[1]
    # With this much rounding the forms of several rows are meaningless, so such a candidate is
    # reported as a violator of the first pick.
    return jnp.where(((slack < 0.1) | (height == 1)) & ~jnp.isnan(violation), violation, NEVER)
