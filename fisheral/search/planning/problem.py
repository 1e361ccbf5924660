"""What planning needs of a source, and the case of factor rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import jax
import numpy as np

from fisheral.arrays import Array, pad
from fisheral.information import woodbury
from fisheral.information.criteria import Criterion, LCriterion, project
from fisheral.linalg.factorization import invert, qr_update
from fisheral.pools.batch import Batch
from fisheral.pools.eligible import Eligible
from fisheral.pools.pool import Pool
from fisheral.runtime.devices import on_host
from fisheral.search.exchange import refine
from fisheral.search.greedy import greedy, in_order, normalised
from fisheral.search.passes import score_all, top_scorers
from fisheral.search.planning.relaxation import Relaxed


class IncrementalGains(Protocol):
    """The gains of some listed candidates, kept current."""

    def gains(self) -> np.ndarray:
        """What each would take off the loss."""

    def move(self, index: int, sign: int) -> None:
        """Add one to the batch (sign 1), or take it out (-1)."""


class DesignProblem(ABC):
    """A criterion on a pool. `size` candidates fit a board, and `members` are positions."""

    size: int
    passes, rounds = 3, 10
    """How often the bound checks the whole pool, and how many working sets it solves each time."""

    @property
    def stages(self) -> Sequence[Self]:
        """Easier problems that lead to this one, which comes last."""
        return [self]

    @abstractmethod
    def among(self, positions: np.ndarray) -> Self:
        """For a part of the pool."""

    @abstractmethod
    def loss(self, members: np.ndarray) -> float:
        """The criterion once they are labelled."""

    @abstractmethod
    def precision(self, loss: Array) -> Array:
        """The loss as information: twice as much takes twice the labels, if there are no others."""

    @abstractmethod
    def score_all(self, members: np.ndarray) -> np.ndarray:
        """Every candidate's gain."""

    @abstractmethod
    def incremental(self, listed: np.ndarray, members: np.ndarray) -> IncrementalGains: ...

    @abstractmethod
    def plain(
        self, forced: np.ndarray, eligible: Eligible, count: int, replicates: bool, swap: bool
    ) -> Batch:
        """`count` more greedy picks, improved by exchange if `swap`. None if nobody gains."""

    def polished(
        self, forced: np.ndarray, eligible: Eligible, members: np.ndarray, replicates: bool
    ) -> np.ndarray | None:
        """`members` after a plain exchange, if there is a faster one than through boards."""
        return None

    @abstractmethod
    def ordered(self, members: np.ndarray) -> Batch:
        """Most useful first, with their gains."""

    @abstractmethod
    def slopes(self, weights: np.ndarray) -> tuple[float, np.ndarray] | None:
        """The precision if each candidate counts by its weight, and the slopes of its logarithm.

        Those without weight may err high. `None` if the criterion has no such relaxation.
        """

    def steepest(
        self, support: np.ndarray, weights: np.ndarray, eligible: Eligible, count: int
    ) -> np.ndarray | None:
        """The `count` eligible candidates of the highest slopes; `None` to have all considered."""
        return None

    @abstractmethod
    def least_loss(self, count: int) -> float:
        """What no `count` labels can get a summed variance under, by its eigenvalues; else 0."""

    @abstractmethod
    def relaxed(self, weights: np.ndarray, working: np.ndarray) -> Relaxed:
        """The problem of what weights to add for the `working` candidates."""


