"""The information state for a model that is only roughly right.

In units of its noise, a label is the model plus a departure r'w plus an error of variance v. The
features r are known, and w is standard normal. The estimate is the plain one, which ignores both,
so to first order its error has the mean square

    S = ΣBΣ + KK',    with Σ = M⁻¹ and K = ΣC − Γ.

Here M = Σ gg' is the information, B = Σ v gg' and C = Σ gr'. The first term is the sandwich
covariance (White, 1982). The second is the squared bias (Box and Draper, 1959), measured from the
fit to the whole pool, on which the features have the regression coefficients Γ.

The criterion is the trace or the log determinant of V = L'SL, averaged over the blocks. It is not
convex, and a label can raise it, so the scores are computed anew after every pick.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import STATIC, identity_like, namespace, pytree
from fisheral.information.state import InformationState, RunningScores
from fisheral.linalg import lapack
from fisheral.linalg.elimination import Form, inverse_form
from fisheral.typing import (
    Array,
    Float,
    Index,
    Int,
    Mask,
    PerCandidate,
    Scalar,
    Square,
    TargetJacobian,
)

_LEAST_SCORE = -0.999
"""Scores are kept above -1, by which a search marks the candidates that are not allowed."""

ByFeature = Float[Array, "block dimension feature"]


class Units(NamedTuple):
    """Candidates as the state needs them. They lie on the last axis, which makes it vector code.

    Attributes:
        rows: the information rows g.
        features: the departure's features r, which all blocks share.
        variances: the factor v by which each label's noise variance exceeds the model's.
    """

    rows: Float[Array, "block row dimension candidate"]
    features: Float[Array, "row feature candidate"]
    variances: PerCandidate

    def mean_squares(self) -> Form:
        """Return the mean square rr' + vI of each label's departure and error."""
        identity = namespace(self).eye(len(self.features), dtype=self.features.dtype)
        noise = identity[None, :, :, None] * self.variances[None, None, None]
        return noise + _gram(self.features[None], self.features[None])

    def take(self, indices: Int[Array, " _"]) -> "Units":
        """Return the candidates with these indices."""
        return Units._make(part.take(indices, axis=-1) for part in self)


class Sums(NamedTuple):
    """The sums M, B and C over the rows of a design."""

    information: Square
    noise: Square
    cross: ByFeature

    def plus(self, units: Units, weights: PerCandidate) -> "Sums":
        """Add each unit as often as its weight says. A weight of -1 removes it."""
        blocks, height, width, count = units.rows.shape

        def flat(rows: Array) -> Float[Array, "block dimension row*candidate"]:
            return rows.swapaxes(1, 2).reshape(blocks, width, height * count)

        weighted = units.rows * weights[None, None, None]
        features = units.features.swapaxes(1, 2).reshape(1, height * count, units.features.shape[1])
        return Sums(
            self.information + flat(weighted) @ flat(units.rows).mT,
            self.noise + flat(weighted * units.variances[None, None, None]) @ flat(units.rows).mT,
            self.cross + flat(weighted) @ features,
        )


class _Errors(NamedTuple):
    """The terms of the estimate's error: Σ, ΣBΣ, the features' fitted coefficients ΣC, and K."""

    covariance: Square
    sandwich: Square
    coefficients: ByFeature
    bias: ByFeature

    def mean_square(self, targets: TargetJacobian) -> Float[Array, "block target target"]:
        bias = targets.mT @ self.bias
        return targets.mT @ self.sandwich @ targets + bias @ bias.mT


@pytree
@dataclass(frozen=True)
class MisspecifiedState(InformationState):
    """A design so far, and some candidates. The coordinates must make M well conditioned.

    Attributes:
        units: the candidates.
        sums: the sums over the rows so far, in which a prior counts as unbiased information.
        pool_coefficients: Γ.
        targets: L. Under a log determinant, a column of zeros is ignored.
        offset: a constant that is added to a log determinant.
        repeats: what the mean over the blocks is multiplied by. Other criteria add a source's own
            blocks, of which this state may have fewer or more.
        is_log_det: whether the criterion is the log determinant of V, and not its trace.
        is_compiled: whether the scores are JAX arrays even if the state holds NumPy ones.
    """

    units: Units
    sums: Sums
    pool_coefficients: ByFeature
    targets: TargetJacobian
    repeats: int = field(metadata=STATIC)
    offset: Scalar = 0.0
    is_log_det: bool = field(default=False, metadata=STATIC)
    is_compiled: bool = field(default=True, metadata=STATIC)

    @property
    def size(self) -> int:
        return len(self.units.variances)

    def with_units(self, units: Units) -> Self:
        """Return the state once each of these units, which need not be candidates, is labelled."""
        ones = namespace(units).ones_like(units.variances)
        return replace(self, sums=self.sums.plus(units, ones))

    def given(self, members: Int[Array, " pick"]) -> Self:
        return self.with_units(self.units.take(members))

    def loss(self) -> Scalar:
        """Evaluate the criterion for the rows so far."""
        xp, errors = namespace(self), self.errors()
        if self.is_log_det:
            diagonal = xp.diagonal(self._whitening(errors), axis1=1, axis2=2)
            return self.repeats * (self.offset - 2 * xp.log(diagonal).sum(axis=1).mean())
        return self.repeats * xp.trace(errors.mean_square(self.targets), axis1=1, axis2=2).mean()

    def value(self, weights: PerCandidate) -> Scalar:
        chex.assert_shape(weights, (self.size,))
        return replace(self, sums=self.sums.plus(self.units, weights)).loss()

    def sensitivities(self) -> PerCandidate:
        return -jax.grad(self.value)(jnp.zeros_like(self.units.variances))

    def scores(self) -> "MisspecifiedScores":
        return _scores(self) if self.is_compiled else MisspecifiedScores.start(self)

    def errors(self) -> _Errors:
        """Compute the terms of the estimate's error for the rows so far."""
        whiten = lapack.inverse_cholesky(self.sums.information)
        covariance = whiten.mT @ whiten
        coefficients = covariance @ self.sums.cross
        sandwich = covariance @ self.sums.noise @ covariance
        return _Errors(covariance, sandwich, coefficients, coefficients - self.pool_coefficients)

    def gains(self, own: Form) -> PerCandidate:
        """Compute the criterion's mean fall over the blocks if each candidate is labelled next.

        A label with the rows G moves the estimate by k times its residual, where
        k = ΣG'(I + GΣG')⁻¹. If the residual has the mean square T, and its product with the
        estimate's error has the mean -c, then S becomes S − kc' − ck' + kTk'. This is the update
        of a Kalman filter whose gain is not the optimal one (Joseph's form).

        Args:
            own: the candidates' `Units.mean_squares`.
        """
        (rows, features, _), errors = self.units, self.errors()
        targets = self.targets @ self._whitening(errors).mT if self.is_log_det else self.targets
        coefficients, bias = errors.coefficients, targets.mT @ errors.bias
        identity = namespace(rows).eye(rows.shape[1], dtype=rows.dtype)[None, :, :, None]

        def on_rows(matrix: Array) -> Float[Array, "block row _ candidate"]:
            return matrix[:, None] @ rows

        def on_features(matrix: Array) -> Float[Array, "block row _ candidate"]:
            product = matrix.reshape(1, -1, matrix.shape[2]) @ features
            return product.reshape(len(features), *matrix.shape[:2], -1).swapaxes(0, 1)

        shrinkage = inverse_form(identity + _gram(on_rows(errors.covariance), rows))[0]
        steps = _product(shrinkage, on_rows(targets.mT @ errors.covariance))
        with_error = on_rows(targets.mT @ errors.sandwich + bias @ coefficients.mT)
        with_error -= on_features(bias)
        of_prediction = on_rows(errors.sandwich + coefficients @ coefficients.mT) / 2
        half = _gram(of_prediction - on_features(coefficients), rows)
        residual = own + half + half.swapaxes(1, 2)
        squares, cross = _gram(steps, steps), _gram(steps, with_error)
        if not self.is_log_det:
            return (2 * identity * cross - squares * residual).sum(axis=(1, 2)).mean(axis=0)
        # V = I gets the determinant det U · det(k'k + DU⁻¹D'), with U = T − c'c and D = I − k'c.
        inverse, log_det = inverse_form(residual - _gram(with_error, with_error))
        kept = identity - cross
        return -(log_det + inverse_form(squares + _gram(_product(kept, inverse), kept))[1]).mean(0)

    def _whitening(self, errors: _Errors) -> Float[Array, "block target target"]:
        """Return the inverse of the Cholesky factor of V."""
        mean_square, is_unused = (
            errors.mean_square(self.targets),
            ~self.targets.any(axis=1, keepdims=True),
        )
        return lapack.inverse_cholesky(mean_square + identity_like(mean_square) * is_unused)


