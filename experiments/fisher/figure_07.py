"""Figure 7: where Algorithm 1's picks fall, without and with measurement error."""

import numpy as np

from experiments import drawing
from experiments.fisher import problems
from experiments.run import script


def main(run):
    figure, axes = drawing.panels(2)
    cases = [
        (axes[0], "No errors", None),
        (axes[1], "Log-normal errors", problems.lognormal_errors),
    ]
    for axis, title, error in run.sweep(cases):
        for size in run.sweep((20, 200, 2000)):
            x = problems.picked(
                run, problems.line, problems.TRUTH, problems.normal(), "slope", size, error
            )
            print(
                f"{title}, pools of {size}: |x| is {abs(x).mean():.2f} ± {abs(x).std():.2f}; "
                f"{np.mean(x > 0):.1%} are positive"
            )
            axis.hist(
                x, np.linspace(-5, 5, 61), density=True, histtype="step", label=f"pools of {size}"
            )
        axis.set(xlabel="x", ylabel="density of picks", title=title)
        axis.legend()
    run.save(figure, "figure_07")


if __name__ == "__main__":
    script(main)
