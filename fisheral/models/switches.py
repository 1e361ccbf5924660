"""Refuse a parameter whose effect autodiff cannot see, as through a comparison or a rounding.

The test rests on the mean value theorem. Over a step that is short enough for the derivative to be
monotone, a prediction changes by an amount between the step times the derivative at one end and the
step times the derivative at the other. A kink passes this test. A curve that is merely steep or
oscillating passes once the step has been shortened. A jump, or a derivative that autodiff wrongly
takes to be 0, fails however short the step is.
"""

import jax
import numpy as np

from fisheral.arrays import Array, PyTree, precision
from fisheral.errors import InputError
from fisheral.messages import listing
from fisheral.models.model import Model
from fisheral.tables.columns import Columns

_NODES, _MOST_ROWS, _MOST_GROUPS = 9, 64, 32

_UNEXPLAINED_SHARE = 0.02
"""The share of the predictions' change that the derivatives may leave unexplained."""

_SOLVER_NOISE = 3e-3
"""The jumps that an adaptive solver's steps may cause, as a share of the predictions' range."""


def check_switches(
    model: Model, values: np.ndarray, columns: Columns, dtype: np.dtype, role: str = "f"
) -> None:
    """Refuse a model whose derivatives near `values` do not account for its changes.

    The test runs in `dtype` on 64 evenly spaced rows of `columns`, and only if the model's traits
    show a comparison or a rounding. `role` is what the error message calls the function.
    """
    if not model.traits.switches:
        return
    rows = columns.take(np.linspace(0, columns.size - 1, _MOST_ROWS).astype(int), _MOST_ROWS)
    with precision(dtype), np.errstate(all="ignore"):
        missed = _failing_parameters(model, np.asarray(values, dtype), rows, model.layout.free)
    if missed:
        raise InputError(
            f"{listing(model.layout.names[i] for i in missed)} acts on {role} through a comparison "
            "or a rounding, where autodiff sees no slope, so estimates and error bars would be "
            "wrong. Make the switch smooth, as with jax.nn.sigmoid; or start an integration at the "
            "switch; or hold the parameter fixed with frozen=."
        )


def _failing_parameters(
    model: Model, values: np.ndarray, rows: PyTree, entries: np.ndarray
) -> list[int]:
    """Return the parameters among `entries` that fail the test.

    Many parameters are moved together in groups, and only a group that fails is divided further.
    """
    failing = []
    for group in np.array_split(entries, min(len(entries), _MOST_GROUPS)):
        direction = np.zeros_like(values)
        signs = np.random.default_rng(0).choice([-1, 1], len(group))
        direction[group] = signs * np.where(values[group] == 0, 1, values[group])
        if _misses_a_change(model, values, direction, rows):
            failing += (
                _failing_parameters(model, values, rows, group)
                if len(group) > 1
                else [int(group[0])]
            )
    return failing


def _misses_a_change(model: Model, values: np.ndarray, direction: np.ndarray, rows: PyTree) -> bool:
    """Whether the predictions change along `direction` in a way that the derivatives miss.

    The interval with the largest unexplained change is subdivided until the derivatives explain it,
    or until rounding prevents a further subdivision.
    """
    epsilon = np.finfo(values.dtype).eps

    def along(start: float, stop: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a grid of steps, and the predictions and their derivatives as (step, output)."""
        steps = np.linspace(start, stop, _NODES)
        points = (values + steps[:, None] * direction).astype(values.dtype)
        outputs, slopes = np.array(_along(model, points, direction, rows), float)
        return steps, outputs, slopes

    # Move by a tenth of the parameter each way, or further if no prediction changes.
    for reach in (0.1, 1, 10, 1e3 / min(1, np.abs(direction).max())):
        steps, outputs, slopes = along(-0.97 * reach, reach)
        if (np.abs(np.diff(outputs, axis=0)) > 0).any():
            break
    finite = outputs[np.isfinite(outputs)]
    solver_noise = (
        _SOLVER_NOISE * np.ptp(finite) if (np.abs(slopes) > 0).any() and finite.size else 0
    )
    largest_change = np.nan_to_num(np.abs(np.diff(outputs, axis=0)), posinf=0).max()
    while True:
        change, step = np.diff(outputs, axis=0), steps[1] - steps[0]
        predicted_changes = step * np.stack([slopes[:-1], slopes[1:]])
        rounding = 64 * epsilon * (np.abs(outputs[1:]) + np.abs(slopes[1:]))
        unexplained = np.abs(
            change - np.clip(change, predicted_changes.min(axis=0), predicted_changes.max(axis=0))
        )
        unexplained, change = (
            np.where(unexplained > rounding, unexplained, 0),
            np.nan_to_num(change, posinf=0, neginf=0),
        )
        unexplained[np.isinf(unexplained)] = 0
        is_pole = np.abs(change).max() > 4 * largest_change
        if is_pole or unexplained.sum() <= _UNEXPLAINED_SHARE * np.abs(change).sum():
            return False
        if unexplained.sum(axis=0).max() <= solver_noise:
            return False
        if step < 64 * epsilon or not (unexplained > 64 * rounding).any():
            return True
        worst, solver_noise = unexplained.sum(axis=1).argmax(), 0
        steps, outputs, slopes = along(steps[worst], steps[worst + 1])


@jax.jit(static_argnums=0)
def _along(model: Model, points: Array, direction: Array, rows: PyTree) -> tuple[Array, Array]:
    """The predictions and their directional derivatives, each as (point, example × output)."""

    def at_row(point: Array, row: PyTree) -> tuple[Array, Array]:
        output, gradient = model.linearize(point, row)
        return output.ravel(), gradient @ direction[model.layout.free].astype(gradient.dtype)

    results = jax.lax.map(lambda point: jax.vmap(at_row, (None, 0))(point, rows), points)
    return results[0].reshape(len(points), -1), results[1].reshape(len(points), -1)
