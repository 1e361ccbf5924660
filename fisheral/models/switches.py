"""Refuse a parameter whose effect autodiff cannot see, as through a comparison or a rounding.

The test rests on the mean value theorem. Over a step that is short enough for the derivative to be
monotone, a prediction changes by an amount between the step times the derivative at one end and the
step times the derivative at the other. A kink passes this test. A curve that is merely steep or
oscillating passes once the step has been shortened. A jump, or a derivative that autodiff wrongly
takes to be 0, fails however short the step is.
"""

import contextlib
import itertools
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from numpy.typing import ArrayLike

from fisheral.arrays import precision
from fisheral.errors import InputError
from fisheral.messages import listing
from fisheral.models.model import Model
from fisheral.search.ranking import evenly_spaced
from fisheral.tables.columns import Columns
from fisheral.typing import Array, Float, Int, PyTree

_Grid = tuple[
    Float[np.ndarray, " step"], Float[np.ndarray, "step output"], Float[np.ndarray, "step output"]
]
"""Steps along a line, with the predictions and their derivatives at each."""

_Line = Callable[[float, float], _Grid]
"""Gives the grid from one step along a line to another."""

_UNEXPLAINED_SHARE = 0.02
"""The share of the predictions' change that the derivatives may leave unexplained."""

_SOLVER_NOISE = 3e-3
"""The jumps that an adaptive solver's steps may cause, as a share of the predictions' range."""


def check_switches(
    model: Model,
    values: Float[np.ndarray, " parameter"],
    columns: Columns,
    dtype: np.dtype,
    bounds: ArrayLike = (-np.inf, np.inf),
    role: str = "f",
) -> None:
    """Refuse a model whose derivatives near `values` do not account for its changes.

    The test runs in `dtype` on 64 evenly spaced rows of `columns`, and only if the model's traits
    show a comparison or a rounding. It stays within `bounds`, the parameters' lower and upper
    limits. `role` is what the error message calls the function.
    """
    if not model.traits.switches:
        return
    rows = columns.take(evenly_spaced(columns.size, 64), 64)
    values, room = np.asarray(values, dtype), np.reshape(bounds, (2, -1)) - values

    def sampled(direction: Float[np.ndarray, " parameter"], start: float, stop: float) -> _Grid:
        """Evaluate the model at nine even steps along `direction`, as far as the bounds allow."""
        # A bound itself may lie beyond a guard in f.
        least, most = 0.999 * np.sort((room / direction)[:, direction != 0], axis=0)
        steps = np.linspace(max(start, least.max()), min(stop, most.min()), 9)
        points = (values + steps[:, None] * direction).astype(dtype)
        outputs, slopes = np.array(_along(model, points, direction, rows), float)
        outputs, slopes = np.where(np.isfinite(outputs + slopes), [outputs, slopes], np.nan)
        return steps, outputs, slopes

    def failing(entries: Int[np.ndarray, " entry"]) -> list[int]:
        """Many parameters are moved together in up to 32 groups, and one that fails is divided."""
        found = []
        for group in np.array_split(entries, min(len(entries), 32)):
            direction = np.zeros_like(values)
            signs = np.random.default_rng(0).choice([-1, 1], len(group))
            direction[group] = signs * np.where(values[group] == 0, 1, values[group])
            # A solver may raise an error at parameters that the fit itself never reached.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                if _misses_a_change(partial(sampled, direction), direction):
                    found += failing(group) if len(group) > 1 else [int(group[0])]
        return found

    with precision(dtype), np.errstate(all="ignore"):
        missed = failing(model.layout.free)
    if missed:
        raise InputError(
            f"{listing(model.layout.names[i] for i in missed)} acts on {role} through a comparison "
            "or a rounding, where autodiff sees no slope, so estimates and error bars would be "
            "wrong. Make the switch smooth, as with jax.nn.sigmoid; or start an integration at the "
            "switch; or hold the parameter fixed with frozen=."
        )


def _first_grid(line: _Line, direction: Float[np.ndarray, " parameter"]) -> _Grid:
    """Move by a tenth of the parameter each way, or further if no prediction changes.

    Move less if that would sweep the predictions over their whole range, as for a date.
    """
    _, outputs, slopes = line(0, 0)
    spread, steepest = np.ptp(np.nan_to_num(outputs)), np.nan_to_num(np.abs(slopes)).max()
    first = min(0.1, spread / steepest) if spread and steepest else 0.1
    for reach in (first, 1, 10, 1e3 / min(1, np.abs(direction).max())):
        grid = line(-0.97 * reach, reach)
        if (np.abs(np.diff(grid[1], axis=0)) > 0).any():
            break
    return grid


def _misses_a_change(line: _Line, direction: Float[np.ndarray, " parameter"]) -> bool:
    """Whether the predictions change along the line in a way that the derivatives miss.

    The interval with the largest unexplained change is subdivided until the derivatives explain it,
    or until rounding prevents a further subdivision. It must have lasted through two of them.
    """
    epsilon = np.finfo(direction.dtype).eps
    steps, outputs, slopes = _first_grid(line, direction)
    spread = np.ptp(outputs[np.isfinite(outputs)]) if (np.abs(slopes) > 0).any() else 0
    largest_change = np.nan_to_num(np.abs(np.diff(outputs, axis=0))).max()
    for subdivisions in itertools.count():
        change, step = np.nan_to_num(np.diff(outputs, axis=0)), steps[1] - steps[0]
        rounding = 64 * epsilon * (np.abs(outputs[1:]) + np.abs(slopes[1:]))
        if step < 16 * epsilon or not (np.abs(change) > 4 * rounding).any():
            break
        predicted = step * np.sort([slopes[:-1], slopes[1:]], axis=0)
        unexplained = np.abs(change - np.clip(change, *predicted))
        unexplained = np.where(unexplained > rounding, unexplained, 0)
        is_pole = np.abs(change).max() > 4 * largest_change
        is_noise = not subdivisions and unexplained.sum(axis=0).max() <= _SOLVER_NOISE * spread
        if is_pole or is_noise or unexplained.sum() <= _UNEXPLAINED_SHARE * np.abs(change).sum():
            return False
        worst = unexplained.sum(axis=1).argmax()
        steps, outputs, slopes = line(steps[worst], steps[worst + 1])
    return subdivisions >= 2


@jax.jit(static_argnums=0)
def _along(
    model: Model,
    points: Float[Array, "step parameter"],
    direction: Float[Array, " parameter"],
    rows: PyTree,
) -> tuple[Float[jax.Array, "step output"], Float[jax.Array, "step output"]]:
    """The predictions for all rows, end to end, and their derivatives along `direction`."""

    def at_row(point: jax.Array, row: PyTree) -> tuple[jax.Array, jax.Array]:
        output, gradient = model.linearize(point, row)
        return output.ravel(), gradient @ direction[model.layout.free].astype(gradient.dtype)

    results = jax.lax.map(lambda point: jax.vmap(at_row, (None, 0))(point, rows), points)
    return results[0].reshape(len(points), -1), results[1].reshape(len(points), -1)
