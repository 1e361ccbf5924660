"""The information state for a Gaussian process, which has no rows of finite length.

The posterior covariance of the pool is never formed. Only its diagonal is stored, and a column is
computed when its candidate is picked, as in a pivoted Cholesky decomposition. The covariance is
held as the prior covariance minus S'S, where S has a row for each labelled and each picked input.

The criteria are those of `criteria.py`. For a candidate with the noise variance n, the quadratic
form g'Σg is its posterior variance over n, and g'ΣWΣg is its mean squared covariance with the
prediction points over n.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Protocol, Self, TypeAlias

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from fisheral.arrays import STATIC, pytree
from fisheral.information.criteria import Criterion, DCriterion, LCriterion, QuadraticForms, total
from fisheral.information.state import InformationState, RunningScores
from fisheral.linalg import lapack
from fisheral.linalg.semidefinite import resolution
from fisheral.typing import Array, Float, Index, Int, Mask, PerCandidate, Scalar, Shaped

KernelInputs: TypeAlias = tuple[Shaped[Array, "example ..."], ...]
"""The columns of x that a kernel reads."""

ByBlock: TypeAlias = Float[Array, "block candidate"]
PriorColumn: TypeAlias = Callable[[Index], ByBlock]


class CandidateInputs(NamedTuple):
    """A process's candidates: their inputs, and the known errors of their labels."""

    x: KernelInputs
    error: PerCandidate

    def take(self, which: slice | Shaped[Array, " _"]) -> "CandidateInputs":
        return jax.tree.map(lambda leaf: leaf[which], self)


class Process(Protocol):
    """What the state needs of a Gaussian process. Blocks are draws of its hyperparameters."""

    @property
    def whiten(self) -> Float[Array, "block known known"]:
        """W such that W'W is the inverse covariance of the known labels. S is W·`with_known`."""

    def diagonal(self, x: KernelInputs) -> ByBlock:
        """Return the prior variances."""

    def gram(self, a: KernelInputs, b: KernelInputs) -> Float[Array, "block a b"]:
        """Return the prior covariance of two sets of inputs."""

    def with_known(self, x: KernelInputs) -> Float[Array, "block known example"]:
        """Return the prior covariance of the labelled and pending inputs with these."""

    def noise(self, error: PerCandidate) -> ByBlock:
        """Return the variances of the labels' noise."""

    def prior_column(self, x: KernelInputs) -> PriorColumn:
        """Return the function from an index into `x` to that column of the prior covariance.

        It is a pytree if JAX can trace the kernel.
        """

    def given(self, inputs: CandidateInputs) -> Self:
        """Return the process once these candidates have been measured."""


