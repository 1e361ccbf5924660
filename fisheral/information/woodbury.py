"""Woodbury updates of all candidates' scores as rows join or leave a design, and the tie rule.

This is the inner step of greedy selection and of exchange, and it reads the candidates' rows once
for each pick. The recurrence subtracts, so it loses digits as the scores fall. It estimates that
loss, and signals when the scores must be computed again from the information factor, as sums of
squares.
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
"""Gains within this relative distance count as tied, and the lowest index among them wins."""


class Basis(NamedTuple):
    """The part of the recurrence's state that stays fixed from one restart to the next.

    Attributes:
        whitening: the criterion's basis at the restart.
        rotated: the rows in that basis, as (block, dimension, row, candidate).
        peaks: upper bounds on the scores' numerators and denominators at the restart, which set the
            size of later rounding errors.
    """

    whitening: WhiteningBasis
    rotated: Array
    peaks: tuple[Array, Array]


class Running(NamedTuple):
    """The part of the recurrence's state that each pick changes.

    Attributes:
        matrices: the criterion's N and D, in the whitening basis.
        forms: each candidate's quadratic forms in them.
        scores: each candidate's score.
        stale: whether rounding errors may have grown so large that a restart is due.
    """

    matrices: QuadraticForms
    forms: QuadraticForms
    scores: Array
    stale: Array


def restart(
    criterion: Criterion, root: Array, rows: Array, members: Array, present: Array
) -> tuple[Basis, Running]:
    """Score `rows` from scratch, once the candidates `members[present]` are added to `root`."""
    if len(members):
        root = qr_update(root, rows[members] * present.astype(rows.dtype)[:, None, None, None])
    return scored(criterion, criterion.whitening(root), rows)


def scored(criterion: Criterion, whitening: WhiteningBasis, rows: Array) -> tuple[Basis, Running]:
    """Start the recurrence: score `rows` in the basis `whitening`, as sums of squares."""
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
    """Add one candidate to the design or remove it, and update all scores.

    Args:
        criterion, basis, running: the criterion and the state of its recurrence.
        index: the candidate.
        sign: 1 to add it, or -1 to remove it.
        eligible: a mask of the candidates whose best score must stay accurate.

    Returns:
        The new state, and the update vectors in the whitening basis, as (block, row, dimension).
    """

    def update_with_row(matrices: QuadraticForms, row: Array) -> tuple[QuadraticForms, Any]:
        products = tuple((row[:, None] @ matrix[..., 0])[:, 0] for matrix in matrices)
        row_forms = tuple((product[:, None] @ row[..., None])[:, 0] for product in products)
        steps = criterion.steps(products, row_forms, sign)
        leverage = criterion.leverage(tuple(form.T[None, None] for form in row_forms))  # by block
        updated = criterion.advance(matrices, tuple(s[:, None, :, None] for s in steps), sign)
        return updated, (steps, leverage)

    picked = basis.rotated[..., index].transpose(2, 0, 1)
    matrices, (by_row, leverages) = jax.lax.scan(
        update_with_row, running.matrices, picked, unroll=len(picked) == 1
    )
    steps = tuple(step.swapaxes(0, 1) for step in by_row)
    blocks, width, height, count = basis.rotated.shape
    projections = jnp.concatenate(steps, axis=1) @ basis.rotated.reshape(blocks, width, -1)
    projections = projections.reshape(blocks, len(steps), height, height, count)
    forms = criterion.advance(
        running.forms, tuple(projections[:, i] for i in range(len(steps))), sign
    )
    scores = criterion.score(forms)

    best_score = jnp.where(eligible, scores, 0).max()
    most_cancellation = 1e5 if scores.dtype == jnp.float64 else 1e2
    accurate = basis.peaks[0] + best_score * basis.peaks[1] <= most_cancellation * best_score
    # Removing a row with leverage near 1 divides by almost zero.
    accurate &= (sign > 0) | (leverages.max() < 1 - 1e-4)
    return Running(matrices, forms, scores, ~accurate), steps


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
    """Apply `update` to `state`, and then `restart` if the scores have become stale.

    `members[present]` must be the batch after the change, and `root` the factor without the batch.
    """
    running, _ = update(criterion, *state, index, sign, eligible)
    return cond(
        running.stale,
        lambda _: restart(criterion, root, rows, members, present),
        (state[0], running),
    )


def first_at_least(scores: Array, threshold: Array) -> Array:
    """Return the lowest index whose score reaches `threshold`, which must tie with the highest.

    On a CPU this is far faster than `argmax`. Float32 cannot resolve ties, and its rounding can
    lift the threshold above every score, so there `argmax` is used after all.
    """
    xp = namespace(scores)
    if scores.dtype != np.float64:
        return scores.argmax().astype(xp.int32)
    last = len(scores) - 1
    order = xp.arange(len(scores), dtype=xp.float32 if last < 2**24 else xp.int32)
    return xp.where(scores >= threshold, order, last).min().astype(xp.int32)


def first_best(scores: Array) -> Array:
    """Return the lowest index among the scores within `TIE` of the highest."""
    best = scores.max()
    return first_at_least(scores, best - TIE * abs(best))


def tie_edge(criterion: Criterion, score: Array, terms: int, width: float = -TIE) -> Array:
    """Return the score whose gain is 1 + `width` times the gain of `score`.

    By default that is the lowest score that still ties with `score`.
    """
    return criterion.score_of(criterion.gain(score, terms) * (1 + width), terms)


def winner(criterion: Criterion, scores: Array, terms: int) -> Array:
    """Return the lowest index among the candidates whose gains are within `TIE` of the best."""
    return first_at_least(scores, tie_edge(criterion, scores.max(), terms))
