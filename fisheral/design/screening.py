"""Exact greedy on a large pool, without reading the pool for each pick.

Pick a run from a shortlist, bound away most of the pool, replay the rest against the run, and
keep the picks that stand. The shortlist and the schedule affect only the speed.
"""

from collections.abc import Iterator

import numpy as np

from fisheral.design.anchor import Anchor, Cutoff
from fisheral.design.criteria import Criterion, Frame
from fisheral.design.devices import Devices
from fisheral.design.eligible import Eligible
from fisheral.design.information import absorb
from fisheral.design.passes import Screen, contenders, exact_scores
from fisheral.design.pool import Pool
from fisheral.design.recurrence import tie_edge, winner
from fisheral.design.schedule import Check, Schedule
from fisheral.design.shortlisting import (
    Leaders,
    Scored,
    around,
    best_positions,
    earlier_twins,
    evenly_spaced,
    leading,
    merged,
)
from fisheral.design.sweep import SLOTS, Shortlist
from fisheral.design.threats import NEVER, STRIDE, Run, first_beaten, replay

MOST_SUSPECTS = 2**21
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
        self.listed = self.rivals = np.empty(0, np.int64)
        self.size = self.schedule.shortlist_size()
        self.length, self.expired = self.schedule.first_length(), True
        self.on_a_grid = False  # once a pick has lost to its neighbour

    def picks(self, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield positions and scores, a run at a time."""
        while count:
            if self.expired:
                self._reanchor()
            frame = self.criterion.frame(self.root) if self.schedule.picked else self.anchor.frame
            shortlist, run = self._guess(frame, min(count, self.length))
            run = run.head(self._within_precision(run))
            plan = self._plan(frame, run)
            self.expired = self.schedule.wants_anchor(plan, last=plan.length == count)
            if not self.expired:
                positions, scores = self._check(frame, run.head(plan.length), shortlist, plan)
                count -= len(positions)
                yield positions, scores

    def _guess(self, frame: Frame, length: int) -> tuple[Shortlist, Run]:
        """A run from the shortlist. On a fine grid, that closes in on the run's own picks."""
        earlier = np.empty(0, np.int64)
        for zooms_left in reversed(range(1 + _ZOOMS * self.on_a_grid)):
            shortlist = Shortlist.of(self.listed, self.pool.take(self.listed), self.size)
            eligible = self.eligible[self.listed]
            length = length if self.replicates else min(length, len(self.listed))
            swept = shortlist.greedy(
                self.criterion, self.root, eligible, length, self.replicates, frame
            )
            run = Run(self.listed[swept.members], swept.scores, swept.tops, swept.steps)
            peaks = self.listed.take(swept.peaks, mode="clip")  # rounding may point at the padding
            centres = np.union1d(run.positions, peaks)
            if not zooms_left or np.array_equal(earlier, centres):
                break
            earlier = centres
            near = around(earlier, self.pool.size, 3 * self.size // 4)
            self._restock(self.listed, near, evenly_spaced(self.pool.size, self.size // 8))
        return shortlist, run

    def _within_precision(self, run: Run) -> int:
        """How many picks come before scores fall so far that rounding would blur a replay."""
        least = run.scores[0] * min(0.1, 1e3 * self.anchor.screen.rounding)
        return max(1, int(np.cumprod(run.scores >= least).sum()))

    def _plan(self, frame: Frame, run: Run) -> Check:
        count = len(run.positions)
        if not self.schedule.bound_pays(count):
            return self.schedule.everyone(count)
        ends = np.unique(np.ceil(np.linspace(0, count, _SEGMENTS + 1)[1:]).astype(int))
        bars = tie_edge(self.criterion, run.scores, self.pool.terms)
        return self.schedule.best(
            ends, self.anchor.limits(self.criterion, frame, run.steps, bars, ends)
        )

    def _check(
        self, frame: Frame, run: Run, shortlist: Shortlist, plan: Check
    ) -> tuple[np.ndarray, np.ndarray]:
        """Make the picks that stand, and the true one in place of the first that falls."""
        screen = (
            Screen.of(frame, self.root, self.pool.devices, self.pool.dtype)
            if self.schedule.picked
            else self.anchor.screen
        )
        suspects, threats = self._find_threats(screen, run, plan.limit)
        rows = shortlist.rows[np.searchsorted(shortlist.positions, run.positions)]
        if _is_crowded(threats) and screen.dtype != np.float64:  # rounding may have raised twins
            screen = Screen.of(frame, self.root, self.pool.devices, np.float64)
            suspects, threats = self._find_threats(screen, run, plan.limit)
        crowded = _is_crowded(threats)
        threats[np.isin(suspects, self.listed) & (threats >= 1)] = _NEARLY
        positions, scores = self._settle(run, rows, None if crowded else suspects, threats)
        narrowly = scores[-1] < run.scores[len(scores) - 1] * (1 + 10 * screen.rounding)
        if len(positions) < plan.length and narrowly and not crowded:
            self._look_closer(frame, screen, run, shortlist, suspects, threats)
            positions, scores = self._settle(run, rows, suspects, threats)

        if np.array_equal(positions, run.positions):
            self._commit(positions, rows)
            # A run that no outsider came near can be followed by a much longer one.
            growth = 2 if (threats[~np.isin(suspects, self.listed)] >= _WITHIN_SIGHT).any() else 4
            self.length = min(SLOTS, growth * STRIDE * -(-len(positions) // STRIDE))
        else:
            self._commit(positions, self.pool.take(positions))
            missed_by = abs(positions[-1] - run.positions[len(positions) - 1])
            self.on_a_grid |= bool(0 < missed_by < self.pool.size // self.size)
            self._remember_rivals(suspects[threats >= 1], threats[threats >= 1])
            if not narrowly:  # else the run was right but for near twins
                self.length = STRIDE * -(-len(positions) // STRIDE)
        self.schedule.done(plan, len(positions))
        self.expired = plan.limit is None
        if not self.expired:
            self._restock(suspects[best_positions(threats, self._stock)])
        return positions, scores

    def _find_threats(self, screen: Screen, run: Run, limit: Cutoff | None) -> Scored:
        """The strongest of the candidates that the bound leaves, and their threats."""
        anchor, positions = self.anchor, None if limit is None else self.anchor.suspects(limit)
        forms = anchor.forms if limit is None and screen is anchor.screen else None
        strong = Leaders(MOST_SUSPECTS, self.eligible, _WITHIN_SIGHT if limit is None else _NEARLY)
        best = Leaders(self._stock, self.eligible, np.inf if limit is None else -np.inf)

        def own() -> tuple[Scored, Scored]:
            for chunk, threats in replay(self.criterion, screen, run, self.pool, positions, forms):
                strong.offer(chunk, threats)
                best.offer(chunk, threats)
            return strong.own(), best.own()

        many, few = self.pool.devices.joined(own)
        many, few = leading(many, MOST_SUSPECTS), leading(few, self._stock)
        return max(many, few, key=lambda found: len(found[0]))  # one holds the other

    def _settle(
        self, run: Run, rows: np.ndarray, suspects: np.ndarray | None, threats: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The run up to the first pick in doubt, which is decided by sums of squares in float64.

        It is decided among everyone if there were too many `suspects` to remember.
        """
        doubt = int(first_beaten(threats.max(initial=0)))
        if doubt >= len(run.positions):
            return run.positions, run.scores
        standing, root = run.positions[:doubt], absorb(self.root, rows[:doubt])
        left = self.eligible.after(standing, self.replicates)
        if suspects is None:
            rivals = contenders(self.criterion, root, self.pool, left)
        else:
            rivals = np.sort(np.append(suspects[threats >= _NEARLY], run.positions[doubt]))
            rivals = rivals[left[rivals]]
        scores = exact_scores(self.criterion, root, self.pool, rivals)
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
        exact = Screen.of(frame, self.root, Devices(), np.float64)
        doubtful = np.flatnonzero(threats >= 1)
        doubtful = doubtful[np.argsort(first_beaten(threats[doubtful]), kind="stable")]
        # The earliest pick that falls decides. Later ones only tell whom to shortlist.
        fallen = NEVER
        for start in range(0, len(doubtful), self.pool.chunk_size):
            part = np.sort(doubtful[start : start + self.pool.chunk_size])
            if first_beaten(threats[part].max()) >= fallen and start > self.pool.size // 8:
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
                found = replay(self.criterion, exact, among, Pool.of(rows[~twins]))
                threats[part[~twins]] = np.concatenate([own[: c.used] for c, own in found])
            fallen = min(fallen, int(first_beaten(threats[part].max())))

    def _commit(self, positions: np.ndarray, rows: np.ndarray) -> None:
        self.root = absorb(self.root, rows)
        self.eligible = self.eligible.after(positions, self.replicates)

    def _reanchor(self) -> None:
        vars(self).pop("anchor", None)  # so that two are never held
        self.anchor = Anchor.of(self.criterion, self.root, self.pool, self.eligible, self._stock)
        self.schedule.anchored()
        self._restock(self.anchor.best)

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

    def _restock(self, best: np.ndarray, *first: np.ndarray) -> None:
        size = self.size
        self.listed = merged(
            size,
            self.eligible,
            *first,
            self.rivals,
            best,
            evenly_spaced(self.pool.size, size // 8),
            self.listed,
        )
        if not len(self.listed):
            self.listed = self.eligible.first(size)


def _is_crowded(threats: np.ndarray) -> bool:
    """Whether some who could matter may have been dropped."""
    return len(threats) >= MOST_SUSPECTS and bool(threats.min() >= _NEARLY)
