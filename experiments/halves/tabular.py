"""The default route against random labels and deep active learning baselines, on real tables."""

import numpy as np

import fisheral as fal
from experiments import drawing
from experiments.halves import routes, search, tables
from experiments.run import script

ROUTES = {
    "default": fal.IOptimal(),
    "as printed": routes.as_printed,
    "gradients": routes.on_gradients(routes.GREEDY),
    "both": routes.CONTENDERS["both, exchange"],
    **routes.BASELINES,
}


def main(run):
    sizes = {"pool_size": 8000, "realizations": 16, "repeats": 2, "seed": 2}
    studies = {
        name: search.study(run, table, ROUTES, **sizes)
        for name, table in run.sweep(list(tables.TABLES.items()))
    }
    search.report(studies)
    ours = [part.mean(axis=0) for part in search.across(studies, "default")]
    for name in routes.BASELINES:
        theirs = [part.mean(axis=0) for part in search.across(studies, name)]
        low, high = np.quantile(ours[1] - theirs[1], [0.025, 0.975])
        print(
            f"The default's mean less {name}'s: {ours[0] - theirs[0]:.2f} ({low:.2f} to {high:.2f})"
        )

    figure, axes = drawing.panels(len(studies))
    for axis, (name, study) in zip(axes, studies.items(), strict=True):
        value, low, high = np.transpose([study.efficiency(route) for route in ROUTES])
        axis.hlines(list(ROUTES), low, high)
        axis.plot(value, list(ROUTES), "o")
        axis.axvline(1, color="0.4", linewidth=1)
        axis.set(title=name, xlabel="random labels that a chosen one is worth")
    run.save(figure, "tabular")


if __name__ == "__main__":
    script(main)
