"""Figure 10: picks for two of five slopes lie on a ring, unless errors pull them aside."""

import jax
import numpy as np

from experiments import drawing
from experiments.fisher import problems
from experiments.run import script


def main(run):
    truth, targets = {"intercept": 0.0, "slopes": np.ones(5)}, ["slopes[1]", "slopes[2]"]
    figure, axes = drawing.panels(2)
    cases = [
        (axes[0], "No errors", None),
        (axes[1], "Errors of (x₁ - 5)² / 5", lambda key, x: (x[:, 1] - 5) ** 2 / 5),
    ]
    for axis, title, error in run.sweep(cases):
        for size in run.sweep((20, 200, 2000)):
            x = problems.picked(
                run,
                problems.plane,
                truth,
                lambda key, m: jax.random.normal(key, (m, 5)),
                targets,
                size,
                error,
            )
            radius = np.hypot(x[:, 1], x[:, 2])
            print(
                f"{title}, pools of {size}: radius {radius.mean():.2f} ± {radius.std():.2f}, mean "
                f"x₁ {x[:, 1].mean():.2f}"
            )
            axis.plot(x[:, 1], x[:, 2], ".", markersize=2, label=f"pools of {size}")
        axis.set(
            xlabel="x₁",
            ylabel="x₂",
            title=title,
            aspect="equal",
            xlim=(-5.5, 5.5),
            ylim=(-5.5, 5.5),
        )
        axis.legend(fontsize="small", markerscale=4, loc="upper left", bbox_to_anchor=(1, 1))
    run.save(figure, "figure_10")


if __name__ == "__main__":
    script(main)
