"""Every candidate's score, kept current as rows are picked or taken out: one read a pick.

The recurrence subtracts, so it loses digits as scores fall. It tracks how many, and says when to
start again from a QR root with sums of squares.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import Array, cond, namespace
from fisheral.information.criteria import (
    Criterion,
    QuadraticForms,
    UpdateVectors,
    WhiteningBasis,
    total,
)
from fisheral.linalg.factorization import qr_update

TIE = 1e-9
"""Gains this close, relatively, tie, and the lowest index wins."""


class Basis(NamedTuple):
    """What stays fixed between two fresh starts."""

    whitening: WhiteningBasis
    rotated: Array
    peaks: tuple[Array, Array]  # bounds on the numerators and denominators, which set the rounding


class Running(NamedTuple):
    """What each pick changes."""

    matrices: QuadraticForms
    forms: QuadraticForms
    scores: Array
    stale: Array


def restart(
    criterion: Criterion, root: Array, rows: Array, members: Array, present: Array
) -> tuple[Basis, Running]:
    """Score `rows` afresh, with those of `members` that are `present` added to `root`."""
    if len(members):
        root = qr_update(root, rows[members] * present.astype(rows.dtype)[:, None, None, None])
    return scored(criterion, criterion.whitening(root), rows)


def scored(criterion: Criterion, whitening: WhiteningBasis, rows: Array) -> tuple[Basis, Running]:
    """Score `rows` as sums of squares."""
    rotated = whitening.rotate(rows)
    forms = whitening.forms(rotated)
    peaks = whitening.weights[0].max() * criterion.leverage(forms).max(), total(forms[-1]).max()
    running = Running(
        whitening.matrices(), forms, criterion.exact_score(whitening, rotated), jnp.array(False)
    )
    return Basis(whitening, rotated, peaks), running


def update(
    criterion: Criterion, basis: Basis, running: Running, index: Array, sign: Array, eligible: Array
) -> tuple[Running, UpdateVectors]:
    """Add (sign 1) or take out (-1) a candidate. Its steps are (block, row, dimension)."""

    def one_row(matrices: QuadraticForms, row: Array) -> tuple[QuadraticForms, Any]:
        images = tuple((row[:, None] @ matrix[..., 0])[:, 0] for matrix in matrices)
        sizes = tuple((image[:, None] @ row[..., None])[:, 0] for image in images)
        steps = criterion.steps(images, sizes, sign)
        leverage = criterion.leverage(tuple(size.T[None, None] for size in sizes))  # by block
        moved = criterion.advance(matrices, tuple(s[:, None, :, None] for s in steps), sign)
        return moved, (steps, leverage)

    picked = basis.rotated[..., index].transpose(2, 0, 1)
    matrices, (by_row, leverages) = jax.lax.scan(
        one_row, running.matrices, picked, unroll=len(picked) == 1
    )
    steps = tuple(step.swapaxes(0, 1) for step in by_row)
    blocks, width, height, count = basis.rotated.shape
    seen = jnp.concatenate(steps, axis=1) @ basis.rotated.reshape(blocks, width, -1)
    seen = seen.reshape(blocks, len(steps), height, height, count)
    forms = criterion.advance(running.forms, tuple(seen[:, i] for i in range(len(steps))), sign)
    scores = criterion.score(forms)

    top = jnp.where(eligible, scores, 0).max()
    budget = 1e5 if scores.dtype == jnp.float64 else 1e2
    sound = basis.peaks[0] + top * basis.peaks[1] <= budget * top
    # Taking out a row that carries most of a direction divides by almost nothing.
    sound &= (sign > 0) | (leverages.max() < 1 - 1e-4)
    return Running(matrices, forms, scores, ~sound), steps


def follow(
    criterion: Criterion,
    root: Array,
    rows: Array,
    members: Array,
    present: Array,
    state: tuple[Basis, Running],
    index: Array,
    sign: int,
    eligible: Array,
) -> tuple[Basis, Running]:
    """`update`, then `restart` if it is due. `present` describes the batch after the change."""
    running, _ = update(criterion, *state, index, sign, eligible)
    return cond(
        running.stale,
        lambda _: restart(criterion, root, rows, members, present),
        (state[0], running),
    )


def first_at_least(scores: Array, bar: Array) -> Array:
    """The lowest index whose score reaches a bar that ties with the highest.

    On a CPU this is far faster than `argmax`. But float32 has no room for ties: there, rounding can
    lift the bar above every score.
    """
    xp = namespace(scores)
    if scores.dtype != np.float64:
        return scores.argmax().astype(xp.int32)
    last = len(scores) - 1
    order = xp.arange(len(scores), dtype=xp.float32 if last < 2**24 else xp.int32)
    return xp.where(scores >= bar, order, last).min().astype(xp.int32)


def first_best(scores: Array) -> Array:
    """The lowest index among the scores that tie for the highest."""
    best = scores.max()
    return first_at_least(scores, best - TIE * abs(best))


def tie_edge(criterion: Criterion, score: Array, terms: int, width: float = -TIE) -> Array:
    """The score whose gain differs from this one's by the relative `width`."""
    return criterion.score_of(criterion.gain(score, terms) * (1 + width), terms)


def winner(criterion: Criterion, scores: Array, terms: int) -> Array:
    """The lowest index among those that tie for the best score."""
    return first_at_least(scores, tie_edge(criterion, scores.max(), terms))
