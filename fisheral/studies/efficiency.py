"""Relative statistical efficiency: the random labels that one chosen label is worth."""

from dataclasses import dataclass

import numpy as np

from fisheral.errors import InputError
from fisheral.messages import aligned, listing
from fisheral.studies.study import Interval
from fisheral.typing import Float, Int


@dataclass(frozen=True, eq=False, repr=False)
class Efficiency:
    """Test errors after retraining, from `relative_efficiency`.

    Attributes:
        initial: the number of labels at the start.
        added: the sizes of the random batches.
        before: the mean squared test error with no new label.
        random: the same after random batches.
        errors: the same after each route's batch.
        chosen: each route's batches, as positions in the table.
    """

    initial: int
    added: Int[np.ndarray, " size"]
    before: Float[np.ndarray, "realization repeat"]
    random: Float[np.ndarray, "realization draw size"]
    errors: dict[str, Float[np.ndarray, "realization repeat"]]
    chosen: dict[str, Int[np.ndarray, "realization pick"]]

    def efficiency(self, name: str) -> Interval[float]:
        """The number of random labels that reach this route's error, over the number it used.

        Errors are averaged in their logarithm. Those of random batches form a learning curve, which
        is made monotone and interpolated by power laws. The 95% interval is a percentile bootstrap.
        The result is 0 for a batch that is no better than none. It cannot exceed the size of the
        largest random batch over that of the route's.
        """
        estimates = self._efficiencies(name)
        return Interval(float(estimates[0]), *np.quantile(estimates[1:], [0.025, 0.975]).tolist())

    def resampled(self, name: str) -> Float[np.ndarray, " resample"]:
        """The efficiency in each of 2,000 bootstrap resamples, which all routes share.

        Realizations are resampled. If there is only one, its draws and repeats are.
        """
        return self._efficiencies(name)[1:]

    def _efficiencies(self, name: str) -> Float[np.ndarray, " estimate"]:
        """Compute a route's efficiency in the data and then in each resample."""
        from scipy.optimize import isotonic_regression

        if name not in self.errors:
            raise InputError(f"The study has no route {name!r}; it has {listing(self.errors)}.")

        def means(
            errors: Float[np.ndarray, "realization repeat *size"],
        ) -> Float[np.ndarray, " estimate *size"]:
            """The mean log error in the data and then in each resample."""
            logs = np.log(errors)
            units = logs.mean(axis=1) if len(logs) > 1 else logs[0]
            count, rng = len(units), np.random.default_rng(0)
            shares = rng.multinomial(count, np.full(count, 1 / count), 2000) / count
            # A bootstrap of n units understates the variance by a factor of (n − 1) / n.
            shares = 1 / count + (shares - 1 / count) * np.sqrt(count / max(1, count - 1))
            return np.concatenate([units.mean(axis=0, keepdims=True), shares @ units])

        curves = -np.column_stack([means(self.before), means(self.random)])
        log_labels = np.log(self.initial + np.append(0, self.added))
        needed = [
            np.interp(reached, isotonic_regression(curve).x, log_labels)
            for reached, curve in zip(-means(self.errors[name]), curves, strict=True)
        ]
        return np.maximum(np.exp(needed) - self.initial, 0) / self.chosen[name].shape[1]

    def __repr__(self) -> str:
        def rms(errors: np.ndarray) -> str:
            return f"{np.exp(np.log(errors).mean() / 2):.4g}"

        table = [["route", "labels", "rms error", "efficiency (95% interval)"]]
        for name, errors in self.errors.items():
            value, low, high = self.efficiency(name)
            count = self.chosen[name].shape[1]
            capped = "at least " * bool(np.isclose(value * count, self.added[-1]))
            figure = f"{capped}{value:.2f} ({low:.2f} to {high:.2f})"
            table.append([str(name), str(count), rms(errors), figure])
        table.append(["no new labels", "0", rms(self.before), ""])
        table += [
            ["random", str(n), rms(self.random[..., i]), ""] for i, n in enumerate(self.added)
        ]
        title = (
            f"Relative efficiency over {len(self.before)} realizations, from {self.initial} labels"
        )
        return "\n".join([title, *aligned(table)])
