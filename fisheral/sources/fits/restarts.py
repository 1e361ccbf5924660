"""Restarts for a nonlinear fit that explains little, and so may have ended at a local optimum.

Candidate starts vary each parameter in turn from a fifth to five times its starting value, and then
all parameters at random. A start is scored by the residual sum of squares that one Gauss-Newton
step from it would leave, so its amplitudes and phases need not be right. A full search is run only
from the most promising starts.
"""

import jax
import numpy as np

from fisheral.arrays import precision
from fisheral.errors import ConvergenceError, Status
from fisheral.linalg.factorization import column_norms
from fisheral.models.model import Model
from fisheral.observations.candidates import Candidates
from fisheral.sources.fits.fisher_scoring import Search, improvement, solve
from fisheral.sources.fits.labelled import Labelled
from fisheral.sources.fits.objective import Objective
from fisheral.typing import Array, Float, PyTree, Scalar

_MOST_PARAMETERS = 16

_STARTS_PER_SCAN, _RANGE = 128, 5.0
"""A scan tries this many starts, within this factor of the user's starting values."""

_SCANNED_NUMBERS, _SEARCHES = 64, 4
"""Starts are scored on this many outputs, and this many of the best get a full search."""

_DECISIVE = 20.0
"""A likelihood ratio statistic that the best of a thousand starts seldom reaches in pure noise."""

_AS_GOOD = -4.0
"""The likelihood ratio statistic above which another optimum is about as good as the first."""


def best_optimum(objective: Objective, search: Search, rows: Candidates) -> Search:
    """Return `search`, or a search from another start that ends decisively better.

    Other starts are tried only for a nonlinear model of up to 16 free parameters, and only if it
    explains under half of the labels' variance or its χ² is well over twice its degrees of freedom.

    Args:
        objective: the problem.
        search: the converged search from the user's starting values.
        rows: the labelled rows.

    Raises:
        ConvergenceError: if the fit is no better than a constant, and a distant one is as good.
    """
    if objective.start.model.traits.linear or len(search.free) > _MOST_PARAMETERS:
        return search
    terms = objective.terms(objective.at(search.free, search.variance))
    weight = np.where(terms.weight > 0, terms.weight, np.inf)
    working = terms.output - terms.slope / weight**2  # the working response, as in a GLM
    weighted_mean = np.sum(terms.weight**2 * working, axis=0) / np.sum(terms.weight**2, axis=0)
    chi_square, null_chi_square = (
        np.sum((terms.weight * (working - prediction)) ** 2)
        for prediction in (terms.output, weighted_mean)
    )
    freedom = np.count_nonzero(terms.weight) - search.local.leverage.sum()
    if not (chi_square > null_chi_square / 2 or chi_square > 2 * freedom + _DECISIVE):
        return search

    def likelihood_ratio(decrease: Scalar) -> Scalar:
        """The likelihood ratio statistic for a decrease in χ², at the better fit's noise level."""
        known = not objective.noise.is_open.any() or freedom < 1
        return decrease if known else freedom * np.log(np.maximum(1 + decrease / freedom, 1e-9))

    explains_nothing = likelihood_ratio(null_chi_square - chi_square) < _DECISIVE
    starts, shares = _scan(objective, rows, terms, working)
    best, rival = search, None
    best_gain: Scalar = _DECISIVE
    for start, share in zip(starts, shares, strict=True):
        if not explains_nothing and likelihood_ratio(freedom * (1 / share - 1)) < _DECISIVE:
            break
        try:
            other, status = solve(objective, start, initial_radius=1.0)
        except jax.errors.JaxRuntimeError:
            continue
        if status != Status.OK:
            continue
        gain = likelihood_ratio(2 * improvement(objective, search, other))
        if gain > best_gain + 1e-3:
            best, best_gain = other, gain
        elif gain > _AS_GOOD and _is_another_curve(objective, search, other, terms):
            rival = other
    if best is search and explains_nothing and rival is not None:
        raise ConvergenceError(
            "The fit explains no more than a constant does, and has several optima: at "
            f"{objective.describe(search.free)}, and about as good at "
            f"{objective.describe(rival.free)}. Start nearer the truth, add bounds or a prior, "
            "label more rows, or use sample_posterior."
        )
    return best


