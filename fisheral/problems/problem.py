"""One selection as a pure pytree, which the core and the studies pass to a strategy."""

from dataclasses import dataclass, field
from functools import cached_property, singledispatch
from typing import Protocol

import jax
import jax.numpy as jnp

from fisheral.arrays import STATIC, cond, keep_rows, pytree
from fisheral.errors import Status
from fisheral.information.criteria import Criterion, ICriterion, LCriterion
from fisheral.information.dense import DenseState, VarianceScores
from fisheral.information.state import InformationState, RunningScores
from fisheral.linalg.factorization import (
    NullSpaceRegularization,
    invert,
    rank_tolerance,
    stacked,
    surely_full_rank,
    triangular,
    weighted,
)
from fisheral.observations.response import Measurement
from fisheral.sources.base import Source
from fisheral.sources.dense import DenseSource, Seen
from fisheral.sources.targets import Target
from fisheral.typing import Array, Flag, Index, InformationRoot, Mask, PRNGKeyArray, PyTree, Rows


class Setting(Protocol):
    """What a criterion may depend on. A `Problem` and a `Request` both provide it."""

    @property
    def target(self) -> Target | None:
        """The quantities of interest, or `None` for all parameters."""

    @property
    def root(self) -> InformationRoot:
        """The factor of the information so far, which may be singular."""

    @property
    def starting_root(self) -> InformationRoot:
        """The same, regularised where it is singular so that a search can start from it."""

    @property
    def tolerance(self) -> float:
        """The relative singular value below which a direction is rounding error."""


@pytree
@dataclass(frozen=True)
class Problem:
    """One selection, as a strategy's `init` receives it.

    Attributes:
        source: what is known.
        pool: the candidates, as a pytree of arrays.
        error: their labels' known standard deviations, as one number or by candidate.
        target: the quantities of interest, or `None` for all parameters.
        mask: true for the candidates that may be picked.
        key: for a strategy that draws.
        n: the number of picks.
        replicates: whether a candidate may be picked more than once.
    """

    source: Source
    pool: PyTree
    error: Array | None
    target: Target | None
    mask: Mask
    key: PRNGKeyArray
    n: int = field(metadata=STATIC)
    replicates: bool = field(metadata=STATIC)

    def measure(self) -> Measurement:
        """Return every candidate's measurement. Masked rows that are not finite become zero."""
        return self._rows[1]

    @property
    def seen(self) -> Seen | None:
        """The factors of the labelled and pending rows, if the source keeps them."""
        return self._rows[0].seen

    @property
    def root(self) -> InformationRoot:
        source, (factors, *_) = self._rows
        return jnp.asarray(source.information(factors.shape[1:]), factors.dtype)

    @property
    def starting_root(self) -> InformationRoot:
        return self._start(None)[0]

    @property
    def tolerance(self) -> float:
        return rank_tolerance(self.measure().factors.dtype)

    def state(self, criterion: Criterion | ICriterion) -> tuple[InformationState, Index]:
        """Return the information state of the pool under a criterion, and a `Status`."""
        rows = self.measure().weighted
        if isinstance(criterion, ICriterion):
            at_points = self.measure()
            if criterion.points is not None:
                at_points = self._rows[0].response.over(criterion.points, None)
            targets = stacked(at_points.factors).mT / len(at_points.factors) ** 0.5
            criterion = LCriterion(targets, jointly=True)
        in_precision = jax.tree.map(lambda leaf: jnp.asarray(leaf, rows.dtype), criterion)
        root, status = self._start(in_precision)
        return DenseState(in_precision, root, rows), status

    def variances(self) -> tuple[RunningScores, Index]:
        """Return the variances of the candidates' predictions as scores, and a `Status`."""
        gradients, rows = self.measure().gradient, self.measure().rows
        both = jnp.concatenate([gradients, rows], axis=2).swapaxes(0, 1)
        whitened = both @ invert(self.starting_root)[:, None]
        return VarianceScores.of(whitened, gradients.shape[2], rows.shape[2]), Status.OK

    def _measure(self) -> tuple[DenseSource, Measurement]:
        """Return a source that has information rows, and the pool's measurement under it."""
        assert isinstance(self.source, DenseSource)
        return self.source, self.source.response.over(self.pool, self.error)

    @cached_property
    def _rows(self) -> tuple[DenseSource, Measurement]:
        source, measurement = self._measure()
        usable = self.mask | jnp.isfinite(measurement.weighted).all(axis=(1, 2, 3))
        fills = {"factors": 0, "noise": 1, "mean": 0, "gradient": 0}
        kept = {name: keep_rows(usable, getattr(measurement, name), fills[name]) for name in fills}
        return source, measurement._replace(**kept)

    def _start(self, criterion: Criterion | None) -> tuple[InformationRoot, Index]:
        """Return `starting_root`, and as a `Status` whether any batch can determine the targets.

        A problem with no picks to make is only evaluated, so its information is left as it is.
        """
        root, tolerance = self.root, self.tolerance
        if not self.n:
            return root, Status.OK

        def regularised(start: tuple[InformationRoot, Flag]) -> tuple[InformationRoot, Flag]:
            average = mean_root(self.measure().rows, self.mask)
            regularization = NullSpaceRegularization.of(root, average, tolerance)
            if criterion is None or criterion.targets is None:
                return regularization.root(), start[1]
            lost = regularization.attainable.not_estimable(
                criterion.targets, tolerance, criterion.jointly
            )
            return regularization.root(), lost.any()

        is_regular = surely_full_rank(root, invert(root), tolerance)
        unchanged: tuple[InformationRoot, Flag] = root, jnp.array(False)
        root, is_lost = cond(~is_regular, regularised, unchanged)
        return root, jnp.where(is_lost, Status.OUT_OF_REACH, Status.OK)


@singledispatch
def problem_class(source: Source) -> type[Problem]:
    """Return the class that joins this source to a pool in the core."""
    return Problem


def mean_root(rows: Rows, mask: Mask) -> InformationRoot:
    """Return the factor of the mean information G'G of the candidates in `mask`."""
    return triangular(stacked(weighted(rows, mask))) / mask.sum().astype(rows.dtype) ** 0.5
