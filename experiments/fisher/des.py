"""Why selection loses to random on DES-SN5YR, and what each remedy does there and elsewhere."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

import fisheral as fal
from experiments import cosmology, drawing, tables
from experiments.run import script

PAIR = {"classical": fal.DOptimal(), "random": fal.Random()}


@dataclass(frozen=True)
class Hedged(fal.Strategy):
    """Every fifth pick goes to the least explored place, where lack of fit would show."""

    rules = (fal.DOptimal(), fal.CoreSet())

    def init(self, problem):
        (aimed, status), (spaced, _) = (rule.init(problem) for rule in self.rules)
        return ((aimed, spaced), 0), status

    def score(self, state):
        aimed, spaced = (rule.score(own) for rule, own in zip(self.rules, state[0], strict=True))
        return jnp.where(state[1] % 5 == 4, spaced, aimed)

    def update(self, state, index):
        return tuple(
            rule.update(own, index) for rule, own in zip(self.rules, state[0], strict=True)
        ), state[1] + 1


def excess_error(table):
    """Each row's log error less the typical one at its redshift."""
    typical = np.polynomial.Polynomial.fit(
        np.log(table.x), np.log(table.error), 5, w=1 / table.error
    )
    return np.log(table.error) - typical(np.log(table.x))


def tilted_modulus(params, row):
    tilt = (params["tilt"][0] + params["tilt"][1] * row["z"]) * row["excess"]
    return cosmology.distance_modulus(params, row["z"]) + tilt


def remedies(table):
    """(name, the changed table, the strategy)."""
    classical = fal.DOptimal()
    yield "estimated scatter", table, classical
    yield "a fifth spent on lack of fit", table, Hedged()
    if isinstance(table.likelihood, fal.Gaussian):
        yield "Student-t, 4 degrees", table.but(likelihood=fal.StudentT(4)), classical
    if table.f is cosmology.distance_modulus:
        excess = excess_error(table)
        yield "no scatter", table.but(likelihood=fal.Gaussian(0.0)), classical
        yield (
            "errors raised to the typical one",
            table.but(error=table.error / np.exp(np.minimum(excess, 0))),
            classical,
        )
        rows, start = {"z": table.x, "excess": excess}, {**table.start, "tilt": np.zeros(2)}
        yield (
            "a nuisance term in the error",
            table.but(f=tilted_modulus, x=rows, start=start),
            classical,
        )


def main(run):
    des, sizes = tables.des(), {"realizations": run.size(200, 4), "rounds": run.size(12, 4)}
    fit, excess = des.fit(), excess_error(des)
    print(fit, fit.lack_of_fit, sep="\n")
    figure, (left, right) = drawing.panels(2)
    for low, high in ((0, 0.4), (0.4, 0.7), (0.7, 1.2)):
        rows = np.flatnonzero((des.x > low) & (des.x <= high))
        parts = np.array_split(rows[np.argsort(excess[rows])], 5)
        weights = [des.error[part] ** -2 for part in parts]
        means = [
            np.average(fit.residuals[part], weights=w)
            for part, w in zip(parts, weights, strict=True)
        ]
        left.errorbar(
            [np.median(excess[p]) for p in parts],
            means,
            [w.sum() ** -0.5 for w in weights],
            marker="o",
            label=f"z from {low} to {high}",
        )
        print(f"z from {low} to {high}, mean residual by fifths of the error:", np.round(means, 3))
    left.set(
        xlabel="log error, less the typical one at that redshift",
        ylabel="mean residual, mag",
        title="Small quoted errors go with bright measurements",
    )
    left.legend()

    # Is it luck, or the replay's reference? Redraw the labels from the fitted model itself.
    rng, noise = np.random.default_rng(0), np.hypot(des.error, fit.scatter)
    labels = [
        des.y,
        *(
            des.y - fit.residuals + noise * rng.normal(size=len(noise))
            for _ in range(run.size(60, 1))
        ),
    ]
    real, *redrawn = (
        des.but(y=y).replay(PAIR, realizations=run.size(40, 4)).gain("classical")[-1]
        for y in labels
    )
    print(
        f"Gain at 80 labels: {real:.2f}; with redrawn labels, percentiles 0, 5, 50 and 95:",
        np.round(np.percentile(redrawn, [0, 5, 50, 95]), 2),
    )
    print(
        f"Redrawn tables on which selection loses to random: {np.sum(np.less(redrawn, 1))} of "
        f"{len(redrawn)}"
    )
    right.hist(np.log10(redrawn), 20, label="labels redrawn from the model")
    right.axvline(np.log10(real), color="C3", label="the real labels")
    right.set(xlabel="log₁₀ gain at 80 labels", ylabel="tables")
    right.legend()
    run.save(figure, "des")

    for name in run.sweep(["DES-SN5YR", "Pantheon+", "wells", "power plant"]):
        print(f"\n{name}: gain at 80 labels, at the end, and forecast at the end")
        for remedy, table, strategy in list(remedies(tables.TABLES[name]()))[run.size(0, -1) :]:
            study = table.replay(PAIR | {"classical": strategy}, **sizes)
            value, low, high = study.gain_interval("classical")
            figures = (f"{value[i]:.2f} ({low[i]:.2f} to {high[i]:.2f})" for i in (4, -1))
            print(
                f"  {remedy}:",
                *figures,
                f"{study.forecast_gain('classical')[-1]:.2f}",
                f"rms error {study.mse['classical'][-1] ** 0.5:.3f}, reference "
                f"{study.reference[0]:.3f}",
                sep="  ",
                flush=True,
            )


if __name__ == "__main__":
    script(main)
