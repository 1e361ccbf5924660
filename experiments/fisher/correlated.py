"""One of ten slopes, when the covariates are correlated and Assumption 2 fails."""

import jax
import numpy as np

from experiments import drawing
from experiments.fisher import problems
from experiments.run import script


def equicorrelated(correlation):
    def draw(key, m):
        x = jax.random.normal(key, (m, 11))
        return correlation**0.5 * x[:, :1] + (1 - correlation) ** 0.5 * x[:, 1:]

    return draw


def main(run):
    truth = {"intercept": 0.0, "slopes": np.ones(10)}
    figure, axes = drawing.panels(3)
    for axis, correlation in zip(axes, run.sweep((0.0, 0.4, 0.8)), strict=False):
        study = run.simulate(
            problems.plane,
            truth,
            equicorrelated(correlation),
            run.against_random(problems.RIVALS),
            "slopes[0]",
            4000,
            initial=12,
        )
        title = f"1 of 10 slopes, correlation {correlation}"
        drawing.gains(axis, problems.report(title, study), title)
        axis.set_ylim(0, 12)
    run.save(figure, "correlated")


if __name__ == "__main__":
    script(main)