def _is_another_curve(objective: Objective, search: Search, other: Search, terms: Labelled) -> bool:
    """Whether two optima are over 5 standard errors apart, and not merely by a symmetry of f."""
    distance = min(
        np.linalg.norm(optimum.local.root @ (other.free - search.free))
        for optimum in (search, other)
    )
    outputs = objective.terms(objective.at(other.free, search.variance)).output
    return bool(distance > 5 and np.linalg.norm(terms.weight * (outputs - terms.output)) > 1)


def _scan(
    objective: Objective, rows: Candidates, terms: Labelled, working: Float[Array, "example output"]
) -> tuple[Float[np.ndarray, "start free"], Float[np.ndarray, " start"]]:
    """Score many starts on a random subset of the rows, and return the best few.

    Returns:
        The starts, best first, and the sum of squares that each is
        predicted to leave, as a share of the current one.
    """
    model, values = objective.start.model, objective.start.values
    rng = np.random.default_rng(0)
    initial = values[model.layout.free]
    count = len(initial)
    one_at_a_time = np.eye(count)[:, None] * np.linspace(-1, 1, _STARTS_PER_SCAN)[:, None]
    exponents = np.concatenate([one_at_a_time, rng.uniform(-1, 1, (1, _STARTS_PER_SCAN, count))])
    unbounded = np.where(initial == 0, _RANGE * exponents, initial * _RANGE**exponents)
    starts = np.clip(unbounded, *objective.limits)  # (scan, start, parameter)

    size = max(4, _SCANNED_NUMBERS // working.shape[1])
    subset = np.sort(rng.permutation(len(working))[:size])
    x, weight = rows.inputs(subset, size)[0], terms.weight[subset].ravel()

    def predicted_squares(scan: Float[np.ndarray, "start free"]) -> Float[np.ndarray, " start"]:
        points = np.tile(values, (len(scan), 1))
        points[:, model.layout.free] = scan
        try:
            with precision(rows.dtype):
                outputs, slopes = (
                    np.asarray(part)[:, : len(subset)].reshape(len(scan), len(weight), -1)
                    for part in _at_each(model, points.astype(rows.dtype), x)
                )
        except jax.errors.JaxRuntimeError:  # a solver in f gave up, far from the user's values
            return np.full(len(scan), np.inf)
        columns = np.concatenate([slopes, working[subset].reshape(-1, 1) - outputs], axis=2)
        return _residual_squares(weight[:, None] * columns)

    squares = np.array([predicted_squares(scan) for scan in starts])
    # Keep only the local minima along each scan, so that the searches end in different places.
    padded = np.pad(squares[:-1], ((0, 0), (1, 1)), constant_values=np.inf)
    squares[:-1][squares[:-1] >= np.minimum(padded[:, :-2], padded[:, 2:]) * (1 - 1e-9)] = np.inf
    order = np.argsort(squares, axis=None)[:_SEARCHES]
    order = order[np.isfinite(squares.flat[order])]
    current_squares = np.sum((weight * (working - terms.output)[subset].ravel()) ** 2)
    shares = squares.flat[order] / current_squares
    # Any start gains a little by being fitted to these few rows alone.
    by_chance = len(subset) < len(working) and _DECISIVE / 2 + count
    return starts.reshape(-1, count)[order], np.minimum(1, shares * (1 + by_chance / len(weight)))


def _residual_squares(
    columns: Float[Array, "start row column"],
) -> Float[np.ndarray, " start"]:
    """The residual sum of squares of each matrix's last column, regressed on its other columns.

    A small ridge makes it approximate. It is infinite for a matrix that is not finite.
    """
    scale = column_norms(columns)
    unit = np.nan_to_num(columns / scale[:, None])
    gram = np.matmul(np.matrix_transpose(unit), unit)
    ridge = 1e-10 * np.eye(gram.shape[1] - 1)
    explained = gram[:, -1:, :-1] @ np.linalg.solve(gram[:, :-1, :-1] + ridge, gram[:, :-1, -1:])
    residual_squares = np.maximum(1 - explained[:, 0, 0], 1e-12) * scale[:, -1] ** 2
    return np.where(np.isfinite(columns).all(axis=(1, 2)), residual_squares, np.inf)


@jax.jit(static_argnums=0)
def _at_each(
    model: Model, points: Float[Array, "start parameter"], rows: PyTree
) -> tuple[Float[Array, "start example ..."], Float[Array, "start example output free"]]:
    return jax.lax.map(lambda point: jax.vmap(model.linearize, (None, 0))(point, rows), points)
