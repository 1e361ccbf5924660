"""Exact greedy on a large pool, without reading the pool for each pick.

Pick a run from a shortlist, bound away most of the pool, replay the rest against the run, and
keep the picks that stand. The shortlist and the schedule affect only the speed.
"""

from collections.abc import Iterator

import numpy as np

from fisheral.information.criteria import Criterion, WhiteningBasis
from fisheral.information.woodbury import tie_edge, winner
from fisheral.linalg.factorization import qr_update
from fisheral.pools.eligible import Eligible
from fisheral.pools.pool import Pool
from fisheral.runtime.devices import Devices
from fisheral.search.passes import RoundedBasis, exact_scores, tie_set
from fisheral.search.ranking import (
    Scored,
    TopK,
    around,
    best_positions,
    earlier_twins,
    evenly_spaced,
    merged,
    top_k,
)
from fisheral.search.screening.cached_scores import CachedScores, Cutoff
from fisheral.search.screening.schedule import Check, Schedule
from fisheral.search.screening.verification import (
    NEVER,
    STRIDE,
    SpeculativePicks,
    first_violated,
    verify,
)
from fisheral.search.shortlist import SLOTS, Shortlist

MOST_UNSCREENED = 2**21
"""What a check remembers, which must exceed a shortlist. Past it, a doubt costs another pass."""

_SEGMENTS = 8
_ZOOMS = 16
_WITHIN_SIGHT = 0.9
_NEARLY = 1 - 1e-6
"""The threat of a candidate who comes close to a pick and does not beat it."""


