"""The constraints on a batch: its size, a budget, group quotas, spacing and forced members.

`Constraints` tests a finished batch, and `Tracker` tells a search which candidates may be added.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fisheral.errors import Argument
from fisheral.pools.eligible import Eligible

SLACK = 1e-9
"""The relative tolerance of budgets and spacings, so that costs of 0.1 and 0.2 fit 0.3."""


class Quota(NamedTuple):
    """Lower and upper limits on the number of picks from each group.

    Attributes:
        name: how error messages refer to this constraint.
        codes: each candidate's group number, as (candidate,).
        least, most: the limits, as (group,).
    """

    name: Argument
    codes: np.ndarray
    least: np.ndarray
    most: np.ndarray

    def counts(self, members: np.ndarray) -> np.ndarray:
        """Count the members in each group."""
        return np.bincount(self.codes[members], minlength=len(self.least))


class Gap(NamedTuple):
    """A least distance between any two picks.

    Attributes:
        name: how error messages refer to this constraint.
        points: coordinates as (candidate, axis), scaled so that the least Euclidean distance is 1.
    """

    name: Argument
    points: np.ndarray

    def crowding(self, members: np.ndarray, listed: np.ndarray) -> np.ndarray:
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
        gaps: least distances between picks.
    """

    count: int | None
    eligible: Eligible
    replicates: bool
    forced: np.ndarray
    cost: np.ndarray | None = None
    budget: float | None = None
    quotas: tuple[Quota, ...] = ()
    gaps: tuple[Gap, ...] = ()

    @property
    def are_plain(self) -> bool:
        """Whether there is no budget, quota or spacing, but only a size and forced members."""
        return self.budget is None and not self.quotas and not self.gaps

    @property
    def open(self) -> Eligible:
        """The candidates that may be picked in addition to the forced members."""
        return self.eligible.after(self.forced, self.replicates)

    @property
    def offers(self) -> np.ndarray:
        """The cost of each eligible candidate."""
        if self.cost is None:
            return np.broadcast_to(1.0, self.eligible.count)
        return self.cost[self.eligible.mask]

    def among(self, positions: np.ndarray) -> "Constraints":
        """Restrict the constraints to ascending `positions`, which include the forced members."""
        return replace(
            self,
            eligible=Eligible.of(self.eligible[positions]),
            forced=positions.searchsorted(self.forced),
            cost=None if self.cost is None else self.cost[positions],
            quotas=tuple(quota._replace(codes=quota.codes[positions]) for quota in self.quotas),
            gaps=tuple(gap._replace(points=gap.points[positions]) for gap in self.gaps),
        )

    def prices(self, positions: np.ndarray) -> np.ndarray:
        """Return the costs of the candidates at `positions`."""
        return np.ones(len(positions)) if self.cost is None else self.cost[positions]

    def hold(self, members: np.ndarray) -> bool:
        """Return whether a batch meets the size, the budget, the quotas and the spacings."""
        counts = [(quota, quota.counts(members)) for quota in self.quotas]
        return bool(
            (len(members) > 0 if self.count is None else len(members) == self.count)
            and (self.budget is None or self.prices(members).sum() <= self.budget * (1 + SLACK))
            and all(
                ((picked >= quota.least) & (picked <= quota.most)).all() for quota, picked in counts
            )
            and all((gap.crowding(members, members) == 1).all() for gap in self.gaps)
        )


class Tracker:
    """Tracks which of the `listed` candidates may join a batch as members are added and removed.

    Attributes:
        local: the constraints, restricted to the listed candidates.
        taken: how often each listed candidate is in the batch.
        crowding: how many members are too close to each listed candidate.
        reserves: the least that 0, 1, 2, ... further picks can cost, which the budget must keep.
    """

    def __init__(self, constraints: Constraints, listed: np.ndarray, members: np.ndarray) -> None:
        self.constraints, self.size, self.local = (
            constraints,
            len(members),
            constraints.among(listed),
        )
        self.prices, self.spent = constraints.prices(listed), constraints.prices(members).sum()
        self.taken = np.isin(listed, members).astype(int)
        self.counts = [quota.counts(members) for quota in constraints.quotas]
        self.crowding = sum(gap.crowding(members, listed) for gap in constraints.gaps)
        self.reserves = np.zeros(1)
        if constraints.budget is not None and constraints.count is not None:
            cheapest = np.sort(constraints.offers)[: constraints.count]
            cheapest = np.resize(
                cheapest[:1] if constraints.replicates else cheapest, constraints.count
            )
            self.reserves = np.append(0, cheapest.cumsum())

    def move(self, index: int, sign: int) -> None:
        """Add the listed candidate `index` to the batch (`sign` 1), or remove it (-1)."""
        self.size, self.spent = self.size + sign, self.spent + sign * self.prices[index]
        self.taken[index] += sign
        for quota, counts in zip(self.local.quotas, self.counts, strict=True):
            counts[quota.codes[index]] += sign
        for gap in self.local.gaps:
            near = np.linalg.norm(gap.points - gap.points[index], axis=1) <= 1 - SLACK
            self.crowding = self.crowding + sign * near

    def has_unmet_quota(self) -> bool:
        """Return whether some group has fewer picks than its quota requires."""
        pairs = zip(self.local.quotas, self.counts, strict=True)
        return any((counts < quota.least).any() for quota, counts in pairs)

    def allowed(self) -> np.ndarray:
        """Return a mask of the listed candidates that may be added next.

        It keeps enough budget for the remaining slots, and keeps the last slots for groups that are
        short of their quota. A search that follows it can still reach a dead end.
        """
        constraints = self.constraints
        slots = 0 if constraints.count is None else constraints.count - self.size
        if constraints.count is not None and slots <= 0:
            return np.zeros(len(self.taken), bool)
        mask = (
            self.local.eligible.mask
            & (constraints.replicates | (self.taken == 0))
            & (self.crowding == 0)
        )
        if constraints.budget is not None:
            affordable = (
                constraints.budget * (1 + SLACK) - self.spent - self.reserves[max(0, slots - 1)]
            )
            mask &= self.prices <= affordable
        for quota, counts in zip(self.local.quotas, self.counts, strict=True):
            lacking = np.maximum(quota.least - counts, 0)
            urgent = lacking.any() and slots <= lacking.sum()
            mask &= (lacking > 0 if urgent else counts < quota.most)[quota.codes]
        return mask
