"""A Gaussian process as ground for planning: constraints, exchange and the bound."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fisheral.arrays import Array, pad
from fisheral.information.criteria import LCriterion
from fisheral.information.kernel import KernelCovariance
from fisheral.models.inputs import Leaves
from fisheral.pools.batch import Batch
from fisheral.pools.eligible import Eligible
from fisheral.runtime.devices import on_host
from fisheral.search.planning.constraints import Constraints
from fisheral.search.planning.local_search import improved
from fisheral.search.planning.problem import DesignProblem, IncrementalGains
from fisheral.search.planning.relaxation import Relaxed
from fisheral.sources.bayes.process import CandidateInputs, GaussianProcess
from fisheral.strategies.on_process import OnProcess, after, field_of, scores

_BOARD, _ROOM = 512, 96


@dataclass(frozen=True)
class KernelProblem(DesignProblem):
    """`points` are where the variance is integrated, or `None` for the log determinant."""

    source: GaussianProcess
    sites: CandidateInputs
    points: Leaves | None

    size = _BOARD
    passes, rounds = 1, 2  # each round factors the kernel matrix again

    @property
    def rule(self) -> OnProcess:
        return OnProcess(
            KernelCovariance.information if self.points is None else KernelCovariance.integrated
        )

    def among(self, positions: np.ndarray) -> Self:
        return replace(self, sites=self.sites.take(positions))

    def loss(self, members: np.ndarray) -> float:
        if self.points is not None:
            return float(self._given(members).moments(self.points, "points")[1].mean(axis=1).sum())
        if not len(members):
            return 0.0
        own = self.sites.take(members)
        relative = self.source.covariance(own.x, own.x) / self.source.noise(own.error)[:, None]
        return -float(np.linalg.slogdet(np.eye(len(members)) + relative)[1].sum())

    def precision(self, loss: Array) -> Array:
        return -loss if self.points is None else 1 / np.maximum(loss, np.finfo(float).tiny)

    def score_all(self, members: np.ndarray) -> np.ndarray:
        return self._each(self._given(members), self.rule.rule)

    def incremental(self, listed: np.ndarray, members: np.ndarray) -> IncrementalGains:
        return _IncrementalGains(self, listed, members)

    def plain(
        self, forced: np.ndarray, eligible: Eligible, count: int, replicates: bool, swap: bool
    ) -> Batch:
        start = replace(self, source=self._given(forced))
        batch = self.rule.picks(
            start.source, self.sites, self.points, eligible.mask, count, replicates
        )
        if not swap:
            return batch
        found = improved(
            start, Constraints(count, eligible, replicates, forced[:0]), batch.positions
        )
        return batch if found is batch.positions else start.ordered(found)

    def ordered(self, members: np.ndarray) -> Batch:
        members, count = np.sort(members), len(members)
        batch = self.rule.picks(
            self.source, self.sites.take(members), self.points, np.ones(count, bool), count, False
        )
        return Batch(members[batch.positions], batch.gains)

    def slopes(self, weights: np.ndarray) -> tuple[float, np.ndarray] | None:
        noise = self.source.noise(self.sites.error)
        if self.points is None or noise.min() < 1e-8 * self.source.diagonal(self.points).max():
            return None
        source = self._weighted(weights)
        loss = source.moments(self.points, "points")[1].mean(axis=1).sum()
        return 1 / loss, (self._each(source, KernelCovariance.reach) / noise).sum(axis=0) / loss

    def least_loss(self, count: int) -> float:
        if self.points is None or (size := len(self.points[0])) > 2048:
            return 0.0
        sizes = np.linalg.eigvalsh(self.source.covariance(self.points, self.points))
        least = sizes[:, : max(0, size - count)].sum() / size
        return least if least > 1e-9 * sizes.sum() / size else 0.0

    def relaxed(self, weights: np.ndarray, working: np.ndarray) -> Relaxed:
        """In the span of the working candidates, where the process is of low rank after all."""
        assert self.points is not None
        source, own = self._weighted(weights), self.sites.take(working)
        covariance = source.covariance(own.x, own.x)
        # A little more variance keeps rounding from making it indefinite, and any weights will do.
        ridge = 1e-6 * np.eye(len(working)) * covariance.max(axis=(1, 2), keepdims=True)
        whiten = np.linalg.inv(np.linalg.cholesky(covariance + ridge))
        rows = (whiten @ covariance / np.sqrt(source.noise(own.error))[:, None]).transpose(2, 0, 1)
        targets = whiten @ source.covariance(own.x, self.points)
        return Relaxed(
            LCriterion.of(targets),
            np.broadcast_to(np.eye(len(working)), whiten.shape),
            rows[:, :, None],
        )

    def _given(self, members: np.ndarray) -> GaussianProcess:
        return self.source.given(self.sites.take(members))

    def _weighted(self, weights: np.ndarray) -> GaussianProcess:
        """A weight divides a row's noise."""
        support = np.flatnonzero(weights)
        return self.source.given(self.sites.take(support), weights[support])

    def _each(
        self, source: GaussianProcess, rule: Callable[[KernelCovariance], Array]
    ) -> np.ndarray:
        width = len(source.known.y) + (0 if self.points is None else len(self.points[0]))
        found = []
        for which, x in source.chunks(self.sites.x, width):
            field = field_of(source, x, pad(self.sites.error[which], len(x[0])), self.points, 0)
            found.append(np.asarray(scores(rule, field))[..., : which.stop - which.start])
        return np.concatenate(found, axis=-1)


class _IncrementalGains:
    field: KernelCovariance
    moves: int

    @on_host()
    def __init__(self, problem: KernelProblem, listed: np.ndarray, members: np.ndarray) -> None:
        self.design_problem, self.listed, self.members = problem, listed, list(members)
        self.sites = problem.sites.take(pad(listed, _BOARD))
        self.prior = np.asarray(problem.source.gram(self.sites.x, self.sites.x))
        noise, own = (
            problem.source.noise(self.sites.error),
            np.diagonal(self.prior, axis1=1, axis2=2),
        )
        # Taking out a label without noise would divide by nothing.
        self.fragile = (noise < 1e-6 * own).any(axis=0)
        self._restart()

    @on_host()
    def gains(self) -> np.ndarray:
        return np.asarray(scores(self.design_problem.rule.rule, self.field))[: len(self.listed)]

    @on_host()
    def move(self, index: int, sign: int) -> None:
        self.members.append(self.listed[index]) if sign > 0 else self.members.remove(
            self.listed[index]
        )
        self.moves += 1
        if self.moves > _ROOM or (sign < 0 and self.fragile[index]):
            self._restart()
        else:
            self.field = after(self.field, index, self.prior[:, index : index + 1], float(sign))

    def _restart(self) -> None:
        source = self.design_problem.source.given(
            self.design_problem.sites.take(np.array(self.members, int))
        )
        self.field, self.moves = field_of(source, *self.sites, self.design_problem.points, _ROOM), 0
