"""The design problem for a pool of candidates that are given by their information rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fisheral.arrays import parts
from fisheral.information.criteria import Criterion
from fisheral.information.dense import DenseState
from fisheral.linalg.factorization import qr_update, weighted
from fisheral.pools.pool import Pool
from fisheral.pools.positions import Batch, Eligible
from fisheral.search.constraints import Constraints
from fisheral.search.lazy import lazy_greedy
from fisheral.search.passes import exact_scores, score_all, tie_set, top_scorers
from fisheral.search.problem import DesignProblem
from fisheral.search.ranking import OverPool
from fisheral.search.relaxation import Relaxed
from fisheral.search.screening.speculation import Screening
from fisheral.search.sweep import SLOTS
from fisheral.search.variances import VarianceBounds, are_few
from fisheral.typing import Array, Float, InformationRoot, Positions, Rows

_NEGLIGIBLE_GAIN = 1e-26
"""A relative gain up to this size is only the square of a rounding error, and counts as zero."""


@dataclass(frozen=True)
class DenseDesignProblem(DesignProblem):
    """A criterion, the information so far, and a pool of rows.

    Attributes:
        criterion: what to minimise.
        stage_roots: the information root before the batch. If that is singular, there are several
            with ever less regularization, which exchange withdraws in stages. The last defines the
            loss.
        pool: the candidates' rows.
        rank: how many dimensions a log determinant spans, over all blocks.
    """

    criterion: Criterion
    stage_roots: Sequence[InformationRoot]
    pool: Pool
    rank: int = 1

    @property
    def shortlist_size(self) -> int:
        return self.pool.shortlist_size

    @property
    def stages(self) -> Sequence[Self]:
        return [replace(self, stage_roots=[root]) for root in self.stage_roots]

    def among(self, positions: Positions) -> Self:
        return replace(self, pool=self.pool.among(positions))

    def state(self, listed: Positions, members: Positions, is_reused: bool) -> DenseState:
        is_short = is_reused and self.pool.size <= self.shortlist_size // 8
        rows = self.pool.take_padded(listed, self.shortlist_size // (8 if is_short else 1))
        return DenseState(self.criterion, self._root(members), rows)

    def loss(self, members: Positions) -> float:
        return float(self.criterion.value(self._root(members)))

    def precision(self, loss: float) -> float:
        return self.criterion.precision(loss, self._reference, self.rank)

    def loss_at(self, precision: float) -> float:
        return self.criterion.value_at(precision, self._reference, self.rank)

    def gains(self, members: Positions, positions: Positions | None = None) -> OverPool:
        criterion, unit = self.criterion.normalised(root := self._root(members))
        if positions is None:
            scores = score_all(criterion, root, self.pool)
        else:
            scores = exact_scores(criterion, root, self.pool, positions)
        return unit * np.asarray(criterion.gain(scores, self.pool.terms))

    def best(self, members: Positions, eligible: Eligible, count: int) -> Positions:
        return top_scorers(self.criterion, self._root(members), self.pool, eligible, count)[0]

    def greedy_runs(self, constraints: Constraints) -> Iterator[Batch]:
        """Whichever way the pool is searched, the picks are those of one sweep over all of it."""
        start, pool, eligible = self.stages[0], self.pool, constraints.open
        count, root = constraints.picks_to_make, start._root(constraints.forced)
        criterion, unit = self.criterion.normalised(root)
        if criterion.form_count == pool.terms == 1 and are_few(count, pool.shape):
            bounds = VarianceBounds(root, pool, pool)
            runs = lazy_greedy(bounds, eligible.mask, count, constraints.replicates, 256)
        elif count == 1:
            runs = _single_pick(criterion, root, pool, eligible)
        elif eligible.count <= pool.shortlist_size:
            runs = replace(start, criterion=criterion)._greedy_on_shortlist(constraints)
        else:
            runs = Screening(criterion, root, pool, eligible, constraints.replicates).picks(count)
        for number, (positions, scores) in enumerate(runs):
            if not number and not scores[0] > _NEGLIGIBLE_GAIN:
                return
            yield Batch(positions, unit * np.asarray(criterion.gain(scores, pool.terms)))

    def in_order(self, members: Positions, earlier: Positions) -> Batch:
        """Return `members` as a batch, with each one's gain given `earlier` and those before it."""
        problem, gains = self.stages[0], list[Array]([np.empty(0)])
        unconstrained = Constraints(None, Eligible(self.pool.size), replicates=True)
        for part in parts(members, min(SLOTS, self.shortlist_size)):
            problem = replace(problem, stage_roots=[problem._root(earlier)])
            sweep = problem.sweep(unconstrained, part, part[:0], part[:0])
            gains.append(
                self.criterion.gain(sweep.in_order(np.arange(len(part))).scores, self.pool.terms)
            )
            earlier = part
        return Batch(members, np.concatenate(gains))

    def sensitivities(self, weights: OverPool) -> tuple[float, OverPool]:
        root = self._weighted(weights)
        # A large pool is scored in its own precision, and only the support again in float64.
        if self.pool.size <= 2 * self.shortlist_size:
            values, exact = np.empty(len(weights)), np.arange(len(weights))
        else:
            criterion, unit = self.criterion.normalised(root)
            values = unit * score_all(criterion, root, self.pool, "numerators")
            exact = np.flatnonzero(weights)
        values[exact] = DenseState(self.criterion, root, self._take(exact)).sensitivities()
        loss = float(self.criterion.value(root))
        return self.precision(loss), values * self.criterion.relative_gain(loss, self.rank)

    def most_sensitive(
        self, support: Positions, weights: Float[np.ndarray, " _"], eligible: Eligible, count: int
    ) -> Positions | None:
        if self.pool.size <= 4 * self.shortlist_size:
            return None
        root = self.among(support)._weighted(weights)
        return top_scorers(self.criterion, root, self.pool, eligible, count, "numerators")[0]

    def least_loss(self, count: int) -> float:
        return self.criterion.least_value(self.stage_roots[-1], count * self.pool.shape[1])

    def relaxed(self, weights: OverPool, working: Positions) -> Relaxed:
        return Relaxed(self.criterion, self._weighted(weights), self._take(working))

    def _take(self, positions: Positions) -> Rows:
        return self.pool.take(positions).astype(np.float64, copy=False)

    @cached_property
    def _reference(self) -> float:
        """The loss without a batch, relative to which a determinant's precision is measured."""
        return float(self.criterion.value(self.stage_roots[0]))

    def _root(self, members: Positions) -> InformationRoot:
        root = self.stage_roots[-1]
        return qr_update(root, self.pool.take(members)) if len(members) else root

    def _weighted(self, weights: OverPool) -> InformationRoot:
        """Return the information root of the approximate design with these weights.

        It includes some regularization. That keeps a singular design's sensitivities finite, and
        the bound stays valid because more information only raises the precision.
        """
        support = np.flatnonzero(weights)
        stage = int(np.clip(3.5 - np.log10(max(1, weights.sum())), 0, len(self.stage_roots) - 1))
        return qr_update(self.stage_roots[stage], weighted(self._take(support), weights[support]))


def _single_pick(
    criterion: Criterion, root: InformationRoot, pool: Pool, eligible: Eligible
) -> Iterator[Batch]:
    """Yield the best candidate and its score, from one pass and with no loop to compile."""
    is_small = eligible.count <= pool.shortlist_size
    uncached = replace(pool, cache=False)
    contenders = eligible.first() if is_small else tie_set(criterion, root, uncached, eligible)
    scores = exact_scores(criterion, root, pool, contenders)
    best = [int(criterion.winner(scores, pool.terms))]
    yield Batch(contenders[best], scores[best])
