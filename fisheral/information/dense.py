"""The information state for candidates that are given by their information rows.

Its scores follow Woodbury updates, which are the inner step of greedy selection and of exchange and
read the candidates' rows once for each pick. The recurrence subtracts, so it loses digits as the
scores fall. It estimates that loss, and signals when the scores must be computed again from the
information root, as sums of squares.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import chex
import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import STATIC, cond, namespace, pytree, while_loop
from fisheral.information.criteria import (
    Criterion,
    DCriterion,
    QuadraticForms,
    Rotated,
    UpdateVectors,
    WhiteningBasis,
    project,
    total,
)
from fisheral.information.state import InformationState, RunningScores, first_best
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
from fisheral.linalg.semidefinite import explained
from fisheral.linalg.unrolled import matmul
from fisheral.typing import (
    Array,
    Bool,
    Float,
    Index,
    InformationRoot,
    Int,
    Mask,
    PerCandidate,
    Rows,
    Scalar,
    TargetJacobian,
)

Whitened = Float[Array, "block candidate row dimension"]

_STRIDE = 64
"""The most picks whose variances are forecast by one Cholesky factorization."""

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
    rotated = whitening.rotate(rows)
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


@pytree
@dataclass(frozen=True)
class DenseState(InformationState):
    """The information R'R, to which measuring a candidate with the rows G adds G'G.

    Only `value` allows R to be singular.
    """

    criterion: Criterion
    root: InformationRoot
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
        return jnp.where(unknown & ~jnp.isnan(root).any(), jnp.inf, value)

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


@pytree
@dataclass(frozen=True)
class VarianceScores(RunningScores):
    """Each candidate's variance tr(ZΣZ'), where Z is the gradient of its prediction.

    A pick changes Σ by Potter's square-root update, so the variances remain sums of squares.

    Attributes:
        whitened: each candidate's rows times H, where HH' = Σ.
        outputs: how many of those rows, from the first on, are Z.
        added: how many of them, up to the last, a pick adds to the information. They may be Z too.
        is_determinant: whether ties are decided by the D-criterion's gain, log(1 + variance).
    """

    whitened: Whitened
    outputs: int = field(metadata=STATIC)
    added: int = field(metadata=STATIC)
    is_determinant: bool = field(metadata=STATIC)

    @classmethod
    def of(cls, whitened: Whitened, outputs: int, added: int, is_determinant: bool = False) -> Self:
        gradients = whitened[:, :, :outputs]
        variances = namespace(whitened).vecdot(gradients, gradients).sum(axis=(0, 2))
        return cls(variances, whitened, outputs, added, is_determinant)

    def winner(self, scores: PerCandidate) -> Index:
        return DCriterion().winner(scores, 1) if self.is_determinant else first_best(scores)

    def update(self, index: Index, sign: Scalar = 1.0, eligible: Mask | bool = True) -> Self:
        blocks, _, height, width = self.whitened.shape

        def add_row(state: tuple[Index, Whitened]) -> tuple[Index, Whitened]:
            row, whitened = state
            picked = whitened[:, index, row][:, None]
            label_std = (1 + picked @ picked.mT) ** 0.5
            products = whitened.reshape(blocks, -1, width) @ picked.mT
            change = products * (picked / label_std / (1 + label_std))
            return row + 1, whitened - change.reshape(whitened.shape)

        start: tuple[Index, Whitened] = height - self.added, self.whitened
        _, whitened = while_loop(lambda state: state[0] < height, add_row, start)
        return self.of(whitened, self.outputs, self.added, self.is_determinant)


def variance_path(
    root: InformationRoot,
    rows: Float[Array, "pick block row dimension"],
    targets: TargetJacobian,
    tolerance: float,
    jointly: bool,
) -> Float[np.ndarray, "pick+1 target"]:
    """Compute the targets' variances before the first pick and after each one.

    Args:
        root: the information root before the picks, which may be singular.
        rows: the picks' rows in order.
        targets: the targets' gradients L.
        tolerance, jointly: see `Inverse.not_estimable`.

    Returns:
        Variances summed over blocks. They are infinite while a target is not estimable.
    """
    (count, blocks, height, width), path = rows.shape, list[Array]()
    while len(path) <= count:
        inverse, start = Inverse.of(root, tolerance), len(path)
        path.append(before := inverse.variances(targets, tolerance, jointly))
        part = rows[start : start + _STRIDE].astype(np.float64)
        # Subtracting explained variance works up to the first pick that raises the rank or is so
        # informative that digits would cancel. From there the factor is inverted again.
        scaled = part / inverse.scale[None, :, None]
        in_null_space = np.square(scaled @ inverse.null_space.mT).sum(axis=(1, 2, 3))
        whitened = part @ inverse.whiten
        safe = (in_null_space <= tolerance**2 * np.square(scaled).sum(axis=(1, 2, 3))) & (
            np.square(whitened).sum(axis=(1, 2, 3)).cumsum() < 1e6
        )
        steps = int(safe.cumprod().sum())
        whitened = whitened[:steps].swapaxes(0, 1).reshape(blocks, steps * height, width)
        reductions = explained(
            np.eye(steps * height) + whitened @ whitened.mT, whitened @ inverse.whiten.mT @ targets
        )
        reductions = (
            np.square(reductions).reshape(blocks, steps, height, len(before)).sum(axis=(0, 2))
        )
        path += list(before - reductions.cumsum(axis=0))
        if len(path) <= count:
            root = qr_update(root, rows[start : len(path)])
    return np.array(path)
