"""What `select` returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from fisheral.errors import Argument, UnidentifiedError, optional
from fisheral.messages import listing
from fisheral.problems.request import Forecast
from fisheral.strategies.base import Strategy
from fisheral.typing import Float, Int, PyTree

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """A batch and what it is expected to buy.

    Attributes:
        indices: positions in the pool, most useful first.
        gains: what each pick adds to those before it, in the strategy's terms.
        strategy: the rule that chose it.
        efficiency: the proven share of the best possible batch; `None` if not computed.
        costs: what each pick costs, if the candidates had costs.
    """

    indices: Int[np.ndarray, " pick"]
    gains: Float[np.ndarray, " pick"]
    strategy: Strategy
    _forecast: Forecast | None = field(default=None)
    efficiency: float | None = None
    costs: Float[np.ndarray, " pick"] | None = None
    _warnings: Callable[[], list[str]] = list

    @property
    def cost(self) -> float | None:
        """The batch's total cost, if the candidates had costs."""
        return None if self.costs is None else float(self.costs.sum())

    @cached_property
    def stderr_path(self) -> dict[str, Float[np.ndarray, " pick+1"]]:
        """By target, the forecast before any pick and after each; infinite if undetermined."""
        if (forecast := self._forecast) is None or forecast.path is None:
            return {}
        return dict(zip(forecast.names, np.sqrt(forecast.path()).T, strict=True))

    def to_frame(self) -> "pandas.DataFrame":
        """A pandas data frame by rank: position, gain, cumulative cost and forecasts.

        Without costs, each pick costs 1.
        """
        spent = np.arange(1, len(self) + 1) if self.costs is None else self.costs.cumsum()
        columns = {"position": self.indices, "gain": self.gains, "cumulative_cost": spent}
        for name, path in self.stderr_path.items():
            columns[f"stderr_{name.removeprefix('the ')}"] = np.where(
                np.isfinite(path), path, np.nan
            )[1:]
        pandas = optional("pandas", "cli")
        return pandas.DataFrame(columns, pandas.RangeIndex(1, len(self) + 1, name="rank"))

    @property
    def stderr(self) -> PyTree:
        """The targets' forecast standard errors once the batch is labelled, in the target's shape.

        Without a target, the root mean variance of the predictions.

        Raises:
            UnidentifiedError: if this batch is too small to determine them.
        """
        forecast = self._forecast
        if forecast is None:
            raise UnidentifiedError("An empty pool gives no forecast.")
        if (lost := np.isinf(forecast.after)).any():
            raise UnidentifiedError(
                f"The labels and these {len(self)} picks do not yet determine "
                f"{listing(np.array(forecast.names)[lost])}. Select more, or add a ",
                Argument("prior", "prior"),
                ".",
            )
        return forecast.layout.tree(forecast.after.copy())

    def __getstate__(self) -> dict[str, object]:
        """Compute the path first, since it may need a user's code that does not pickle."""
        forecast = self._forecast and self._forecast._replace(path=None)
        computed = {"stderr_path": self.stderr_path, "_warnings": partial(list, self._warnings())}
        return vars(self) | computed | {"_forecast": forecast}

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        lines = [
            f"Selection of {len(self)} by {self.strategy}",
            f"  indices: {listing(self.indices)}",
        ]
        if self._forecast is not None:
            rows = list(
                zip(self._forecast.names, self._forecast.before, self._forecast.after, strict=True)
            )
            lines += [
                f"  standard error of {name}: {_figure(old)} now, {_figure(new)} forecast"
                for name, old, new in rows[:12]
            ]
            lines += [f"  and {len(rows) - 12} more"] * (len(rows) > 12)
        if self.cost is not None:
            lines.append(f"  cost: {self.cost:g}")
        if self.efficiency is not None:
            lines.append(f"  proven efficiency: {np.floor(1e3 * self.efficiency + 1e-6) / 1e3:.3f}")
        return "\n".join([*lines, *(f"  {warning}" for warning in self._warnings())])


def _figure(value: float) -> str:
    return f"{value:.3g}" if np.isfinite(value) else "undetermined"
