"""The constraints on a batch: its size, a budget, group quotas, spacing and forced members.

`Constraints` tests a finished batch. `Tracker` tells a search which candidates it may add next, and
is a pure pytree that a compiled loop can update.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fisheral.arrays import bucket, namespace, pad, set_at
from fisheral.errors import Argument
from fisheral.pools.positions import Eligible
from fisheral.typing import Array, Flag, Float, Index, Int, Mask, PerCandidate, Positions, Scalar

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
    def most_picks(self) -> int:
        """The batch's size, or if it has none, the most picks that the budget could buy."""
        if self.count is not None:
            return self.count
        affordable = (self.budget or 0) / self.eligible_costs.min() + 1e-6
        return int(min(affordable, 2**62 if self.replicates else self.eligible.count))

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


class _Budget(NamedTuple):
    """The candidates' costs, the money that is left, and the least that 0, 1, ... picks cost."""

    costs: PerCandidate
    left: Scalar
    reserves: Float[Array, " count"]


class _Groups(NamedTuple):
    """The state of one quota.

    Attributes:
        codes: each candidate's group.
        lacking: how many more picks that group needs, which is negative if it has some to spare.
        room: how many more picks that group may have.
        total_lacking: how many more picks all groups need.
    """

    codes: Int[Array, " candidate"]
    lacking: PerCandidate
    room: PerCandidate
    total_lacking: Scalar

    @classmethod
    def of(cls, quota: Quota, listed: Positions, members: Positions) -> "_Groups":
        codes, counts = quota.codes[listed], quota.counts(members).astype(float)
        lacking, room = quota.least - counts, quota.most - counts
        return cls(codes, lacking[codes], room[codes], np.maximum(lacking, 0).sum())

    def after(self, index: Index, sign: Scalar) -> "_Groups":
        change = sign * (self.codes == self.codes[index])
        counts_to_least = self.lacking[index] + (sign < 0) > 0
        total_lacking = self.total_lacking - sign * counts_to_least
        return _Groups(self.codes, self.lacking - change, self.room - change, total_lacking)


class Tracker(NamedTuple):
    """Tracks which of some listed candidates may join a batch, as members come and go.

    Attributes:
        eligible: the candidates that may be picked if no limit stands in the way.
        replicates: whether a candidate stays eligible once it is picked.
        is_sized: whether the batch must have a given number of picks.
        slots: how many of those are still to be made, or 0 if there is no such number.
        budget: the state of the budget, if there is one.
        quotas: the state of each quota.
        spacings: for each least distance, the candidates' coordinates in units of it.
        crowding: how many members are too close to each candidate.
    """

    eligible: Mask
    replicates: Flag
    is_sized: Flag = False
    slots: Scalar = 0.0
    budget: _Budget | None = None
    quotas: tuple[_Groups, ...] = ()
    spacings: tuple[Float[Array, "candidate _axis"], ...] = ()
    crowding: PerCandidate | float = 0.0

    @classmethod
    def plain(cls, eligible: Mask, replicates: bool, size: int) -> "Tracker":
        """Track no limits. The list is padded to `size` with candidates that are not eligible."""
        return cls(np.pad(eligible, (0, size - len(eligible))), replicates)

    @classmethod
    def of(
        cls, constraints: Constraints, listed: Positions, members: Positions, size: int
    ) -> "Tracker":
        """Track the candidates at `listed`, padded to `size`, given the batch `members`."""
        count, replicates = constraints.count, constraints.replicates
        eligible = constraints.eligible.after(members, replicates)[listed]
        listed, budget = pad(listed, size), None
        if constraints.budget is not None:
            cheapest = np.sort(constraints.eligible_costs)[: 1 if replicates else count or 1]
            reserves = np.append(0, np.resize(cheapest, bucket(count or 1, 1024)).cumsum())
            left = constraints.budget * (1 + SLACK) - constraints.costs_of(members).sum()
            budget = _Budget(constraints.costs_of(listed), left, reserves)
        return cls.plain(eligible, replicates, size)._replace(
            is_sized=count is not None,
            slots=0.0 if count is None else float(count - len(members)),
            budget=budget,
            quotas=tuple(_Groups.of(quota, listed, members) for quota in constraints.quotas),
            spacings=tuple(spacing.points[listed] for spacing in constraints.spacings),
            crowding=sum((one.crowding(members, listed) for one in constraints.spacings), 0.0),
        )

    def after(self, index: Index, sign: Scalar) -> "Tracker":
        """Return the tracker once the candidate `index` has joined (`sign` 1) or left (-1)."""
        distances = (((p - p[index][None]) ** 2).sum(axis=1) ** 0.5 for p in self.spacings)
        budget = self.budget
        return self._replace(
            eligible=set_at(self.eligible, index, self.replicates | (sign < 0)),
            slots=self.slots - sign * self.is_sized,
            budget=budget and budget._replace(left=budget.left - sign * budget.costs[index]),
            quotas=tuple(groups.after(index, sign) for groups in self.quotas),
            crowding=self.crowding + sign * sum(distance <= 1 - SLACK for distance in distances),
        )

    def has_unmet_quota(self) -> Flag:
        """Return whether some group has fewer picks than its quota requires."""
        return sum(groups.total_lacking for groups in self.quotas) > 0

    def allowed(self) -> Mask:
        """Return a mask of the candidates that may be added next.

        It keeps enough budget for the remaining slots, and keeps the last slots for groups that are
        short of their quota. A search that follows it can still reach a dead end.
        """
        xp = namespace(self.eligible)
        mask = self.eligible & ((self.crowding == 0) & (self.slots >= self.is_sized))
        if self.budget is not None:
            later_picks = xp.maximum(self.slots - 1, 0).astype(xp.int32)
            mask &= self.budget.costs <= self.budget.left - self.budget.reserves[later_picks]
        for groups in self.quotas:
            is_urgent = (groups.total_lacking > 0) & (self.slots <= groups.total_lacking)
            mask &= xp.where(is_urgent, groups.lacking, groups.room) > 0
        return mask
