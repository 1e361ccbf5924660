"""A study's results, and the statistics drawn from them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from fisheral.arrays import PyTree
from fisheral.errors import ConvergenceError, InputError, optional
from fisheral.messages import aligned, listing
from fisheral.strategies.random import Random
from fisheral.studies.campaign import Campaign, Track


class Interval(NamedTuple):
    """An estimate with the ends of its 95% interval."""

    value: Any
    low: Any
    high: Any


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """Campaigns by several strategies, from `simulate` or `replay`.

    Results are dicts by strategy, with one value per round and round 0 first.

    Attributes:
        labels: the number of labelled rows at each round.
        reference: the targets' true values, or in a replay the fit to the whole table.
        errors: each estimate less the reference, as (realization, round, target).
        stderr: the standard error reported with it, in the same shape. In a replay it is that
            of the difference from the whole table's fit.
        failed: as (realization, round), whether the fit failed, left a target undetermined or
            could not select. The last good estimate then stands, and that round's picks are random.
        baseline: the name of the `Random` strategy, which gains are measured against.
        chosen: the picks in order, as (realization, pick, ...): x, or in a replay positions.
    """

    labels: np.ndarray
    reference: np.ndarray
    errors: dict[str, np.ndarray]
    stderr: dict[str, np.ndarray]
    failed: dict[str, np.ndarray]
    chosen: dict[str, PyTree]
    baseline: str | None
    _critical: np.ndarray
    _variance_shares: Callable[[str], np.ndarray]

    @classmethod
    def of(
        cls,
        campaign: Campaign,
        tracks: dict[str, Track],
        reference: np.ndarray,
        chosen: dict[str, PyTree],
        variance_shares: Callable[[str], np.ndarray],
        reference_stderr: Any = 0.0,
    ) -> "Study":
        if all(track.failed.all() for track in tracks.values()):
            raise ConvergenceError(
                "Every fit of the study failed or left the target undetermined. Check f on the "
                "candidates, and give the learner starting values or a prior: "
                "Learner(params=..., prior=...)."
            )
        labels, start = campaign.sizes.labels, campaign.refit.start
        freedom = np.maximum(labels - len(start.model.layout.free) / campaign.outputs, 1)
        critical = special.stdtrit(
            freedom if campaign.estimates_scatter else np.full(len(labels), np.inf), 0.975
        )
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
            critical,
            variance_shares,
        )

    @cached_property
    def mse(self) -> dict[str, np.ndarray]:
        """The mean squared error, summed over the targets."""
        return {name: self._squares(name).mean(axis=0) for name in self.errors}

    @cached_property
    def bias(self) -> dict[str, np.ndarray]:
        """The mean error; with several targets, one column each."""
        return {
            name: errors.mean(axis=0) if errors.shape[2] > 1 else errors.mean(axis=0)[:, 0]
            for name, errors in self.errors.items()
        }

    @cached_property
    def coverage(self) -> dict[str, np.ndarray]:
        """How often the reported 95% interval holds the reference. A failed fit counts as a miss.

        The interval is Student's if the scatter is estimated.
        """
        widths = {name: self._critical[:, None] * stderr for name, stderr in self.stderr.items()}
        return {
            name: ((abs(self.errors[name]) <= width) & np.isfinite(width)).mean(axis=(0, 2))
            for name, width in widths.items()
        }

    @cached_property
    def failures(self) -> dict[str, np.ndarray]:
        """How many realizations failed."""
        return {name: failed.sum(axis=0) for name, failed in self.failed.items()}

    def gain(self, name: str, baseline: str | None = None) -> np.ndarray:
        """Eq. 11: the mean squared error of the baseline, by default `Random`, over this one's."""
        return self.gain_interval(name, baseline).value

    def gain_interval(self, name: str, baseline: str | None = None) -> Interval:
        """`gain` with its 95% Monte Carlo interval, paired by realization."""
        return _ratio(*map(self._squares, self._pair(name, baseline)))

    def forecast_gain(self, name: str, baseline: str | None = None) -> np.ndarray:
        """The gain that the reported standard errors promise, where both strategies report one."""
        theirs, ours = ((self.stderr[one] ** 2).sum(axis=2) for one in self._pair(name, baseline))
        both = np.isfinite(theirs + ours)
        return _ratio(np.where(both, theirs, 0), np.where(both, ours, 0)).value

    def asymptotic_gain(self, name: str, baseline: str | None = None) -> Interval:
        """Eq. 12: the ratio of the picks' mean information about the targets, at the reference.

        Nuisances are marginalised, and the initial rows are left out.
        """
        if len(self.labels) == 1:
            raise InputError("A study of 0 rounds has no picks.")
        return Interval(
            *map(float, _ratio(*map(self._variance_shares, self._pair(name, baseline))))
        )

    def to_frame(self) -> Any:
        """A pandas data frame with a row for each strategy and round."""
        pd = optional("pandas", "cli")
        frames = []
        for name in self.errors:
            bias = self.bias[name]
            columns = {
                "strategy": name,
                "round": np.arange(len(self.labels)),
                "labels": self.labels,
                "mse": self.mse[name],
            }
            columns |= (
                {"bias": bias}
                if bias.ndim == 1
                else {f"bias_{i}": one for i, one in enumerate(bias.T)}
            )
            columns |= {"coverage": self.coverage[name], "failures": self.failures[name]}
            if self.baseline is not None:
                columns |= dict(
                    zip(("gain", "gain_low", "gain_high"), self.gain_interval(name), strict=True)
                )
                columns |= {"forecast_gain": self.forecast_gain(name)}
            frames.append(pd.DataFrame(columns))
        return pd.concat(frames, ignore_index=True)

    def chosen_frame(self) -> Any:
        """A pandas data frame with a row for each pick."""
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
                value, low, high = (end[-1] for end in self.gain_interval(name))
                row += [
                    f"{value:.2f} ({low:.2f} to {high:.2f})",
                    f"{self.forecast_gain(name)[-1]:.2f}",
                ]
        count = len(next(iter(self.errors.values())))
        return "\n".join(
            [f"Study of {count} realizations, at {self.labels[-1]} labels", *aligned(table)]
        )

    def _squares(self, name: str) -> np.ndarray:
        return (self.errors[name].astype(np.float64) ** 2).sum(axis=2)

    def _pair(self, name: str, baseline: str | None) -> tuple[str, str]:
        baseline = self.baseline if baseline is None else baseline
        if baseline is None:
            raise InputError(
                "A gain needs a baseline. Add Random() to the strategies, or name one with "
                "baseline=."
            )
        for one in (name, baseline):
            if one not in self.errors:
                raise InputError(
                    f"The study has no strategy {one!r}; it has {listing(self.errors)}."
                )
        return baseline, name


def _ratio(top: np.ndarray, bottom: np.ndarray) -> Interval:
    """The ratio of two paired means over the first axis, with the delta method on its logarithm."""
    count = len(top)
    with np.errstate(
        all="ignore"
    ):  # one realization has no spread, and a perfect estimate no ratio
        value = top.mean(axis=0) / bottom.mean(axis=0)
        gaps = top / top.mean(axis=0) - bottom / bottom.mean(axis=0)
        spread = special.stdtrit(count - 1, 0.975) * np.sqrt(
            (gaps**2).sum(axis=0) / (count * (count - 1))
        )
        return Interval(value, value * np.exp(-spread), value * np.exp(spread))
