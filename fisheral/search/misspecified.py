"""The design problem for a model that is only roughly right, on candidates that fit in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fisheral.arrays import pad, parts
from fisheral.information.misspecified import MisspecifiedState
from fisheral.pools.positions import Batch
from fisheral.runtime.tuning import tuning
from fisheral.search.constraints import Constraints
from fisheral.search.problem import DesignProblem
from fisheral.search.ranking import OverPool
from fisheral.search.sweep import SLOTS
from fisheral.typing import Positions

_OVERHEAD, _MOST_UNCOMPILED = 40_000, 60_000_000
"""The numbers that NumPy handles in the time of one move's Python, and in about a second."""


@dataclass(frozen=True)
class MisspecifiedProblem(DesignProblem):
    """The mean squared error of the plain estimate. It is not convex, so it has no bound.

    Attributes:
        states: the state of all candidates, at each stage of regularisation.
        size: the length to which a list of candidates is padded.
    """

    states: Sequence[MisspecifiedState]
    size: int

    sweeps = 1  # later ones only polish the balance between departures that are themselves guesses

    @property
    def shortlist_size(self) -> int:
        return self.size

    @property
    def stages(self) -> Sequence[Self]:
        return [replace(self, states=[state]) for state in self.states]

    def among(self, positions: Positions) -> Self:
        units = self.states[0].units.take(positions)
        return replace(self, states=[replace(state, units=units) for state in self.states])

    def state(self, listed: Positions, members: Positions, is_reused: bool) -> MisspecifiedState:
        state = self.states[-1].given(members)
        return replace(
            state, units=state.units.take(pad(listed, self.size) if state.is_compiled else listed)
        )

    def loss(self, members: Positions) -> float:
        return float(self.states[-1].given(members).loss())

    def precision(self, loss: float) -> float:
        if not self.states[0].is_log_det:
            return 1 / loss
        return float(np.exp((self._reference - loss) / self._rank))

    def loss_at(self, precision: float) -> float:
        if not self.states[0].is_log_det:
            return 1 / precision
        return self._reference - self._rank * float(np.log(precision))

    def gains(self, members: Positions, positions: Positions | None = None) -> OverPool:
        whole = replace(self, states=[self.states[-1].given(members)])
        positions = np.arange(self.states[0].size) if positions is None else positions
        pieces = (
            whole.state(part, members[:0], False).scores() for part in parts(positions, self.size)
        )
        return np.concatenate([one.gain(one.scores) for one in pieces])[: len(positions)]

    def greedy_runs(self, constraints: Constraints) -> Iterator[Batch]:
        """These picks are exact if one shortlist holds all candidates."""
        start, members = self.stages[0], constraints.forced
        while (left := (constraints.count or 0) - len(members)) > 0:
            available = constraints.eligible.after(members, constraints.replicates)
            listed = start.shortlist(constraints, members, available, None, members[:0])
            slots = start.sweep(constraints, listed, members, members).greedy(min(left, SLOTS))
            unit = 1.0 if self.states[0].is_log_det else start.loss(members)
            yield Batch(listed[slots.members], unit * np.asarray(slots.scores))
            members = np.append(members, listed[slots.members])

    @property
    def _rank(self) -> int:
        """How many dimensions the log determinant spans, over all blocks."""
        return self.states[0].repeats * self.states[0].targets.shape[2]

    @cached_property
    def _reference(self) -> float:
        """The loss without a batch, relative to which a determinant's precision is measured."""
        return float(self.states[0].loss())


def is_worth_compiling(state: MisspecifiedState, constraints: Constraints, picks: int) -> bool:
    """Return whether a search for this many picks is long enough to repay its compilation.

    On a CPU a short search runs in NumPy. That takes a first selection of 15 from 1,000 rows from
    5 s to 0.3 s, and later ones are about as fast either way.
    """
    moves = picks * (4 if constraints.are_plain else 16)
    numbers = state.units.rows.size * len(state.units.features) + state.units.features.size // 8
    return not tuning().is_host or moves * (_OVERHEAD + numbers) > _MOST_UNCOMPILED
