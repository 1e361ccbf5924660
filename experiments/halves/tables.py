"""Regression tables in their raw units: numbers as they are, and text as pandas categories."""

import numpy as np
import pandas as pd

from experiments.tables import folder


def _last_column(name):
    table = np.loadtxt(folder() / "tabular" / name)
    return table[:, :-1], table[:, -1]


def _named(table, label):
    x = table.drop(columns=label)
    texts = x.select_dtypes(exclude="number").columns
    return x.astype(dict.fromkeys(texts, "category")), table[label].to_numpy(float)


def diamonds():
    return _named(pd.read_csv(folder() / "tabular" / "diamonds.csv"), "price")


def california():
    """Without the 207 districts that lack a count of bedrooms."""
    table = pd.read_csv(folder() / "tabular" / "california_housing.csv")
    return _named(table.dropna(), "median_house_value")


def buchwald_hartwig():
    """A blank marks a control, which is a level of its own."""
    columns = ["base", "ligand", "aryl_halide", "additive", "yield"]
    table = pd.read_csv(folder() / "tabular" / "buchwald_hartwig.csv", usecols=columns)
    return _named(table.dropna(subset="yield").fillna("none"), "yield")


def friedman():
    """Friedman's first function on skewed inputs, with noise that grows along one of them."""
    rng = np.random.default_rng(0)
    x = rng.beta(2, 4, (12_000, 8))
    mean = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + x[:, 3:5] @ [10, 5]
    return x, mean + rng.normal(size=len(x)) * (1 + 2 * x[:, 5])


TABLES = {
    "kin8nm": lambda: _last_column("kin8nm.txt"),
    "diamonds": diamonds,
    "California": california,
    "power plant": lambda: _last_column("power_plant.txt"),
    "Buchwald-Hartwig": buchwald_hartwig,
}
FOR_TUNING = {"kin8nm": TABLES["kin8nm"], "diamonds": diamonds, "Friedman": friedman}
