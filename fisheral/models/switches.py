"""Refuse a parameter whose effect autodiff cannot see, as through a comparison or a rounding.

By the mean value theorem, the change of a prediction over a short step lies between the step times
its slopes at both ends. A kink passes that test. A curve that is only steep or wavy passes once the
steps are short enough. A jump, or a slope that autodiff takes as 0, fails however short they are.
"""

import jax
import numpy as np

from fisheral.arrays import Array, PyTree, precision
from fisheral.errors import InputError
from fisheral.messages import listing
from fisheral.models.model import Model
from fisheral.tables.columns import Columns

_NODES, _MOST_ROWS, _MOST_GROUPS = 9, 64, 32

_MISSED_SHARE = 0.02
"""Of the predictions' change, how much the slopes may fail to explain."""

_SOLVER_NOISE = 3e-3
"""Of the predictions' range, the jumps that an adaptive solver's own steps may cause."""


def check_switches(
    model: Model, values: np.ndarray, columns: Columns, dtype: np.dtype, role: str = "f"
) -> None:
    """Test the slopes around `values`, on rows from all over the table."""
    if not model.traits.switches:
        return
    rows = columns.take(np.linspace(0, columns.size - 1, _MOST_ROWS).astype(int), _MOST_ROWS)
    with precision(dtype), np.errstate(all="ignore"):
        blind = _blind(model, np.asarray(values, dtype), rows, model.layout.free)
    if blind:
        raise InputError(
            f"{listing(model.layout.names[i] for i in blind)} acts on {role} through a comparison "
            "or a rounding, where autodiff sees no slope, so estimates and error bars would be "
            "wrong. Make the switch smooth, as with jax.nn.sigmoid; or start an integration at the "
            "switch; or hold the parameter fixed with frozen=."
        )


def _blind(model: Model, values: np.ndarray, rows: PyTree, entries: np.ndarray) -> list[int]:
    """Those of `entries` that fail. Many are tested in groups, until a group fails."""
    found = []
    for group in np.array_split(entries, min(len(entries), _MOST_GROUPS)):
        direction = np.zeros_like(values)
        signs = np.random.default_rng(0).choice([-1, 1], len(group))
        direction[group] = signs * np.where(values[group] == 0, 1, values[group])
        if _misses_a_change(model, values, direction, rows):
            found += _blind(model, values, rows, group) if len(group) > 1 else [int(group[0])]
    return found


def _misses_a_change(model: Model, values: np.ndarray, direction: np.ndarray, rows: PyTree) -> bool:
    epsilon = np.finfo(values.dtype).eps

    def along(start: float, stop: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Steps along `direction`, with the predictions and their slopes as (step, output)."""
        steps = np.linspace(start, stop, _NODES)
        points = (values + steps[:, None] * direction).astype(values.dtype)
        outputs, slopes = np.array(_along(model, points, direction, rows), float)
        return steps, outputs, slopes

    # A tenth of the parameter each way, or as far as it takes to change anything.
    for reach in (0.1, 1, 10, 1e3 / min(1, np.abs(direction).max())):
        steps, outputs, slopes = along(-0.97 * reach, reach)
        if (np.abs(np.diff(outputs, axis=0)) > 0).any():
            break
    finite = outputs[np.isfinite(outputs)]
    least = _SOLVER_NOISE * np.ptp(finite) if (np.abs(slopes) > 0).any() and finite.size else 0
    largest = np.nan_to_num(np.abs(np.diff(outputs, axis=0)), posinf=0).max()
    while True:
        change, step = np.diff(outputs, axis=0), steps[1] - steps[0]
        ends = step * np.stack([slopes[:-1], slopes[1:]])
        rounding = 64 * epsilon * (np.abs(outputs[1:]) + np.abs(slopes[1:]))
        missed = np.abs(change - np.clip(change, ends.min(axis=0), ends.max(axis=0)))
        missed, change = (
            np.where(missed > rounding, missed, 0),
            np.nan_to_num(change, posinf=0, neginf=0),
        )
        missed[np.isinf(missed)] = 0
        pole = np.abs(change).max() > 4 * largest
        if pole or missed.sum() <= _MISSED_SHARE * np.abs(change).sum():
            return False
        if missed.sum(axis=0).max() <= least:
            return False
        if step < 64 * epsilon or not (missed > 64 * rounding).any():
            return True
        worst, least = missed.sum(axis=1).argmax(), 0
        steps, outputs, slopes = along(steps[worst], steps[worst + 1])


@jax.jit(static_argnums=0)
def _along(model: Model, points: Array, direction: Array, rows: PyTree) -> tuple[Array, Array]:
    def one(point: Array, row: PyTree) -> tuple[Array, Array]:
        output, gradient = model.linearize(point, row)
        return output.ravel(), gradient @ direction[model.layout.free].astype(gradient.dtype)

    found = jax.lax.map(lambda point: jax.vmap(one, (None, 0))(point, rows), points)
    return found[0].reshape(len(points), -1), found[1].reshape(len(points), -1)
