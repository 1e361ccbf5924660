"""Exact greedy on a large pool, without reading the pool for each pick.

Pick a run from a shortlist, bound away most of the pool, replay the rest against the run, and
keep the picks that stand. The shortlist and the schedule affect only the speed.
"""

from collections.abc import Iterator

import numpy as np

from fisheral.design.anchor import Anchor, Limit, Screen
from fisheral.design.criteria import Criterion, Frame
from fisheral.design.information import absorb, column_norms
from fisheral.design.pool import Pool, best_positions
from fisheral.design.recurrence import tie_edge, winner
from fisheral.design.replay import NEVER, STRIDE, Run, Verdict, replay
from fisheral.design.sweep import SLOTS, Shortlist

_SEGMENTS = 8

# Costs in multiply-adds, as fitted on a CPU.
_PER_CANDIDATE = 300
_PER_RUN = 3e8
_PER_BOUND_CUBED = 600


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
        self.shortlist = self.rivals = np.empty(0, np.int64)
        self.length = STRIDE
        self._reanchor()

    def picks(self, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield positions and scores, a run at a time."""
        while count:
            positions, scores = self._next_run(min(count, self.length))
            count -= len(positions)
            yield positions, scores

    def _next_run(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        while True:
            frame = self.anchor.frame if self.fresh else self.criterion.frame(self.root)
            shortlist = Shortlist.of(
                self.shortlist, self.pool.take(self.shortlist), self.pool.shortlist_size
            )
            count = count if self.replicates else min(count, len(self.shortlist))
            swept = shortlist.greedy(
                self.criterion, self.root, self.eligible[self.shortlist], count, self.replicates
            )
            run = Run(self.shortlist[swept.members], swept.scores, swept.steps)
            count_checked, limit, cost = self._plan(frame, run)
            # Anchor again once a pick costs more than the average pick since the last anchor.
            if self.fresh or cost / count_checked <= self.spent / self.picked:
                break
            self._reanchor()
        run = run.head(count_checked)
        rows = shortlist.rows[swept.members[:count_checked]]

        suspects, verdict = self._cross_examine(frame, run, shortlist, limit)
        standing = int(verdict.first.min(initial=count_checked))
        self._commit(run.positions[:standing], rows[:standing])
        positions, scores = run.positions[:standing], run.scores[:standing]
        if standing < count_checked:
            close = suspects[(verdict.first <= standing) | (verdict.threat > 1 - 1e-6)]
            position, score = self._settle(np.union1d(close, self.shortlist))
            self._commit(position, self.pool.take(position))
            positions, scores = np.append(positions, position), np.append(scores, score)
            self._remember_rivals(suspects, verdict)

        self.fresh, self.spent, self.picked = False, self.spent + cost, self.picked + len(positions)
        growth = 2 if standing == count_checked else 1
        self.length = min(SLOTS, STRIDE * -(-growth * len(positions) // STRIDE))
        self._restock(suspects[best_positions(verdict.threat, self._stock)])
        return positions, scores

    def _plan(self, frame: Frame, run: Run) -> tuple[int, Limit | None, float]:
        """How many picks to check, under what limit (None for no bound), and at what cost."""
        count = len(run.positions)
        whole = self._cost(1.0, count, forms=not self.fresh, gathered=False)
        blocks, _, width = self.pool.shape
        if whole < _PER_RUN + _PER_BOUND_CUBED * blocks * width**3:
            return count, None, whole
        ends = np.unique(np.ceil(np.linspace(0, count, _SEGMENTS + 1)[1:]).astype(int))
        bars = tie_edge(self.criterion, run.scores, self.pool.terms)
        plans: list[tuple[int, Limit | None, float]] = [(count, None, whole)]
        for end, (limit, share) in zip(
            ends, self.anchor.limits(self.criterion, frame, run.steps, bars, ends), strict=True
        ):
            plans.append((int(end), limit, self._cost(share, end, forms=True, gathered=True)))
        return min(plans, key=lambda plan: (self.spent + plan[2]) / (self.picked + plan[0]))

    def _cost(self, share: float, picks: int, forms: bool, gathered: bool) -> float:
        blocks, height, width = self.pool.shape
        picks = STRIDE * -(-picks // STRIDE)
        per_pick = len(self.anchor.frame.weights) * height * (width + 24)
        per_row = width * (width * forms + 64 * gathered) + picks * per_pick + _PER_CANDIDATE
        return _PER_RUN + share * self.pool.size * blocks * height * per_row

    def _cross_examine(
        self, frame: Frame, run: Run, shortlist: Shortlist, limit: Limit | None
    ) -> tuple[np.ndarray, Verdict]:
        """The candidates that the bound leaves, and which picks they beat."""
        screen = self.anchor.screen if self.fresh else Screen.of(frame, self.root, self.pool.dtype)
        if limit is None:
            suspects = np.arange(self.pool.size)
            verdict = replay(
                self.criterion,
                screen,
                run,
                self.pool,
                None,
                self.anchor.forms if self.fresh else None,
            )
            verdict.first[~self.eligible], verdict.threat[~self.eligible] = NEVER, -1
        else:
            alive = self.anchor.summary.passes(limit) & self.eligible
            alive[run.positions] = True
            suspects = np.flatnonzero(alive)
            verdict = replay(self.criterion, screen, run, self.pool, suspects)
        doubtful = np.flatnonzero(verdict.first < NEVER)
        listed = np.isin(suspects[doubtful], shortlist.positions)
        verdict.first[doubtful[listed]] = NEVER
        doubtful = doubtful[~listed]
        doubtful = doubtful[np.argsort(verdict.first[doubtful].astype(np.int16), kind="stable")]
        # Only the earliest pick that falls matters, so look closer in that order and stop there.
        fallen = NEVER
        for start in range(0, len(doubtful), self.pool.chunk_size):
            part = np.sort(doubtful[start : start + self.pool.chunk_size])
            if verdict.first[part].min() >= fallen:
                break
            verdict.first[part] = self._look_closer(frame, run, shortlist, suspects[part], verdict.first[part], screen)
            fallen = min(fallen, verdict.first[part].min())
        return suspects, verdict

    def _look_closer(
        self, frame: Frame, run: Run, shortlist: Shortlist, positions: np.ndarray, first: np.ndarray, screen: Screen
    ) -> np.ndarray:
        """Clear the suspects that only rounding accused: twins of a loser, and by float64."""
        losers = np.flatnonzero(~np.isin(shortlist.positions, run.positions) | self.replicates)
        twins = earlier_twins(self.pool.take(positions), positions, shortlist.rows[losers], shortlist.positions[losers])
        first = np.where(twins, NEVER, first)
        if not twins.all() and screen.frame.whiten.dtype != np.float64:
            exact = Screen.of(frame, self.root, np.float64)
            first[~twins] = replay(self.criterion, exact, run, self.pool, positions[~twins]).first
        return first

    def _settle(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The next pick among `positions`, by sums of squares in float64."""
        positions = positions[self.eligible[positions]]
        scores = exact_scores(self.criterion, self.root, self.pool, positions)
        best = [winner(self.criterion, scores, self.pool.terms)]
        return positions[best], scores[best]

    def _commit(self, positions: np.ndarray, rows: np.ndarray) -> None:
        self.root = absorb(self.root, rows)
        self.eligible[positions] = self.replicates

    def _reanchor(self) -> None:
        self.anchor = Anchor.of(self.criterion, self.root, self.pool)
        self.fresh, self.picked = True, 0
        self.spent = self._cost(1.0, 0, forms=True, gathered=False)
        self._restock(promising(self.anchor.scores, self.eligible, self._stock))

    @property
    def _stock(self) -> int:
        return self.pool.shortlist_size - len(self.rivals) - self.pool.shortlist_size // 8

    def _remember_rivals(self, suspects: np.ndarray, verdict: Verdict) -> None:
        """Keep the strongest challengers of each pick: the strongest overall may all be twins."""
        beating = np.flatnonzero(verdict.first < NEVER)
        picks = verdict.first[beating]
        beaten = np.unique(picks)
        quota = max(1, self.pool.shortlist_size // 4 // len(beaten))
        groups = (beating[picks == pick] for pick in beaten)
        found = [suspects[group[best_positions(verdict.threat[group], quota)]] for group in groups]
        self.rivals = np.concatenate([*found, self.rivals])[: self.pool.shortlist_size // 2]

    def _restock(self, best: np.ndarray) -> None:
        size = self.pool.shortlist_size
        self.shortlist = merged(
            size,
            self.eligible,
            self.rivals,
            best,
            spread(self.pool.size, size // 8),
            self.shortlist,
        )
        if not len(self.shortlist):
            self.shortlist = np.flatnonzero(self.eligible)[:size]


def exact_scores(
    criterion: Criterion, root: np.ndarray, pool: Pool, positions: np.ndarray
) -> np.ndarray:
    """Some candidates' scores in float64, on the host."""
    frame = criterion.frame(root)
    parts = np.split(positions, range(pool.shortlist_size, len(positions), pool.shortlist_size))
    return np.concatenate(
        [criterion.exact_score(frame, frame.rotate(pool.take(part))) for part in parts]
    )


def earlier_twins(rows: np.ndarray, positions: np.ndarray, others: np.ndarray, other_positions: np.ndarray) -> np.ndarray:
    """Which rows equal one of `others` that has a lower position. The others are in order of position."""
    if not len(others):
        return np.zeros(len(rows), bool)
    rows, others = rows.reshape(len(rows), -1), others.reshape(len(others), -1)
    mix = np.random.default_rng(0).normal(size=rows.shape[1]) / column_norms(others)
    keys, first = np.unique(np.einsum("ij,j->i", others, mix), return_index=True)
    match = first[np.searchsorted(keys, np.einsum("ij,j->i", rows, mix)).clip(max=len(keys) - 1)]
    return (other_positions[match] < positions) & (others[match] == rows).all(axis=1)


def promising(scores: np.ndarray, eligible: np.ndarray, count: int) -> np.ndarray:
    """The eligible candidates with the highest scores."""
    return best_positions(np.where(eligible, np.nan_to_num(scores, nan=np.inf), -1), count)


def spread(size: int, count: int) -> np.ndarray:
    """Positions from all over a pool. On a dense grid the best scores share one neighbourhood."""
    return np.linspace(0, size - 1, count).astype(np.int64)


def merged(size: int, eligible: np.ndarray, *groups: np.ndarray) -> np.ndarray:
    """Up to `size` distinct eligible positions in ascending order. Earlier groups get in first."""
    positions = np.concatenate(groups)
    positions = positions[eligible[positions]]
    return np.sort(positions[np.sort(np.unique(positions, return_index=True)[1])[:size]])
