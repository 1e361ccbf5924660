"""Pictures of results. Each function draws on the matplotlib axes `ax`, or on new ones."""

from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fisheral.errors import InputError, optional
from fisheral.messages import listing
from fisheral.runtime.devices import Devices
from fisheral.selection.result import Selection
from fisheral.sources.bayes.process import GaussianProcess
from fisheral.sources.networks.ensemble import Ensemble
from fisheral.sources.networks.linearized import Linearized
from fisheral.sources.parts import Parts
from fisheral.studies.study import PerRound, Study
from fisheral.tables.columns import Columns, checked_positions
from fisheral.typing import Float, TableLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

__all__ = ["errors", "forecast", "gains", "picks", "uncertainty"]

Coordinate: TypeAlias = str | int | ArrayLike | None
"""A column's name or number, or an array with a number for each candidate."""

_MOST_POINTS = 20_000


def picks(
    selection: Selection,
    pool: TableLike,
    x: Coordinate = None,
    y: Coordinate = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the picks over the pool, coloured by rank, and return the axes.

    Args:
        selection: the result of `select`.
        pool: the pool that it was chosen from.
        x: the horizontal coordinate: a column's name or number, or an array. By default it is the
            first column that holds numbers.
        y: the vertical one. Without it the pool is a histogram, and the picks stand at their rank.
        ax: the axes to draw on.
    """
    across, name = _coordinate(pool, x)
    chosen = checked_positions(selection.indices, len(across), "The selection")
    ranks = 1 + np.arange(len(selection))
    ax = _axes(ax)
    shown = slice(None, None, max(1, len(across) // _MOST_POINTS))
    if y is None:
        counts, edges = np.histogram(across[shown][np.isfinite(across[shown])], 50)
        ax.stairs(
            counts / counts.max() * max(1, len(ranks)) / 2,
            edges,
            fill=True,
            color="0.85",
            label="pool",
        )
        heights, title = ranks, "rank"
    else:
        up, title = _coordinate(pool, y)
        ax.scatter(across[shown], up[shown], 6, "0.8", linewidths=0, label="pool")
        heights = up[chosen]
    ax.scatter(
        across[chosen], heights, 30, ranks, edgecolors="black", linewidths=0.5, label="picks"
    )
    ax.set(xlabel=name, ylabel=title)
    ax.legend()
    return ax


def forecast(selection: Selection, by_cost: bool = False, ax: "Axes | None" = None) -> "Axes":
    """Draw the targets' forecast standard errors against the labels added, or their cost."""
    ax = _axes(ax)
    spent = np.arange(len(selection) + 1.0)
    if by_cost:
        if selection.costs is None:
            raise InputError("These picks have no costs. Pass cost= to select.")
        spent = np.append(0, selection.costs.cumsum())
    for name, path in selection.stderr_path.items():
        ax.plot(spent, np.where(np.isfinite(path), path, np.nan), ".-", label=name)
    ax.set(xlabel="cost" if by_cost else "labels added", ylabel="forecast standard error", ylim=0)
    ax.legend()
    return ax


def errors(study: Study, ax: "Axes | None" = None) -> "Axes":
    """Draw each strategy's root mean squared error against the number of labels."""
    ax = _axes(ax)
    for name, mse in study.mse.items():
        _draw_curve(ax, study, name, mse**0.5)
    ax.set(xlabel="labels", ylabel="rms error", yscale="log")
    ax.legend()
    return ax


def gains(
    study: Study, baseline: str | None = None, forecast: bool = False, ax: "Axes | None" = None
) -> "Axes":
    """Draw each strategy's gain over the baseline with a 95% band, and if asked its forecast.

    A replay's curves end where its table becomes too small, and a note says so.
    """
    ax = _axes(ax)
    against = study.baseline if baseline is None else baseline
    for name in (name for name in study.mse if name != against):
        value, low, high = study.gain_interval(name, baseline)
        curve = _draw_curve(ax, study, name, value)
        ax.fill_between(study.labels, low, high, color=curve.get_color(), alpha=0.15, linewidth=0)
        if forecast:
            promised = study.forecast_gain(name, baseline)
            ax.plot(
                study.labels, promised, "--", color=curve.get_color(), label=f"{name}, forecast"
            )
    ax.axhline(1, color="0.4", linewidth=1)
    if (too_small := np.any(list(study.too_small.values()), axis=0)).any():
        # The curves no longer span the rounds, so they cannot set the axis.
        ax.update_datalim([(study.labels[0], 1), (study.labels[-1], 1)])
        ax.autoscale_view()
        note = f"The table is too small for a gain from {study.labels[too_small][0]} labels on."
        ax.text(0.98, 0.02, note, ha="right", va="bottom", size="small", transform=ax.transAxes)
    ax.set(xlabel="labels", ylabel=f"gain over {against}")
    ax.legend(fontsize="small")
    return ax


def uncertainty(
    source: Ensemble | Linearized | GaussianProcess,
    pool: TableLike,
    x: Coordinate = None,
    y: Coordinate = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw a network's or a Gaussian process's uncertainty over the pool.

    Along `x` alone it shows predictions ± 2 standard errors, which suits a pool of one column.
    With `y` it colours each candidate by its standard error. Both are as for `picks`.
    """
    if not callable(getattr(type(source), "stderr", None)):
        raise InputError(
            f"This needs a network or a Gaussian process; got {type(source).__name__}."
        )
    across, name = _coordinate(pool, x)
    ax = _axes(ax)
    stderr = source.stderr(pool).reshape(len(across), -1)
    if y is not None:
        up, title = _coordinate(pool, y)
        dots = ax.scatter(across, up, 8, np.linalg.norm(stderr, axis=1), linewidths=0)
        ax.figure.colorbar(dots, ax=ax, label="standard error")
    else:
        title = "prediction ± 2 standard errors"
        order = np.argsort(across)
        means = source.predict(pool).reshape(stderr.shape)
        for mean, width in zip(means[order].T, 2 * stderr[order].T, strict=True):
            (curve,) = ax.plot(across[order], mean)
            ax.fill_between(
                across[order],
                mean - width,
                mean + width,
                color=curve.get_color(),
                alpha=0.25,
                linewidth=0,
            )
    ax.set(xlabel=name, ylabel=title)
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    return (
        optional("matplotlib.pyplot", "plots").subplots(layout="constrained")[1]
        if ax is None
        else ax
    )


def _coordinate(pool: TableLike, which: Coordinate) -> tuple[Float[np.ndarray, " candidate"], str]:
    """Return each candidate's value of a coordinate, and a title for its axis."""
    table = Columns.of(pool := Parts.of(pool, Devices()).whole, "pool")
    if table.keys == ("",):
        matrix = np.reshape(pool, (table.size, -1)).T
        columns = {
            f"column {i}" if len(matrix) > 1 else "x": column for i, column in enumerate(matrix)
        }
    else:
        names = getattr(pool, "columns", None)
        columns = dict(zip((key.strip("[']") for key in table.keys), table.leaves, strict=True))
        columns = columns if names is None else {str(name): pool[name] for name in names}
    if which is None:
        which = next(
            (name for name, column in columns.items() if np.asarray(column).dtype.kind in "fiu"), 0
        )
    if isinstance(which, int) and 0 <= which < len(columns):
        which = list(columns)[which]
    if isinstance(which, int | str) and which not in columns:
        raise InputError(f"pool has no column {which!r}; it has {listing(columns)}.")
    name = which if isinstance(which, str) else str(getattr(which, "name", ""))
    values = np.asarray(columns[which] if isinstance(which, str) else which)
    if values.shape != (table.size,) or values.dtype.kind not in "fiub":
        raise InputError(f"A coordinate needs one number for each of the pool's {table.size} rows.")
    return values.astype(np.float64), name


def _draw_curve(ax: "Axes", study: Study, name: str, values: PerRound) -> "Line2D":
    """Draw one strategy's curve. The first is wide, so that it shows under one that picks alike."""
    if name == study.baseline:
        return ax.plot(study.labels, values, label=name, color="0.4")[0]
    width = 3 if name == next(iter(study.mse)) else 1.3
    return ax.plot(study.labels, values, label=name, linewidth=width)[0]
