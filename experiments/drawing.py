"""Plots that several experiments share."""

from pathlib import Path

import matplotlib.pyplot as plt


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


def _style(study, name):
    """The first strategy is drawn wide, so that it shows under one that picks the same."""
    return (
        {"color": "0.4"}
        if name == "random"
        else {"linewidth": 3.5 if name == next(iter(study.mse)) else 1.3}
    )


def errors(axis, study, title, root=False):
    for name, mse in study.mse.items():
        axis.plot(
            study.labels,
            mse**0.5 if root else mse,
            label=name,
            **_style(study, name),
        )
    axis.set(
        xlabel="labels",
        ylabel="rms error" if root else "mean squared error",
        yscale="log",
        title=title,
    )
    axis.legend()


def gains(axis, study, title, forecast=False):
    """Each strategy's gain over random with its 95% band."""
    for name in study.mse:
        if name != "random":
            value, low, high = study.gain_interval(name)
            (curve,) = axis.plot(study.labels, value, label=name, **_style(study, name))
            axis.fill_between(
                study.labels, low, high, color=curve.get_color(), alpha=0.15, linewidth=0
            )
    if forecast:
        first = next(iter(study.mse))
        axis.plot(
            study.labels, study.forecast_gain(first), "--", color="C0", label=f"{first}, forecast"
        )
    axis.axhline(1, color="0.4", linewidth=1)
    axis.set(xlabel="labels", ylabel="gain over random", title=title)
    axis.legend(
        fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=2, frameon=False
    )
