"""The design problem for a Gaussian process over a whole pool."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import jax
import numpy as np

from fisheral.arrays import bucket, pad
from fisheral.information.assembly import assembled
from fisheral.information.criteria import LCriterion
from fisheral.information.kernel import CandidateInputs, KernelInputs, KernelState, Rule, gains
from fisheral.pools.batch import Batch
from fisheral.search.constraints import Constraints
from fisheral.search.problem import DesignProblem, OverPool
from fisheral.search.relaxation import Relaxed
from fisheral.search.sweep import Sweep
from fisheral.search.tracker import Tracker
from fisheral.sources.bayes.process import GaussianProcess
from fisheral.typing import PerCandidate, Positions

_SHORTLIST = 512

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

    passes, rounds = 1, 2  # each round factors the kernel matrix again

    @property
    def shortlist_size(self) -> int:
        return _SHORTLIST

    def among(self, positions: Positions) -> Self:
        return replace(self, pool=self.pool.take(positions))

    def state(self, listed: Positions, members: Positions, is_reused: bool) -> KernelState:
        inputs = self.pool.take(pad(listed, _SHORTLIST))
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
        if size <= _SHORTLIST and count <= _ROOM:
            yield from self._greedy_on_shortlist(constraints)
            return
        step = max(_SHORTLIST, bucket(size, 8) // 8)
        inputs = jax.tree.map(lambda leaf: pad(leaf, step * -(-size // step)), self.pool)
        process, room = self._given(constraints.forced), _PICKS_A_RUN * -(-count // _PICKS_A_RUN)
        state = KernelState(process, inputs, self.points, room, self.rule)
        running = state.scores(assembled(state, *process.whiten.shape[:2]))
        tracker = Tracker.plain(constraints.open.mask, constraints.replicates, state.size)
        sweep = Sweep.starting_at(running, tracker)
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
        width = len(process.known.y) + (0 if self.points is None else len(self.points[0]))
        results = []
        for which, x in process.chunks(self.pool.x, width):
            inputs = CandidateInputs(x, pad(self.pool.error[which], len(x[0])))
            values = read(KernelState(process, inputs, self.points, 0))
            results.append(np.asarray(values)[: which.stop - which.start])
        return np.concatenate(results)
