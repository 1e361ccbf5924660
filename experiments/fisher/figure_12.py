"""Figure 12: simulated picks against the density of Theorem 2, for m = 20 and s = 2."""

import numpy as np
from scipy import stats

import fisheral as fal
from experiments import drawing
from experiments.fisher import problems
from experiments.run import script


def main(run):
    strategies = {"paper": fal.AdjustedFisher(centre=False)}
    study = run.simulate(
        problems.line, problems.TRUTH, problems.normal(scale=2.0), strategies, "slope", pool_size=20
    )
    picks, grid = study.chosen["paper"].ravel(), np.linspace(-12, 12, 4801)
    density = fal.theory.pick_density(grid[:, None], 20, scale=2.0)
    test = stats.kstest(
        picks, lambda x: np.interp(x, grid, (density.cumsum() - density / 2) / density.sum())
    )
    print(f"{len(picks):,} picks against Theorem 2: Kolmogorov-Smirnov p = {test.pvalue:.2f}")
    figure, (axis,) = drawing.panels()
    axis.hist(picks, 100, density=True, color="C2", alpha=0.5, label="simulated")
    axis.plot(grid, density, color="k", label="Theorem 2")
    axis.set(xlabel="x", ylabel="density of picks")
    axis.legend()
    run.save(figure, "figure_12")


if __name__ == "__main__":
    script(main)
