"""Replay a run of picks against many candidates at once, to find any that would have won."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.design.anchor import Screen
from fisheral.design.arrays import Array, pad
from fisheral.design.criteria import Criterion, Forms, Steps
from fisheral.design.pool import Pool
from fisheral.design.recurrence import TIE, tie_edge
from fisheral.design.sweep import SLOTS

STRIDE = 16
"""Picks per matrix product."""

NEVER = SLOTS


class Run(NamedTuple):
    """Picks that are the best of a shortlist, and not yet known to be the best of the pool."""

    positions: np.ndarray
    scores: np.ndarray
    steps: Steps

    def head(self, count: int) -> "Run":
        return jax.tree.map(lambda column: column[:count], self)


class Verdict(NamedTuple):
    """Per candidate: the first pick that it may beat, or `NEVER`, and its highest score relative
    to a pick's."""

    first: np.ndarray
    threat: np.ndarray


def replay(
    criterion: Criterion,
    screen: Screen,
    run: Run,
    pool: Pool,
    positions: np.ndarray | None,
    forms: list[Forms] | None = None,
) -> Verdict:
    """The verdict on the candidates at `positions`, or on all. Rounding only ever adds suspects.

    `screen` is the frame before the first pick, and `forms` are the candidates' if already known.
    """
    dtype, count = screen.frame.whiten.dtype, len(run.positions)
    edges = np.stack(
        [tie_edge(criterion, run.scores, pool.terms, w) for w in (-TIE, TIE)], axis=1
    )
    edges[:, 1] = np.maximum(edges[:, 1], np.finfo(dtype).tiny)
    edges = jax.device_put(
        np.pad(edges, ((0, SLOTS - count), (0, 0)), constant_values=np.inf).astype(dtype)
    )
    steps = np.zeros((SLOTS, len(run.steps), *pool.shape), dtype)
    steps[:count] = np.stack(run.steps, axis=1)
    on_device = jax.device_put(steps)
    earlier = pad(
        run.positions if positions is None else np.searchsorted(positions, run.positions), SLOTS
    )

    parts, start = [], 0
    for i, (real, rows) in enumerate(pool.chunks(positions)):
        own = screen.forms(rows) if forms is None else forms[i]
        cuts = np.clip(earlier - start, 0, real).astype(np.int32)
        parts.append(
            _replay(
                criterion, screen.frame.weights, rows, own, on_device, edges, cuts, count, screen.rounding)
        )
        start += real
    return Verdict(*(np.concatenate(column)[:start] for column in zip(*parts, strict=True)))


@jax.jit
def _replay(
    criterion: Criterion,
    weights: Array,
    rows: Array,
    forms: Forms,
    steps: Array,
    edges: Array,
    cuts: Array,
    count: Array,
    margin: Array,
) -> tuple[Array, Array]:
    """A row before `cuts[t]` beats pick t by reaching `edges[t, 0]`, a later one `edges[t, 1]`."""
    rows = rows.astype(steps.dtype)
    order = jnp.arange(len(rows), dtype=jnp.int32)
    slack = margin * criterion.leverage(forms)
    padding = jnp.eye(rows.shape[2], dtype=rows.dtype)[None, :, :, None] * slack[None, None, None]
    forms = (forms[0] + weights[0].max() * padding, *(form - padding for form in forms[1:]))

    def one_pick(forms: Forms, seen: Array) -> tuple[Forms, Array]:
        return criterion.advance(forms, tuple(seen)), criterion.score(forms)

    def one_stride(i: Array, state: tuple[Forms, Array, Array]) -> tuple[Forms, Array, Array]:
        forms, first, threat = state
        vectors, bars, cut = (
            jax.lax.dynamic_slice_in_dim(a, i * STRIDE, STRIDE) for a in (steps, edges, cuts)
        )
        seen = jnp.einsum("tmbqd,cbrd->tmbqrc", vectors, rows)
        forms, scores = jax.lax.scan(one_pick, forms, seen, unroll=rows.shape[1:3] == (1, 1))
        beats = ~(scores < jnp.where(order[None] < cut[:, None], bars[:, :1], bars[:, 1:]))
        picks = (i * STRIDE + jnp.arange(STRIDE)).astype(jnp.int32)[:, None]
        first = jnp.minimum(first, jnp.where(beats & (picks < count), picks, NEVER).min(axis=0))
        return forms, first, jnp.maximum(threat, (scores / bars[:, 1:]).max(axis=0))

    # With this much rounding the forms say nothing.
    first = jnp.where(slack < 0.1, NEVER, 0).astype(jnp.int32)
    _, first, threat = jax.lax.fori_loop(
        0, -(-count // STRIDE), one_stride, (forms, first, jnp.zeros_like(slack))
    )
    return first, jnp.where(jnp.isnan(threat), jnp.inf, threat)
