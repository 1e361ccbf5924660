"""One checked call of `select`, as a strategy receives it. The pool may be of any size."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, singledispatch
from typing import NamedTuple

import jax
import numpy as np

from fisheral.arrays import bucket
from fisheral.errors import Argument, InputError, UnidentifiedError
from fisheral.information.criteria import Criterion, DCriterion, ICriterion, LCriterion
from fisheral.information.dense import variance_path
from fisheral.linalg.factorization import Inverse, NullSpaceRegularization, qr_update
from fisheral.models.parameters import Layout
from fisheral.observations.candidates import Candidates, cast
from fisheral.pools.averaging import average_root
from fisheral.pools.positions import Batch, Eligible
from fisheral.problems.outcomes import SampledGains
from fisheral.problems.problem import Problem
from fisheral.runtime.devices import active
from fisheral.search.constraints import Constraints
from fisheral.search.dense import DenseDesignProblem
from fisheral.search.greedy import collected
from fisheral.search.lazy import lazy_greedy
from fisheral.search.problem import DesignProblem
from fisheral.search.variances import VarianceBounds, are_few, narrowed
from fisheral.sources.base import Source
from fisheral.sources.bayes.posterior import Posterior
from fisheral.sources.dense import DenseSource, Seen, check_rows_fit
from fisheral.sources.parts import Parts
from fisheral.sources.targets import Target
from fisheral.typing import (
    Array,
    Float,
    InformationRoot,
    PerRow,
    Positions,
    PyTree,
    Rows,
    TableLike,
    TargetJacobian,
)

_SHARES = tuple(10.0**-k for k in range(10))
"""The shares of one average candidate's information that regularise a singular start, in turn."""

_LEAST_PADDED = 1024


class Forecast(NamedTuple):
    """Standard errors before and after a batch, which are infinite where nothing is determined.

    Attributes:
        names, layout: each target's name, and the pytree in which they go back to the user.
        path: computes the variances before the first pick and after each.
    """

    before: Float[np.ndarray, " target"]
    after: Float[np.ndarray, " target"]
    path: Callable[[], Float[np.ndarray, "pick+1 target"]] | None
    names: tuple[str, ...] = ("the predictions",)
    layout: Layout = Layout.of(0.0)[0]


@dataclass
class Request(ABC):
    """A source and a user's pool. Making one reads and checks the pool.

    Attributes:
        source: what is known.
        parts: the pool.
        error, x_error, dtype, replicates, seed: as for `select`.
        eligible: the candidates that may be picked.
        target: the quantities of interest, or `None` for all parameters.
        points: where predictions are forecast, or `None` for the pool.
        pending: the candidates that are ordered and not yet labelled, which count as information.
        uses_draws: whether gains come from a posterior's draws, where there are any.
        picks: how large the batch may be, to refuse one that the source or memory cannot hold.
    """

    source: Source
    parts: Parts
    error: PerRow
    eligible: Eligible
    x_error: PerRow = None
    dtype: np.dtype | None = None
    target: Target | None = None
    points: TableLike = None
    pending: Positions = field(default_factory=lambda: np.empty(0, np.int64))
    replicates: bool = False
    seed: int = 0
    uses_draws: bool = False
    picks: int = 0

    @abstractmethod
    def __post_init__(self) -> None:
        """Read the pool, and raise `InputError` if the source cannot take it."""

    @property
    @abstractmethod
    def dense(self) -> "DenseRequest":
        """The request in terms of information rows, which for a kernel are an approximation."""

    @property
    def root(self) -> InformationRoot:
        return self.dense.known_root

    @property
    def starting_root(self) -> InformationRoot:
        return self.dense.stage_roots[0]

    @property
    def tolerance(self) -> float:
        return self.dense.source.rank_tolerance(self.dense.candidates.dtype)

    def constraints(self, n: int) -> Constraints:
        """Return the constraints that ask only for `n` picks."""
        return Constraints(n, self.eligible, self.replicates)

    @abstractmethod
    def design_problem(self, criterion: Criterion | ICriterion) -> DesignProblem:
        """Return the problem of minimising `criterion` over the pool.

        Raises:
            UnidentifiedError: if no batch can make the criterion finite.
        """

    @abstractmethod
    def core_problem(self, n: int) -> tuple[Problem, np.dtype]:
        """Return the whole pool, padded, as the core's `Problem`, and its precision."""

    @abstractmethod
    def most_uncertain(self, n: int, diverse: bool) -> Batch:
        """Make greedy picks by `Problem.variances`. If not `diverse`, picks do not change those."""

    @abstractmethod
    def forecast(self, positions: Positions) -> Forecast:
        """Forecast the standard errors of the targets, or else of the predictions, for a batch."""

    @abstractmethod
    def full_pool_forecast(self) -> Forecast | None:
        """Forecast them with every eligible candidate labelled once, if that is cheap."""

    @abstractmethod
    def information_gain(self, about_target: Criterion) -> tuple[float, float, float]:
        """Compute the expected information in the labels of the whole pool, in nats.

        Args:
            about_target: the log determinant of the targets' covariance.

        Returns:
            The gain about the targets or hyperparameters, the gain given those, and the Monte Carlo
            error of the first.
        """


