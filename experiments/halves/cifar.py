"""Table 1 and Figure 3: batches for the paper's network on CIFAR-10. Run it again to resume."""

import argparse
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import optax

import fisheral as fal
from experiments import drawing
from experiments.halves import images, routes
from experiments.halves.networks import Convolutional
from experiments.run import Run


@dataclass(frozen=True)
class Protocol:
    """The defaults are the paper's. There are as many candidates as training rows."""

    name: str = "the full protocol"
    rows: int = images.ROWS
    test: int = 10_000
    shards: tuple[int, ...] = (16, 32, 64, 128)
    warm_epochs: int = 64
    epochs: int = 24
    rate: float = 1e-4
    anneal: bool = False
    draws: int = 512
    repeats: int = 16
    network: Convolutional = field(default_factory=Convolutional)


PRESET = Protocol(
    "the small preset",
    3072,
    2000,
    warm_epochs=20,
    epochs=2,
    rate=5e-4,
    anneal=True,
    draws=12,
    repeats=4,
)
QUICK = Protocol(
    "a quick check", 64, 64, (4,), 1, 1, draws=2, repeats=1, network=Convolutional(2, 4)
)


class Halves:
    """One ensemble serves every array: the first m − 1 contrasts of a larger one are OA(m)'s."""

    ensemble = None

    def route(self, shards, as_printed=False):
        def choose(ensemble, pool, n, error):
            if self.ensemble is None:
                self.ensemble, self.contrasts = ensemble, ensemble.contrasts(pool)
            z = self.contrasts[:, :, None, : shards - 1] / np.float32(np.sqrt(shards - 1))
            noise = 1.0 if as_printed else np.tile(ensemble.scatter[:, None], (len(z), 1, 1))
            return fal.select(fal.Factors(0.0), z, n, error=noise, strategy=routes.GREEDY)

        return choose

    def variances(self, test):
        """A function from positions in the pool to the test set's forecast mean variance."""
        scale = np.sqrt(self.contrasts.shape[-1])
        z = self.ensemble.contrasts(test).swapaxes(0, 1) / scale
        weights = z.mT @ z / len(test)

        def variance(positions):
            g = (
                self.contrasts[positions].swapaxes(0, 1)
                / scale
                / self.ensemble.scatter[:, None, None]
            )
            information = np.eye(g.shape[-1]) + g.mT @ g
            return np.linalg.trace(np.linalg.solve(information, weights)).mean()

        return variance


def table(study, variance, rows):
    """Each row: its name, its labels, its test errors, and its forecast ensemble variance."""
    rng, batches = np.random.default_rng(0), {name: c[0] - rows for name, c in study.chosen.items()}
    lines = [("no new", 0, study.before[0], variance([]), "")]
    for i, n in enumerate(study.added):
        forecast = np.mean([variance(rng.permutation(rows)[:n]) for _ in range(16)])
        lines.append((f"random {i + 1}x", n, study.random[0, :, i], forecast, ""))
    for name, batch in batches.items():
        figure = "{:.1f} ({:.1f} to {:.1f})".format(*study.efficiency(name)) * (len(batch) < rows)
        lines.append((name, len(batch), study.errors[name][0], variance(batch), figure))
    none, everything = study.before.mean(), study.errors["all candidates"].mean()
    print("| sampling | n | squared error | % reduction | ensemble variance | efficiency |")
    print("| --- " * 6 + "|")
    for name, n, errors, forecast, figure in lines:
        spread = errors.std() / np.sqrt(max(1, len(errors) - 1))
        share = 100 * (none - errors.mean()) / (none - everything)
        print(
            f"| {name} | {n} | {errors.mean():.5f} ± {spread:.5f} | {share:.0f} | {forecast:.6f} "
            f"| {figure} |"
        )


def plot(run, study, title):
    figure, (axis,) = drawing.panels()
    for n, errors in zip(study.added, study.random[0].T, strict=True):
        axis.ecdf(errors, label=f"random, n = {n}")
    points = {"no new": study.before, **study.errors}
    for height, (name, errors) in zip(
        np.linspace(0.05, 0.95, len(points)), points.items(), strict=True
    ):
        axis.plot(errors.mean(), height, "kD", markersize=4)
        axis.annotate(f" {name}", (errors.mean(), height), fontsize="x-small")
    axis.set(
        xlabel="mean squared error of test probabilities", ylabel="share of draws", title=title
    )
    axis.legend(fontsize="x-small")
    run.save(figure, "cifar")


def main(run, protocol=PRESET, folder=None):
    protocol = QUICK if run.quick else protocol
    shared = Path(os.environ.get("FISHERAL_DATA", run.output)) / "cifar10"
    parts = images.load(folder or shared)
    sizes = protocol.rows, protocol.rows, protocol.test
    x, y = (
        np.concatenate([column[:n] for column, n in zip(columns, sizes, strict=True)])
        for columns in zip(*parts, strict=True)
    )
    x, halves = x / np.float32(255), Halves()
    chosen = {f"OA({m})": halves.route(m) for m in protocol.shards}
    recommended = min(64, max(protocol.shards))
    chosen[f"OA({recommended}), noise 1 as printed"] = halves.route(recommended, as_printed=True)
    chosen["all candidates"] = lambda ensemble, pool, n, error: np.arange(len(pool))
    study = fal.relative_efficiency(
        protocol.network,
        x,
        y,
        chosen,
        initial=protocol.rows,
        batch=protocol.rows // 16,
        test=protocol.test,
        multiples=(1, 2, 3),
        realizations=1,
        draws=protocol.draws,
        repeats=protocol.repeats,
        shuffle=False,
        warm=True,
        likelihood=fal.Categorical(),
        shards=max(protocol.shards),
        standardize=False,
        checkpoint=Path(run.output) / protocol.name.replace(" ", "-"),
        optimizer=optax.rmsprop(lambda step: protocol.rate / (1 + 1e-6 * step)),
        anneal=protocol.anneal,
        warm_epochs=protocol.warm_epochs,
        epochs=protocol.epochs,
        batch_size=32,
    )
    print(f"CIFAR-10 (Krizhevsky, Nair and Hinton), {protocol.name}\n")
    table(study, halves.variances(x[-protocol.test :]), protocol.rows)
    plot(run, study, f"CIFAR-10, {protocol.name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="the paper's protocol; it needs a GPU")
    parser.add_argument("--data", help="the folder that has the data, or is to get it")
    run, options = Run.parse(parser)
    main(run, Protocol() if options.full else PRESET, options.data)
