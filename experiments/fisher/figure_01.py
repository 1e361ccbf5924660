"""Figure 1: the tails tell of the slope, the centre of the intercept."""

import numpy as np

import fisheral as fal
from experiments import drawing
from experiments.fisher import problems
from experiments.run import script


def main(run):
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    y = x + rng.normal(size=200)
    figure, axes = drawing.panels(2)
    source = fal.assume(problems.line, problems.TRUTH)
    tails, centre = (
        fal.select(source, x, 20, "slope", strategy=fal.DOptimal()).indices,
        np.argsort(abs(x))[:20],
    )
    for axis, title, rows in zip(
        axes, ("20 picks for the slope", "The 20 nearest the centre"), (tails, centre), strict=True
    ):
        errors = source.condition(x[rows]).stderr
        summary = f"intercept ± {errors['intercept']:.3f}, slope ± {errors['slope']:.3f}"
        print(f"{title}: {summary}")
        axis.plot(x, y, ".", color="0.75")
        axis.plot(x[rows], y[rows], "o")
        axis.set(xlabel="x", ylabel="y", title=f"{title}\n{summary}")
    run.save(figure, "figure_01")


if __name__ == "__main__":
    script(main)
