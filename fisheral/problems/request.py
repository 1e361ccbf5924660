"""One checked call of `select`, as a strategy receives it. The pool may be of any size."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import singledispatch
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from fisheral.information.criteria import Criterion, ICriterion
from fisheral.models.parameters import Layout
from fisheral.pools.positions import Batch, Eligible
from fisheral.problems.problem import Problem
from fisheral.search.constraints import Constraints
from fisheral.search.problem import DesignProblem
from fisheral.sources.base import Source
from fisheral.sources.parts import Parts
from fisheral.sources.targets import Target
from fisheral.typing import InformationFactor, PerRow, Positions, TableLike

if TYPE_CHECKING:
    from fisheral.problems.dense import DenseRequest


class Forecast(NamedTuple):
    """Standard errors before and after a batch, which are infinite where nothing is determined.

    Attributes:
        names, layout: each target's name, and the pytree in which they go back to the user.
        path: computes the variances before the first pick and after each.
    """

    before: Float[np.ndarray, " target"]
    after: Float[np.ndarray, " target"]
    path: Callable[[], Float[np.ndarray, "pick+1 target"]] | None
    names: tuple[str, ...] = ("the predictions",)
    layout: Layout = Layout.of(0.0)[0]


@dataclass
class Request(ABC):
    """A source and a user's pool. Making one reads and checks the pool.

    Attributes:
        source: what is known.
        parts: the pool.
        error, x_error, dtype, replicates, seed: as for `select`.
        eligible: the candidates that may be picked.
        target: the quantities of interest, or `None` for all parameters.
        points: where predictions are forecast, or `None` for the pool.
        pending: the candidates that are ordered and not yet labelled, which count as information.
        uses_draws: whether gains come from a posterior's draws, where there are any.
        picks: how large the batch may be, to refuse one that the source or memory cannot hold.
    """

    source: Source
    parts: Parts
    error: PerRow
    eligible: Eligible
    x_error: PerRow = None
    dtype: np.dtype | None = None
    target: Target | None = None
    points: TableLike = None
    pending: Positions = field(default_factory=lambda: np.empty(0, np.int64))
    replicates: bool = False
    seed: int = 0
    uses_draws: bool = False
    picks: int = 0

    @abstractmethod
    def __post_init__(self) -> None:
        """Read the pool, and raise `InputError` if the source cannot take it."""

    @property
    @abstractmethod
    def dense(self) -> "DenseRequest":
        """The request in terms of information rows, which for a kernel are an approximation."""

    @property
    def root(self) -> InformationFactor:
        return self.dense.known_root

    @property
    def starting_root(self) -> InformationFactor:
        return self.dense.roots[0]

    @property
    def tolerance(self) -> float:
        return self.dense.source.rank_tolerance(self.dense.candidates.dtype)

    def constraints(self, n: int) -> Constraints:
        """Return the constraints that ask only for `n` picks."""
        return Constraints(n, self.eligible, self.replicates)

    @abstractmethod
    def design_problem(self, criterion: Criterion | ICriterion) -> DesignProblem:
        """Return the problem of minimising `criterion` over the pool.

        Raises:
            UnidentifiedError: if no batch can make the criterion finite.
        """

    @abstractmethod
    def problem(self, n: int) -> tuple[Problem, np.dtype]:
        """Return the whole pool, padded, as the core's `Problem`, and its precision."""

    @abstractmethod
    def most_uncertain(self, n: int, diverse: bool) -> Batch:
        """Make greedy picks by `Problem.variances`. If not `diverse`, picks do not change those."""

    @abstractmethod
    def forecast(self, positions: Positions) -> Forecast:
        """Forecast the standard errors of the targets, or else of the predictions, for a batch."""

    @abstractmethod
    def full_pool_forecast(self) -> Forecast | None:
        """Forecast them with every eligible candidate labelled once, if that is cheap."""

    @abstractmethod
    def information_gain(self, about_target: Criterion) -> tuple[float, float, float]:
        """Compute the expected information in the labels of the whole pool, in nats.

        Args:
            about_target: the log determinant of the targets' covariance.

        Returns:
            The gain about the targets or hyperparameters, the gain given those, and the Monte Carlo
            error of the first.
        """


@singledispatch
def request_class(source: Source) -> type[Request]:
    """Return the class that joins this source to a pool in `select`."""
    raise TypeError(f"{type(source).__name__} has no information rows, and no request of its own.")
