"""The constraints on a batch: its size, a budget, group quotas, spacing and forced members.

`Constraints` tests a finished batch, and `tracker.py` tells a search what it may add.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from fisheral.errors import Argument
from fisheral.pools.eligible import Eligible
from fisheral.typing import Positions

SLACK = 1e-9
"""The relative tolerance of budgets and spacings, so that costs of 0.1 and 0.2 fit 0.3."""


class Quota(NamedTuple):
    """Lower and upper limits on the number of picks from each group.

    Attributes:
        name: how error messages refer to this constraint.
        codes: each candidate's group number.
        least, most: the limits.
    """

    name: Argument
    codes: Int[np.ndarray, " candidate"]
    least: Int[np.ndarray, " group"]
    most: Float[np.ndarray, " group"]

    def counts(self, members: Positions) -> Int[np.ndarray, " group"]:
        """Count the members in each group."""
        return np.bincount(self.codes[members], minlength=len(self.least))


class MinimumDistance(NamedTuple):
    """A least distance between any two picks.

    Attributes:
        name: how error messages refer to this constraint.
        points: coordinates, scaled so that the least Euclidean distance is 1.
    """

    name: Argument
    points: Float[np.ndarray, "candidate axis"]

    def crowding(self, members: Positions, listed: Positions) -> Int[np.ndarray, " _"]:
        """Count the members that are too close to each listed candidate, itself included."""
        from scipy.spatial import KDTree

        tree = KDTree(self.points[members])
        return tree.query_ball_point(self.points[listed], 1 - SLACK, return_length=True)


@dataclass(frozen=True)
class Constraints:
    """Everything that a batch must satisfy.

    Attributes:
        count: the batch's size with the forced members, or `None` for whatever the budget buys.
        eligible: the candidates that may be picked.
        replicates: whether a candidate may be picked more than once.
        forced: the positions that the batch must include.
        cost: each candidate's cost, or `None` for a cost of 1 each.
        budget: the most that the batch may cost, if there is a limit.
        quotas: limits on the picks from groups.
        spacings: least distances between picks.
    """

    count: int | None
    eligible: Eligible
    replicates: bool = False
    forced: Positions = field(default_factory=lambda: np.empty(0, np.int64))
    cost: Float[np.ndarray, " candidate"] | None = None
    budget: float | None = None
    quotas: tuple[Quota, ...] = ()
    spacings: tuple[MinimumDistance, ...] = ()

    @property
    def are_plain(self) -> bool:
        """Whether there is no budget, quota or spacing, but only a size and forced members."""
        return self.budget is None and not self.quotas and not self.spacings

    @property
    def open(self) -> Eligible:
        """The candidates that may be picked in addition to the forced members."""
        return self.eligible.after(self.forced, self.replicates)

    @property
    def picks_to_make(self) -> int:
        """The number of picks beyond the forced members, for a batch of fixed size."""
        assert self.count is not None
        return self.count - len(self.forced)

    @property
    def eligible_costs(self) -> Float[np.ndarray, " _"]:
        """The cost of each eligible candidate."""
        if self.cost is None:
            return np.broadcast_to(1.0, self.eligible.count)
        return self.cost[self.eligible.mask]

    def among(self, positions: Positions) -> "Constraints":
        """Restrict the constraints to ascending `positions`, which include the forced members."""
        return replace(
            self,
            eligible=Eligible.of(self.eligible[positions]),
            forced=positions.searchsorted(self.forced),
            cost=None if self.cost is None else self.cost[positions],
            quotas=tuple(quota._replace(codes=quota.codes[positions]) for quota in self.quotas),
            spacings=tuple(
                spacing._replace(points=spacing.points[positions]) for spacing in self.spacings
            ),
        )

    def costs_of(self, positions: Positions) -> Float[np.ndarray, " _"]:
        """Return the costs of the candidates at `positions`."""
        return np.ones(len(positions)) if self.cost is None else self.cost[positions]

    def are_met_by(self, members: Positions) -> bool:
        """Return whether a batch meets the size, the budget, the quotas and the spacings."""
        counts = [(quota, quota.counts(members)) for quota in self.quotas]
        return bool(
            (len(members) > 0 if self.count is None else len(members) == self.count)
            and (self.budget is None or self.costs_of(members).sum() <= self.budget * (1 + SLACK))
            and all(
                ((picked >= quota.least) & (picked <= quota.most)).all() for quota, picked in counts
            )
            and all((spacing.crowding(members, members) == 1).all() for spacing in self.spacings)
        )
