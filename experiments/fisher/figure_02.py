"""Figure 2: the gain of Eq. 12 against the pool's size and against the batch's."""

import numpy as np

import fisheral as fal
from experiments import drawing
from experiments.fisher import problems
from experiments.run import script


def main(run):
    figure, (left, right) = drawing.panels(2)
    pools, batches = (
        np.geomspace(10, 10**5, 30).astype(int),
        np.unique(np.geomspace(1, 1000, 30).astype(int)),
    )
    left.plot(pools, [fal.theory.exact_gain(m) for m in pools], label="exact")
    right.plot(batches, [fal.theory.exact_gain(10**4, k) for k in batches], label="exact")
    cases = [(left, m, 1) for m in (10, 100, 200, 10**4, 10**5)] + [
        (right, 10**4, k) for k in (10, 100, 1000)
    ]
    for axis, m, k in run.sweep(cases):
        # x has mean 0, so not centring is the theorem's centring at the true mean.
        strategies = {"paper": fal.AdjustedFisher(centre=False), "random": fal.Random()}
        sizes = (
            {"realizations": 300, "rounds": 10} if k > 1 else {"realizations": 300, "rounds": 100}
        )
        study = run.simulate(
            problems.line,
            problems.TRUTH,
            problems.normal(),
            strategies,
            "slope",
            **sizes,
            pool_size=m,
            batch=k,
        )
        value, low, high = study.asymptotic_gain("paper")
        print(
            f"m = {m}, k = {k}: exact {fal.theory.exact_gain(m, k):.4f}, simulated {value:.2f} "
            f"({low:.2f} to {high:.2f})"
        )
        axis.errorbar(
            m if k == 1 else k,
            value,
            [[value - low], [high - value]],
            fmt="o",
            color="C1",
            markersize=4,
        )
    left.set(xscale="log", xlabel="pool size m", ylabel="gain", title="k = 1; dots are simulated")
    right.set(xscale="log", xlabel="batch size k", ylabel="gain", title="m = 10,000")
    left.legend()
    run.save(figure, "figure_02")


if __name__ == "__main__":
    script(main)
