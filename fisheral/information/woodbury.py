"""Woodbury updates of all candidates' scores as their rows join or leave a design.

This is the inner step of greedy selection and of exchange, and it reads the candidates' rows once
for each pick. The recurrence subtracts, so it loses digits as the scores fall. It estimates that
loss, and signals when the scores must be computed again from the information factor, as sums of
squares.
"""

from dataclasses import dataclass, replace
from typing import Self

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Float

from fisheral.arrays import pytree
from fisheral.information.criteria import (
    Criterion,
    QuadraticForms,
    Rotated,
    UpdateVectors,
    WhiteningBasis,
    total,
)
from fisheral.information.state import RunningScores
from fisheral.linalg.unrolled import matmul
from fisheral.typing import Array, Index, Mask, PerCandidate, Rows, Scalar

_MOST_UPDATES = 1024
"""After this many updates the scores count as stale, since small errors add up too."""


@pytree
@dataclass(frozen=True)
class WoodburyScores(RunningScores):
    """A criterion's scores for candidates that are given by their information rows.

    The first four attributes stay as they were when the scores were computed from scratch.

    Attributes:
        criterion: what to minimise.
        whitening: the criterion's basis at that time.
        rotated: the rows in that basis.
        peaks: upper bounds on the scores' numerators and denominators at that time, which set the
            size of later rounding errors.
        matrices: the criterion's N and D now, in the same basis.
        forms: each candidate's quadratic forms in them.
        updates: the number of updates so far.
    """

    criterion: Criterion
    whitening: WhiteningBasis
    rotated: Rotated
    peaks: tuple[Scalar, Scalar]
    matrices: QuadraticForms
    forms: QuadraticForms
    updates: Index

    def gain(self, score: Array) -> Array:
        return self.criterion.gain(score, self._terms)

    def winner(self, scores: PerCandidate) -> Index:
        return self.criterion.winner(scores, self._terms)

    def update(self, index: Index, sign: Scalar = 1.0, eligible: Mask | bool = True) -> Self:
        criterion = self.criterion

        def add_row(
            matrices: QuadraticForms, row: Float[Array, "block dimension"]
        ) -> tuple[QuadraticForms, tuple[UpdateVectors, Array]]:
            products = tuple((row[:, None] @ matrix[..., 0])[:, 0] for matrix in matrices)
            row_forms = tuple((product[:, None] @ row[..., None])[:, 0] for product in products)
            steps = criterion.update_vectors(products, row_forms, sign)
            by_block = criterion.leverage(tuple(form.T[None, None] for form in row_forms))
            updated = criterion.advance(matrices, tuple(s[:, None, :, None] for s in steps), sign)
            return updated, (steps, by_block)

        picked = self.rotated[..., index].transpose(2, 0, 1)
        matrices, results = jax.lax.scan(add_row, self.matrices, picked, unroll=len(picked) == 1)
        by_row, leverages = results
        steps = jnp.concatenate([step.swapaxes(0, 1) for step in by_row], axis=1)
        blocks, width, height, count = self.rotated.shape
        projections = steps @ self.rotated.reshape(blocks, width, -1)
        projections = projections.reshape(blocks, len(by_row), height, height, count)
        forms = criterion.advance(self.forms, jnp.unstack(projections, axis=1), sign)
        scores = criterion.score(forms)

        best_score = jnp.where(eligible, scores, 0).max()
        most_cancellation = 1e5 if scores.dtype == jnp.float64 else 1e2
        accurate = self.peaks[0] + best_score * self.peaks[1] <= most_cancellation * best_score
        # Removing a row with leverage near 1 divides by almost zero.
        accurate &= (sign > 0) | (leverages.max() < 1 - 1e-4)
        return replace(
            self,
            scores=scores,
            stale=~accurate | (self.updates >= _MOST_UPDATES),
            steps=tuple(jnp.split(matmul(steps, self.whitening.whiten.mT), len(by_row), axis=1)),
            matrices=matrices,
            forms=forms,
            updates=self.updates + 1,
        )

    @property
    def _terms(self) -> int:
        return self.rotated.shape[0] * self.rotated.shape[2]


@jax.jit
def score_rows(criterion: Criterion, whitening: WhiteningBasis, rows: Rows) -> WoodburyScores:
    """Start the recurrence: score `rows` in the basis `whitening`, as sums of squares."""
    chex.assert_shape(whitening.weights, (criterion.form_count, rows.shape[1], rows.shape[3]))
    rotated = whitening.rotate(rows.astype(whitening.whiten.dtype))
    forms = whitening.forms(rotated)
    peaks = whitening.weights[0].max() * criterion.leverage(forms).max(), total(forms[-1]).max()
    return WoodburyScores(
        criterion.exact_score(whitening, rotated),
        criterion,
        whitening,
        rotated,
        peaks,
        whitening.matrices(),
        forms,
        jnp.int32(0),
        steps=(jnp.zeros(rows.shape[1:], rotated.dtype),) * criterion.form_count,
    )
