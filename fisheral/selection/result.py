"""What `select` returns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from fisheral.errors import Argument, UnidentifiedError, optional
from fisheral.messages import listing
from fisheral.problems.request import Forecast
from fisheral.selection.outlook import ByTarget, Outlook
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
        efficiency: the proven share of the best possible batch's precision, if the model is exactly
            right; `None` if not computed.
        costs: what each pick costs, if the candidates had costs.
    """

    indices: Int[np.ndarray, " pick"]
    gains: Float[np.ndarray, " pick"]
    strategy: Strategy
    _outlook: Outlook | None = None
    efficiency: float | None = None
    costs: Float[np.ndarray, " pick"] | None = None
    _warnings: Callable[[], list[str]] = list

    @property
    def _forecast(self) -> Forecast | None:
        return self._outlook and self._outlook.forecast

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

        They take the model to be right. Without a target, this is the root mean variance of the
        predictions.

        Raises:
            UnidentifiedError: if this batch is too small to determine them.
        """
        return self._as_target(lambda outlook: outlook.forecast.after)

    @property
    def rmse(self) -> PyTree:
        """The targets' forecast root mean squared errors, which allow for the model's own error.

        They are measured from what a fit to the whole pool would give, and are never below
        `stderr`. For a source other than a fit, a guess or a posterior the two are the same.

        Raises:
            UnidentifiedError: as for `stderr`.
        """
        return self._as_target(lambda outlook: outlook.rmse())

    def _as_target(self, read: Callable[[Outlook], ByTarget]) -> PyTree:
        """Return one of the forecasts in the target's shape, if the batch determines it."""
        if (outlook := self._outlook) is None:
            raise UnidentifiedError("An empty pool gives no forecast.")
        forecast = outlook.forecast
        if (lost := np.isinf(forecast.after)).any():
            raise UnidentifiedError(
                f"The labels and these {len(self)} picks do not yet determine "
                f"{listing(np.array(forecast.names)[lost])}. Select more, or add a ",
                Argument("prior", "prior"),
                ".",
            )
        return forecast.layout.tree(read(outlook).copy())

    def __getstate__(self) -> dict[str, object]:
        """Compute what was put off, since it may need a user's code that does not pickle."""
        outlook = self._outlook and self._outlook._replace(
            forecast=self._outlook.forecast._replace(path=None),
            rmse=partial(np.copy, self._outlook.rmse()),
        )
        computed = {"stderr_path": self.stderr_path, "_warnings": partial(list, self._warnings())}
        return vars(self) | computed | {"_outlook": outlook}

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        lines = [
            f"Selection of {len(self)} by {self.strategy}",
            f"  indices: {listing(self.indices)}",
        ]
        if self._outlook is not None:
            lines += _forecasts(self._outlook)
        if self.cost is not None:
            lines.append(f"  cost: {self.cost:g}")
        if self.efficiency is not None:
            lines.append(
                f"  proven efficiency: {np.floor(1e3 * self.efficiency + 1e-6) / 1e3:.3f} of the "
                "best batch's precision if the model is exactly right; it does not prove that it is"
            )
        return "\n".join([*lines, *(f"  {warning}" for warning in self._warnings())])


def _forecasts(outlook: Outlook) -> list[str]:
    """Describe the first targets' forecasts, and what any allowance for the model's error costs."""
    names, before, after = outlook.forecast.names, outlook.forecast.before, outlook.forecast.after
    lines = [
        f"  standard error of {name}: {_figure(old)} now, {_figure(new)} forecast"
        for name, old, new in zip(names[:12], before, after, strict=False)
    ]
    if outlook.is_insured:
        lines = [
            f"{line} if the model is right, {_figure(rmse)} allowing for its error"
            for line, rmse in zip(lines, outlook.rmse(), strict=False)
        ]
    lines += [f"  and {len(names) - 12} more"] * (len(names) > 12)
    if outlook.classical is not None and np.isfinite([after, outlook.classical]).all():
        loss = np.exp(np.log(after / outlook.classical).mean()) - 1
        cost = f"{loss:.0%} more error than" if loss >= 0.005 else "no more error than"
        lines.append(
            f"  cost of this insurance if the model is exactly right: {cost} the classical optimum"
        )
    return lines


def _figure(value: float) -> str:
    return f"{value:.3g}" if np.isfinite(value) else "undetermined"
