"""A fit's information rows at plausible values of its parameters.

A design that is optimal at one estimate or guess may be useless at another. Averaging the criterion
over draws guards against that (Chaloner and Verdinelli, 1995). The draws have the covariance

    (M + p·A / s²)⁻¹,

where M is the information so far, A the pool's mean information, and p the number of parameters.
For a bare guess, M is zero and a draw changes the predictions by about s, which is a share of their
spread over the pool. That needs no units. After a fit it is the covariance M⁻¹ that matters.
The mean in A is weighted by leverage, or a parameter that few rows show would be drawn far off.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from fisheral.arrays import keep_rows, namespace, while_loop
from fisheral.inference.departures import relative_leverages
from fisheral.linalg.factorization import Inverse, join, stacked, triangular, weighted
from fisheral.observations.observation_model import ObservationModel
from fisheral.observations.response import Error, Measurement, Response
from fisheral.sources.fits.fit import Fit
from fisheral.typing import Array, Bool, Float, Index, PerCandidate, PyTree, Rows, Square

_SHARE = 0.25
"""The share of the predictions' spread by which a guess is taken to be off."""

_HALVINGS = 4
_MOST_GROWTH = 100
"""A draw is halved if it multiplies the pool's information by more than this."""

EachRow: TypeAlias = Callable[[Callable[..., PyTree], Response], PyTree]
"""Evaluates `function(response, x, error)` for each candidate, as `Candidates.each_row` does."""


class _Search(NamedTuple):
    """The draws and their rows, which are the estimates' own for a draw that is not done yet."""

    values: Float[Array, "block parameter"]
    rows: Rows
    is_done: Bool[Array, " block"]
    halvings: Index


def rows_at_draws(
    fit: Fit,
    centre: Measurement,
    weights: PerCandidate,
    whiten: Square,
    count: int,
    each_row: EachRow,
) -> tuple[Float[Array, "block parameter"], Rows]:
    """Return `count` draws and the candidates' information rows there, each draw as a block.

    A draw that leaves the bounds, or at which the model fails or explodes, is halved towards the
    estimates. After four halvings the estimates take its place.

    Args:
        fit: the fit or the guess.
        centre: the candidates' measurements at its own parameters.
        weights: each candidate's share of the pool.
        whiten: coordinates in which the pool's mean information is about the identity.
        count: the number of draws, which come in opposite pairs.
        each_row: evaluates a function for the candidates.
    """
    xp, point, at_centre = namespace(centre, weights), fit.response, centre.weighted
    steps = point.model.layout.with_frozen(_steps(fit, centre, weights, whiten, count)).T
    lower, upper = (np.asarray(side).reshape(1, -1) for side in fit.conventions.bounds)

    def information(rows: Rows) -> Float[Array, " block"]:
        return weights @ ((rows @ whiten[None, None]) ** 2).sum(axis=(2, 3))

    def attempt(state: _Search) -> _Search:
        values = point.values[None] + steps * xp.asarray(0.5**state.halvings, steps.dtype)
        is_tried = ((values >= lower) & (values <= upper)).all(axis=1) & ~state.is_done
        values = xp.where(is_tried[:, None], values, point.values[None])
        try:
            trial = keep_rows(weights > 0, each_row(_at_each, replace(point, values=values)))
        except RuntimeError:  # a solver in f gave up at one of the draws
            return state._replace(halvings=state.halvings + 1)
        is_good = is_tried & (information(trial) <= _MOST_GROWTH * information(at_centre))
        return _Search(
            xp.where(is_good[:, None], values, state.values),
            xp.where(is_good[None, :, None, None], trial, state.rows),
            state.is_done | is_good,
            state.halvings + 1,
        )

    values, rows = point.values[None] + 0 * steps, xp.repeat(at_centre, count, axis=1)
    state = _Search(values, rows, xp.zeros(count, bool), xp.zeros((), xp.int32))
    with np.errstate(all="ignore"):
        state = while_loop(
            lambda now: ~now.is_done.all() & (now.halvings <= _HALVINGS), attempt, state
        )
    return state.values, state.rows


def _steps(
    fit: Fit, centre: Measurement, weights: PerCandidate, whiten: Square, count: int
) -> Float[Array, "dimension draw"]:
    """Return the draws less the estimates. They are the same in every call."""
    xp, rows = namespace(centre, weights), centre.weighted
    width, tiny = rows.shape[-1], xp.finfo(rows.dtype).tiny ** 0.5
    means, gradients = centre.mean.reshape(len(rows), -1), centre.gradient[:, 0]
    # The information over the squared gradient of the mean is a label's precision.
    precisions = (rows**2).sum(axis=(1, 2, 3)) / xp.maximum((gradients**2).sum(axis=(1, 2)), tiny)
    shares = weights * precisions
    middle = (shares @ means).mean() / xp.maximum(shares.sum(), tiny)
    reach = _SHARE**2 * shares @ ((means - middle) ** 2).sum(axis=1)
    root, tolerance = xp.asarray(fit.root, rows.dtype), fit.rank_tolerance(rows.dtype)
    # Where labels or a prior give a covariance, flat predictions must not shrink it to nothing.
    reach = xp.maximum(reach, xp.where(root.any(), 1.0, 1e-12).astype(rows.dtype))
    leverages = relative_leverages(rows[:, 0] @ whiten[None], weights)
    average = triangular(stacked(weighted(rows, weights * leverages)))
    factor = with_positive_diagonal(join(root, average * (width / reach) ** 0.5))
    normal = np.random.default_rng(0).normal(size=(count // 2, width))
    left, _, right = np.linalg.svd(normal, full_matrices=False)
    normal = (left @ right).T * max(normal.shape) ** 0.5  # exactly white, if there are enough
    return Inverse.of(factor, tolerance).whiten[0] @ np.hstack([normal, -normal]).astype(rows.dtype)


def with_positive_diagonal(root: Square) -> Square:
    """Return the one root of the same information whose diagonal is not negative."""
    xp = namespace(root)
    return xp.where(xp.diagonal(root, axis1=-2, axis2=-1)[..., None] < 0, -root, root)


def _at_each(points: ObservationModel, x: PyTree, error: Error) -> Float[Array, "block row _"]:
    """Compute one candidate's rows at each row of `points.values`, or NaN if f fails there."""

    def at(values: Array) -> Array:
        measurement = replace(points, values=values)(x, error)
        return measurement.weighted[0] + 0 * measurement.mean.sum()

    return jax.vmap(at)(points.values)
