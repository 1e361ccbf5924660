"""Known errors on x, propagated into the variance of a label.

A candidate's label gets the effective variance error² + Σ (∂f/∂x)² · x_error², plus a term for the
curvature of f. Throughout, `point` is the observation model at which f is differentiated.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from fisheral.errors import InputError, Row
from fisheral.observations.candidates import (
    Candidates,
    chunk_size,
    per_row,
    refuse_rows,
)
from fisheral.observations.observation_model import ObservationModel
from fisheral.observations.response import Error
from fisheral.tables.columns import Columns, first_row
from fisheral.typing import Array, Float, PerRow, PyTree, TableLike

ByLeaf = Mapping[int, Float[Array, "..."]]
"""An array in the shape of each leaf of x that has errors, keyed by the leaf's position."""


def x_variances(x_error: PerRow, x: TableLike, candidates: Candidates) -> ByLeaf:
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
    point: ObservationModel, candidates: Candidates, variances: ByLeaf
) -> tuple[ByLeaf, Float[Array, " example"]]:
    """Differentiate f with respect to the leaves of x that have errors.

    Returns:
        The derivatives ∂f/∂x for each such leaf, and the variance that the curvature of f adds to
        each label.
    """
    slopes, curvature_variances = candidates.each_row(
        _slopes, point, (variances,), rows_at_once(point, candidates, variances)
    )
    refuse_rows(
        (
            ~np.isfinite(sum(map(row_sums, slopes.values()))),
            "The model's slope by x is not finite at ",
            ", so x_error cannot be carried into the label there.",
        ),
        table=candidates.columns.name,
    )
    return slopes, curvature_variances


def effective(
    candidates: Candidates,
    variances: ByLeaf,
    slopes: ByLeaf,
    curvature_variances: Float[Array, " example"] | float = 0.0,
) -> Candidates:
    """Give each row the effective squared error, error² + Σ slope² · x_error².

    `curvature_variances` is added to that. Without it, a candidate at a peak of f would
    seem to lose no information to an error on x, however large.
    """
    added = sum(row_sums(slopes[i] ** 2 * variances[i]) for i in variances)
    return replace(candidates, error=np.sqrt(candidates.error**2 + added + curvature_variances))


def row_sums(array: Float[Array, "example ..."]) -> Float[Array, " example"]:
    """Sum over all axes but the first."""
    return array.reshape(len(array), -1).sum(axis=1)


def rows_at_once(point: ObservationModel, rows: Candidates, variances: ByLeaf) -> int:
    """Choose a chunk size for second derivatives with respect to the entries of x with errors."""
    entries = sum(leaf[:1].size for leaf in variances.values())
    numbers_read = sum(leaf[:1].size for leaf in rows.columns.leaves)
    return chunk_size(rows.size, entries * (entries + len(point.values)) + numbers_read)


class _Neighbourhood:
    """One row of x, with the entries that have errors flattened so that f can be differentiated.

    Attributes:
        centre: those entries.
        errors: their standard deviations.
        by_leaf: arranges such a vector by leaf.
    """

    def __init__(self, point: ObservationModel, row: PyTree, variances: ByLeaf) -> None:
        self.point = point
        self.leaves, self.structure = jax.tree.flatten(row)
        self.centre, self.by_leaf = ravel_pytree({i: self.leaves[i] for i in variances})
        self.errors = jnp.sqrt(ravel_pytree(variances)[0])

    def row(self, entries: Float[Array, " entry"]) -> PyTree:
        """The row of x with these entries."""
        leaves = dict(enumerate(self.leaves)) | self.by_leaf(jnp.asarray(entries))
        return jax.tree.unflatten(self.structure, leaves.values())

    def slope(self, entries: Float[Array, " entry"]) -> Float[Array, " entry"]:
        """The derivative ∂f/∂x there."""
        model, values = self.point.model, self.point.values
        return jax.jacfwd(lambda flat: jnp.sum(model(values, self.row(flat))))(entries)

    def change(
        self,
        function: Callable[[Float[Array, " entry"]], Float[Array, " result"]],
        step: Float[Array, " entry"],
    ) -> Float[Array, " result"]:
        """The central difference over ±`step`, or 0 where that leaves the function's domain.

        A difference is used because the function may have no derivative.
        """
        change = (function(self.centre + step) - function(self.centre - step)) / 2
        return jnp.where(jnp.isfinite(change), change, 0)


def _slopes(
    point: ObservationModel, row: PyTree, _: Error, variances: ByLeaf
) -> tuple[ByLeaf, Float[Array, ""]]:
    """One row's ∂f/∂x, and an estimate of the variance ½ tr((f″Σ)²) that curvature adds.

    Σ is the diagonal covariance of the errors on x.
    """
    near = _Neighbourhood(point, row, variances)
    signs = np.random.default_rng(0).choice([-1, 1], len(near.errors)).astype(near.errors.dtype)
    # The Hessian times a vector of random signs gives Hutchinson's estimate of the trace.
    probe = near.errors * near.change(near.slope, near.errors * signs)
    # An exact x, such as a control's dose of 0, adds nothing even where the slope is infinite.
    return near.by_leaf(jnp.where(near.errors > 0, near.slope(near.centre), 0)), probe @ probe / 2


def remaining_error_effects(
    point: ObservationModel,
    row: PyTree,
    _: Error,
    variances: ByLeaf,
    slopes: ByLeaf,
    noise: Float[Array, ""],
) -> tuple[Float[Array, "entry free"], Float[Array, ""]]:
    """Two effects of the error that remains in an adjusted x, whose covariance is Λ.

    Returns:
        Rows C for which C'C is the covariance that this error gives to the weighted gradient, and
        the bias ½ tr(f″Λ), by which the label falls short of the fitted curve on average.
    """
    near = _Neighbourhood(point, row, variances)

    def gradient(entries: Float[Array, " entry"]) -> Float[Array, " free"]:
        return point.model.linearize(point.values, near.row(entries))[1][0]

    change = jax.vmap(partial(near.change, gradient), out_axes=1)(jnp.diag(near.errors)) / noise
    scaled_slopes = near.errors * ravel_pytree(slopes)[0] / noise
    # The label has already reduced the uncertainty of x in the direction of the slope.
    remaining = jnp.sqrt(jnp.maximum(1 - scaled_slopes @ scaled_slopes, 0))
    curvature = near.errors[None] * jax.vmap(partial(near.change, near.slope))(
        jnp.diag(near.errors)
    )
    bias = (jnp.trace(curvature) - scaled_slopes @ curvature @ scaled_slopes) / 2
    return (change - jnp.outer(change @ scaled_slopes, scaled_slopes) / (1 + remaining)).T, bias