@dataclass(frozen=True)
class DenseProblem(DesignProblem):
    """A pool of factor rows.

    Attributes:
        roots: what is known, with ever less borrowed information; see `exchange.refine`.
        rank: how many dimensions a log determinant spans, over all blocks.
    """

    criterion: Criterion
    roots: Sequence[np.ndarray]
    pool: Pool
    rank: int

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.pool.shortlist_size

    @property
    def stages(self) -> Sequence[Self]:
        return [
            replace(self, roots=[root]) for root in self.roots[:: 3 if len(self.roots) > 1 else 1]
        ]

    def among(self, positions: np.ndarray) -> Self:
        return replace(self, pool=self.pool.among(positions))

    def loss(self, members: np.ndarray) -> float:
        return float(self.criterion.value(self._root(members)))

    def precision(self, loss: Array) -> Array:
        if isinstance(self.criterion, LCriterion):
            return 1 / np.maximum(loss, np.finfo(float).tiny)
        return np.exp((self._reference - loss) / self.rank)

    def score_all(self, members: np.ndarray) -> np.ndarray:
        criterion, unit = normalised(self.criterion, root := self._root(members))
        return unit * criterion.gain(score_all(criterion, root, self.pool), self.pool.terms)

    def incremental(self, listed: np.ndarray, members: np.ndarray) -> IncrementalGains:
        inside = np.isin(members, listed)
        rows = self.pool.take(listed).astype(np.float64)
        return _IncrementalGains(
            self.criterion,
            self._root(members[~inside]),
            rows,
            listed.searchsorted(members[inside]),
            self.size,
        )

    def plain(
        self, forced: np.ndarray, eligible: Eligible, count: int, replicates: bool, swap: bool
    ) -> Batch:
        roots = self._with(forced)
        batch = greedy(self.criterion, roots[0], self.pool, eligible, count, replicates)
        if not swap or not len(batch.positions):
            return batch
        return refine(self.criterion, roots, self.pool, eligible, batch, replicates)

    def polished(
        self, forced: np.ndarray, eligible: Eligible, members: np.ndarray, replicates: bool
    ) -> np.ndarray:
        roots, batch = self._with(forced), Batch(members, np.zeros(len(members)))
        return refine(
            self.criterion, roots[3::3] or roots, self.pool, eligible, batch, replicates
        ).positions

    def ordered(self, members: np.ndarray) -> Batch:
        members, root = np.sort(members), self.roots[0]
        own = Pool.of(self.pool.take(members))
        order, gains = greedy(self.criterion, root, own, Eligible(own.size), own.size, False)
        return (
            Batch(members[order], gains)
            if len(order)
            else in_order(self.criterion, root, self.pool, members)
        )

    def slopes(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        root = self._weighted(weights)
        criterion, unit = normalised(self.criterion, root)
        if self._is_small:
            slopes, exact, rows = np.empty(len(weights)), np.arange(len(weights)), self._rows
        else:
            slopes = score_all(criterion, root, self.pool, "numerators")
            rows = self.pool.take(exact := np.flatnonzero(weights))
        toward = criterion.toward(whiten := invert(root))
        slopes[exact] = np.square(project((whiten @ toward).mT, rows)).sum(axis=(0, 1, 2))
        if isinstance(criterion, LCriterion):
            return 1 / unit, slopes
        return self.precision(float(criterion.value(root))), slopes / self.rank

    def steepest(
        self, support: np.ndarray, weights: np.ndarray, eligible: Eligible, count: int
    ) -> np.ndarray | None:
        if self.pool.size <= 4 * self.size:
            return None
        root = self.among(support)._weighted(weights)
        criterion = normalised(self.criterion, root)[0]
        return top_scorers(criterion, root, self.pool, eligible, count, "numerators")[0]

    def least_loss(self, count: int) -> float:
        if not isinstance(self.criterion, LCriterion):
            return 0.0
        sizes = np.linalg.svd(self.criterion.toward(invert(self.roots[-1])), compute_uv=False)
        return float(np.square(sizes[:, count * self.pool.shape[1] :]).sum())

    def relaxed(self, weights: np.ndarray, working: np.ndarray) -> Relaxed:
        return Relaxed(
            self.criterion,
            self._weighted(weights),
            self._rows[working] if self._is_small else self.pool.take(working).astype(np.float64),
        )

    @property
    def _is_small(self) -> bool:
        return self.pool.size <= 2 * self.size

    @cached_property
    def _rows(self) -> np.ndarray:
        return self.pool.take(np.arange(self.pool.size)).astype(np.float64)

    @cached_property
    def _reference(self) -> float:
        return float(self.criterion.value(self.roots[0]))

    def _with(self, forced: np.ndarray) -> Sequence[np.ndarray]:
        rows = self.pool.take(forced) if len(forced) else None
        return self.roots if rows is None else [qr_update(root, rows) for root in self.roots]

    def _root(self, members: np.ndarray) -> np.ndarray:
        return (
            qr_update(self.roots[-1], self.pool.take(members)) if len(members) else self.roots[-1]
        )

    def _weighted(self, weights: np.ndarray) -> np.ndarray:
        """Borrowed information keeps a singular design's slopes finite, and the bound true."""
        support = np.flatnonzero(weights)
        rows = self._rows[support] if self._is_small else self.pool.take(support)
        stage = int(np.clip(3.5 - np.log10(max(1, weights.sum())), 0, len(self.roots) - 1))
        return qr_update(self.roots[stage], rows * np.sqrt(weights[support])[:, None, None, None])


class _IncrementalGains:
    running: woodbury.Running
    moves: int

    @on_host()
    def __init__(
        self, criterion: Criterion, root: Array, rows: Array, members: Array, size: int
    ) -> None:
        self.criterion, self.root, self.rows, self.members = criterion, root, rows, list(members)
        self.fixed = jax.device_put((criterion, pad(rows, size)))
        self._restart()

    def gains(self) -> np.ndarray:
        scores = np.maximum(np.asarray(self.running.scores)[: len(self.rows)], 0)
        return self.criterion.gain(scores, self.rows.shape[1] * self.rows.shape[2])

    @on_host()
    def move(self, index: int, sign: int) -> None:
        self.members.append(index) if sign > 0 else self.members.remove(index)
        self.running = _update(self.fixed[0], self.basis, self.running, index, float(sign))
        self.moves += 1
        if self.moves > 512 or self.running.stale:
            self._restart()

    def _restart(self) -> None:
        root = qr_update(self.root, self.rows[np.array(self.members, int)])
        self.basis, self.running = _scored(
            self.fixed[0], self.criterion.whitening(root), self.fixed[1]
        )
        self.moves = 0


_scored = jax.jit(woodbury.scored)


@jax.jit
def _update(
    criterion: Criterion,
    basis: woodbury.Basis,
    running: woodbury.Running,
    index: Array,
    sign: Array,
) -> woodbury.Running:
    return woodbury.update(criterion, basis, running, index, sign, True)[0]
