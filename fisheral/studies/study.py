"""A study's results, and the statistics drawn from them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from scipy import special

from fisheral.arrays import precision
from fisheral.errors import Argument, ConvergenceError, InputError, optional
from fisheral.messages import aligned, listing
from fisheral.observations.observation_model import Parameters
from fisheral.strategies.random import Random
from fisheral.studies.campaign import Campaign, Track
from fisheral.studies.table_size import advice
from fisheral.typing import Bool, Float, Int, PyTree

if TYPE_CHECKING:
    import pandas

Value = TypeVar("Value")
PerRound: TypeAlias = Float[np.ndarray, " round"]
PerEstimate: TypeAlias = Float[np.ndarray, "realization round target"]


class Interval(NamedTuple, Generic[Value]):
    """An estimate with the ends of its 95% interval: three numbers, or three arrays."""

    value: Value
    low: Value
    high: Value


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """Campaigns by several strategies, from `simulate` or `replay`.

    Results are dicts by strategy, with one value per round and round 0 first.

    Attributes:
        labels: the number of labelled rows at each round.
        reference: the targets' true values. For a learner with its own model they come from its
            fit to the whole population, and in a replay from the fit to the whole table.
        errors: each estimate less the reference, as (realization, round, target).
        stderr: the standard error reported with it, in the same shape. In a replay it is that
            of the difference from the whole table's fit.
        failed: as (realization, round), whether the fit failed, left a target undetermined or
            could not select. The last good estimate then stands, and that round's picks are random.
        baseline: the name of the `Random` strategy, which gains are measured against.
        chosen: the picks in order, as (realization, pick, ...): x, or in a replay positions.
        too_small: for each round, whether a replay's table is too small to measure a gain by or
            over this strategy. It is never so in a simulation.
    """

    labels: Int[np.ndarray, " round"]
    reference: Float[np.ndarray, " target"]
    errors: dict[str, PerEstimate]
    stderr: dict[str, PerEstimate]
    failed: dict[str, Bool[np.ndarray, "realization round"]]
    chosen: dict[str, PyTree]
    baseline: str | None
    too_small: dict[str, Bool[np.ndarray, " round"]]
    _critical: PerRound
    _variance_shares: Callable[[str], Float[np.ndarray, " realization"]]

    @classmethod
    def of(
        cls,
        campaign: Campaign,
        tracks: dict[str, Track],
        values: Parameters,
        chosen: dict[str, PyTree],
        variance_shares: Callable[[str], Float[np.ndarray, " realization"]],
        reference_stderr: Float[np.ndarray, " target"] | float = 0.0,
        too_small: dict[str, Bool[np.ndarray, " round"]] | None = None,
    ) -> "Study":
        """Summarise the campaigns that have been run.

        Args:
            campaign: their settings.
            tracks: each strategy's estimates, standard errors and failures.
            values: the parameters at which the targets are the reference for the errors.
            chosen: each strategy's picks.
            variance_shares: given a strategy's name, returns each realization's share of the
                targets' asymptotic variance under its picks.
            reference_stderr: the reference's own standard error, if it is a fit to all the rows.
            too_small: in a replay, the rounds in which each strategy leaves too little unlabelled.

        Raises:
            ConvergenceError: if every fit failed.
        """
        if all(track.failed.all() for track in tracks.values()):
            raise ConvergenceError(
                "Every fit of the study failed or left the target undetermined. Check f on the "
                "candidates, and give the learner starting values or a prior: ",
                Argument("prior", "Learner(params=..., prior=...)"),
                ".",
            )
        with precision(campaign.dtype):
            reference = np.asarray(campaign.target_values(values.astype(campaign.dtype)))
        labels, refit = campaign.sizes.labels, campaign.refit
        freedom = np.maximum(labels - len(refit.start.model.layout.free) / campaign.outputs, 1)
        is_student = any(not parameter.quasi for parameter in refit.likelihood.open_parameters)
        return cls(
            labels,
            reference,
            {name: np.asarray(track.estimates) - reference for name, track in tracks.items()},
            {
                name: np.sqrt(np.maximum(track.stderr**2 - reference_stderr**2, 0))
                for name, track in tracks.items()
            },
            {name: np.asarray(track.failed) for name, track in tracks.items()},
            chosen,
            next(
                (name for name, rule in campaign.strategies.items() if isinstance(rule, Random)),
                None,
            ),
            too_small or {name: np.zeros(len(labels), bool) for name in tracks},
            special.stdtrit(np.where(is_student, freedom, np.inf), 0.975),
            variance_shares,
        )

    @cached_property
    def mse(self) -> dict[str, PerRound]:
        """The mean squared error, summed over the targets."""
        return {name: self._squares(name).mean(axis=0) for name in self.errors}

    @cached_property
    def bias(self) -> dict[str, Float[np.ndarray, "round ..."]]:
        """The mean error; with several targets, one column each."""
        return {
            name: errors.mean(axis=0) if errors.shape[2] > 1 else errors.mean(axis=0)[:, 0]
            for name, errors in self.errors.items()
        }

    @cached_property
    def coverage(self) -> dict[str, PerRound]:
        """How often the reported 95% interval holds the reference. A failed fit counts as a miss.

        The interval is Student's if the scatter is estimated.
        """
        widths = {name: self._critical[:, None] * stderr for name, stderr in self.stderr.items()}
        return {
            name: ((abs(self.errors[name]) <= width) & np.isfinite(width)).mean(axis=(0, 2))
            for name, width in widths.items()
        }

    @cached_property
    def failures(self) -> dict[str, Int[np.ndarray, " round"]]:
        """How many realizations failed."""
        return {name: failed.sum(axis=0) for name, failed in self.failed.items()}

    def gain(self, name: str, baseline: str | None = None) -> PerRound:
        """Return the baseline's mean squared error over this strategy's, at each round.

        This is Eq. 11 of the Fisher paper. It is about how many of the baseline's labels one chosen
        label is worth. It is NaN in a round for which a replay's table is too small, as are its
        interval and its forecast.

        Args:
            name: the strategy.
            baseline: the strategy to compare with. By default that is the `Random` one.
        """
        return self.gain_interval(name, baseline).value

    def gain_interval(self, name: str, baseline: str | None = None) -> Interval[PerRound]:
        """Return `gain` with its 95% Monte Carlo interval, paired by realization."""
        blank, pair = self._has_no_gain(name, baseline), self._pair(name, baseline)
        return Interval(
            *(np.where(blank, np.nan, end) for end in _ratio(*map(self._squares, pair)))
        )

    def forecast_gain(self, name: str, baseline: str | None = None) -> PerRound:
        """Return the gain that the standard errors promise, where both strategies report one."""
        variances = np.array(
            [(self.stderr[n] ** 2).sum(axis=2) for n in self._pair(name, baseline)]
        )
        gain = _ratio(*np.where(np.isfinite(variances).all(axis=0), variances, 0)).value
        return np.where(self._has_no_gain(name, baseline), np.nan, gain)

    def asymptotic_gain(self, name: str, baseline: str | None = None) -> Interval[float]:
        """Return the ratio of the picks' mean information about the targets, at the reference.

        This is Eq. 12 of the Fisher paper. The other parameters are marginalised, and the initial
        rows are left out.
        """
        if len(self.labels) == 1:
            raise InputError("A study of 0 rounds has no picks.")
        return Interval(
            *map(float, _ratio(*map(self._variance_shares, self._pair(name, baseline))))
        )

    def to_frame(self) -> "pandas.DataFrame":
        """Return a pandas data frame with a row for each strategy and round."""
        pd = optional("pandas", "cli")
        frames = []
        for name in self.errors:
            bias = self.bias[name].T
            columns = {
                "strategy": name,
                "round": np.arange(len(self.labels)),
                "labels": self.labels,
                "mse": self.mse[name],
                **(
                    {"bias": bias}
                    if bias.ndim == 1
                    else {f"bias_{i}": b for i, b in enumerate(bias)}
                ),
                "coverage": self.coverage[name],
                "failures": self.failures[name],
            }
            if self.baseline is not None:
                columns["gain"], columns["gain_low"], columns["gain_high"] = self.gain_interval(
                    name
                )
                columns["forecast_gain"] = self.forecast_gain(name)
            frames.append(pd.DataFrame(columns))
        return pd.concat(frames, ignore_index=True)

    def chosen_frame(self) -> "pandas.DataFrame":
        """Return a pandas data frame with a row for each pick."""
        pd = optional("pandas", "cli")
        rounds = np.repeat(np.arange(1, len(self.labels)), np.diff(self.labels))
        frames = []
        for name, chosen in self.chosen.items():
            count = len(self.errors[name])
            columns = {
                "strategy": name,
                "realization": np.repeat(np.arange(count), len(rounds)),
                "round": np.tile(rounds, count),
            }
            for path, leaf in jax.tree.leaves_with_path(chosen):
                title = jax.tree_util.keystr(path, simple=True, separator=".") or "chosen"
                title = f"x.{title}" if title in columns else title
                for index in np.ndindex(leaf.shape[2:]):
                    columns[f"{title}{list(index) or ''}"] = leaf[(..., *index)].ravel()
            frames.append(pd.DataFrame(columns))
        return pd.concat(frames, ignore_index=True)

    def __repr__(self) -> str:
        table = [["strategy", "rms error", "coverage", "failed fits"]]
        for name, errors in self.errors.items():
            table.append(
                [
                    str(name),
                    f"{self.mse[name][-1] ** 0.5:.3g}",
                    f"{self.coverage[name][-1]:.1%}",
                    f"{self.failed[name].sum()} of {errors[..., 0].size}",
                ]
            )
        if self.baseline is not None:
            table[0] += ["gain (95% interval)", "forecast"]
            for row, name in zip(table[1:], self.errors, strict=True):
                if self._has_no_gain(name, None)[-1]:
                    row += ["table too small", ""]
                    continue
                value, low, high = (end[-1] for end in self.gain_interval(name))
                row += [
                    f"{value:.2f} ({low:.2f} to {high:.2f})",
                    f"{self.forecast_gain(name)[-1]:.2f}",
                ]
        count = len(next(iter(self.errors.values())))
        lines = [f"Study of {count} realizations, at {self.labels[-1]} labels", *aligned(table)]
        if (too_small := np.any(list(self.too_small.values()), axis=0))[-1]:
            lines.append(advice(self.labels, too_small))
        return "\n".join(lines)

    def _has_no_gain(self, name: str, baseline: str | None) -> Bool[np.ndarray, " round"]:
        baseline, name = self._pair(name, baseline)
        return self.too_small[baseline] | self.too_small[name]

    def _squares(self, name: str) -> Float[np.ndarray, "realization round"]:
        return (self.errors[name].astype(np.float64) ** 2).sum(axis=2)

    def _pair(self, name: str, baseline: str | None) -> tuple[str, str]:
        """Check the names of a comparison, and return the baseline's first."""
        baseline = self.baseline if baseline is None else baseline
        if baseline is None:
            raise InputError(
                "A gain needs a baseline. Add Random() to the strategies, or name one with "
                "baseline=."
            )
        for strategy in (name, baseline):
            if strategy not in self.errors:
                raise InputError(
                    f"The study has no strategy {strategy!r}; it has {listing(self.errors)}."
                )
        return baseline, name


def _ratio(
    top: Float[np.ndarray, "realization ..."], bottom: Float[np.ndarray, "realization ..."]
) -> Interval[Float[np.ndarray, "..."]]:
    """Return the ratio of two paired means over the first axis, with its 95% interval.

    By the delta method, the logarithm of the ratio has the standard error of the mean of
    top / mean(top) - bottom / mean(bottom). The interval is Student's, on that scale.
    """
    count = len(top)
    # One realization has no spread, and a perfect estimate has no ratio.
    with np.errstate(all="ignore"):
        value = top.mean(axis=0) / bottom.mean(axis=0)
        gaps = top / top.mean(axis=0) - bottom / bottom.mean(axis=0)
        stderr = np.sqrt((gaps**2).sum(axis=0) / (count * (count - 1)))
        width = special.stdtrit(count - 1, 0.975) * stderr
        return Interval(value, value * np.exp(-width), value * np.exp(width))
