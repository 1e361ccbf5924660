"""What a batch must satisfy, and who may still join it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fisheral.pools.eligible import Eligible

SLACK = 1e-9
"""Budgets and spacings are met to this share, so that 0.1 + 0.2 fits 0.3."""


class Quota(NamedTuple):
    """Each candidate's group, and each group's least and most picks."""

    name: str
    codes: np.ndarray
    least: np.ndarray
    most: np.ndarray

    def counts(self, members: np.ndarray) -> np.ndarray:
        return np.bincount(self.codes[members], minlength=len(self.least))


class Gap(NamedTuple):
    """Coordinates, as (candidate, axis), in which picks must be 1 apart."""

    name: str
    points: np.ndarray

    def crowding(self, members: np.ndarray, listed: np.ndarray) -> np.ndarray:
        """How many members are too close to each listed candidate."""
        from scipy.spatial import KDTree

        tree = KDTree(self.points[members])
        return tree.query_ball_point(self.points[listed], 1 - SLACK, return_length=True)


@dataclass(frozen=True)
class Constraints:
    """`count` is the batch's size, or `None` for whatever the budget buys. `forced` rows count."""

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
        """Whether nothing but the count and the forced rows binds."""
        return self.budget is None and not self.quotas and not self.gaps

    @property
    def open(self) -> Eligible:
        """Who may be picked beside the forced rows."""
        return self.eligible.after(self.forced, self.replicates)

    @property
    def offers(self) -> np.ndarray:
        """What each eligible candidate costs."""
        if self.cost is None:
            return np.broadcast_to(1.0, self.eligible.count)
        return self.cost[self.eligible.mask]

    def among(self, positions: np.ndarray) -> "Constraints":
        """For a part of the pool that holds the forced rows, in ascending order."""
        return replace(
            self,
            eligible=Eligible.of(self.eligible[positions]),
            forced=positions.searchsorted(self.forced),
            cost=None if self.cost is None else self.cost[positions],
            quotas=tuple(quota._replace(codes=quota.codes[positions]) for quota in self.quotas),
            gaps=tuple(gap._replace(points=gap.points[positions]) for gap in self.gaps),
        )

    def prices(self, positions: np.ndarray) -> np.ndarray:
        return np.ones(len(positions)) if self.cost is None else self.cost[positions]

    def hold(self, members: np.ndarray) -> bool:
        counts = [(quota, quota.counts(members)) for quota in self.quotas]
        return bool(
            (len(members) > 0 if self.count is None else len(members) == self.count)
            and (self.budget is None or self.prices(members).sum() <= self.budget * (1 + SLACK))
            and all(((own >= quota.least) & (own <= quota.most)).all() for quota, own in counts)
            and all((gap.crowding(members, members) == 1).all() for gap in self.gaps)
        )


class Tracker:
    """Which of the `listed` candidates may join, as members come and go."""

    def __init__(self, limits: Constraints, listed: np.ndarray, members: np.ndarray) -> None:
        self.limits, self.size, self.local = limits, len(members), limits.among(listed)
        self.prices, self.spent = limits.prices(listed), limits.prices(members).sum()
        self.taken = np.isin(listed, members).astype(int)
        self.counts = [quota.counts(members) for quota in limits.quotas]
        self.crowding = sum(gap.crowding(members, listed) for gap in limits.gaps)
        self.reserves = np.zeros(1)
        if limits.budget is not None and limits.count is not None:
            cheapest = np.sort(limits.offers)[: limits.count]
            cheapest = np.resize(cheapest[:1] if limits.replicates else cheapest, limits.count)
            self.reserves = np.append(0, cheapest.cumsum())

    def move(self, index: int, sign: int) -> None:
        self.size, self.spent = self.size + sign, self.spent + sign * self.prices[index]
        self.taken[index] += sign
        for quota, counts in zip(self.local.quotas, self.counts, strict=True):
            counts[quota.codes[index]] += sign
        for gap in self.local.gaps:
            near = np.linalg.norm(gap.points - gap.points[index], axis=1) <= 1 - SLACK
            self.crowding = self.crowding + sign * near

    def lacks(self) -> bool:
        """Whether a group is short of its least."""
        pairs = zip(self.local.quotas, self.counts, strict=True)
        return any((counts < quota.least).any() for quota, counts in pairs)

    def allowed(self) -> np.ndarray:
        limits = self.limits
        slots = 0 if limits.count is None else limits.count - self.size
        if limits.count is not None and slots <= 0:
            return np.zeros(len(self.taken), bool)
        mask = (
            self.local.eligible.mask
            & (limits.replicates | (self.taken == 0))
            & (self.crowding == 0)
        )
        if limits.budget is not None:
            left = limits.budget * (1 + SLACK) - self.spent - self.reserves[max(0, slots - 1)]
            mask &= self.prices <= left
        for quota, counts in zip(self.local.quotas, self.counts, strict=True):
            lacking = np.maximum(quota.least - counts, 0)
            urgent = lacking.any() and slots <= lacking.sum()
            mask &= (lacking > 0 if urgent else counts < quota.most)[quota.codes]
        return mask
