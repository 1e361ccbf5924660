"""Relative statistical efficiency: the random labels that one chosen label is worth."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fisheral.errors import InputError
from fisheral.messages import aligned, listing
from fisheral.studies.study import Interval

_RESAMPLES = 2000


@dataclass(frozen=True, eq=False, repr=False)
class Efficiency:
    """Test errors after retraining, from `relative_efficiency`.

    Attributes:
        initial: the number of labels at the start.
        added: the sizes of the random batches.
        before: the mean squared test error with no new label, as (realization, repeat).
        random: the same after random batches, as (realization, draw, size).
        errors: the same after each route's batch, as (realization, repeat).
        chosen: each route's batches, as positions in the table: (realization, pick).
    """

    initial: int
    added: np.ndarray
    before: np.ndarray
    random: np.ndarray
    errors: dict[str, np.ndarray]
    chosen: dict[str, np.ndarray]

    def efficiency(self, name: str) -> Interval[float]:
        """The random labels that reach this route's error, over the labels that it used.

        Errors are averaged in their logarithm, and the random ones are joined by power laws. The
        95% interval is a bootstrap's. The result is 0 for a batch that is no better than none, and
        stops at the largest random batch.
        """
        ends = np.quantile(self.resampled(name), [0.025, 0.975])
        return Interval(float(self._matched[name][0]), *ends.tolist())

    def resampled(self, name: str) -> np.ndarray:
        """The bootstrap's values, which are paired between routes.

        It resamples realizations, or if there is only one its draws and repeats.
        """
        if name not in self.errors:
            raise InputError(f"The study has no route {name!r}; it has {listing(self.errors)}.")
        return self._matched[name][1:]

    @cached_property
    def _matched(self) -> dict[str, np.ndarray]:
        from scipy.optimize import isotonic_regression

        def means(errors: np.ndarray) -> np.ndarray:
            logs = np.log(errors)
            units = logs.mean(axis=1) if len(logs) > 1 else logs[0]
            count, rng = len(units), np.random.default_rng(0)
            shares = rng.multinomial(count, np.full(count, 1 / count), _RESAMPLES) / count
            # Few units understate the spread, by the factor that a variance's n - 1 corrects.
            shares = 1 / count + (shares - 1 / count) * np.sqrt(count / max(1, count - 1))
            return np.concatenate([units.mean(axis=0, keepdims=True), shares @ units])

        curves = -np.column_stack([means(self.before), means(self.random)])
        curves = np.array([isotonic_regression(curve).x for curve in curves])
        labels = np.log(self.initial + np.append(0, self.added))
        found = {}
        for name, errors in self.errors.items():
            pairs = zip(-means(errors), curves, strict=True)
            needed = np.exp([np.interp(own, curve, labels) for own, curve in pairs]) - self.initial
            found[name] = np.maximum(needed, 0) / self.chosen[name].shape[1]
        return found

    def __repr__(self) -> str:
        def typical(errors: np.ndarray) -> str:
            return f"{np.exp(np.log(errors).mean() / 2):.4g}"

        table = [["route", "labels", "rms error", "efficiency (95% interval)"]]
        for name, errors in self.errors.items():
            (value, low, high), count = self.efficiency(name), self.chosen[name].shape[1]
            capped = "at least " * bool(np.isclose(value * count, self.added[-1]))
            figure = f"{capped}{value:.2f} ({low:.2f} to {high:.2f})"
            table.append([str(name), str(count), typical(errors), figure])
        table.append(["no new labels", "0", typical(self.before), ""])
        table += [
            ["random", str(n), typical(self.random[..., i]), ""] for i, n in enumerate(self.added)
        ]
        title = (
            f"Relative efficiency over {len(self.before)} realizations, from {self.initial} labels"
        )
        return "\n".join([title, *aligned(table)])