@pytree
@dataclass(frozen=True)
class MisspecifiedScores(RunningScores):
    """The gains of `state` in multiples of `unit`. `own` caches its units' mean squares."""

    state: MisspecifiedState
    unit: Scalar
    own: Form

    @classmethod
    def start(cls, state: MisspecifiedState) -> Self:
        """Score from scratch. A trace's gains become shares of its present value."""
        xp = namespace(state)
        unit = xp.ones((), state.targets.dtype) if state.is_log_det else xp.asarray(state.loss())
        return cls(state.units.variances, state, unit, state.units.mean_squares())._scored()

    def update(self, index: Index, sign: Scalar = 1.0, eligible: Mask | bool = True) -> Self:
        xp = namespace(self.state)
        unit = self.state.units.take(xp.reshape(index, 1))
        sums = self.state.sums.plus(unit, xp.full_like(unit.variances, sign))
        return replace(self, state=replace(self.state, sums=sums))._scored()

    def gain(self, score: Array) -> Array:
        return self.unit * score

    def _scored(self) -> Self:
        scores = self.state.repeats * self.state.gains(self.own) / self.unit
        xp = namespace(scores)
        scores *= abs(scores) > 64 * xp.finfo(scores.dtype).eps  # so that no budget buys rounding
        return replace(self, scores=xp.fmax(scores, _LEAST_SCORE))


_scores = jax.jit(MisspecifiedScores.start)


def _gram(left: Array, right: Array) -> Form:
    """Return each candidate's matrix left·right', for arrays (block, row, column, candidate)."""
    if namespace(left, right) is np:  # this way forms no array of all the products
        return np.einsum("brkc,bskc->brsc", left, right)
    return (left[:, :, None] * right[:, None]).sum(axis=3)


def _product(left: Form, right: Array) -> Float[Array, "block row _ candidate"]:
    """Return each candidate's matrix left·right."""
    return _gram(left, right.swapaxes(1, 2))
