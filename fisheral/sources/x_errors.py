"""Known errors on x, as the variance that they add to a label to first order."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisheral.design.arrays import Array, PyTree, precision
from fisheral.errors import ConvergenceError, InputError
from fisheral.sources.candidates import Candidates, cast, chunk_size, per_row
from fisheral.tables.columns import Columns, first_row

_MOST_ROUNDS = 100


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
    point: Any, candidates: Candidates, leaves: tuple[int, ...]
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """The model at each row, and its slopes by these leaves of x."""
    count = candidates.size
    size, point = (
        chunk_size(count, sum(leaf[:1].size for leaf in candidates.columns.leaves)),
        cast(point, candidates.dtype),
    )
    with precision(candidates.dtype):
        parts = [
            _slopes(point, leaves, candidates.inputs(slice(i, i + size), size)[0])
            for i in range(0, count, size)
        ]
    values, slopes = jax.tree.map(
        lambda *each: np.concatenate(each, dtype=np.float64)[:count], *parts
    )
    for slope in slopes.values():
        if (faults := ~np.isfinite(slope)).any():
            raise InputError(
                f"The model's slope by x is not finite at row {first_row(faults)} of "
                f"{candidates.columns.name}, so x_error has no first-order effect there."
            )
    return values, slopes


def effective(
    candidates: Candidates, slopes: dict[int, np.ndarray], variances: dict[int, np.ndarray]
) -> Candidates:
    """With error² + Σ slope² · x_error² as each row's squared error."""
    added = sum(_by_row(slopes[i] ** 2 * variances[i]) for i in variances)
    return replace(candidates, error=np.sqrt(candidates.error**2 + added))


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
        slopes = x_slopes(point, rows, tuple(variances))[1]
        # The label as it would be at the moved x, to first order.
        moves = (
            slopes[i] * (rows.columns.leaves[i] - measured.columns.leaves[i]) for i in variances
        )
        own = labels + np.reshape(sum(map(_by_row, moves)), shape)
        rows = effective(replace(rows, error=measured.error), slopes, variances)
        if not done and not rows.error.all():  # a flat start, and no error on y
            rows = replace(rows, error=rows.error + labels.std())
        found = solve(rows, own, point.values)
        fit, moved = found[0], found[0].linearization.values - point.values
        if done > 1 and np.linalg.norm(fit.root @ moved[point.model.layout.free]) < 1e-5:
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


def _by_row(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1).sum(axis=1)


@jax.jit(static_argnums=1)
def _slopes(point: Any, which: tuple[int, ...], x: PyTree) -> tuple[Array, dict[int, Array]]:
    def one(row: PyTree) -> tuple[Array, dict[int, Array]]:
        leaves, structure = jax.tree.flatten(row)

        def output(moved: dict[int, Array]) -> Array:
            own = jax.tree.unflatten(
                structure, [moved.get(i, leaf) for i, leaf in enumerate(leaves)]
            )
            return jnp.sum(point.model(point.values, own))

        start = {i: leaves[i] for i in which}
        return output(start), jax.jacfwd(output)(start)

    return jax.vmap(one)(x)
