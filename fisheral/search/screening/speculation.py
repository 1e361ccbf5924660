"""Exact greedy selection on a large pool, by speculative picks and their verification.

1. Score the whole pool once, and cache the result.
2. Make a run of greedy picks from a shortlist of promising candidates.
3. Screen out the candidates that, by a bound on their cached scores, cannot beat any of the picks.
4. Verify the picks against the remaining candidates.
5. Accept the longest correct prefix, correct the first error, and shortlist the violators.

Steps 2 to 5 repeat, and step 1 does when the cost model asks for it. The shortlist and the cost
model affect only the speed.
"""

from collections.abc import Iterator

import numpy as np

from fisheral.information.criteria import Criterion, WhiteningBasis
from fisheral.information.dense import DenseState, WoodburyScores, score_rows
from fisheral.linalg.factorization import qr_update
from fisheral.pools.pool import Pool
from fisheral.pools.positions import Batch, Eligible
from fisheral.runtime.devices import Devices
from fisheral.search.constraints import Tracker
from fisheral.search.passes import RoundedBasis, exact_scores, tie_set
from fisheral.search.ranking import (
    Scored,
    TopK,
    best_positions,
    evenly_spaced,
    has_earlier_duplicate,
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
from fisheral.search.sweep import SLOTS, Sweep
from fisheral.typing import Float, InformationRoot, Positions, Rows

MOST_UNSCREENED = 2**21
"""The most candidates that a verification remembers, which must exceed a shortlist's length.

If more of them come close to a pick, deciding a doubtful pick costs another pass over the pool.
"""

_SEGMENTS = 8

_CLOSE = 0.9
"""From this violation on, a candidate counts as close to a pick."""

_NEAR_TIE = 1 - 1e-6
"""The violation that stands for a candidate that almost ties with a pick but does not beat it."""


class Screening:
    """The state of one greedy selection on a large pool.

    Args:
        criterion: what to minimise.
        root: the nonsingular information root before the batch.
        pool: the candidates' rows.
        eligible: the candidates that may be picked.
        replicates: whether a candidate may be picked more than once.

    Attributes:
        listed: the positions on the shortlist, of which there are at most `size`.
        violators: candidates that beat earlier speculative picks, and so stay shortlisted.
        length: the number of picks in the next run.
        expired: whether the pool must be scored again before the next run.
    """

    def __init__(
        self,
        criterion: Criterion,
        root: InformationRoot,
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

    def picks(self, count: int) -> Iterator[Batch]:
        """Make `count` greedy picks, and yield them with their scores a run at a time."""
        while count:
            if self.expired:
                self._rescore()
            whitening = (
                self.criterion.whitening(self.root)
                if self.schedule.picked
                else self.cached.whitening
            )
            shortlist, run = self._speculate(whitening, min(count, self.length))
            run = run.head(self._within_precision(run))
            check = self._choose_check(whitening, run)
            self.expired = self.schedule.wants_rescoring(check, last=check.length == count)
            if not self.expired:
                yield (
                    picks := self._verify_run(whitening, run.head(check.length), shortlist, check)
                )
                count -= len(picks.positions)

    def _speculate(self, whitening: WhiteningBasis, length: int) -> tuple[Rows, SpeculativePicks]:
        """Make up to `length` greedy picks from the shortlist, and return its rows too."""
        rows = self.pool.take_padded(self.listed, self.size)

        def score(picked: Positions) -> WoodburyScores:
            if len(picked):
                return DenseState(self.criterion, self.root, rows).given(picked).scores()
            return score_rows(self.criterion, whitening, rows)

        tracker = Tracker.plain(self.eligible[self.listed], self.replicates, len(rows))
        slots = Sweep(score, tracker).greedy(length)
        positions = self.listed[slots.members]
        return rows, SpeculativePicks(positions, slots.scores, slots.top_scores, slots.steps)

    def _within_precision(self, run: SpeculativePicks) -> int:
        """Count the picks before the scores fall so far that rounding would blur verification."""
        least = run.scores[0] * min(0.1, 1e3 * self.cached.rounded.rounding)
        return max(1, int(np.cumprod(run.scores >= least).sum()))

    def _choose_check(self, whitening: WhiteningBasis, run: SpeculativePicks) -> Check:
        """Choose how many picks of the run to verify, and with what cutoff."""
        count = len(run.positions)
        if not self.schedule.bound_pays(count):
            return self.schedule.full_check(count)
        ends = np.unique(np.ceil(np.linspace(0, count, _SEGMENTS + 1)[1:]).astype(int))
        thresholds = self.criterion.tie_edge(run.scores, self.pool.terms)
        return self.schedule.best(
            ends, self.cached.cutoffs(self.criterion, whitening, run.steps, thresholds, ends)
        )

    def _verify_run(
        self, whitening: WhiteningBasis, run: SpeculativePicks, shortlist: Rows, check: Check
    ) -> Batch:
        """Verify speculative picks against the pool, and prepare the next run.

        Accept the longest correct prefix and correct the first error. Return those picks with
        their scores.
        """
        rounded = (
            RoundedBasis.of(whitening, self.root, self.pool.devices, self.pool.dtype)
            if self.schedule.picked
            else self.cached.rounded
        )
        unscreened, violations = self._find_violations(rounded, run, check.cutoff)
        rows = shortlist[np.searchsorted(self.listed, run.positions)]
        # The margin for rounding may have made violators of near duplicates, so try float64.
        if _has_overflowed(violations) and rounded.dtype != np.float64:
            rounded = RoundedBasis.of(whitening, self.root, self.pool.devices, np.float64)
            unscreened, violations = self._find_violations(rounded, run, check.cutoff)
        overflowed = _has_overflowed(violations)
        violations[np.isin(unscreened, self.listed) & (violations >= 1)] = _NEAR_TIE
        positions, scores = self._accept_prefix(
            run, rows, None if overflowed else unscreened, violations
        )
        within_rounding = scores[-1] < run.scores[len(scores) - 1] * (1 + 10 * rounded.rounding)
        if len(positions) < check.length and within_rounding and not overflowed:
            self._recheck_violations(whitening, rounded, run, shortlist, unscreened, violations)
            positions, scores = self._accept_prefix(run, rows, unscreened, violations)

        if np.array_equal(positions, run.positions):
            # If no outside candidate came close, the next run can be much longer.
            growth = 2 if (violations[~np.isin(unscreened, self.listed)] >= _CLOSE).any() else 4
            self.length = min(SLOTS, growth * STRIDE * -(-len(positions) // STRIDE))
        else:
            rows = self.pool.take(positions)
            self._remember_violators(unscreened[violations >= 1], violations[violations >= 1])
            # A run that failed only on near duplicates need not be shortened.
            if not within_rounding:
                self.length = STRIDE * -(-len(positions) // STRIDE)
        self.root = qr_update(self.root, rows)
        self.eligible = self.eligible.after(positions, self.replicates)
        self.schedule.done(check, len(positions))
        self.expired = check.cutoff is None
        if not self.expired:
            self._refill_shortlist(unscreened[best_positions(violations, self._room_for_best)])
        return Batch(positions, scores)

    def _find_violations(
        self, rounded: RoundedBasis, run: SpeculativePicks, cutoff: Cutoff | None
    ) -> Scored:
        """Verify the run, and return the unscreened candidates with the highest violations."""
        cached, positions = self.cached, None if cutoff is None else self.cached.unscreened(cutoff)
        forms = cached.forms if cutoff is None and rounded is cached.rounded else None
        strong = TopK(MOST_UNSCREENED, self.eligible, _CLOSE if cutoff is None else _NEAR_TIE)
        best = TopK(self._room_for_best, self.eligible, np.inf if cutoff is None else -np.inf)

        def local_violations() -> tuple[Scored, Scored]:
            for chunk, violations in verify(
                self.criterion, rounded, run, self.pool, positions, forms
            ):
                strong.offer(chunk, violations)
                best.offer(chunk, violations)
            return strong.result(), best.result()

        many, few = self.pool.devices.joined(local_violations)
        many, few = top_k(many, MOST_UNSCREENED), top_k(few, self._room_for_best)
        return max(many, few, key=lambda scored: len(scored[0]))  # it includes the other

    def _accept_prefix(
        self,
        run: SpeculativePicks,
        rows: Rows,
        unscreened: Positions | None,
        violations: Float[np.ndarray, " _"],
    ) -> Batch:
        """Return the run up to its first doubtful pick, and the true pick in that one's place.

        That pick is decided in float64 by sums of squares. It is sought in the whole pool if
        `unscreened` is `None`, which means that there were too many violators to remember.
        """
        doubtful = int(first_violated(violations.max(initial=0)))
        if doubtful >= len(run.positions):
            return Batch(run.positions, np.asarray(run.scores))
        accepted, root = run.positions[:doubtful], qr_update(self.root, rows[:doubtful])
        remaining = self.eligible.after(accepted, self.replicates)
        if unscreened is None:
            violators = tie_set(self.criterion, root, self.pool, remaining)
        else:
            violators = np.sort(
                np.append(unscreened[violations >= _NEAR_TIE], run.positions[doubtful])
            )
            violators = violators[remaining[violators]]
        scores = exact_scores(self.criterion, root, self.pool, violators)
        best = self.criterion.winner(scores, self.pool.terms)
        return Batch(
            np.append(accepted, violators[best]), np.append(run.scores[:doubtful], scores[best])
        )

    def _recheck_violations(
        self,
        whitening: WhiteningBasis,
        rounded: RoundedBasis,
        run: SpeculativePicks,
        shortlist: Rows,
        unscreened: Positions,
        violations: Float[np.ndarray, " _"],
    ) -> None:
        """Lower, in place, the violations that are only due to the margin for rounding.

        A duplicate of an earlier shortlisted candidate cannot win, and the others are verified
        again in float64. On a pool of near duplicates this makes a selection 3.7 times as fast.
        """
        unpicked = np.flatnonzero(~np.isin(self.listed, run.positions) | self.replicates)
        exact = RoundedBasis.of(whitening, self.root, Devices(), np.float64)
        doubtful = np.flatnonzero(violations >= 1)
        doubtful = doubtful[np.argsort(first_violated(violations[doubtful]), kind="stable")]
        # Only the earliest failed pick matters. Later failures only guide the next shortlist.
        first_failed = NEVER
        for start in range(0, len(doubtful), self.pool.chunk_size):
            part = np.sort(doubtful[start : start + self.pool.chunk_size])
            if (
                first_violated(violations[part].max()) >= first_failed
                and start > self.pool.size // 8
            ):
                break
            rows = self.pool.take(unscreened[part])
            duplicates = has_earlier_duplicate(
                rows, unscreened[part], shortlist[unpicked], self.listed[unpicked]
            )
            violations[part[duplicates]] = _NEAR_TIE / 2
            if not duplicates.all() and rounded.rounding > exact.rounding:
                local_run = run._replace(
                    positions=np.searchsorted(unscreened[part[~duplicates]], run.positions)
                )
                verified = verify(self.criterion, exact, local_run, Pool.of(rows[~duplicates]))
                violations[part[~duplicates]] = np.concatenate(
                    [values[: chunk.used] for chunk, values in verified]
                )
            first_failed = min(first_failed, int(first_violated(violations[part].max())))

    def _rescore(self) -> None:
        """Score the whole pool at the current information, and shortlist the best candidates."""
        vars(self).pop("cached", None)  # free the old scores before computing new ones
        self.cached = CachedScores(
            self.criterion, self.root, self.pool, self.eligible, self._room_for_best
        )
        self.schedule = Schedule(self.pool, self.criterion.form_count)
        self._refill_shortlist(self.cached.best)

    @property
    def _room_for_best(self) -> int:
        """The places on the shortlist that are left for the highest scores."""
        return self.size - len(self.violators) - self.size // 8

    def _remember_violators(
        self, positions: Positions, violations: Float[np.ndarray, " _"]
    ) -> None:
        """Keep the strongest violators of each pick, as those overall may all be duplicates."""
        picks = first_violated(violations)
        beaten = np.unique(picks)
        quota = max(1, self.size // 4 // len(beaten))
        groups = (np.flatnonzero(picks == pick) for pick in beaten)
        strongest = [positions[group[best_positions(violations[group], quota)]] for group in groups]
        self.violators = np.concatenate([*strongest, self.violators])[: self.size // 2]

    def _refill_shortlist(self, best: Positions) -> None:
        """Refill the shortlist. The groups are passed to `merged` in their order of precedence."""
        size = self.size
        self.listed = merged(
            size,
            self.eligible,
            self.violators,
            best,
            evenly_spaced(self.pool.size, size // 8),
            self.listed,
        )
        if not len(self.listed):
            self.listed = self.eligible.first(size)


def _has_overflowed(violations: Float[np.ndarray, " _"]) -> bool:
    """Return whether there were so many near ties that some may not have been remembered."""
    return len(violations) >= MOST_UNSCREENED and bool(violations.min() >= _NEAR_TIE)
