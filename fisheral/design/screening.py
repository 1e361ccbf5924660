"""Exact greedy on a large pool, without reading the pool for each pick.

Pick a run from a shortlist, bound away most of the pool, replay the rest against the run, and
keep the picks that stand. The shortlist and the schedule affect only the speed.
"""

from collections.abc import Iterator

import numpy as np

from fisheral.design.anchor import Anchor, Limit, Screen
from fisheral.design.arrays import parts
from fisheral.design.criteria import Criterion, Frame
from fisheral.design.information import absorb
from fisheral.design.pool import Pool
from fisheral.design.recurrence import tie_edge, winner
from fisheral.design.replay import NEVER, STRIDE, Run, first_beaten, replay
from fisheral.design.schedule import Plan, Schedule
from fisheral.design.shortlisting import best_positions, earlier_twins, merged, promising, spread
from fisheral.design.sweep import SLOTS, Shortlist

_SEGMENTS = 8
_WITHIN_SIGHT = 0.9
_NEARLY = 1 - 1e-6
"""The threat of a candidate who comes close to a pick and does not beat it."""


class Screening:
    """The state of one selection. `eligible` is changed in place."""

    def __init__(
        self,
        criterion: Criterion,
        root: np.ndarray,
        pool: Pool,
        eligible: np.ndarray,
        replicates: bool,
    ):
        self.criterion, self.root, self.pool = criterion, root, pool
        self.eligible, self.replicates = eligible, replicates
        self.schedule = Schedule(pool, criterion.form_count)
        self.listed = self.rivals = np.empty(0, np.int64)
        self.size = self.schedule.shortlist_size()
        self.length, self.expired = STRIDE if self.schedule.bound_pays(STRIDE) else 4 * STRIDE, True

    def picks(self, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield positions and scores, a run at a time."""
        while count:
            if self.expired:
                self._reanchor()
            frame = self.criterion.frame(self.root) if self.schedule.picked else self.anchor.frame
            shortlist = Shortlist.of(self.listed, self.pool.take(self.listed), self.size)
            length = min(count, self.length, count if self.replicates else len(self.listed))
            swept = shortlist.greedy(
                self.criterion, self.root, self.eligible[self.listed], length, self.replicates
            )
            run = Run(self.listed[swept.members], swept.scores, swept.steps)
            plan = self._plan(frame, run)
            self.expired = self.schedule.wants_anchor(plan, last=plan.length == count)
            if not self.expired:
                positions, scores = self._check(frame, run.head(plan.length), shortlist, plan)
                count -= len(positions)
                yield positions, scores

    def _plan(self, frame: Frame, run: Run) -> Plan:
        count = len(run.positions)
        if not self.schedule.bound_pays(count):
            return self.schedule.everyone(count)
        ends = np.unique(np.ceil(np.linspace(0, count, _SEGMENTS + 1)[1:]).astype(int))
        bars = tie_edge(self.criterion, run.scores, self.pool.terms)
        return self.schedule.best(
            ends, self.anchor.limits(self.criterion, frame, run.steps, bars, ends)
        )

    def _check(
        self, frame: Frame, run: Run, shortlist: Shortlist, plan: Plan
    ) -> tuple[np.ndarray, np.ndarray]:
        """Make the picks that stand, and the true one in place of the first that falls."""
        screen = (
            Screen.of(frame, self.root, self.pool.dtype)
            if self.schedule.picked
            else self.anchor.screen
        )
        suspects, threats = self._cross_examine(screen, run, plan.limit)
        rows = shortlist.rows[np.searchsorted(shortlist.positions, run.positions)]
        positions, scores = self._settle(run, rows, suspects, threats)
        if len(positions) < plan.length and positions[-1] == run.positions[len(positions) - 1]:
            self._look_closer(frame, screen, run, shortlist, suspects, threats)
            positions, scores = self._settle(run, rows, suspects, threats)

        if np.array_equal(positions, run.positions):
            self._commit(positions, rows)
            # A run that no outsider came near can be followed by a much longer one.
            growth = 2 if (threats[~np.isin(suspects, self.listed)] >= _WITHIN_SIGHT).any() else 4
            self.length = min(SLOTS, growth * STRIDE * -(-len(positions) // STRIDE))
        else:
            self._commit(positions, self.pool.take(positions))
            self._remember_rivals(suspects[threats >= 1], threats[threats >= 1])
            self.length = STRIDE * -(-len(positions) // STRIDE)
        self.schedule.done(plan, len(positions))
        self.expired = plan.limit is None
        if not self.expired:
            self._restock(suspects[best_positions(threats, self._stock)])
        return positions, scores

    def _cross_examine(
        self, screen: Screen, run: Run, limit: Limit | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The strongest of the candidates that the bound leaves, and their threats."""
        if limit is None:
            threats = replay(self.criterion, screen, run, self.pool, None, self.anchor.forms)
            suspects = np.flatnonzero((threats >= _WITHIN_SIGHT) & self.eligible)
            threats = threats[suspects]
        else:
            alive = self.anchor.summary.passes(limit) & self.eligible
            alive[run.positions] = True
            suspects = np.flatnonzero(alive)
            threats = replay(self.criterion, screen, run, self.pool, suspects)
            strong = threats >= _NEARLY
            strong[best_positions(threats, self._stock)] = True
            suspects, threats = suspects[strong], threats[strong]
        threats = threats.astype(np.float64)
        threats[np.isin(suspects, self.listed) & (threats >= 1)] = _NEARLY
        return suspects, threats

    def _settle(
        self, run: Run, rows: np.ndarray, suspects: np.ndarray, threats: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The run up to the first pick in doubt, which is decided by sums of squares in float64."""
        doubt = int(first_beaten(threats.max(initial=0)))
        if doubt >= len(run.positions):
            return run.positions, run.scores
        standing = run.positions[:doubt]
        rivals = np.append(suspects[threats >= _NEARLY], run.positions[doubt])
        rivals = np.unique(rivals) if self.replicates else np.setdiff1d(rivals, standing)
        scores = exact_scores(self.criterion, absorb(self.root, rows[:doubt]), self.pool, rivals)
        best = winner(self.criterion, scores, self.pool.terms)
        return np.append(standing, rivals[best]), np.append(run.scores[:doubt], scores[best])

    def _look_closer(
        self,
        frame: Frame,
        screen: Screen,
        run: Run,
        shortlist: Shortlist,
        suspects: np.ndarray,
        threats: np.ndarray,
    ) -> None:
        """Lower the threats that only rounding raised: for twins of a loser, and by float64."""
        losers = np.flatnonzero(~np.isin(shortlist.positions, run.positions) | self.replicates)
        exact = Screen.of(frame, self.root, np.float64)
        doubtful = np.flatnonzero(threats >= 1)
        doubtful = doubtful[np.argsort(first_beaten(threats[doubtful]), kind="stable")]
        # Only the earliest pick that falls matters, so go in that order and stop there.
        fallen = NEVER
        for start in range(0, len(doubtful), self.pool.chunk_size):
            part = np.sort(doubtful[start : start + self.pool.chunk_size])
            if first_beaten(threats[part].max()) >= fallen:
                break
            rows = self.pool.take(suspects[part])
            twins = earlier_twins(
                rows, suspects[part], shortlist.rows[losers], shortlist.positions[losers]
            )
            threats[part[twins]] = _NEARLY / 2
            if not twins.all() and screen.rounding > exact.rounding:
                among = run._replace(
                    positions=np.searchsorted(suspects[part[~twins]], run.positions)
                )
                threats[part[~twins]] = replay(
                    self.criterion, exact, among, Pool.of(rows[~twins]), None
                )
            fallen = min(fallen, int(first_beaten(threats[part].max())))

    def _commit(self, positions: np.ndarray, rows: np.ndarray) -> None:
        self.root = absorb(self.root, rows)
        self.eligible[positions] = self.replicates

    def _reanchor(self) -> None:
        self.anchor = Anchor.of(self.criterion, self.root, self.pool)
        self.schedule.anchored()
        self._restock(promising(self.anchor.scores, self.eligible, self._stock))

    @property
    def _stock(self) -> int:
        return self.size - len(self.rivals) - self.size // 8

    def _remember_rivals(self, positions: np.ndarray, threats: np.ndarray) -> None:
        """Keep the strongest challengers of each pick: the strongest overall may all be twins."""
        picks = first_beaten(threats)
        beaten = np.unique(picks)
        quota = max(1, self.size // 4 // len(beaten))
        groups = (np.flatnonzero(picks == pick) for pick in beaten)
        found = [positions[group[best_positions(threats[group], quota)]] for group in groups]
        self.rivals = np.concatenate([*found, self.rivals])[: self.size // 2]

    def _restock(self, best: np.ndarray) -> None:
        size = self.size
        self.listed = merged(
            size, self.eligible, self.rivals, best, spread(self.pool.size, size // 8), self.listed
        )
        if not len(self.listed):
            self.listed = np.flatnonzero(self.eligible)[:size]


def exact_scores(
    criterion: Criterion, root: np.ndarray, pool: Pool, positions: np.ndarray
) -> np.ndarray:
    """Some candidates' scores in float64, on the host."""
    frame = criterion.frame(root)
    return np.concatenate(
        [
            criterion.exact_score(frame, frame.rotate(pool.take(part)))
            for part in parts(positions, pool.shortlist_size)
        ]
    )