class DenseRequest(Request):
    """For a source with information rows, which are computed in chunks as a search reads them."""

    source: DenseSource
    candidates: Candidates

    def __post_init__(self) -> None:
        self.source, self.candidates = self.parts.candidates(
            self.source, self.error, self.dtype, self.x_error
        )
        if not (self.uses_draws and isinstance(self.source, Posterior)):
            active().together(partial(self.source.check_slopes, self.candidates))
        self.pool = self.candidates.pool("rows", cache=True)
        check_rows_fit(self.pool.shape, 1024 + self.picks)
        self._prediction_roots: dict[int, TargetJacobian] = {}
        if (target := self.target) is None:
            return
        if (constant := ~target.jacobian.any(axis=(0, 1))).any():
            raise UnidentifiedError(
                f"{target.describe(constant)} does not change with any free parameter at their "
                "current values."
            )
        self._require_estimable(LCriterion(target.jacobian), target)

    @property
    def dense(self) -> "DenseRequest":
        return self

    @cached_property
    def known_root(self) -> InformationRoot:
        """The information root of the labelled and the pending rows."""
        root = np.asarray(self.source.information(self.pool.shape), np.float64)
        return qr_update(root, self.pool.take(self.pending)) if len(self.pending) else root

    @cached_property
    def regularization(self) -> NullSpaceRegularization | None:
        """What stands in for missing information, or `None` if none is missing."""
        if self.source.root is None or not Inverse.of(self.root, self.tolerance).null_space.any():
            return None
        average = average_root(self.pool, self.eligible) if self.eligible.count else 0 * self.root
        return NullSpaceRegularization.of(self.root, average, self.tolerance)

    @cached_property
    def stage_roots(self) -> list[InformationRoot]:
        """The roots that the search runs on in turn: `root` alone, unless that is singular.

        A singular root is regularised, less at each stage. Greedy selection starts on the first,
        because almost no regularisation leads it to poor early picks.
        """
        if self.regularization is None:
            return [self.root]
        return [self.regularization.root(share) for share in _SHARES]

    @cached_property
    def conditioned(self) -> DenseSource:
        """The source with the pending rows counted."""
        if not len(self.pending):
            return replace(self.source, root=self.root)
        self.pool.check()  # so that a bad row is named by its place in the pool
        return self.source.with_pending(self.candidates.subset(self.pending))

    @property
    def seen(self) -> Seen:
        """The labelled and the pending rows, without padding."""
        if (seen := self.conditioned.seen) is None:
            shape = self.candidates.shapes.factors.shape[1:]
            return Seen(np.empty((0, *shape)), np.empty((0, *shape[:2])), np.empty(0, bool))
        return Seen(*(np.asarray(part)[np.asarray(seen.mask)] for part in seen))

    def design_problem(self, criterion: Criterion | ICriterion) -> DenseDesignProblem:
        if isinstance(criterion, ICriterion):
            criterion = LCriterion(self._prediction_root(criterion.points), jointly=True)
        if self.target is None or criterion.jointly:
            self._require_estimable(criterion, None)
        blocks, _, width = self.pool.shape
        if criterion.targets is not None:
            rank = blocks * criterion.targets.shape[2]
        elif self.regularization is not None:
            rank = int(self.regularization.attainable.rank.sum())
        else:
            rank = blocks * width
        return DenseDesignProblem(criterion.compact(), self.stage_roots, self.pool, max(1, rank))

    def core_problem(self, n: int) -> tuple[Problem, np.dtype]:
        self.pool.check()
        candidates = self.candidates.whole()
        size = bucket(candidates.size, _LEAST_PADDED)
        source, target = cast((_with_room(self.conditioned), self.target), candidates.dtype)
        mask = np.pad(self.eligible.mask, (0, size - candidates.size))
        x, error = candidates.inputs(slice(None), size)
        key = jax.random.key(self.seed)
        return Problem(source, x, error, target, mask, key, n, self.replicates), candidates.dtype

    def most_uncertain(self, n: int, diverse: bool) -> Batch:
        self.pool.check()
        gradients = self.candidates.pool("gradient", cache=True).in_safe_precision()
        bounds = VarianceBounds(self.starting_root, gradients, self.pool if diverse else None)
        size = gradients.shortlist_size // 4
        return collected(lazy_greedy(bounds, self.eligible.mask, n, self.replicates, size), n)

    def forecast(self, positions: Positions) -> Forecast:
        rows = self.pool.take(positions)
        is_identity = self.source.root is None and not len(self.pending)
        if is_identity and len(rows) and are_few(len(rows), self.pool.shape):
            # A few picks in many dimensions change the variances only within their own span.
            points, inside = narrowed(self._points.pool("gradient").in_safe_precision(), rows)
            jacobian = self._per_output(average_root(points, exact=False).mT)
            forecast = self._forecast(self.source.information(points.shape), inside, jacobian)
            if forecast.after > 1e4 * np.finfo(points.dtype).eps * forecast.before:
                return forecast
        return self._forecast(self.root, rows, self.forecast_jacobian)

    def full_pool_forecast(self) -> Forecast:
        root = average_root(self.pool, self.eligible) * np.sqrt(self.eligible.count)
        return self._forecast(self.root, root[None], self.forecast_jacobian)

    def information_gain(self, about_target: Criterion) -> tuple[float, float, float]:
        """The labels are taken one at a time, by the chain rule for mutual information."""
        if self.regularization is not None:
            raise InputError(
                "The source leaves some parameters undetermined, so any label on them gains "
                "without bound. Give it a prior."
            )

        def joint_gain(criterion: Criterion, target: Target | None) -> float:
            positions = np.arange(self.pool.size)
            sampled = SampledGains.of(self.source, self.candidates, target)
            gains = list(sampled.follow(positions)) if sampled else []
            earlier, rest = np.split(positions, [len(gains)])
            falls = self.design_problem(criterion).in_order(rest, earlier).gains
            return float(sum(gains) + falls.sum() * self.source.block_weight / 2)

        part = whole = joint_gain(DCriterion(), None)
        if self.target is not None:
            part = min(whole, joint_gain(about_target, self.target))
        return part, whole - part, 0.0

    def _forecast(self, root: InformationRoot, rows: Rows, jacobian: TargetJacobian) -> Forecast:
        """Forecast the standard errors once `rows` are added to the information root `root`.

        By the delta method, the variances are the diagonal of L'M⁻¹L for the information M and the
        `jacobian` L. With no target they are summed, which gives the predictions' mean variance.
        """
        target, tolerance, is_summed = self.target, self.tolerance, self.target is None

        def reported(variances: Float[Array, "... column"]) -> Float[np.ndarray, "... target"]:
            if target is None:
                return np.sum(variances, axis=-1, keepdims=True)
            return self.source.calibrated(target, np.asarray(variances))

        def stderr(root: InformationRoot) -> Float[np.ndarray, " target"]:
            variances = Inverse.of(root, tolerance).variances(jacobian, tolerance, is_summed)
            return np.sqrt(reported(variances)).astype(self.candidates.dtype)

        def path() -> Float[np.ndarray, "pick+1 target"]:
            return reported(variance_path(root, rows, jacobian, tolerance, is_summed))

        forecast = Forecast(stderr(root), stderr(qr_update(root, rows)), path)
        return forecast._replace(names=target.names, layout=target.layout) if target else forecast

    @cached_property
    def forecast_jacobian(self) -> TargetJacobian:
        """The gradients of what is forecast: the targets, or else the predictions."""
        if self.target is not None:
            return self.target.jacobian * self.source.block_weight**0.5
        if self._points.plain and id(self.points) in self._prediction_roots:
            return self._per_output(self._prediction_root(self.points))
        is_singular = self.regularization is not None
        return self._per_output(average_root(self._points.pool("gradient"), exact=is_singular).mT)

    def _per_output(self, jacobian: TargetJacobian) -> TargetJacobian:
        """Turn a sum of variances over a prediction's blocks and outputs into their mean."""
        return jacobian / np.sqrt(np.prod(self._points.shapes.gradient.shape[:3]))

    @cached_property
    def _points(self) -> Candidates:
        return self._read(self.points)

    def _read(self, points: TableLike) -> Candidates:
        return (
            self.candidates if points is None else self.source.read(points, "points", self.dtype)[1]
        )

    def _prediction_root(self, points: TableLike) -> TargetJacobian:
        """Return the L for which LL' is the mean of zz' over the factors z at `points`."""
        if id(points) not in self._prediction_roots:
            if (factors := self._read(points).pool("factors")).shape[::2] != self.pool.shape[::2]:
                raise InputError("IOptimal's points must have the same columns as the pool.")
            self._prediction_roots[id(points)] = average_root(factors).mT
        return self._prediction_roots[id(points)]

    def _require_estimable(self, criterion: Criterion, target: Target | None) -> None:
        """Refuse a criterion whose targets neither the labels nor the whole pool can determine."""
        if self.regularization is None or criterion.targets is None:
            return
        attainable = self.regularization.attainable
        lost = attainable.not_estimable(criterion.targets, self.tolerance, criterion.jointly)
        if lost.any():
            involved = self.source.describe(attainable.involved(self.tolerance))
            unnamed = "the predictions at every point" if criterion.jointly else involved
            raise UnidentifiedError(
                f"No batch can determine {target.describe(lost) if target else unnamed}: the "
                f"labels and all the candidates together leave a direction in {involved} free. "
                "Target a combination that they do determine, freeze a parameter, or add a ",
                Argument("prior", "prior"),
                ".",
            )


@singledispatch
def request_class(source: Source) -> type[Request]:
    """Return the class that joins this source to a pool in `select`."""
    raise TypeError(f"{type(source).__name__} has no information rows, and no request of its own.")


request_class.register(DenseSource, lambda _: DenseRequest)


def _with_room(source: DenseSource) -> DenseSource:
    """Pad the source's records of rows, which have a mask, so that more rows keep their shapes."""

    def padded(record: PyTree) -> PyTree:
        if not hasattr(record, "mask"):
            return record
        missing = bucket(len(record.mask), _LEAST_PADDED) - len(record.mask)
        return jax.tree.map(
            lambda part: np.pad(part, [(0, missing)] + [(0, 0)] * (part.ndim - 1)), record
        )

    return jax.tree.map(padded, source, is_leaf=lambda node: hasattr(node, "mask"))
