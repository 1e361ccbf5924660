"""Whether a network's standard errors match the spread of its predictions over redrawn labels.

Each run draws new labelled rows, with new noise, and trains with the default settings and seed.
A network is biased, so an interval is judged by whether it holds the mean prediction of the other
runs, and not the truth.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import special, stats

import fisheral as fal
from experiments.halves.networks import Perceptron

LABELS = 5, 20, 200
RUNS = 40
POINTS = np.random.default_rng(0).uniform(-2, 2, (100, 2))
LIKELIHOODS = fal.Gaussian(), fal.StudentT(), fal.Poisson(), fal.Bernoulli(), fal.Categorical()


class Cell(NamedTuple):
    """The runs that were not refused. The arrays are (run, prediction)."""

    predictions: np.ndarray
    stderr: np.ndarray
    quantile: float

    def figures(self):
        """The coverage, and the root mean square of stderr over that of the spread."""
        runs = len(self.predictions)
        if runs < 2:
            return np.nan, np.nan
        misses = (self.predictions - self.predictions.mean(axis=0)) * np.sqrt(runs / (runs - 1))
        coverage = np.mean(abs(misses) <= self.quantile * self.stderr)
        return float(coverage), float(np.sqrt(np.mean(self.stderr**2) / np.mean(misses**2)))

    def on_link_scale(self, likelihood):
        """For intervals in the log of a rate or the logit of a probability, by the delta method."""
        if isinstance(likelihood, fal.Scattered):
            return self
        counts = isinstance(likelihood, fal.Poisson)
        mean = np.clip(self.predictions, 1e-6, None if counts else 1 - 1e-6)
        if counts:
            return Cell(np.log(mean), self.stderr / mean, self.quantile)
        return Cell(special.logit(mean), self.stderr / (mean * (1 - mean)), self.quantile)

    def standard_errors(self):
        """Of `figures`, by the jackknife over runs."""
        runs = np.arange(len(self.predictions))
        without = [
            Cell(self.predictions[runs != run], self.stderr[runs != run], self.quantile).figures()
            for run in runs
        ]
        return np.std(without, axis=0) * np.sqrt(len(runs) - 1)


def draw(likelihood, labels, rng):
    x = rng.uniform(-2, 2, (labels, 2))
    signal = np.sin(x[:, 0]) + 0.3 * x[:, 1] ** 2
    match likelihood:
        case fal.Gaussian():
            return x, signal + 0.5 * rng.normal(size=labels)
        case fal.StudentT():
            return x, signal + 0.4 * rng.standard_t(likelihood.df, labels)
        case fal.Poisson():
            return x, rng.poisson(np.exp(1 + signal))
        case fal.Bernoulli():
            return x, rng.random(labels) < 1 / (1 + np.exp(0.8 - 2 * signal))
    logits = np.column_stack([2 * signal - 0.8, x[:, 1], np.zeros(labels)])
    return x, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def cell(source, likelihood, labels, runs):
    network = Perceptron((16,), 3 if isinstance(likelihood, fal.Categorical) else 1)
    shards = min(64, 2 ** int(np.log2(labels)))
    predictions, stderr = [], []
    for run in range(runs):
        x, y = draw(likelihood, labels, np.random.default_rng([labels, run]))
        try:
            if source == "half_sample":
                found = fal.half_sample(network, x, y, shards=shards, likelihood=likelihood)
            else:
                found = fal.linearize(network, None, x, y, likelihood=likelihood)
        except fal.FisheralError:
            continue
        predictions.append(found.predict(POINTS).ravel())
        stderr.append(found.stderr(POINTS).ravel())
    if source == "half_sample":  # its variance is the mean of M − 1 squared contrasts
        quantile = stats.t.ppf(0.975, shards - 1)
    elif isinstance(likelihood, fal.Gaussian | fal.StudentT):  # the labels give its scatter
        quantile = stats.t.ppf(0.975, labels - 1)
    else:
        quantile = 1.96
    return Cell(np.array(predictions), np.array(stderr), quantile)


def cells(runs):
    for likelihood in LIKELIHOODS:
        for source in "half_sample", "linearize":
            for labels in LABELS:
                names = {"source": source, "likelihood": type(likelihood).__name__}
                found = cell(source, likelihood, labels, runs)
                coverage, ratio = found.figures()
                counts = {"labels": labels, "runs": runs, "refused": runs - len(found.predictions)}
                yield (
                    names | counts | {"coverage": coverage, "forecast_over_realised": ratio},
                    found,
                )


def rows(quick=False):
    """One dict for each source, likelihood and number of labels."""
    for row, _ in itertools.islice(cells(2 if quick else RUNS), 1 if quick else None):
        yield row


def main():
    """Print `rows` as a table, with standard errors."""
    print(
        "| source | likelihood | labels | runs | refused | coverage, % | forecast over realised "
        "| coverage on the link scale, % |"
    )
    print("| --- " * 8 + "|")
    for row, found in cells(RUNS):
        *counts, coverage, ratio = row.values()
        errors = found.standard_errors()
        figures = f"{100 * coverage:.1f} ± {100 * errors[0]:.1f}", f"{ratio:.2f} ± {errors[1]:.2f}"
        linked = found.on_link_scale(getattr(fal, row["likelihood"])()).figures()[0]
        print(
            "|", " | ".join(map(str, [*counts, *figures, f"{100 * linked:.1f}"])), "|", flush=True
        )


if __name__ == "__main__":
    main()
