"""Known errors on x, as the variance that they add to a label."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from fisheral.arrays import Array, PyTree, precision
from fisheral.errors import ConvergenceError, InputError
from fisheral.linalg.factorization import Inverse, rank_tolerance, triangular
from fisheral.observations.candidates import Candidates, cast, chunk_size, per_row
from fisheral.pools.pool import slices
from fisheral.tables.columns import Columns, first_row, rows_of

_MOST_ROUNDS = 100
_MOST_BEND = 0.5
_HARMLESS_BIAS = 0.5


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
    slopes, bends = _each_row(_slopes, point, candidates, variances)
    if (faults := ~np.isfinite(sum(map(_by_row, slopes.values())))).any():
        raise InputError(
            f"The model's slope by x is not finite at row {first_row(faults)} of "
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
    at the orthogonal distance fit. Where f bends, that fit has a bias that more labels do not
    shrink. If it is over half a standard error, it is removed as by Amemiya and Fuller (1988).
    """
    point: Any = measured.response
    rows, shape, offsets = measured, labels.shape, None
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
        found = solve(rows, own if offsets is None else own + offsets.reshape(shape), point.values)
        fit, moved = found[0], found[0].linearization.values - point.values
        if done > 1 and np.linalg.norm(fit.estimates_root @ moved[point.model.layout.free]) < 1e-5:
            noise = np.sqrt(np.ravel(fit.linearization.variance) + rows.error**2)
            _check_straight(bends / noise**2)
            jitter, bias = _each_row(_left_open, fit.linearization, rows, variances, slopes, noise)
            score = fit.labelled.jacobian[:, 0].T @ (bias / noise**2)
            whiten = Inverse.of(fit.estimates_root, rank_tolerance(rows.dtype)).whiten[0]
            if offsets is not None or np.linalg.norm(score @ whiten) < _HARMLESS_BIAS:
                return _without_jitter(fit, jitter, rows), found[1]
            offsets = bias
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


def _without_jitter(fit: Any, jitter: np.ndarray, rows: Candidates) -> Any:
    """`_discounted` at the estimated scatter, and at the one that forecasts use."""
    root = _discounted(fit.estimates_root, jitter, rows.dtype)
    if fit.root_at_estimate is None:
        return replace(fit, root=root)
    narrow, wide = (np.ravel(p.variance) + rows.error**2 for p in (fit.linearization, fit.response))
    jitter = jitter * np.sqrt(narrow / wide)[:, None, None]
    return replace(fit, root=_discounted(fit.root, jitter, rows.dtype), root_at_estimate=root)


def _discounted(root: np.ndarray, jitter: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Without the information that errors on x only seem to add, by widening its spread.

    With that part C of the information M, the estimates' covariance is (M − C)⁻¹ M (M − C)⁻¹.
    """
    whiten = Inverse.of(root, rank_tolerance(dtype)).whiten[0]
    seeming = jitter.reshape(-1, len(whiten)) @ whiten
    shares, directions = np.linalg.eigh(seeming.T @ seeming)
    kept = np.maximum(1 - shares, 0.01)[:, None] * directions.T
    return triangular(kept @ (root[0] @ whiten).T @ root)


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


def _each_row(
    function: Callable[..., PyTree], point: Any, rows: Candidates, *columns: PyTree
) -> PyTree:
    """`function(point, row, ...)` with that row's part of `columns`, in float64."""
    count, dtype = rows.size, rows.dtype
    entries = sum(leaf[:1].size for leaf in jax.tree.leaves(columns))
    width = entries * (entries + len(point.values))
    size = chunk_size(count, width + sum(leaf[:1].size for leaf in rows.columns.leaves))
    point, found = cast(point, dtype), []
    with precision(dtype):
        for which in slices(range(count), size):
            part = jax.tree.map(
                lambda a, which=which: rows_of(a, which, size).astype(dtype), columns
            )
            found.append(_mapped(function, point, rows.inputs(which, size)[0], part))
    return jax.tree.map(lambda *each: np.concatenate(each, dtype=np.float64)[:count], *found)


@jax.jit(static_argnums=0)
def _mapped(function: Callable[..., PyTree], point: Any, x: PyTree, columns: PyTree) -> PyTree:
    return jax.vmap(partial(function, point))(x, *columns)


def _movable(row: PyTree, which: Iterable[int]) -> tuple[Array, Any, Callable[[Array], PyTree]]:
    """Some leaves of a row as one vector, and what makes those leaves, or the row, of such."""
    leaves, structure = jax.tree.flatten(row)
    start, restore = ravel_pytree({i: leaves[i] for i in which})

    def moved(flat: Array) -> PyTree:
        return jax.tree.unflatten(structure, (dict(enumerate(leaves)) | restore(flat)).values())

    return start, restore, moved


def _slopes(point: Any, row: PyTree, variances: dict[int, Array]) -> tuple[dict[int, Array], Array]:
    start, restore, moved = _movable(row, variances)
    slope = jax.jacfwd(lambda flat: jnp.sum(point.model(point.values, moved(flat))))
    spread = jnp.sqrt(ravel_pytree(variances)[0])
    signs = np.random.default_rng(0).choice([-1, 1], len(spread)).astype(spread.dtype)
    bend = spread * _across(slope, start, spread * signs)  # one probe of the Hessian
    # An exact x, such as a control's dose of 0, adds nothing even where the slope is infinite.
    return restore(jnp.where(spread > 0, slope(start), 0)), bend @ bend / 2


def _across(function: Callable[[Array], Array], middle: Array, step: Array) -> Array:
    """Its change over a step, or 0 if that leaves its domain. It may have no derivative."""
    change = (function(middle + step) - function(middle - step)) / 2
    return jnp.where(jnp.isfinite(change), change, 0)


def _left_open(
    point: Any, row: PyTree, variances: dict[int, Array], slopes: dict[int, Array], noise: Array
) -> tuple[Array, Array]:
    """Two effects of the error that is left in an adjusted x, whose covariance is Λ.

    Returns:
        Rows whose products are the covariance of the weighted gradient there, and ½ tr(f″Λ), by
        which the label falls short of the fitted curve on average.
    """
    start, _, moved = _movable(row, variances)
    spread = jnp.sqrt(ravel_pytree(variances)[0])

    def gradient(flat: Array) -> Array:
        return point.model.linearize(point.values, moved(flat))[1][0]

    change = jax.vmap(partial(_across, gradient, start), out_axes=1)(jnp.diag(spread)) / noise
    told = spread * ravel_pytree(slopes)[0] / noise
    # The label has already told of x along its slope.
    left = jnp.sqrt(jnp.maximum(1 - told @ told, 0))
    slope = jax.jacfwd(lambda flat: jnp.sum(point.model(point.values, moved(flat))))
    curvature = spread[None] * jax.vmap(partial(_across, slope, start))(jnp.diag(spread))
    bias = (jnp.trace(curvature) - told @ curvature @ told) / 2
    return (change - jnp.outer(change @ told, told) / (1 + left)).T, bias
