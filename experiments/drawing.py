"""Plots that several experiments share."""

from pathlib import Path

import matplotlib.pyplot as plt

import fisheral as fal


def panels(count=1, rows=1):
    figure, axes = plt.subplots(
        rows,
        count // rows,
        figsize=(5.2 * count / rows, 4.3 * rows),
        layout="constrained",
        squeeze=False,
    )
    return figure, axes.ravel()


def save(figure, folder, name):
    path = Path(folder) / f"{name}.png"
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    plt.close(figure)
    print(f"The plot is in {path}.")


def errors(axis, study, title):
    fal.plots.errors(study, axis).set_title(title)


def gains(axis, study, title, forecast=False):
    fal.plots.gains(study, forecast=forecast, ax=axis).set_title(title)
    axis.legend(
        fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=2, frameon=False
    )