class KernelCovariance(NamedTuple):
    """The posterior covariance of the candidates, given the labels and the picks so far.

    Attributes:
        prior: the prior variances.
        variance: the posterior variances.
        noise: the labels' noise variances.
        stack: S, with spare rows of zeros for further updates.
        signs: for each row of S, -1 if it removed an earlier pick and 1 otherwise.
        used: the number of rows of S that are in use.
        cross: the posterior covariance with the prediction points, if there are any.
    """

    prior: ByBlock
    variance: ByBlock
    noise: ByBlock
    stack: Float[jax.Array, "block row candidate"]
    signs: Float[jax.Array, " row"]
    used: Index
    cross: Float[Array, "block candidate point"] | None

    @property
    def criterion(self) -> Criterion:
        """The I-criterion if there are prediction points, and otherwise the D-criterion."""
        # Only the criterion's formula for a gain is used, and `forms` stands in for its L.
        return DCriterion() if self.cross is None else LCriterion(np.ones((1, 1, 1)))

    def forms(self) -> QuadraticForms:
        """Return the quadratic forms from which `criterion` computes each candidate's gain."""
        variance = jnp.maximum(self.variance, 0)
        if self.cross is None:
            return ((variance / self.noise)[:, None, None],)
        squares = jnp.square(self.cross).sum(axis=2)
        squares *= self._label_precision(variance, self.noise, self.prior) > 0
        # A label may be free of noise, since the I-criterion's gain has a limit there.
        floats = jnp.finfo(variance.dtype)
        noise = jnp.maximum(self.noise, floats.eps**2 * self.prior + floats.tiny)
        return tuple((a / noise)[:, None, None] for a in (squares / self.cross.shape[2], variance))

    def step(self, index: Index, column: ByBlock, sign: Scalar) -> tuple[ByBlock, Array | None]:
        """Compute the rank-one update of the covariance for a pick or its removal.

        Args:
            index: the candidate.
            column: its prior covariance with all candidates.
            sign: 1 for a pick, or -1 for a removal.

        Returns:
            The update vector at the candidates, and at the prediction points if there are any. For
            a pick, it is the posterior covariance with the candidate divided by the standard
            deviation of its label.
        """
        explained = (self.stack[:, :, index] * self.signs[None])[:, None] @ self.stack
        variance, *rest = (part[:, index, None] for part in (self.variance, self.noise, self.prior))
        scale = jnp.sqrt(self._label_precision(sign * variance, *rest))
        at_points = None if self.cross is None else _row_apart(self.cross, index) * scale
        return (column - explained[:, 0]) * scale, at_points

    def after(self, step: ByBlock, at_points: Array | None, sign: Scalar) -> "KernelCovariance":
        """Return the covariance after the update that `step` computed."""
        cross = self.cross
        if cross is not None and at_points is not None:
            cross -= step[..., None] * (sign * at_points)[:, None]
        return self._replace(
            variance=jnp.maximum(self.variance - sign * step**2, 0),
            stack=self.stack.at[:, self.used].set(step),
            signs=self.signs.at[self.used].set(sign),
            used=self.used + 1,
            cross=cross,
        )

    @staticmethod
    def _label_precision(variance: Array, noise: Array, prior: Array) -> Array:
        """Return the reciprocal of a label's variance, or 0 if the label is already determined."""
        floor = resolution(prior.dtype) * prior
        return jnp.where(variance + noise > floor, 1 / jnp.maximum(variance + noise, floor), 0)


Rule: TypeAlias = Callable[[KernelCovariance], PerCandidate]


@jax.jit
def gains(covariance: KernelCovariance) -> PerCandidate:
    """Return the fall in the criterion that each candidate would bring."""
    criterion = covariance.criterion
    return criterion.gain(criterion.score(covariance.forms()), len(covariance.prior))


@jax.jit
def variances(covariance: KernelCovariance) -> PerCandidate:
    """Return each candidate's posterior variance, summed over blocks."""
    return jnp.maximum(covariance.variance, 0).sum(axis=0)


@pytree
@dataclass(frozen=True)
class KernelScores(RunningScores):
    """The scores that `rule` gives, as the covariance follows picks and removals."""

    covariance: KernelCovariance
    prior_column: PriorColumn
    rule: Rule = field(metadata=STATIC)

    def update(self, index: Index, sign: Scalar = 1.0, eligible: Mask | bool = True) -> Self:
        before = self.covariance
        step, at_points = before.step(index, self.prior_column(index), sign)
        after = before.after(step, at_points, sign)
        # Taking out a label that has no noise would divide by zero.
        exact = (after.noise[:, index] < 1e-6 * after.prior[:, index]).any()
        stale = (after.used == len(after.signs)) | (exact & (sign < 0))
        return replace(self, scores=self.rule(after), stale=stale, covariance=after)


class _HostKernelScores(KernelScores):
    """For a kernel in NumPy. This is not a pytree, so the loop over picks is not compiled."""

    def update(self, index: Index, sign: Scalar = 1.0, eligible: Mask | bool = True) -> Self:
        step = _step(self.covariance, index, self.prior_column(index), sign)
        after = _after_in_place(self.covariance, *step, sign)
        return replace(self, scores=np.asarray(self.rule(after)), covariance=after)


_step = jax.jit(KernelCovariance.step)
_after_in_place = jax.jit(KernelCovariance.after, donate_argnums=0)


