"""`information_gain`: what a batch is expected to tell, in the three terms of one identity."""

from typing import Self

from fisheral.arrays import precision
from fisheral.errors import checked_count
from fisheral.models.binding import DOUBLE
from fisheral.pools.positions import Eligible
from fisheral.problems.request import request_class
from fisheral.runtime.blas import one_host_thread
from fisheral.selection.call import check_source
from fisheral.sources.base import Source
from fisheral.sources.parts import Parts
from fisheral.strategies.d_optimal import DOptimal
from fisheral.tables.columns import Columns
from fisheral.typing import PerRow, TableLike, TargetLike


class InformationGain(float):
    """The predictive gain in nats, as a number that also holds its parts.

    Attributes:
        predictive: what the labels tell of the function.
        parameter: what they tell of the target, or of a Gaussian process's hyperparameters.
        conditional: what they tell of the function once those are known. It is the difference.
        stderr: the Monte Carlo error of the first two given the draws, where labels were sampled.
    """

    predictive: float
    parameter: float
    conditional: float
    stderr: float

    def __new__(cls, parameter: float, conditional: float = 0.0, stderr: float = 0.0) -> Self:
        self = super().__new__(cls, parameter + conditional)
        self.predictive, self.stderr = float(self), float(stderr)
        self.parameter, self.conditional = float(parameter), float(conditional)
        return self

    def __repr__(self) -> str:
        return (
            f"{self.predictive:.4g} nats: {self.parameter:.4g} about the parameters, "
            f"{self.conditional:.4g} given them"
        )


def information_gain(
    source: Source,
    batch: TableLike,
    error: PerRow = None,
    *,
    target: TargetLike | None = None,
    x_error: PerRow = None,
    seed: int = 0,
) -> InformationGain:
    """The joint expected information gain from labelling all of `batch`.

    Args:
        source: any source. Without draws, the gain is half the rise in the log determinant.
        batch: one candidate or many, in the pool's format.
        error, x_error: as for `select`.
        target: as for `select`. Without one, a parametric source's whole gain is about parameters.
        seed: for the Monte Carlo estimate with sampled hyperparameters.
    """
    check_source(source)
    with precision(), one_host_thread():
        size = Columns.of(batch, "batch").size
        request = request_class(source)(
            source,
            Parts(batch, range(size), batch, "batch"),
            error,
            Eligible(size),
            x_error=x_error,
            target=None if target is None else source.target(target, DOUBLE),
            seed=checked_count(seed, "seed"),
            uses_draws=True,
        )
        return InformationGain(*request.information_gain(DOptimal().criterion(request)))
