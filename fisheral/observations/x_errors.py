"""Known errors on x, propagated into the variance of a label.

A candidate's label gets the effective variance error² + Σ (∂f/∂x)² · x_error², plus a term for the
curvature of f. A fit also estimates the true x of each labelled row, as in an errors-in-variables
regression.

Throughout, `point` is the `Linearization` at which f is differentiated. `variances` and `slopes`
are dicts whose keys are the positions of leaves of x, and whose values have those leaves' shapes.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from fisheral.arrays import Array, PyTree, precision
from fisheral.errors import ConvergenceError, InputError, Row
from fisheral.linalg.factorization import Inverse, rank_tolerance, triangular
from fisheral.observations.candidates import Candidates, cast, chunk_size, per_row
from fisheral.pools.pool import slices
from fisheral.tables.columns import Columns, first_row, rows_of

_MOST_ROUNDS = 100

_MOST_CURVATURE_SHARE = 0.5
"""The most variance that curvature may add, as a mean share of what the fit allows for."""

_HARMLESS_BIAS = 0.5
"""The bias, in standard errors, below which a fit is not corrected for curvature."""


def x_variances(x_error: Any, x: Any, candidates: Candidates) -> dict[int, np.ndarray]:
    """Check a user's `x_error`, and return the variances of each leaf of x that it covers."""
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
    variances = {}
    for i, error in given.items():
        leaf, label = columns.leaves[i], f"x_error{table.keys[i]}"
        if columns.dtypes[i].kind != "f" or not (leaf.strides[0] or len(leaf) == 1):
            raise InputError(f"{label} is for a column that f does not read as a number.")
        error = per_row(error, table, label).astype(np.float64)
        if error.shape not in ((), leaf.shape, leaf.shape[1:]):
            raise InputError(f"{label} has the shape {error.shape}; expected {leaf.shape}.")
        if (negative := np.broadcast_to(error, leaf.shape) < 0).any():
            raise InputError(f"{label} is negative at ", Row(first_row(negative)), ".")
        variances[i] = np.broadcast_to(error**2, leaf.shape)
    return variances


def x_slopes(
    point: Any, candidates: Candidates, variances: dict[int, np.ndarray]
) -> tuple[dict[int, np.ndarray], np.ndarray]:
    """Differentiate f with respect to the leaves of x that have errors.

    Returns:
        The derivatives ∂f/∂x for each such leaf, and the variance that the curvature of f adds to
        each label, as (example,).
    """
    slopes, curvature_variances = _each_row(_slopes, point, candidates, variances)
    if (faults := ~np.isfinite(sum(map(_row_sums, slopes.values())))).any():
        raise InputError(
            "The model's slope by x is not finite at ",
            Row(first_row(faults), candidates.columns.name),
            ", so x_error cannot be carried into the label there.",
        )
    return slopes, curvature_variances


def effective(
    candidates: Candidates,
    variances: dict[int, np.ndarray],
    slopes: dict[int, np.ndarray],
    bends: Array = 0.0,
) -> Candidates:
    """Give each row the effective squared error, error² + Σ slope² · x_error² + `bends`.

    `bends` is the variance from the curvature of f. Without it, a candidate at a peak of f would
    seem to lose no information to an error on x, however large.
    """
    added = sum(_row_sums(slopes[i] ** 2 * variances[i]) for i in variances)
    return replace(candidates, error=np.sqrt(candidates.error**2 + added + bends))


