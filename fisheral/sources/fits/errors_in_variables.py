"""A fit to rows whose x has known errors, which also estimates the true x of each row."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fisheral.errors import ConvergenceError, InputError, Row
from fisheral.linalg.factorization import Inverse, rank_tolerance, triangular
from fisheral.observations.candidates import Candidates
from fisheral.observations.observation_model import ObservationModel, Parameters
from fisheral.observations.x_errors import (
    ByLeaf,
    effective,
    remaining_error_effects,
    row_sums,
    rows_at_once,
    x_slopes,
)
from fisheral.sources.fits.fit import Fit
from fisheral.typing import Array, Float, InformationRoot

_MOST_ROUNDS = 100

_MOST_CURVATURE_SHARE = 0.5
"""The most variance that curvature may add, as a mean share of what the fit allows for."""

_HARMLESS_BIAS = 0.5
"""The bias, in standard errors, below which a fit is not corrected for curvature."""


def fit_with_x_errors(
    solve: Callable[[Candidates, Float[np.ndarray, " example *label"], Parameters], Fit],
    point: ObservationModel,
    measured: Candidates,
    labels: Float[np.ndarray, " example *label"],
    variances: ByLeaf,
) -> Fit:
    """Fit an errors-in-variables model, by alternating between the parameters and the true x.

    Each round fits the parameters, and then moves each x to its most likely true value given its
    residual. Reweighting alone would attenuate slopes. This is Deming's adjustment, and with no
    scatter it converges to the orthogonal distance regression. Where f is curved, that estimate has
    a bias that does not shrink with more labels. If the bias exceeds half a standard error, it is
    removed as by Amemiya and Fuller (1988).

    Args:
        solve: fits (rows, labels, starting values).
        point: the model at the starting values.
        measured: the labelled rows at their measured x.
        labels: their labels.
        variances: the squared errors on x.

    Returns:
        The last round's `Fit`, with its information corrected for the errors on x.
    """
    if len(point.noise_params) > 1:
        raise InputError("x_error needs a likelihood whose only noise parameter is the scatter.")
    rows, shape, correction = measured, labels.shape, None
    for iteration in range(_MOST_ROUNDS):
        slopes, curvature_variances = x_slopes(point, rows, variances)
        # The label as it would be at the moved x, to first order.
        label_shifts = (
            slopes[i] * (rows.columns.leaves[i] - measured.columns.leaves[i]) for i in variances
        )
        adjusted = labels + np.reshape(sum(map(row_sums, label_shifts)), shape)
        rows = effective(replace(rows, error=measured.error), variances, slopes)
        if not iteration and not rows.error.all():  # f starts flat, and y has no error
            rows = replace(rows, error=rows.error + labels.std())
        fit = solve(
            rows,
            adjusted if correction is None else adjusted + correction.reshape(shape),
            point.values,
        )
        assert fit.labelled is not None
        step = fit.linearization.values - point.values
        if (
            iteration > 1
            and np.linalg.norm(fit.estimates_root @ step[point.model.layout.free]) < 1e-5
        ):
            noise = np.sqrt(np.ravel(fit.linearization.variance) + rows.error**2)
            _check_straight(curvature_variances / noise**2)
            spurious_rows, bias = rows.each_row(
                remaining_error_effects,
                fit.linearization,
                (variances, slopes, noise),
                rows_at_once(point, rows, variances),
            )
            score = fit.labelled.jacobian[:, 0].T @ (bias / noise**2)
            whiten = Inverse.of(fit.estimates_root, rank_tolerance(rows.dtype)).whiten[0]
            if correction is not None or np.linalg.norm(score @ whiten) < _HARMLESS_BIAS:
                return _without_spurious_information(fit, spurious_rows, rows)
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


def _without_spurious_information(
    fit: Fit, spurious_rows: Float[Array, "example entry free"], rows: Candidates
) -> Fit:
    """Apply `_discounted` at the estimated scatter, and at the wider one that forecasts use."""
    estimated, forecast = (
        np.ravel(p.variance) + rows.error**2 for p in (fit.linearization, fit.response)
    )
    at_forecast = spurious_rows * np.sqrt(estimated / forecast)[:, None, None]
    return replace(
        fit,
        root=_discounted(fit.root, at_forecast, rows.dtype),
        root_at_estimate=_discounted(fit.estimates_root, spurious_rows, rows.dtype),
    )


def _discounted(
    root: InformationRoot, spurious_rows: Float[Array, "example entry free"], dtype: np.dtype
) -> InformationRoot:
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


def _check_straight(shares: Float[Array, " example"]) -> None:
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
