"""A Gaussian process joined to a pool, in the core and in `select`.

The D- and I-criteria and the variances are exact, through the kernel's information state. Any other
criterion or strategy needs information rows, and gets those of the Nyström approximation.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from fisheral.arrays import pad, pytree
from fisheral.errors import Status
from fisheral.information.criteria import Criterion, DCriterion, ICriterion
from fisheral.information.kernel import CandidateInputs, KernelInputs, KernelState, variances
from fisheral.information.state import InformationState, RunningScores
from fisheral.models.binding import DOUBLE
from fisheral.observations.response import Measurement
from fisheral.pools.batch import Batch
from fisheral.problems.dense import DenseRequest
from fisheral.problems.kernel_design import KernelDesignProblem
from fisheral.problems.problem import Problem, problem_class
from fisheral.problems.request import Forecast, Request, request_class
from fisheral.search.greedy import collected
from fisheral.search.problem import DesignProblem
from fisheral.search.ranking import ranked
from fisheral.sources.bayes.nystrom import nystrom
from fisheral.sources.bayes.process import GaussianProcess
from fisheral.sources.bayes.process_gain import process_gain
from fisheral.sources.dense import DenseSource
from fisheral.sources.parts import Parts
from fisheral.typing import Index, Positions

_MOST_IN_A_FULL_FORECAST = 2000


@pytree
@dataclass(frozen=True)
class ProcessProblem(Problem):
    """`approximation` holds the result of `nystrom`, if it was computed on the host."""

    source: GaussianProcess
    approximation: tuple[DenseSource, Measurement] | None = None

    def state(self, criterion: Criterion | ICriterion) -> tuple[InformationState, Index]:
        if not isinstance(criterion, DCriterion | ICriterion):
            return super().state(criterion)
        points = None
        if isinstance(criterion, ICriterion):
            given = criterion.points
            points = (
                _some(self._inputs.x) if given is None else self.source.kernel.inputs.pick(given)
            )
        return KernelState(self.source, self._inputs, points, self.n), Status.OK

    def variances(self) -> tuple[RunningScores, Index]:
        return KernelState(self.source, self._inputs, None, self.n, variances).scores(), Status.OK

    def _measure(self) -> tuple[DenseSource, Measurement]:
        return self.approximation or nystrom(self.source, self._inputs)

    @property
    def _inputs(self) -> CandidateInputs:
        error = jnp.broadcast_to(0.0 if self.error is None else self.error, self.mask.shape)
        return CandidateInputs(self.source.kernel.inputs.pick(self.pool), error)


class ProcessRequest(Request):
    """The pending rows are counted in `source`, and the whole pool's inputs are held in memory."""

    source: GaussianProcess

    def __post_init__(self) -> None:
        self.inputs = self.source.read_inputs(
            self.parts.whole, self.error, self.parts.name, self.x_error
        )
        self.source = self.source.with_pending(self.inputs.take(self.pending))

    @cached_property
    def dense(self) -> DenseRequest:
        source, (rows, noise, *_) = self._approximation
        parts = Parts(rows, range(len(rows)), rows)
        return DenseRequest(
            source, parts, noise, self.eligible, replicates=self.replicates, seed=self.seed
        )

    def design_problem(self, criterion: Criterion | ICriterion) -> DesignProblem:
        if isinstance(criterion, DCriterion):
            self.source.require_noise(self.inputs, "pool")
            return self._design_problem(None)
        if not isinstance(criterion, ICriterion):
            return self.dense.design_problem(criterion)
        if criterion.points is None:
            return self._design_problem(_some(self.inputs.x))
        if criterion.points is self.points:
            return self._design_problem(self._predictions[0])
        return self._design_problem(self.source.kernel.read(criterion.points, "points"))

    def problem(self, n: int) -> tuple[Problem, np.dtype]:
        padded = self.dense.problem(n)[0]
        size = len(padded.mask)
        (x, error), measurement = jax.tree.map(
            lambda leaf: pad(leaf, size), (self.inputs, self._approximation[1])
        )
        pool = self.source.kernel.inputs.tree(x)
        own = {"source": self.source, "pool": pool, "error": error}
        approximation = padded.dense_source, measurement
        return ProcessProblem(**vars(padded) | own, approximation=approximation), DOUBLE

    def most_uncertain(self, n: int, diverse: bool) -> Batch:
        problem = replace(self._design_problem(None), rule=variances)
        if diverse:
            return collected(problem.greedy_runs(self.constraints(n)), n)
        return ranked(problem.gains(self.pending[:0]), self.eligible, n, self.replicates)

    def forecast(self, positions: Positions) -> Forecast:
        (x, name, before, inflation), picked = self._predictions, self.inputs.take(positions)
        process = self.source.forecaster
        after = np.sqrt([inflation * process.given(picked).moments(x, name)[1].mean()])
        return Forecast(before, after, lambda: inflation * process.variance_path(picked, x))

    def full_pool_forecast(self) -> Forecast | None:
        is_cheap = self.eligible.count <= _MOST_IN_A_FULL_FORECAST
        return self.forecast(self.eligible.first()) if is_cheap else None

    def information_gain(self, about_target: Criterion) -> tuple[float, float, float]:
        return process_gain(self.source, self.inputs, np.random.default_rng(self.seed))

    def _design_problem(self, points: KernelInputs | None) -> KernelDesignProblem:
        return KernelDesignProblem(self.source, self._checked_inputs, points)

    @cached_property
    def _checked_inputs(self) -> CandidateInputs:
        """The pool's inputs, once any row at which the kernel fails has been named."""
        if self._predictions[1] != "pool":
            self.source.moments(self.inputs.x, "pool")
        return self.inputs

    @cached_property
    def _approximation(self) -> tuple[DenseSource, Measurement]:
        known = self.source.known
        self.source.require_noise(CandidateInputs(known.x, known.error).take(known.mask), "x")
        return nystrom(self.source, self._checked_inputs)

    @cached_property
    def _predictions(self) -> tuple[KernelInputs, str, Float[np.ndarray, " 1"], float]:
        """The predictions before the batch.

        Returns:
            The points where predictions matter, their name in error messages, the root of their
            mean variance, and the factor by which uncertain hyperparameters raise that variance.
            Forecasts assume that the batch leaves this factor unchanged.
        """
        name = "pool" if self.points is None else "points"
        x = self.inputs.x if self.points is None else self.source.kernel.read(self.points, name)
        given, added = (part.mean() for part in self.source.error_parts(x, name))
        inflation = 1.0 if self.source.plausible is None or not given else 1 + added / given
        return x, name, np.sqrt([inflation * given]), inflation


problem_class.register(GaussianProcess, lambda _: ProcessProblem)
request_class.register(GaussianProcess, lambda _: ProcessRequest)


def _some(pool: KernelInputs) -> KernelInputs:
    """Return the random part of the pool over which the variance is averaged by default."""
    size = len(pool[0])
    chosen = np.random.default_rng(0).permutation(size)[: 1024 if size <= 2**15 else 512]
    return tuple(leaf[chosen] for leaf in pool)