def fit_with_x_errors(
    solve: Callable[[Candidates, np.ndarray, np.ndarray], tuple[Any, Any]],
    measured: Candidates,
    labels: np.ndarray,
    variances: dict[int, np.ndarray],
) -> tuple[Any, Any]:
    """Fit an errors-in-variables model, by alternating between the parameters and the true x.

    Each round fits the parameters, and then moves each x to its most likely true value given its
    residual. Reweighting alone would attenuate slopes. This is Deming's adjustment, and with no
    scatter it converges to the orthogonal distance regression. Where f is curved, that estimate has
    a bias that does not shrink with more labels. If the bias exceeds half a standard error, it is
    removed as by Amemiya and Fuller (1988).

    Args:
        solve: fits (rows, labels, starting values), and returns the `Fit` and its `Search`.
        measured: the labelled rows at their measured x, with the starting values in `response`.
        labels: their labels.
        variances: the squared errors on x.

    Returns:
        The last round's `Fit`, with its information corrected for the errors on x, and its
        `Search`.
    """
    point: Any = measured.response
    rows, shape, correction = measured, labels.shape, None
    for iteration in range(_MOST_ROUNDS):
        slopes, curvature_variances = x_slopes(point, rows, variances)
        # The label as it would be at the moved x, to first order.
        label_shifts = (
            slopes[i] * (rows.columns.leaves[i] - measured.columns.leaves[i]) for i in variances
        )
        adjusted = labels + np.reshape(sum(map(_row_sums, label_shifts)), shape)
        rows = effective(replace(rows, error=measured.error), variances, slopes)
        if not iteration and not rows.error.all():  # f starts flat, and y has no error
            rows = replace(rows, error=rows.error + labels.std())
        solution = solve(
            rows,
            adjusted if correction is None else adjusted + correction.reshape(shape),
            point.values,
        )
        fit, step = solution[0], solution[0].linearization.values - point.values
        if (
            iteration > 1
            and np.linalg.norm(fit.estimates_root @ step[point.model.layout.free]) < 1e-5
        ):
            noise = np.sqrt(np.ravel(fit.linearization.variance) + rows.error**2)
            _check_straight(curvature_variances / noise**2)
            spurious_rows, bias = _each_row(
                _remaining_error_effects, fit.linearization, rows, variances, slopes, noise
            )
            score = fit.labelled.jacobian[:, 0].T @ (bias / noise**2)
            whiten = Inverse.of(fit.estimates_root, rank_tolerance(rows.dtype)).whiten[0]
            if correction is not None or np.linalg.norm(score @ whiten) < _HARMLESS_BIAS:
                return _without_spurious_information(fit, spurious_rows, rows), solution[1]
            correction = bias
        point, leaves = fit.linearization, list(measured.columns.leaves)
        weighted_residuals = np.ravel(fit.labelled.residuals) / (
            np.ravel(point.variance) + rows.error**2
        )
        for i, variance in variances.items():
            leaves[i] = leaves[i] + (variance * slopes[i]) * weighted_residuals.reshape(
                -1, *(1,) * (variance.ndim - 1)
            )
        rows = replace(rows, columns=replace(rows.columns, leaves=tuple(leaves)))
    raise ConvergenceError(
        "The fit did not settle under x_error. The errors on x may be too large for a first-order "
        "treatment: f must be nearly straight across each of them."
    )


def _without_spurious_information(fit: Any, spurious_rows: np.ndarray, rows: Candidates) -> Any:
    """Apply `_discounted` at the estimated scatter, and at the wider one that forecasts use."""
    root = _discounted(fit.estimates_root, spurious_rows, rows.dtype)
    if fit.root_at_estimate is None:
        return replace(fit, root=root)
    estimated, forecast = (
        np.ravel(p.variance) + rows.error**2 for p in (fit.linearization, fit.response)
    )
    spurious_rows = spurious_rows * np.sqrt(estimated / forecast)[:, None, None]
    return replace(
        fit, root=_discounted(fit.root, spurious_rows, rows.dtype), root_at_estimate=root
    )


