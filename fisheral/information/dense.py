"""The information state for candidates that are given by their information rows."""

from dataclasses import dataclass, replace
from typing import Self

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Bool, Int

from fisheral.arrays import cond, pytree
from fisheral.information.criteria import Criterion, project
from fisheral.information.state import InformationState, RunningScores
from fisheral.information.woodbury import WoodburyScores, score_rows
from fisheral.linalg.factorization import (
    Inverse,
    compact,
    invert,
    join,
    qr_update,
    rank_tolerance,
    stacked,
    weighted,
)
from fisheral.typing import Array, InformationFactor, PerCandidate, Rows, Scalar


@pytree
@dataclass(frozen=True)
class DenseState(InformationState):
    """The information R'R, to which measuring a candidate with the rows G adds G'G.

    Only `value` allows R to be singular.
    """

    criterion: Criterion
    root: InformationFactor
    rows: Rows

    @property
    def size(self) -> int:
        return len(self.rows)

    def value(self, weights: PerCandidate) -> Scalar:
        """The value is infinite if the design leaves a target, or for D any parameter, unknown."""
        chex.assert_shape(weights, (self.size,))
        tolerance, targets = rank_tolerance(self.rows.dtype), self.criterion.targets
        root = qr_update(*jax.lax.stop_gradient((self.root, weighted(self.rows, weights))))
        inverse = Inverse.of(root, tolerance)
        if targets is None:
            unknown = inverse.null_space.any()
        else:
            unknown = inverse.not_estimable(targets, tolerance, self.criterion.jointly).any()
        # Information on the null space changes no estimable target, and makes the factor regular.
        filler = inverse.null_space * inverse.scale[:, None]
        # The square root of a weight has no derivative at zero, although the criterion has one.
        rows = weighted(self.rows, weights + jnp.finfo(root.dtype).tiny ** 0.5)
        value = self.criterion.value(join(self.root, stacked(rows), filler))
        return jnp.where(unknown, jnp.inf, value)

    def sensitivities(self) -> PerCandidate:
        whiten = invert(self.root)
        factor = whiten @ self.criterion.sensitivity_factor(whiten)
        return (project(factor.mT, self.rows) ** 2).sum(axis=(0, 1, 2))

    def given(
        self, members: Int[Array, " pick"], present: Bool[Array, " pick"] | None = None
    ) -> Self:
        """Members for which `present` is false are left out."""
        rows = self.rows[members] if present is None else weighted(self.rows[members], present)
        return replace(self, root=qr_update(self.root, rows)) if len(members) else self

    def scores(self) -> WoodburyScores:
        """With NumPy arrays the basis is found on the host, so no decomposition is compiled."""
        criterion = self.criterion.compact()
        return score_rows(criterion, criterion.whitening(self.root), compact(self.rows))

    def refreshed(
        self, running: RunningScores, members: Int[Array, " pick"], present: Bool[Array, " pick"]
    ) -> RunningScores:
        return cond(running.stale, lambda _: self.given(members, present).scores(), running)
