"""Real tables with a model and a target each. They are read from the folder in FISHERAL_DATA."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd

import fisheral as fal
from experiments import cosmology


@dataclass(frozen=True)
class Table:
    """The arguments of a fit, and whom to credit for the data."""

    credit: str
    f: object
    start: object
    x: object
    y: object
    target: str
    error: object = None
    likelihood: object = field(default_factory=fal.Gaussian)
    initial: int = 20

    def fit(self):
        return fal.fit(self.f, self.start, self.x, self.y, self.error, self.likelihood)

    def replay(self, strategies, **sizes):
        return fal.replay(
            self.f,
            self.start,
            self.x,
            self.y,
            strategies,
            self.target,
            self.error,
            likelihood=self.likelihood,
            initial=self.initial,
            **sizes,
        )

    def but(self, **changes):
        return replace(self, **changes)


def folder():
    if "FISHERAL_DATA" not in os.environ:
        raise SystemExit("Set FISHERAL_DATA to the folder of reference tables; see docs/paper.md.")
    return Path(os.environ["FISHERAL_DATA"])


def supernovae(credit, z, modulus, error):
    """Nearer than z = 0.01, a galaxy's own motion swamps its redshift."""
    z, modulus, error = (np.asarray(column)[np.asarray(z) > 0.01] for column in (z, modulus, error))
    return Table(credit, cosmology.distance_modulus, cosmology.START, z, modulus, "omega_m", error)


def pantheon():
    table = pd.read_csv(folder() / "science" / "Pantheon+SH0ES.dat", sep=r"\s+")
    return supernovae(
        "Brout, Scolnic, Riess et al. 2022",
        table["zHD"],
        table["MU_SH0ES"],
        table["MU_SH0ES_ERR_DIAG"],
    )


def union():
    table = pd.read_csv(
        folder() / "science" / "SCPUnion2.1_mu_vs_z.txt", sep="\t", comment="#", header=None
    )
    return supernovae("Supernova Cosmology Project", table[1], table[2], table[3])


def des():
    table = pd.read_csv(folder() / "science" / "DES-SN5YR_HD.csv")
    return supernovae("DES Collaboration 2024", table["zHD"], table["MU"], table["MUERR_FINAL"])


def leavitt_law(params, star):
    return params["host"][star["Host"]] + params["slope"] * jnp.log10(star["period"])


def cepheids():
    table = pd.read_csv(
        folder() / "science" / "R22_orig19_NIR.out",
        sep=r"\s+",
        skiprows=[1],
        usecols=["Host", "period", "H", "sigma.1"],
    )
    start = {"host": np.zeros(table["Host"].nunique()), "slope": 0.0}
    return Table(
        "Riess et al. 2022, Yuan et al. 2022",
        leavitt_law,
        start,
        table,
        table["H"],
        "slope",
        "sigma.1",
        initial=40,
    )


def switching(params, well):
    return (
        params["intercept"]
        + params["distance"] * well["dist100"]
        + params["arsenic"] * well["arsenic"]
    )


def wells(table=None):
    table = pd.read_csv(folder() / "tabular" / "wells.csv") if table is None else table
    start = {"intercept": 0.0, "distance": 0.0, "arsenic": 0.0}
    return Table(
        "Gelman, Hill and Vehtari",
        switching,
        start,
        table,
        table["switch"],
        "distance",
        likelihood=fal.Bernoulli(),
    )


def power_output(params, weather):
    return params["intercept"] + params["temperature"] * weather[0] + params["others"] @ weather[1:]


def power_plant():
    table = np.loadtxt(folder() / "tabular" / "power_plant.txt")
    start = {"intercept": 0.0, "temperature": 0.0, "others": np.zeros(3)}
    return Table("Tüfekci and Kaya", power_output, start, table[:, :4], table[:, 4], "temperature")


TABLES = {
    "wells": wells,
    "power plant": power_plant,
    "Pantheon+": pantheon,
    "Union2.1": union,
    "DES-SN5YR": des,
    "Cepheids": cepheids,
}
