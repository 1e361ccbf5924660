"""The interface through which every search sees a design problem over a whole pool.

A pool may be too large to hold, so a `DesignProblem` works in passes over it, and hands a search
the `InformationState` of a shortlist. `dense.py` implements it for a pool of information rows, and
`problems/process.py` for a Gaussian process.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from fisheral.information.state import InformationState
from fisheral.pools.positions import Batch, Eligible
from fisheral.search.constraints import Constraints, Tracker
from fisheral.search.ranking import OverPool, best_positions, evenly_spaced, merged, ranks_within
from fisheral.search.relaxation import Relaxed
from fisheral.search.sweep import SLOTS, Merit, Sweep
from fisheral.typing import Float, Positions


class DesignProblem(ABC):
    """An exact design problem over a finite pool.

    It provides the criterion, the candidates' gains, and the continuous relaxation in which each
    candidate has a fractional weight. Throughout, `members` holds a batch's positions in the pool.
    """

    sweeps = 16
    """The most sweeps that one exchange makes."""

    passes, rounds = 3, 10
    """The effort that the efficiency bound may spend.

    It improves its weights and checks them against the whole pool up to `passes` times, and solves
    up to `rounds` working sets each time.
    """

    @property
    @abstractmethod
    def shortlist_size(self) -> int:
        """The most candidates that `state` can list."""

    @property
    def stages(self) -> Sequence[Self]:
        """Ever less regularised problems for a search to follow. The last has this one's loss."""
        return [self]

    @abstractmethod
    def among(self, positions: Positions) -> Self:
        """Return the problem for only the candidates at these ascending positions."""

    @abstractmethod
    def state(self, listed: Positions, members: Positions, is_reused: bool) -> InformationState:
        """Return the state of the candidates at `listed`, padded, once `members` are labelled.

        `is_reused` says that many searches of this size will follow, so that less padding is worth
        compiling for.
        """

    @abstractmethod
    def loss(self, members: Positions) -> float:
        """Return the criterion once `members` are labelled."""

    @abstractmethod
    def precision(self, loss: float) -> float:
        """Convert a loss to the scale on which a ratio is an efficiency; higher is better.

        With no other information, twice the precision takes twice as many labels.
        """

    @abstractmethod
    def loss_at(self, precision: float) -> float:
        """Invert `precision`."""

    @abstractmethod
    def gains(self, members: Positions, positions: Positions | None = None) -> OverPool:
        """Return the gains at `positions`, by default all, once `members` are labelled."""

    def best(self, members: Positions, eligible: Eligible, count: int) -> Positions:
        """Find the `count` eligible candidates with the highest `gains`."""
        return best_positions(np.where(eligible.mask, self.gains(members), -np.inf), count)

    @abstractmethod
    def greedy_runs(self, constraints: Constraints) -> Iterator[Batch]:
        """Make the exact greedy picks beyond the forced members, and yield them some at a time.

        The constraints must be plain. Nothing is yielded if no candidate gains anything.
        """

    def sensitivities(self, weights: OverPool) -> tuple[float, OverPool] | None:
        """Evaluate the approximate design that gives each candidate its entry of `weights`.

        Returns:
            The precision and the sensitivity function, which is the derivative of the log precision
            by each weight. It may be overestimated where the weight is zero. The result is `None`
            if the problem has no such relaxation, which is the default.
        """
        return None

    def most_sensitive(
        self, support: Positions, weights: Float[np.ndarray, " _"], eligible: Eligible, count: int
    ) -> Positions | None:
        """Find the `count` eligible candidates with the highest sensitivity.

        The design has `weights` at the positions `support`. The result is their positions, or
        `None` if the caller should consider the whole pool.
        """
        return None

    def least_loss(self, count: int) -> float:
        """Return a lower bound on the loss after any `count` labels, or 0 if none is known."""
        return 0.0

    def relaxed(self, weights: OverPool, working: Positions) -> Relaxed:
        """Return the problem of adding weight to the `working` candidates, on top of `weights`.

        A problem that defines `sensitivities` must define this too.
        """
        raise NotImplementedError

    def _greedy_on_shortlist(self, constraints: Constraints) -> Iterator[Batch]:
        """Yield exact greedy picks with their scores, if one shortlist holds every candidate."""
        listed, forced, count = (
            constraints.open.first(),
            constraints.forced,
            constraints.picks_to_make,
        )
        sweep = self.sweep(constraints, listed, forced, forced)
        for done in range(0, count, SLOTS):
            slots = sweep.greedy(count - done)
            yield Batch(listed[slots.members], np.asarray(slots.scores))

    def shortlist(
        self,
        constraints: Constraints,
        members: Positions,
        available: Eligible,
        merit: Merit | None,
        keep: Positions,
    ) -> Positions:
        """List `keep`, the best candidates overall and in each group, and some from all over.

        Args:
            constraints: what a batch must satisfy.
            members: the batch so far, given which candidates are judged.
            available: the candidates that may join the batch.
            merit: what they are ranked by, or `None` for their gains.
            keep: the members that must be listed, so that they can be swapped.

        Returns:
            At most `shortlist_size` positions, in ascending order.
        """
        size, room = self.shortlist_size, self.shortlist_size - len(keep)
        if available.count <= room or constraints.eligible.count <= size:
            return np.union1d(available.first(), keep)
        if merit is None:  # this way keeps nothing for each candidate
            best = [self.best(members, available, 3 * room // 4)]
        else:
            positions = available.first()
            gains = self.gains(members)[positions]
            merits = np.asarray(merit.among(positions)(gains))
            rankings = [merits] + [
                -ranks_within(q.codes[positions], merits) for q in constraints.quotas
            ]
            if constraints.budget is not None:
                rankings.append(gains / constraints.costs_of(positions))
            share = max(1, 3 * room // 4 // len(rankings))
            best = [positions[best_positions(ranking, share)] for ranking in rankings]
        spread = available.nth(evenly_spaced(available.count, room // 4))
        return merged(size, constraints.eligible, keep, *best, spread)

    def sweep(
        self, constraints: Constraints, listed: Positions, fixed: Positions, members: Positions
    ) -> Sweep:
        """Start a search among `listed` for the batch `members`, of which `fixed` will not move."""
        state = self.state(listed, fixed, is_reused=not constraints.are_plain)
        tracker = Tracker.of(constraints, listed, members, state.size)
        return Sweep(lambda picked: state.given(picked).scores(), tracker)
