"""One checked call of `select`, as a strategy's `choose` receives it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fisheral.errors import Argument, UnidentifiedError
from fisheral.linalg.factorization import Inverse, NullSpaceRegularization, qr_update
from fisheral.observations.candidates import Candidates
from fisheral.pools.averaging import average_root
from fisheral.pools.eligible import Eligible
from fisheral.pools.pool import SHORTLIST_ROWS, Pool
from fisheral.sources.base import Seen, Source
from fisheral.sources.targets import Target

_SHARES = tuple(10.0**-k for k in range(10))


@dataclass(frozen=True)
class Request:
    """`eligible` marks who may be picked; `pending` lists who is ordered and not labelled."""

    source: Source
    candidates: Candidates
    points: Candidates  # where predictions matter
    n: int
    target: Target | None
    eligible: Eligible
    pending: np.ndarray
    replicates: bool
    seed: int

    @cached_property
    def pool(self) -> Pool:
        """The candidates' rows, divided by their noise."""
        once = self.n == 1 and self.candidates.size > SHORTLIST_ROWS
        return self.candidates.pool("rows", cache=not once)

    @cached_property
    def root(self) -> np.ndarray:
        """The information of the labelled and the pending rows."""
        root = np.asarray(self.source.information(self.pool.shape), np.float64)
        return qr_update(root, self.pool.take(self.pending)) if len(self.pending) else root

    @property
    def tolerance(self) -> float:
        return self.source.rank_tolerance(self.candidates.dtype)

    @cached_property
    def start(self) -> NullSpaceRegularization | None:
        """What stands in for missing information; `None` if none is missing."""
        if self.source.root is None or not Inverse.of(self.root, self.tolerance).null_space.any():
            return None
        average = average_root(self.pool, self.eligible) if self.eligible.count else 0 * self.root
        return NullSpaceRegularization.of(self.root, average, self.tolerance)

    @cached_property
    def prediction_root(self) -> np.ndarray:
        """L with LL' the mean of zz' over `points`."""
        return average_root(self.points.pool("factors")).mT

    def roots(self) -> list[np.ndarray]:
        """The root to start from, then with ever less borrowed: a tiny share misleads greedy."""
        return [self.root] if self.start is None else [self.start.root(share) for share in _SHARES]

    def require_reach(
        self, jacobian: np.ndarray, describe: Callable[[np.ndarray], str], jointly: bool = False
    ) -> None:
        """Refuse targets that neither the labels nor the whole pool can determine."""
        if (
            self.start is not None
            and (lost := self.start.reach.not_estimable(jacobian, self.tolerance, jointly)).any()
        ):
            tangled = self.source.describe(self.start.reach.involved(self.tolerance))
            raise UnidentifiedError(
                f"No batch can determine {describe(lost)}: the labels and all the candidates "
                f"together leave a direction in {tangled} free. Target a combination that they do "
                "determine, freeze a parameter, or add a ",
                Argument("prior", "prior"),
                ".",
            )

    @cached_property
    def conditioned(self) -> Source:
        """The source with the pending rows counted."""
        if not len(self.pending):
            return replace(self.source, root=self.root)
        self.pool.check()  # so that a bad row is named by its place in the pool
        return self.source.ordered(self.candidates.subset(self.pending))

    def factors(self) -> Pool:
        """The candidates' factors z, for a rule that reads them many times."""
        replace(self.pool, cache=False).check()
        return self.candidates.pool("factors", cache=True).squarable()

    def seen(self) -> Seen:
        """The labelled and the pending rows, without padding."""
        if (seen := self.conditioned.seen) is None:
            shape = self.candidates.shapes.factors.shape[1:]
            return Seen(np.empty((0, *shape)), np.empty((0, *shape[:2])), np.empty(0, bool))
        return Seen(*(np.asarray(part)[np.asarray(seen.mask)] for part in seen))
