"""Which factors choose the best batch? On the tuning tables alone, with seeds of their own."""

import numpy as np

import fisheral as fal
from experiments.halves import routes, tables
from experiments.halves.networks import Perceptron
from experiments.run import script


def study(run, table, chosen, **sizes):
    if run.quick:
        sizes |= {"realizations": 1, "pool_size": 256, "test": 256, "multiples": (1, 2)}
        sizes |= {"shards": 8, "warm_epochs": 16, "draws": 2}
    return fal.relative_efficiency(Perceptron(), *table(), chosen, **sizes)


def report(studies):
    """A table of efficiencies, and their means over the tables."""

    def figure(value, resampled):
        low, high = np.quantile(resampled, [0.025, 0.975])
        return f"{value:.2f} ({low:.2f} to {high:.2f})"

    print("| route |", " | ".join(studies), "| mean | geometric mean |")
    print("| --- " * (len(studies) + 3) + "|")
    for name in next(iter(studies.values())).errors:
        values, resampled = across(studies, name)
        cells = [*map(figure, values, resampled), figure(values.mean(), resampled.mean(axis=0))]
        cells.append(
            figure(*(part.prod(axis=0) ** (1 / len(part)) for part in (values, resampled)))
        )
        print(f"| {name} |", " | ".join(cells), "|")


def across(studies, name):
    """Each table's efficiency and its bootstrap values, turned so that tables are independent."""
    values = np.array([one.efficiency(name).value for one in studies.values()])
    return values, np.array([np.roll(s.resampled(name), i) for i, s in enumerate(studies.values())])


def main(run):
    sizes = {"pool_size": 4000, "test": 3600, "realizations": 12, "repeats": 3, "seed": 1}
    studies = {
        name: study(run, table, routes.CONTENDERS, **sizes)
        for name, table in run.sweep(list(tables.FOR_TUNING.items()))
    }
    report(studies)


if __name__ == "__main__":
    script(main)
