"""A checked request for a source whose candidates have information rows."""

from dataclasses import replace
from functools import cached_property, partial

import jax
import numpy as np
from jaxtyping import Float

from fisheral.arrays import bucket
from fisheral.errors import Argument, InputError, UnidentifiedError
from fisheral.information.criteria import Criterion, DCriterion, ICriterion, LCriterion
from fisheral.information.variance_paths import variance_path
from fisheral.linalg.factorization import Inverse, NullSpaceRegularization, qr_update
from fisheral.observations.candidates import Candidates, cast
from fisheral.pools.averaging import average_root
from fisheral.pools.pool import Pool
from fisheral.pools.positions import Batch
from fisheral.problems.outcomes import SampledGains
from fisheral.problems.problem import Problem
from fisheral.problems.request import Forecast, Request, request_class
from fisheral.runtime.devices import active
from fisheral.search.dense import DenseDesignProblem
from fisheral.search.greedy import collected
from fisheral.search.lazy import lazy_greedy
from fisheral.search.variances import VarianceBounds, are_few, narrowed
from fisheral.sources.bayes.posterior import Posterior
from fisheral.sources.dense import DenseSource, Seen, check_rows_fit
from fisheral.sources.targets import Target
from fisheral.typing import (
    Array,
    InformationFactor,
    Positions,
    PyTree,
    Rows,
    TableLike,
    TargetJacobian,
)

_SHARES = tuple(10.0**-k for k in range(10))
"""The shares of one average candidate's information that regularise a singular start, in turn."""

_LEAST_PADDED = 1024


class DenseRequest(Request):
    """The pool's rows are computed in chunks, as often as a search reads them."""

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
    def known_root(self) -> InformationFactor:
        """The information factor of the labelled and the pending rows."""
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
    def roots(self) -> list[InformationFactor]:
        """The factor to start from, then ever less regularised: a tiny share misleads greedy."""
        if self.regularization is None:
            return [self.root]
        return [self.regularization.root(share) for share in _SHARES]

    @cached_property
    def conditioned(self) -> DenseSource:
        """The source with the pending rows counted."""
        if not len(self.pending):
            return replace(self.source, root=self.root)
        self.pool.check()  # so that a bad row is named by its place in the pool
        return self.source.ordered(self.candidates.subset(self.pending))

    @property
    def seen(self) -> Seen:
        """The labelled and the pending rows, without padding."""
        if (seen := self.conditioned.seen) is None:
            shape = self.candidates.shapes.factors.shape[1:]
            return Seen(np.empty((0, *shape)), np.empty((0, *shape[:2])), np.empty(0, bool))
        return Seen(*(np.asarray(part)[np.asarray(seen.mask)] for part in seen))

    def factors(self) -> Pool:
        """Return the candidates' factors z, for a rule that reads them many times."""
        replace(self.pool, cache=False).check()
        return self.candidates.pool("factors", cache=True).in_safe_precision()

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
        return DenseDesignProblem(criterion.compact(), self.roots, self.pool, max(1, rank))

    def problem(self, n: int) -> tuple[Problem, np.dtype]:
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
        return self._forecast(self.root, rows, self._jacobian)

    def full_pool_forecast(self) -> Forecast:
        root = average_root(self.pool, self.eligible) * np.sqrt(self.eligible.count)
        return self._forecast(self.root, root[None], self._jacobian)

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

    def _forecast(self, root: InformationFactor, rows: Rows, jacobian: TargetJacobian) -> Forecast:
        """Forecast the standard errors once `rows` are added to the information factor `root`.

        By the delta method, the variances are the diagonal of L'M⁻¹L for the information M and the
        `jacobian` L. With no target they are summed, which gives the predictions' mean variance.
        """
        target, tolerance, is_summed = self.target, self.tolerance, self.target is None

        def reported(variances: Float[Array, "... column"]) -> Float[np.ndarray, "... target"]:
            if target is None:
                return np.sum(variances, axis=-1, keepdims=True)
            return self.source.calibrated(target, np.asarray(variances))

        def stderr(root: InformationFactor) -> Float[np.ndarray, " target"]:
            variances = Inverse.of(root, tolerance).variances(jacobian, tolerance, is_summed)
            return np.sqrt(reported(variances)).astype(self.candidates.dtype)

        def path() -> Float[np.ndarray, "pick+1 target"]:
            return reported(variance_path(root, rows, jacobian, tolerance, is_summed))

        forecast = Forecast(stderr(root), stderr(qr_update(root, rows)), path)
        return forecast._replace(names=target.names, layout=target.layout) if target else forecast

    @cached_property
    def _jacobian(self) -> TargetJacobian:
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
