"""Batches beside the known optimal designs, and their proven efficiency on real tables."""

import itertools
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import fisheral as fal
from experiments import tables
from experiments.run import script


@dataclass(frozen=True)
class Design:
    """A model on an interval, with the support and weights of its optimal design."""

    f: object
    params: tuple
    region: tuple
    support: tuple
    n: int
    target: object = None
    weights: tuple = ()
    likelihood: object = field(default_factory=lambda: fal.Gaussian(scatter=1.0))

    @property
    def grid(self):
        return np.linspace(*self.region, 24_001)

    @property
    def source(self):
        return fal.assume(self.f, np.array(self.params, float), self.likelihood)

    def select(self):
        return fal.select(
            self.source, self.grid, self.n, self.target, strategy=fal.DOptimal(), replicates=True
        )

    def value(self, points):
        """The target's variance, or the covariance's determinant to the power 1 / p."""
        rows = self.source.factors(np.asarray(points))[:, 0, 0]
        if self.target is None:
            return np.linalg.det(rows.T @ rows) ** (-1 / len(self.params))
        with jax.enable_x64(True):
            slope = np.asarray(jax.grad(self.target)(np.array(self.params)))
        # The least sum of squared weights on the labels that gives the target. Least squares also
        # forgives a singular design the rounding of its published points.
        return np.square(np.linalg.lstsq(rows.T, slope, 1e-12)[0]).sum()

    def best_value(self):
        """At the known support, with the best whole counts near the known weights."""
        shares = self.n * np.array(self.weights or [1 / len(self.support)] * len(self.support))
        near = itertools.product(*({max(1, int(share)), int(share) + 1} for share in shares))
        return min(self.value(np.repeat(self.support, own)) for own in near if sum(own) == self.n)


def compartments(p, t):
    return p[2] * (jnp.exp(-p[0] * t) - jnp.exp(-p[1] * t))


def area(p):
    return p[2] * (1 / p[0] - 1 / p[1])


def time_of_maximum(p):
    return jnp.log(p[1] / p[0]) / (p[1] - p[0])


# Atkinson, Chaloner, Herzberg and Juritz (1993), and the manuals of Kirstine.jl and LDOD.
DRUG = compartments, (0.05884, 4.298, 21.8), (0, 48)
KNOWN = {
    "compartments, D": Design(*DRUG, (0.2288, 1.3886, 18.417), 12),
    "compartments, area": Design(*DRUG, (0.2327, 17.633), 74, area, (0.0135, 0.9865)),
    "compartments, time of maximum": Design(
        *DRUG, (0.1793, 3.5671), 20, time_of_maximum, (0.6062, 0.3938)
    ),
    "Michaelis-Menten": Design(lambda p, x: p[0] * x / (p[1] + x), (1, 2), (0, 3), (0.8571, 3), 10),
    "Emax": Design(lambda p, x: p[0] + p[1] * x / (x + p[2]), (1, 2, 3), (0, 9), (0, 1.8, 9), 12),
    "logistic": Design(
        lambda p, x: p[0] + p[1] * x,
        (0.9, 0.8),
        (-5, 5),
        (-3.0543, 0.8043),
        10,
        likelihood=fal.Bernoulli(),
    ),
}


def diamonds():
    table = pd.read_csv(tables.folder() / "tabular" / "diamonds.csv")
    x = pd.get_dummies(table.drop(columns="price"), drop_first=True, dtype=float).assign(one=1.0)
    start = {"carat": 0.0, "others": np.zeros(x.shape[1] - 1)}

    def price(params, row):
        return params["carat"] * row[0] + params["others"] @ row[1:]

    return tables.Table("ggplot2", price, start, x.to_numpy(), table["price"], "carat")


def efficiencies(table, goals, n=None):
    """For each goal, without and with log-normal costs, from no labels at the table's own fit."""
    fit = table.fit()
    likelihood = table.likelihood if fit.scatter is None else fal.Gaussian(fit.scatter)
    source, n = fal.assume(table.f, fit.params, likelihood), n or 10 * len(fit.names)
    cost = np.random.default_rng(0).lognormal(0, 0.5, len(table.y))
    rules = {
        "the target": (table.target, fal.DOptimal()),
        "D": (None, fal.DOptimal()),
        "I": (None, fal.IOptimal()),
    }
    for target, strategy in map(rules.get, goals):
        for size in ({"n": n}, {"cost": cost, "budget": n}):
            yield fal.select(
                source, table.x, target=target, error=table.error, strategy=strategy, **size
            ).efficiency


def main(run):
    print("| design | n | ours over the known | proven efficiency |\n" + "| --- " * 4 + "|")
    for name, design in run.sweep(list(KNOWN.items())):
        picks = design.select()
        ratio = design.value(design.grid[picks.indices]) / design.best_value()
        print(f"| {name} | {design.n} | {ratio:.4f} | {picks.efficiency:.4f} |")
    goals = run.sweep(["the target", "D", "I"])
    print("\n| table |", " | ".join(f"{goal} | with costs" for goal in goals), "|")
    print("| --- " * (1 + 2 * len(goals)) + "|")
    cases = [(name, table, None) for name, table in tables.TABLES.items()]
    for name, table, n in run.sweep(
        [*cases, ("diamonds", diamonds, None), ("diamonds, 50 picks", diamonds, 50)]
    ):
        print(
            f"| {name} |",
            " | ".join(f"{e:.3f}" for e in efficiencies(table(), goals, n)),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    script(main)