@pytree
@dataclass(frozen=True)
class KernelState(InformationState):
    """A Gaussian process and some candidates.

    Attributes:
        process: the process, given its labels.
        candidates: what may be measured.
        points: where the I-criterion averages the variance. With `None` the criterion is D, which
            here is -log det(I + N⁻¹K) for a design with the noise N and the covariance K.
        room: how many updates the scores can follow before they go stale.
        rule: what the scores are, which by default is the criterion's gains.
        gram: the candidates' prior covariance, if they are few enough to store it.
    """

    process: Process
    candidates: CandidateInputs
    points: KernelInputs | None
    room: int = field(metadata=STATIC)
    rule: Rule = field(default=gains, metadata=STATIC)
    gram: Float[Array, "block candidate candidate"] | None = None

    @property
    def size(self) -> int:
        return len(self.candidates.error)

    def value(self, weights: PerCandidate) -> Scalar:
        chex.assert_shape(weights, (self.size,))
        process, (x, error) = self.process, self.candidates
        explained = process.whiten @ process.with_known(x)
        noise = jnp.maximum(process.noise(error), resolution(explained.dtype) * process.diagonal(x))
        # The square root of a weight has no derivative at zero, although the criterion has one.
        scale = jnp.sqrt((weights[None] + jnp.finfo(noise.dtype).tiny ** 0.5) / noise)[..., None]
        covariance = scale * (process.gram(x, x) - explained.mT @ explained) * scale.mT
        whiten = lapack.whitening(jnp.eye(self.size, dtype=noise.dtype)[None] + covariance)
        if self.points is None:
            return 2 * jnp.log(jnp.diagonal(whiten, axis1=1, axis2=2)).sum()
        at_points = process.whiten @ process.with_known(self.points)
        cross = whiten @ (scale * (process.gram(x, self.points) - explained.mT @ at_points))
        left = process.diagonal(self.points) - (at_points**2).sum(axis=1) - (cross**2).sum(axis=1)
        return left.mean(axis=1).sum()

    def sensitivities(self) -> PerCandidate:
        return _sensitivities(self.covariance())

    def given(self, members: Int[Array, " pick"]) -> Self:
        """This factors the kernel matrix again on the host, so it cannot be traced."""
        return replace(self, process=self.process.given(self.candidates.take(members)))

    def scores(self, covariance: KernelCovariance | None = None) -> KernelScores:
        """A caller that has built `covariance()` in pieces may pass it."""
        covariance = covariance or self.covariance()
        if self.gram is None:
            column = self.process.prior_column(self.candidates.x)
        else:
            column = Partial(_stored_column, self.gram)
        if isinstance(column, Partial):
            return KernelScores(self.rule(covariance), covariance, column, self.rule)
        return _HostKernelScores(np.asarray(self.rule(covariance)), covariance, column, self.rule)

    def covariance(self) -> KernelCovariance:
        """Compute the candidates' posterior covariance, in the form that picks update."""
        process, (x, error) = self.process, self.candidates
        points = self.points and (process.gram(x, self.points), process.with_known(self.points))
        parts = process.diagonal(x), process.noise(error), process.whiten, process.with_known(x)
        return _covariance(*parts, points or None, self.room)


@partial(jax.jit, static_argnames="room")
def _covariance(
    prior: ByBlock,
    noise: ByBlock,
    whiten: Float[Array, "block known known"],
    with_known: Float[Array, "block known candidate"],
    points: tuple[Float[Array, "block candidate point"], Float[Array, "block known point"]] | None,
    room: int,
) -> KernelCovariance:
    explained = whiten @ with_known
    stack = jnp.pad(explained, ((0, 0), (0, room), (0, 0)))
    variance = prior - jnp.square(explained).sum(axis=1)
    cross = None if points is None else points[0] - explained.mT @ (whiten @ points[1])
    signs = jnp.ones(stack.shape[1], stack.dtype)
    return KernelCovariance(
        prior, variance, noise, stack, signs, jnp.int32(explained.shape[1]), cross
    )


@jax.jit
def _sensitivities(covariance: KernelCovariance) -> PerCandidate:
    return total(covariance.forms()[0])


def _row_apart(
    cross: Float[Array, "block candidate point"], index: Index
) -> Float[Array, "block point"]:
    """Read one row in a step of its own.

    XLA would otherwise fuse the read into the update of `cross`, and copy all of it to be safe.
    """
    return jax.lax.cond(index >= 0, lambda: cross[:, index], lambda: jnp.zeros_like(cross[:, 0]))


def _stored_column(gram: Float[Array, "block candidate candidate"], index: Index) -> ByBlock:
    return gram[:, index]
