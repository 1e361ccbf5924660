"""A Gaussian process joined to a pool, in the core and in `select`.

The D- and I-criteria and the variances are exact, through the kernel's information state. Any other
criterion or strategy needs information rows, and gets those of the Nyström approximation.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.arrays import bucket, keep_rows, namespace, pad, pytree
from fisheral.errors import Status
from fisheral.information.assembly import assembled
from fisheral.information.criteria import Criterion, DCriterion, ICriterion, LCriterion
from fisheral.information.kernel import (
    CandidateInputs,
    KernelInputs,
    KernelState,
    Rule,
    gains,
    variances,
)
from fisheral.information.state import InformationState, RunningScores
from fisheral.linalg.factorization import qr_update
from fisheral.linalg.semidefinite import generalised_whitening
from fisheral.models.binding import DOUBLE
from fisheral.observations.response import Measurement
from fisheral.pools.positions import Batch
from fisheral.problems.problem import Problem, problem_class
from fisheral.problems.process_gain import process_gain
from fisheral.problems.request import DenseRequest, Forecast, Request, request_class
from fisheral.runtime.devices import check_memory
from fisheral.search.constraints import Constraints, Tracker
from fisheral.search.greedy import collected
from fisheral.search.problem import DesignProblem
from fisheral.search.ranking import OverPool, ranked
from fisheral.search.relaxation import Relaxed
from fisheral.search.sweep import Sweep
from fisheral.sources.bayes.process import GaussianProcess, check_rows
from fisheral.sources.dense import DenseSource, Seen
from fisheral.sources.factors import Factors
from fisheral.sources.parts import Parts
from fisheral.typing import Float, Index, PerCandidate, Positions

_MOST_IN_A_FULL_FORECAST = 2000
_ANCHORS = 512

_ROOM = 96
"""How many picks and removals a shortlist follows before the kernel matrix is factored again."""

_PICKS_A_RUN = 32
"""Greedy selection returns to the host after this many picks, to show its progress."""


@dataclass(frozen=True)
class KernelDesignProblem(DesignProblem):
    """A process and a pool.

    Attributes:
        process: the process, given the labelled and pending rows.
        pool: the candidates.
        points: where the I-criterion averages the variance, or `None` for the D-criterion.
        rule: what greedy picks are ranked by, which by default is the criterion's gains.
    """

    process: GaussianProcess
    pool: CandidateInputs
    points: KernelInputs | None
    rule: Rule = gains

    shortlist_size = 512
    passes, rounds = 1, 2  # each round factors the kernel matrix again

    def among(self, positions: Positions) -> Self:
        return replace(self, pool=self.pool.take(positions))

    def state(self, listed: Positions, members: Positions, is_reused: bool) -> KernelState:
        inputs = self.pool.take(pad(listed, self.shortlist_size))
        gram = np.asarray(self.process.gram(inputs.x, inputs.x))
        return KernelState(self._given(members), inputs, self.points, _ROOM, self.rule, gram)

    def loss(self, members: Positions) -> float:
        """This is the state's `value`, computed on the host in a way that allows exact labels."""
        if self.points is not None:
            return self._mean_variance(self._given(members), self.points)
        if not len(members):
            return 0.0
        x, error = self.pool.take(members)
        relative = self.process.covariance(x, x) / self.process.noise(error)[:, None]
        return -float(np.linalg.slogdet(np.eye(len(members)) + relative)[1].sum())

    def precision(self, loss: float) -> float:
        """For D this is the information itself, since a process has no finite dimension."""
        return -loss if self.points is None else 1 / max(loss, np.finfo(float).tiny)

    def loss_at(self, precision: float) -> float:
        return self.precision(precision)  # it is its own inverse

    def gains(self, members: Positions, positions: Positions | None = None) -> OverPool:
        part = self if positions is None else self.among(positions)
        return part._over_pool(self._given(members), lambda state: self.rule(state.covariance()))

    def greedy_runs(self, constraints: Constraints) -> Iterator[Batch]:
        """A long search runs on the whole pool, and computes a column for each pick."""
        count, size = constraints.picks_to_make, len(self.pool.error)
        if size <= self.shortlist_size and count <= _ROOM:
            yield from self._greedy_on_shortlist(constraints)
            return
        step = max(self.shortlist_size, bucket(size, 8) // 8)
        inputs = jax.tree.map(lambda leaf: pad(leaf, step * -(-size // step)), self.pool)
        process, room = self._given(constraints.forced), _PICKS_A_RUN * -(-count // _PICKS_A_RUN)
        state = KernelState(process, inputs, self.points, room, self.rule)
        running = state.scores(assembled(state))
        tracker = Tracker.plain(constraints.open.mask, constraints.replicates, state.size)
        sweep = Sweep(lambda _: running, tracker)  # with that room the scores never go stale
        for done in range(0, count, _PICKS_A_RUN):
            slots = sweep.greedy(min(_PICKS_A_RUN, count - done))
            yield Batch(np.asarray(slots.members), np.asarray(slots.scores))

    def sensitivities(self, weights: OverPool) -> tuple[float, OverPool] | None:
        """There is no relaxation for D, nor for labels so exact that any weight is as good as 1."""
        noise = self.process.noise(self.pool.error)
        if self.points is None or noise.min() < 1e-8 * self.process.diagonal(self.points).max():
            return None
        process = self._weighted(weights)
        loss = self._mean_variance(process, self.points)
        return 1 / loss, self._over_pool(process, KernelState.sensitivities) / loss

    def least_loss(self, count: int) -> float:
        """`count` labels can remove at most that many eigenvalues of the points' covariance."""
        if self.points is None or (size := len(self.points[0])) > 2048:
            return 0.0
        eigenvalues = np.linalg.eigvalsh(self.process.covariance(self.points, self.points))
        least = eigenvalues[:, : max(0, size - count)].sum() / size
        return least if least > 1e-9 * eigenvalues.sum() / size else 0.0

    def relaxed(self, weights: OverPool, working: Positions) -> Relaxed:
        """On a few candidates the process has finite rank, so they have information rows."""
        assert self.points is not None
        process, (x, error) = self._weighted(weights), self.pool.take(working)
        covariance = process.covariance(x, x)
        # A little more variance keeps rounding from making it indefinite, and any weights will do.
        ridge = 1e-6 * np.eye(len(working)) * covariance.max(axis=(1, 2), keepdims=True)
        whiten = np.linalg.inv(np.linalg.cholesky(covariance + ridge))
        rows = (whiten @ covariance / np.sqrt(process.noise(error))[:, None]).transpose(2, 0, 1)
        criterion = LCriterion(whiten @ process.covariance(x, self.points)).compact()
        identity = np.broadcast_to(np.eye(len(working)), whiten.shape)
        return Relaxed(criterion, identity, rows[:, :, None])

    def _given(self, members: Positions) -> GaussianProcess:
        return self.process.given(self.pool.take(members))

    def _weighted(self, weights: OverPool) -> GaussianProcess:
        """Condition on an approximate design, in which a weight divides a label's noise."""
        support = np.flatnonzero(weights)
        return self.process.given(self.pool.take(support), weights[support])

    @staticmethod
    def _mean_variance(process: GaussianProcess, points: KernelInputs) -> float:
        return float(process.moments(points, "points")[1].mean(axis=1).sum())

    def _over_pool(
        self, process: GaussianProcess, read: Callable[[KernelState], PerCandidate]
    ) -> OverPool:
        """Apply `read` to the state of each chunk of the pool, and join the results."""
        width = 0 if self.points is None else len(self.points[0])
        results = process.in_chunks(
            lambda inputs: read(KernelState(process, inputs, self.points, 0)), self.pool, width
        )
        return np.concatenate(list(results))


@pytree
@dataclass(frozen=True)
class ProcessProblem(Problem):
    """`approximation` holds the result of `_nystrom`, if it was computed on the host."""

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
        return self.approximation or _nystrom(self.source, self._inputs)

    @property
    def _inputs(self) -> CandidateInputs:
        error = jnp.broadcast_to(0.0 if self.error is None else self.error, self.mask.shape)
        return CandidateInputs(self.source.kernel.inputs.pick(self.pool), error)


class ProcessRequest(Request):
    """The pending rows are counted in `source`, and the whole pool's inputs are held in memory."""

    source: GaussianProcess

    def __post_init__(self) -> None:
        check_rows(int(self.source.known.mask.sum()) + self.picks)
        self.inputs = self.source.read_inputs(
            self.parts.whole, self.error, self.parts.name, self.x_error
        )
        self.source = self.source.with_pending(self.inputs.take(self.pending))
        if self.points is not None:  # so that a row at which the kernel fails is named
            self.source.moments(self.inputs.x, self.parts.name)
        self._predictions = self._before_the_batch()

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
            return KernelDesignProblem(self.source, self.inputs, None)
        if not isinstance(criterion, ICriterion):
            return self.dense.design_problem(criterion)
        given = criterion.points
        points = _some(self.inputs.x) if given is None else self.source.kernel.read(given, "points")
        return KernelDesignProblem(self.source, self.inputs, points)

    def core_problem(self, n: int) -> tuple[Problem, np.dtype]:
        padded = self.dense.core_problem(n)[0]
        size = len(padded.mask)
        (x, error), measurement = jax.tree.map(
            lambda leaf: pad(leaf, size), (self.inputs, self._approximation[1])
        )
        pool = self.source.kernel.inputs.tree(x)
        own = {
            "source": self.source,
            "pool": pool,
            "error": error,
            "approximation": (padded.source, measurement),
        }
        return ProcessProblem(**vars(padded) | own), DOUBLE

    def most_uncertain(self, n: int, diverse: bool) -> Batch:
        problem = KernelDesignProblem(self.source, self.inputs, None, variances)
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

    @cached_property
    def _approximation(self) -> tuple[DenseSource, Measurement]:
        known = self.source.known
        self.source.require_noise(CandidateInputs(known.x, known.error).take(known.mask), "x")
        return _nystrom(self.source, self.inputs)

    def _before_the_batch(self) -> tuple[KernelInputs, str, Float[np.ndarray, " 1"], float]:
        """Evaluate the predictions before the batch.

        Returns:
            The points where predictions matter, their name in error messages, the root of their
            mean variance, and the factor by which uncertain hyperparameters raise that variance.
            Forecasts assume that the batch leaves this factor unchanged.
        """
        name = self.parts.name if self.points is None else "points"
        x = self.inputs.x if self.points is None else self.source.kernel.read(self.points, name)
        given, added = (part.mean() for part in self.source.error_parts(x, name))
        inflation = 1.0 if self.source.plausible is None or not given else 1 + added / given
        return x, name, np.sqrt([inflation * given]), inflation


problem_class.register(GaussianProcess, lambda _: ProcessProblem)
request_class.register(GaussianProcess, lambda _: ProcessRequest)


def _nystrom(process: GaussianProcess, pool: CandidateInputs) -> tuple[Factors, Measurement]:
    """Approximate a process with up to 512 anchors, drawn from its known rows and the pool.

    For anchors a with the covariance K, the features of x are W·k(a, x), where W'W is a generalised
    inverse of K (Williams and Seeger, 2001). The process is then a linear model with a unit prior
    on its weights, which is exact wherever x is an anchor.

    Returns:
        The linear model given the known rows, and the pool's measurement under it.
    """
    xp, known, size = namespace(process, pool), process.known, len(pool.error)
    x = tuple(map(xp.concatenate, zip(pool.x, known.x, strict=True)))
    is_padding = xp.concatenate([xp.zeros(size, bool), ~known.mask])
    order = xp.asarray(np.random.default_rng(0).permutation(len(is_padding)))
    chosen = order[xp.argsort(is_padding[order], stable=True)][:_ANCHORS]
    anchors = tuple(leaf[chosen] for leaf in x)
    whiten = generalised_whitening(xp.asarray(process.gram(anchors, anchors)))
    if xp is np:
        check_memory(16 * whiten[..., 0].size * len(is_padding), "Select from fewer rows.")
        pieces = process.in_chunks(
            lambda part: whiten @ np.asarray(process.gram(anchors, part)), x, _ANCHORS
        )
        features, mean = xp.concatenate(list(pieces), axis=2), process.moments(pool.x, "pool")[0]
    else:
        features = whiten @ process.gram(anchors, x)
        mean = process.mean(pool.x, process.with_known(pool.x))
    factors = features.transpose(2, 0, 1)[:, :, None]
    noise = xp.sqrt(process.noise(xp.concatenate([pool.error, known.error]))).T[..., None]
    seen = Seen(factors[size:], keep_rows(known.mask, noise[size:], 1), known.mask)
    rows = keep_rows(known.mask, seen.factors / seen.noise[..., None])
    prior = xp.asarray(Factors().information(factors.shape[1:]), factors.dtype)
    measurement = Measurement(factors[:size], noise[:size], mean.mean(axis=0), factors[:size])
    return Factors(0.0, root=qr_update(prior, rows), seen=seen), measurement


def _some(pool: KernelInputs) -> KernelInputs:
    """Return the random part of the pool over which the variance is averaged by default."""
    size = len(pool[0])
    chosen = np.random.default_rng(0).permutation(size)[: 1024 if size <= 2**15 else 512]
    return tuple(leaf[chosen] for leaf in pool)