def _discounted(root: np.ndarray, spurious_rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Remove the spurious information that errors on x add by widening the spread of x.

    Let M be the information, with the root `root`, and C the part of it that `spurious_rows` give.
    The estimates have the sandwich covariance (M − C)⁻¹ M (M − C)⁻¹, and the result is a root of
    its inverse. At most 99% of M counts as spurious in any direction.
    """
    whiten = Inverse.of(root, rank_tolerance(dtype)).whiten[0]
    whitened = spurious_rows.reshape(-1, len(whiten)) @ whiten
    shares, directions = np.linalg.eigh(whitened.T @ whitened)
    kept = np.maximum(1 - shares, 0.01)[:, None] * directions.T
    return triangular(kept @ (root[0] @ whiten).T @ root)


def _check_straight(shares: np.ndarray) -> None:
    """Refuse a fit in which f is too curved across the errors on x.

    `shares` is the variance that curvature adds to each label, over the variance that the fit used.
    """
    if shares.mean() > _MOST_CURVATURE_SHARE:
        raise InputError(
            "f bends too much across x_error, most at ",
            Row(int(shares.argmax()), "x"),
            ": the fit treats "
            f"it as straight there, and would miss {shares.mean():.0%} of the labels' variance. "
            "Drop the rows with the largest errors on x, or average f over them inside the model.",
        )


def _row_sums(array: np.ndarray) -> np.ndarray:
    """Sum over all axes but the first."""
    return array.reshape(len(array), -1).sum(axis=1)


def _each_row(
    function: Callable[..., PyTree], point: Any, rows: Candidates, *columns: PyTree
) -> PyTree:
    """Evaluate `function(point, row, *entries of columns)` for each row; results are float64."""
    count, dtype = rows.size, rows.dtype
    entries = sum(leaf[:1].size for leaf in jax.tree.leaves(columns))
    width = entries * (entries + len(point.values))
    size = chunk_size(count, width + sum(leaf[:1].size for leaf in rows.columns.leaves))
    point, chunks = cast(point, dtype), []
    with precision(dtype):
        for which in slices(range(count), size):
            part = jax.tree.map(
                lambda a, which=which: rows_of(a, which, size).astype(dtype), columns
            )
            chunks.append(_mapped(function, point, rows.inputs(which, size)[0], part))
    return jax.tree.map(lambda *parts: np.concatenate(parts, dtype=np.float64)[:count], *chunks)


@jax.jit(static_argnums=0)
def _mapped(function: Callable[..., PyTree], point: Any, x: PyTree, columns: PyTree) -> PyTree:
    return jax.vmap(partial(function, point))(x, *columns)


def _flatten_leaves(
    row: PyTree, which: Iterable[int]
) -> tuple[Array, Any, Callable[[Array], PyTree]]:
    """Flatten some leaves of a row into one vector, so that f can be differentiated by them.

    Returns:
        The vector, a function from such a vector to those leaves, and one to the whole row.
    """
    leaves, structure = jax.tree.flatten(row)
    start, restore = ravel_pytree({i: leaves[i] for i in which})

    def row_at(flat: Array) -> PyTree:
        return jax.tree.unflatten(structure, (dict(enumerate(leaves)) | restore(flat)).values())

    return start, restore, row_at


def _slopes(point: Any, row: PyTree, variances: dict[int, Array]) -> tuple[dict[int, Array], Array]:
    """One row's ∂f/∂x, and an estimate of the variance ½ tr((f″Σ)²) that curvature adds.

    Σ is the diagonal covariance of the errors on x.
    """
    start, restore, row_at = _flatten_leaves(row, variances)
    slope = jax.jacfwd(lambda flat: jnp.sum(point.model(point.values, row_at(flat))))
    x_errors = jnp.sqrt(ravel_pytree(variances)[0])
    signs = np.random.default_rng(0).choice([-1, 1], len(x_errors)).astype(x_errors.dtype)
    # The Hessian times a vector of random signs gives Hutchinson's estimate of the trace.
    probe = x_errors * _central_difference(slope, start, x_errors * signs)
    # An exact x, such as a control's dose of 0, adds nothing even where the slope is infinite.
    return restore(jnp.where(x_errors > 0, slope(start), 0)), probe @ probe / 2


def _central_difference(function: Callable[[Array], Array], middle: Array, step: Array) -> Array:
    """The central difference over ±`step`, or 0 where that leaves the function's domain.

    A difference is used because the function may have no derivative.
    """
    change = (function(middle + step) - function(middle - step)) / 2
    return jnp.where(jnp.isfinite(change), change, 0)


def _remaining_error_effects(
    point: Any, row: PyTree, variances: dict[int, Array], slopes: dict[int, Array], noise: Array
) -> tuple[Array, Array]:
    """Two effects of the error that remains in an adjusted x, whose covariance is Λ.

    Returns:
        Rows C for which C'C is the covariance that this error gives to the weighted gradient, as
        (entry of x, free parameter), and the bias ½ tr(f″Λ), by which the label falls short of the
        fitted curve on average.
    """
    start, _, row_at = _flatten_leaves(row, variances)
    x_errors = jnp.sqrt(ravel_pytree(variances)[0])

    def gradient(flat: Array) -> Array:
        return point.model.linearize(point.values, row_at(flat))[1][0]

    change = (
        jax.vmap(partial(_central_difference, gradient, start), out_axes=1)(jnp.diag(x_errors))
        / noise
    )
    scaled_slopes = x_errors * ravel_pytree(slopes)[0] / noise
    # The label has already reduced the uncertainty of x in the direction of the slope.
    remaining = jnp.sqrt(jnp.maximum(1 - scaled_slopes @ scaled_slopes, 0))
    slope = jax.jacfwd(lambda flat: jnp.sum(point.model(point.values, row_at(flat))))
    curvature = x_errors[None] * jax.vmap(partial(_central_difference, slope, start))(
        jnp.diag(x_errors)
    )
    bias = (jnp.trace(curvature) - scaled_slopes @ curvature @ scaled_slopes) / 2
    return (change - jnp.outer(change @ scaled_slopes, scaled_slopes) / (1 + remaining)).T, bias