class Screening:
    """The state of one selection."""

    def __init__(
        self,
        criterion: Criterion,
        root: np.ndarray,
        pool: Pool,
        eligible: Eligible,
        replicates: bool,
    ):
        self.criterion, self.root, self.pool = criterion, root, pool
        self.eligible, self.replicates = eligible, replicates
        self.schedule = Schedule(pool, criterion.form_count)
        self.listed = self.violators = np.empty(0, np.int64)
        self.size = self.schedule.shortlist_size()
        self.length, self.expired = self.schedule.first_length(), True
        self.on_a_grid = False  # once a pick has lost to its neighbour

    def picks(self, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield positions and scores, a run at a time."""
        while count:
            if self.expired:
                self._rescore()
            whitening = (
                self.criterion.whitening(self.root)
                if self.schedule.picked
                else self.cached.whitening
            )
            shortlist, run = self._guess(whitening, min(count, self.length))
            run = run.head(self._within_precision(run))
            plan = self._plan(whitening, run)
            self.expired = self.schedule.wants_rescoring(plan, last=plan.length == count)
            if not self.expired:
                positions, scores = self._check(whitening, run.head(plan.length), shortlist, plan)
                count -= len(positions)
                yield positions, scores

    def _guess(self, whitening: WhiteningBasis, length: int) -> tuple[Shortlist, SpeculativePicks]:
        """A run from the shortlist. On a fine grid, that closes in on the run's own picks."""
        earlier = np.empty(0, np.int64)
        for zooms_left in reversed(range(1 + _ZOOMS * self.on_a_grid)):
            shortlist = Shortlist.of(self.listed, self.pool.take(self.listed), self.size)
            eligible = self.eligible[self.listed]
            length = length if self.replicates else min(length, len(self.listed))
            swept = shortlist.greedy(
                self.criterion, self.root, eligible, length, self.replicates, whitening
            )
            run = SpeculativePicks(
                self.listed[swept.members], swept.scores, swept.tops, swept.steps
            )
            peaks = self.listed.take(swept.peaks, mode="clip")  # rounding may point at the padding
            centres = np.union1d(run.positions, peaks)
            if not zooms_left or np.array_equal(earlier, centres):
                break
            earlier = centres
            near = around(earlier, self.pool.size, 3 * self.size // 4)
            self._restock(self.listed, near, evenly_spaced(self.pool.size, self.size // 8))
        return shortlist, run

    def _within_precision(self, run: SpeculativePicks) -> int:
        """How many picks come before scores fall so far that rounding would blur a replay."""
        least = run.scores[0] * min(0.1, 1e3 * self.cached.rounded.rounding)
        return max(1, int(np.cumprod(run.scores >= least).sum()))

    def _plan(self, whitening: WhiteningBasis, run: SpeculativePicks) -> Check:
        count = len(run.positions)
        if not self.schedule.bound_pays(count):
            return self.schedule.everyone(count)
        ends = np.unique(np.ceil(np.linspace(0, count, _SEGMENTS + 1)[1:]).astype(int))
        bars = tie_edge(self.criterion, run.scores, self.pool.terms)
        return self.schedule.best(
            ends, self.cached.limits(self.criterion, whitening, run.steps, bars, ends)
        )

    def _check(
        self, whitening: WhiteningBasis, run: SpeculativePicks, shortlist: Shortlist, plan: Check
    ) -> tuple[np.ndarray, np.ndarray]:
        """Make the picks that stand, and the true one in place of the first that falls."""
        rounded = (
            RoundedBasis.of(whitening, self.root, self.pool.devices, self.pool.dtype)
            if self.schedule.picked
            else self.cached.rounded
        )
        unscreened, violations = self._find_violations(rounded, run, plan.limit)
        rows = shortlist.rows[np.searchsorted(shortlist.positions, run.positions)]
        if (
            _is_crowded(violations) and rounded.dtype != np.float64
        ):  # rounding may have raised twins
            rounded = RoundedBasis.of(whitening, self.root, self.pool.devices, np.float64)
            unscreened, violations = self._find_violations(rounded, run, plan.limit)
        crowded = _is_crowded(violations)
        violations[np.isin(unscreened, self.listed) & (violations >= 1)] = _NEARLY
        positions, scores = self._settle(run, rows, None if crowded else unscreened, violations)
        narrowly = scores[-1] < run.scores[len(scores) - 1] * (1 + 10 * rounded.rounding)
        if len(positions) < plan.length and narrowly and not crowded:
            self._look_closer(whitening, rounded, run, shortlist, unscreened, violations)
            positions, scores = self._settle(run, rows, unscreened, violations)

        if np.array_equal(positions, run.positions):
            self._commit(positions, rows)
            # A run that no outsider came near can be followed by a much longer one.
            growth = (
                2 if (violations[~np.isin(unscreened, self.listed)] >= _WITHIN_SIGHT).any() else 4
            )
            self.length = min(SLOTS, growth * STRIDE * -(-len(positions) // STRIDE))
        else:
            self._commit(positions, self.pool.take(positions))
            missed_by = abs(positions[-1] - run.positions[len(positions) - 1])
            self.on_a_grid |= bool(0 < missed_by < self.pool.size // self.size)
            self._remember_violators(unscreened[violations >= 1], violations[violations >= 1])
            if not narrowly:  # else the run was right but for near twins
                self.length = STRIDE * -(-len(positions) // STRIDE)
        self.schedule.done(plan, len(positions))
        self.expired = plan.limit is None
        if not self.expired:
            self._restock(unscreened[best_positions(violations, self._stock)])
        return positions, scores

    def _find_violations(
        self, rounded: RoundedBasis, run: SpeculativePicks, limit: Cutoff | None
    ) -> Scored:
        """The strongest of the candidates that the bound leaves, and their threats."""
        cached, positions = self.cached, None if limit is None else self.cached.unscreened(limit)
        forms = cached.forms if limit is None and rounded is cached.rounded else None
        strong = TopK(MOST_UNSCREENED, self.eligible, _WITHIN_SIGHT if limit is None else _NEARLY)
        best = TopK(self._stock, self.eligible, np.inf if limit is None else -np.inf)

        def own() -> tuple[Scored, Scored]:
            for chunk, violations in verify(
                self.criterion, rounded, run, self.pool, positions, forms
            ):
                strong.offer(chunk, violations)
                best.offer(chunk, violations)
            return strong.own(), best.own()

        many, few = self.pool.devices.joined(own)
        many, few = top_k(many, MOST_UNSCREENED), top_k(few, self._stock)
        return max(many, few, key=lambda found: len(found[0]))  # one holds the other

    def _settle(
        self,
        run: SpeculativePicks,
        rows: np.ndarray,
        unscreened: np.ndarray | None,
        violations: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The run up to the first pick in doubt, which is decided by sums of squares in float64.

        It is decided among everyone if there were too many `unscreened` to remember.
        """
        doubt = int(first_violated(violations.max(initial=0)))
        if doubt >= len(run.positions):
            return run.positions, run.scores
        standing, root = run.positions[:doubt], qr_update(self.root, rows[:doubt])
        left = self.eligible.after(standing, self.replicates)
        if unscreened is None:
            violators = tie_set(self.criterion, root, self.pool, left)
        else:
            violators = np.sort(np.append(unscreened[violations >= _NEARLY], run.positions[doubt]))
            violators = violators[left[violators]]
        scores = exact_scores(self.criterion, root, self.pool, violators)
        best = winner(self.criterion, scores, self.pool.terms)
        return np.append(standing, violators[best]), np.append(run.scores[:doubt], scores[best])

    def _look_closer(
        self,
        whitening: WhiteningBasis,
        rounded: RoundedBasis,
        run: SpeculativePicks,
        shortlist: Shortlist,
        unscreened: np.ndarray,
        violations: np.ndarray,
    ) -> None:
        """Lower the threats that only rounding raised: for twins of a loser, and by float64."""
        losers = np.flatnonzero(~np.isin(shortlist.positions, run.positions) | self.replicates)
        exact = RoundedBasis.of(whitening, self.root, Devices(), np.float64)
        doubtful = np.flatnonzero(violations >= 1)
        doubtful = doubtful[np.argsort(first_violated(violations[doubtful]), kind="stable")]
        # The earliest pick that falls decides. Later ones only tell whom to shortlist.
        fallen = NEVER
        for start in range(0, len(doubtful), self.pool.chunk_size):
            part = np.sort(doubtful[start : start + self.pool.chunk_size])
            if first_violated(violations[part].max()) >= fallen and start > self.pool.size // 8:
                break
            rows = self.pool.take(unscreened[part])
            twins = earlier_twins(
                rows, unscreened[part], shortlist.rows[losers], shortlist.positions[losers]
            )
            violations[part[twins]] = _NEARLY / 2
            if not twins.all() and rounded.rounding > exact.rounding:
                among = run._replace(
                    positions=np.searchsorted(unscreened[part[~twins]], run.positions)
                )
                found = verify(self.criterion, exact, among, Pool.of(rows[~twins]))
                violations[part[~twins]] = np.concatenate([own[: c.used] for c, own in found])
            fallen = min(fallen, int(first_violated(violations[part].max())))

    def _commit(self, positions: np.ndarray, rows: np.ndarray) -> None:
        self.root = qr_update(self.root, rows)
        self.eligible = self.eligible.after(positions, self.replicates)

    def _rescore(self) -> None:
        vars(self).pop("cached", None)  # so that two are never held
        self.cached = CachedScores.of(
            self.criterion, self.root, self.pool, self.eligible, self._stock
        )
        self.schedule.rescored()
        self._restock(self.cached.best)

    @property
    def _stock(self) -> int:
        return self.size - len(self.violators) - self.size // 8

    def _remember_violators(self, positions: np.ndarray, violations: np.ndarray) -> None:
        """Keep the strongest challengers of each pick: the strongest overall may all be twins."""
        picks = first_violated(violations)
        beaten = np.unique(picks)
        quota = max(1, self.size // 4 // len(beaten))
        groups = (np.flatnonzero(picks == pick) for pick in beaten)
        found = [positions[group[best_positions(violations[group], quota)]] for group in groups]
        self.violators = np.concatenate([*found, self.violators])[: self.size // 2]

    def _restock(self, best: np.ndarray, *first: np.ndarray) -> None:
        size = self.size
        self.listed = merged(
            size,
            self.eligible,
            *first,
            self.violators,
            best,
            evenly_spaced(self.pool.size, size // 8),
            self.listed,
        )
        if not len(self.listed):
            self.listed = self.eligible.first(size)


def _is_crowded(violations: np.ndarray) -> bool:
    """Whether some who could matter may have been dropped."""
    return len(violations) >= MOST_UNSCREENED and bool(violations.min() >= _NEARLY)
