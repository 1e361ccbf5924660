"""The interface through which planning sees a design problem, and its form for a pool of rows.

Constrained search, exchange and the efficiency bound are written once against `DesignProblem`.
`DenseProblem` implements it with an information factor, and a Gaussian process with its kernel.
"""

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
    """The gains of some listed candidates, kept up to date as the batch changes."""

    def gains(self) -> np.ndarray:
        """Return by how much each listed candidate would lower the loss if it were added."""

    def move(self, index: int, sign: int) -> None:
        """Add the listed candidate `index` to the batch (`sign` 1), or remove it (-1)."""


class DesignProblem(ABC):
    """An exact design problem over a finite pool.

    It provides the criterion, the candidates' gains, and the continuous relaxation in which each
    candidate has a fractional weight. Throughout, `members` holds a batch's positions in the pool,
    and `forced` the positions that every batch must include.

    Attributes:
        size: the most candidates that `incremental` can list.
    """

    size: int
    passes, rounds = 3, 10
    """The effort that the efficiency bound may spend.

    It improves its weights and checks them against the whole pool up to `passes` times, and solves
    up to `rounds` working sets each time.
    """

    @property
    def stages(self) -> Sequence[Self]:
        """Ever less regularised problems for a search to follow. The last has this one's loss."""
        return [self]

    @abstractmethod
    def among(self, positions: np.ndarray) -> Self:
        """Return the problem for only the candidates at these ascending positions."""

    @abstractmethod
    def loss(self, members: np.ndarray) -> float:
        """Return the criterion once `members` are labelled."""

    @abstractmethod
    def precision(self, loss: Array) -> Array:
        """Convert a loss to the scale on which a ratio is an efficiency; higher is better.

        With no other information, twice the precision takes twice as many labels.
        """

    @abstractmethod
    def score_all(self, members: np.ndarray) -> np.ndarray:
        """Return every candidate's gain once `members` are labelled, as (candidate,)."""

    # Start tracking the gains of the ascending positions `listed`, given the batch `members`.
    @abstractmethod
    def incremental(self, listed: np.ndarray, members: np.ndarray) -> IncrementalGains: ...

    @abstractmethod
    def plain(
        self, forced: np.ndarray, eligible: Eligible, count: int, replicates: bool, swap: bool
    ) -> Batch:
        """Make `count` greedy picks beyond `forced`, with exchange afterwards if `swap`.

        No constraints apply. The batch leaves out `forced`, and is empty if no candidate gains.
        """

    def polished(
        self, forced: np.ndarray, eligible: Eligible, members: np.ndarray, replicates: bool
    ) -> np.ndarray | None:
        """Improve `members` by unconstrained exchange, if there is a specialised way to do so.

        `None` tells the caller to use the general exchange, which goes through `incremental`.
        """
        return None

    @abstractmethod
    def ordered(self, members: np.ndarray) -> Batch:
        """Return `members` in greedy order, most useful first, with their gains."""

    @abstractmethod
    def slopes(self, weights: np.ndarray) -> tuple[float, np.ndarray] | None:
        """Evaluate the approximate design that gives each candidate its entry of `weights`.

        Returns:
            The precision and the sensitivity function, which is the derivative of the log precision
            by each weight. It may be overestimated where the weight is zero. The result is `None`
            if the problem has no such relaxation.
        """

    def steepest(
        self, support: np.ndarray, weights: np.ndarray, eligible: Eligible, count: int
    ) -> np.ndarray | None:
        """Find the `count` eligible candidates with the highest sensitivity.

        The design has `weights` at the positions `support`. The result is their positions, or
        `None` if the caller should consider the whole pool.
        """
        return None

    @abstractmethod
    def least_loss(self, count: int) -> float:
        """Return a lower bound on the loss after any `count` labels, or 0 if none is known.

        For a summed variance, k rows can remove at most the k largest eigenvalues of the targets'
        covariance, so the sum of the others is a bound.
        """

    @abstractmethod
    def relaxed(self, weights: np.ndarray, working: np.ndarray) -> Relaxed:
        """Return the problem of adding weight to the `working` candidates, on top of `weights`."""


