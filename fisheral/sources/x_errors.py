"""Known errors on x, as the variance that they add to a label."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from fisheral.design.arrays import Array, PyTree, precision
from fisheral.design.pool import slices
from fisheral.errors import ConvergenceError, InputError
from fisheral.sources.candidates import Candidates, cast, chunk_size, per_row
from fisheral.tables.columns import Columns, first_row, rows_of

_MOST_ROUNDS = 100
_MOST_BEND = 0.5


def x_variances(x_error: Any, x: Any, candidates: Candidates) -> dict[int, np.ndarray]:
    """The squared errors of each leaf of x that has some, in that leaf's shape."""
    table, columns = Columns.of(x, candidates.columns.name), candidates.columns
    table = replace(table, levels=columns.levels)
    if candidates.error_shape is None or np.prod(candidates.error_shape) != 1:
        raise InputError(
            "x_error needs one output and a likelihood that takes errors, such as Gaussian: errors "
            "on x would correlate several outputs."
        )
    if isinstance(x_error, Mapping):
        given = {table.position(name): error for name, error in x_error.items()}
    elif len(table.keys) == 1:
        given = {0: x_error}
    else:
        raise InputError(f"x_error must be a dict by column. {table.summary()}")
    found = {}
    for i, error in given.items():
        leaf, label = columns.leaves[i], f"x_error{table.keys[i]}"
        if columns.dtypes[i].kind != "f" or not (leaf.strides[0] or len(leaf) == 1):
            raise InputError(f"{label} is for a column that f does not read as a number.")
        error = per_row(error, table, label).astype(np.float64)
        if error.shape not in ((), leaf.shape, leaf.shape[1:]):
            raise InputError(f"{label} has the shape {error.shape}; expected {leaf.shape}.")
        if (negative := np.broadcast_to(error, leaf.shape) < 0).any():
            raise InputError(f"{label} is negative at row {first_row(negative)}.")
        found[i] = np.broadcast_to(error**2, leaf.shape)
    return found


def x_slopes(
    point: Any, candidates: Candidates, variances: dict[int, np.ndarray]
) -> tuple[dict[int, np.ndarray], np.ndarray]:
    """The model's slopes by these leaves of x, and the variance that its curvature adds."""
    count, dtype = candidates.size, candidates.dtype
    entries = sum(leaf[:1].size for leaf in variances.values())
    size = chunk_size(count, entries**2 + sum(leaf[:1].size for leaf in candidates.columns.leaves))
    point, found = cast(point, dtype), []
    with precision(dtype):
        for which in slices(range(count), size):
            own = {i: rows_of(leaf, which, size).astype(dtype) for i, leaf in variances.items()}
            found.append(_slopes(point, candidates.inputs(which, size)[0], own))
    slopes, bends = jax.tree.map(
        lambda *each: np.concatenate(each, dtype=np.float64)[:count], *found
    )
    if (faults := ~np.isfinite(bends + sum(map(_by_row, slopes.values())))).any():
        raise InputError(
            f"The model's slope or curvature by x is not finite at row {first_row(faults)} of "
            f"{candidates.columns.name}, so x_error cannot be carried into the label there."
        )
    return slopes, bends


def effective(
    candidates: Candidates,
    variances: dict[int, np.ndarray],
    slopes: dict[int, np.ndarray],
    bends: Array = 0.0,
) -> Candidates:
    """With error² + Σ slope² · x_error² + `bends` as each row's squared error.

    Without the last, a candidate at a peak would seem to lose nothing to any error on x.
    """
    added = sum(_by_row(slopes[i] ** 2 * variances[i]) for i in variances)
    return replace(candidates, error=np.sqrt(candidates.error**2 + added + bends))


def fit_with_x_errors(
    solve: Callable[[Candidates, np.ndarray, np.ndarray], tuple[Any, Any]],
    measured: Candidates,
    labels: np.ndarray,
    variances: dict[int, np.ndarray],
) -> tuple[Any, Any]:
    """Fit, move each x to where its residual says it truly lies, and fit again until that settles.

    Reweighting alone would flatten slopes. This is Deming's adjustment, and with no scatter it ends
    at the orthogonal distance fit.
    """
    point: Any = measured.response
    rows, shape = measured, labels.shape
    for done in range(_MOST_ROUNDS):
        slopes, bends = x_slopes(point, rows, variances)
        # The label as it would be at the moved x, to first order.
        moves = (
            slopes[i] * (rows.columns.leaves[i] - measured.columns.leaves[i]) for i in variances
        )
        own = labels + np.reshape(sum(map(_by_row, moves)), shape)
        rows = effective(replace(rows, error=measured.error), variances, slopes)
        if not done and not rows.error.all():  # a flat start, and no error on y
            rows = replace(rows, error=rows.error + labels.std())
        found = solve(rows, own, point.values)
        fit, moved = found[0], found[0].linearization.values - point.values
        if done > 1 and np.linalg.norm(fit.root @ moved[point.model.layout.free]) < 1e-5:
            _check_straight(bends / (np.ravel(fit.linearization.variance) + rows.error**2))
            return found
        point, leaves = fit.linearization, list(measured.columns.leaves)
        pull = np.ravel(fit.labelled.residuals) / (np.ravel(point.variance) + rows.error**2)
        for i, variance in variances.items():
            leaves[i] = leaves[i] + (variance * slopes[i]) * pull.reshape(
                -1, *(1,) * (variance.ndim - 1)
            )
        rows = replace(rows, columns=replace(rows.columns, leaves=tuple(leaves)))
    raise ConvergenceError(
        "The fit did not settle under x_error. The errors on x may be too large for a first-order "
        "treatment: f must be nearly straight across each of them."
    )


def _check_straight(shares: np.ndarray) -> None:
    """From what curvature adds to each label's variance, as a share of what the fit allowed for."""
    if shares.mean() > _MOST_BEND:
        raise InputError(
            f"f bends too much across x_error, most at row {shares.argmax()} of x: the fit treats "
            f"it as straight there, and would miss {shares.mean():.0%} of the labels' variance. "
            "Drop the rows with the largest errors on x, or average f over them inside the model."
        )


def _by_row(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1).sum(axis=1)


@jax.jit
def _slopes(point: Any, x: PyTree, variances: dict[int, Array]) -> tuple[dict[int, Array], Array]:
    def one(row: PyTree, variances: dict[int, Array]) -> tuple[dict[int, Array], Array]:
        leaves, structure = jax.tree.flatten(row)
        start, restore = ravel_pytree({i: leaves[i] for i in variances})

        def output(flat: Array) -> Array:
            moved = restore(flat)
            own = jax.tree.unflatten(
                structure, [moved.get(i, leaf) for i, leaf in enumerate(leaves)]
            )
            return jnp.sum(point.model(point.values, own))

        spread, slope = ravel_pytree(variances)[0], jax.jacfwd(output)
        both = spread[:, None] * spread[None]
        bend = jnp.where(both > 0, both * jax.jacfwd(slope)(start) ** 2, 0).sum() / 2
        return restore(slope(start)), bend

    return jax.vmap(one)(x, variances)