@dataclass(frozen=True)
class DenseProblem(DesignProblem):
    """The design problem for candidates that are given by their information rows.

    Attributes:
        criterion: what to minimise.
        roots: the information factor before the batch. If that is singular, there are several with
            ever less regularization; see `exchange.refine`. The last one defines the loss.
        pool: the candidates' rows.
        rank: how many dimensions a log determinant spans, over all blocks. The precision is
            proportional to exp(-loss / rank).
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
        roots = self._roots_with(forced)
        batch = greedy(self.criterion, roots[0], self.pool, eligible, count, replicates)
        if not swap or not len(batch.positions):
            return batch
        return refine(self.criterion, roots, self.pool, eligible, batch, replicates)

    def polished(
        self, forced: np.ndarray, eligible: Eligible, members: np.ndarray, replicates: bool
    ) -> np.ndarray:
        roots, batch = self._roots_with(forced), Batch(members, np.zeros(len(members)))
        return refine(
            self.criterion, roots[3::3] or roots, self.pool, eligible, batch, replicates
        ).positions

    def ordered(self, members: np.ndarray) -> Batch:
        members, root = np.sort(members), self.roots[0]
        member_pool = Pool.of(self.pool.take(members))
        order, gains = greedy(
            self.criterion, root, member_pool, Eligible(member_pool.size), member_pool.size, False
        )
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
        singular_values = np.linalg.svd(
            self.criterion.toward(invert(self.roots[-1])), compute_uv=False
        )
        return float(np.square(singular_values[:, count * self.pool.shape[1] :]).sum())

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
        """The loss without a batch, relative to which a determinant's precision is measured."""
        return float(self.criterion.value(self.roots[0]))

    def _roots_with(self, forced: np.ndarray) -> Sequence[np.ndarray]:
        """Return each of `roots` with the forced candidates added."""
        rows = self.pool.take(forced) if len(forced) else None
        return self.roots if rows is None else [qr_update(root, rows) for root in self.roots]

    def _root(self, members: np.ndarray) -> np.ndarray:
        return (
            qr_update(self.roots[-1], self.pool.take(members)) if len(members) else self.roots[-1]
        )

    def _weighted(self, weights: np.ndarray) -> np.ndarray:
        """Return the information factor of the approximate design with these weights.

        It includes some regularization. That keeps a singular design's sensitivities finite, and
        the bound stays valid because more information only raises the precision.
        """
        support = np.flatnonzero(weights)
        rows = self._rows[support] if self._is_small else self.pool.take(support)
        stage = int(np.clip(3.5 - np.log10(max(1, weights.sum())), 0, len(self.roots) - 1))
        return qr_update(self.roots[stage], rows * np.sqrt(weights[support])[:, None, None, None])


class _IncrementalGains:
    """`IncrementalGains` by Woodbury updates, with a restart before rounding errors build up."""

    running: woodbury.Running
    moves: int

    @on_host()
    def __init__(
        self, criterion: Criterion, root: Array, rows: Array, members: Array, size: int
    ) -> None:
        self.criterion, self.root, self.rows, self.members = criterion, root, rows, list(members)
        self.on_device = jax.device_put((criterion, pad(rows, size)))
        self._restart()

    def gains(self) -> np.ndarray:
        scores = np.maximum(np.asarray(self.running.scores)[: len(self.rows)], 0)
        return self.criterion.gain(scores, self.rows.shape[1] * self.rows.shape[2])

    @on_host()
    def move(self, index: int, sign: int) -> None:
        self.members.append(index) if sign > 0 else self.members.remove(index)
        self.running = _update(self.on_device[0], self.basis, self.running, index, float(sign))
        self.moves += 1
        if self.moves > 512 or self.running.stale:
            self._restart()

    def _restart(self) -> None:
        root = qr_update(self.root, self.rows[np.array(self.members, int)])
        self.basis, self.running = _scored(
            self.on_device[0], self.criterion.whitening(root), self.on_device[1]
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
