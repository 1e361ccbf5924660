"""Lack-of-fit tests, which ask whether the residuals are distributed as the model says."""

from typing import NamedTuple

import numpy as np
from scipy import special

from fisheral.linalg.factorization import Inverse, column_norms, triangular
from fisheral.typing import Float

_SIGNIFICANCE_LEVEL = 0.0025
"""Four tests at this level raise a false alarm on about one fit in a hundred."""


class LackOfFit(NamedTuple):
    """Four tests on the standardised residuals. A small p-value means the model is wrong.

    Attributes:
        chi_square: their sum of squares.
        freedom: its degrees of freedom. A parameter that its prior pins down uses less than one.
        p_spread: they are wider than the errors and the scatter allow. An estimated scatter passes.
        p_trend: they bend with the prediction or with the leverage, so f misses some structure.
        p_outlier: the largest is too large for Gaussian noise. It is 1 for other likelihoods.
        p_errors: they rise or fall with the quoted errors, as when an error is derived from the
            measured value. Preferring precise rows then biases the estimate.
        normal: whether the residuals are Gaussian, so that their sum of squares has a χ² law.
    """

    chi_square: float
    freedom: float
    p_spread: float
    p_trend: float
    p_outlier: float
    p_errors: float
    normal: bool = True

    @classmethod
    def of(
        cls,
        output: Float[np.ndarray, "example output"],
        jacobian: Float[np.ndarray, "example output free"],
        slope: Float[np.ndarray, "example output"],
        weight: Float[np.ndarray, "example output"],
        leverage: Float[np.ndarray, "example output"],
        normal: bool,
        errors: bool,
    ) -> "LackOfFit | None":
        """Run the tests on the labelled rows.

        Args:
            output: f at each row.
            jacobian: its Jacobian.
            slope: the derivative of the negative log likelihood with respect to each output.
            weight: the square root of the Fisher information about each output, or 0 to omit it.
            leverage: each output's leverage.
            normal: whether the likelihood is Gaussian.
            errors: whether the rows had quoted errors.

        Returns:
            The tests, or `None` if the fit is exact or leaves less than one degree of freedom.
        """
        used = weight.ravel() > 0
        if not used.any():
            return None
        jacobian = jacobian.reshape(len(used), -1)[used].astype(np.float64)
        weight = weight.ravel()[used, None].astype(np.float64)
        residuals = -slope.ravel()[used] / weight[:, 0]
        inverse = Inverse.of(triangular(weight * jacobian), 1e-13)
        whitened = jacobian @ np.asarray(inverse.whiten[:, : inverse.rank])
        basis = weight * whitened  # orthonormal
        freedom = round(len(residuals) - float(leverage.sum(dtype=np.float64)), 3)
        # An exact fit leaves only rounding, which is not random.
        if freedom < 1 or np.abs(output.ravel()[used] * weight[:, 0]).max() > 1e12:
            return None
        chi_square = float(residuals @ residuals)
        if normal:
            p_spread = special.chdtrc(freedom, chi_square)
            p_outlier = min(1.0, 2 * len(residuals) * special.ndtr(-np.abs(residuals).max()))
        else:
            # Satterthwaite's scaled χ², for squares that may vary more than a normal's do.
            squares = residuals**2 / (np.mean(residuals**2) or 1)
            scale = max(1.0, squares.var() / 2)
            p_spread = special.chdtrc(freedom / scale, chi_square / scale)
            p_outlier = 1.0

        centred = output - output.mean(axis=0)
        prediction = (centred / column_norms(centred)).ravel()[used]
        variance = (whitened**2).sum(axis=1)
        trend_terms = weight * np.column_stack(
            [prediction**2, prediction**3, variance, variance * prediction]
        )
        precision = np.log(weight).reshape(-1, 1) - np.log(weight).mean()
        errors_vary = errors and np.ptp(precision) > 1e-6
        error_terms = weight * precision * np.column_stack([np.ones_like(prediction), prediction])
        return cls(
            chi_square,
            freedom,
            float(p_spread),
            _p_explained(residuals, basis, trend_terms),
            float(p_outlier),
            _p_explained(residuals, basis, error_terms) if errors_vary else 1.0,
            normal,
        )

    @property
    def findings(self) -> list[str]:
        """The tests that fail, in words."""
        spread = (
            f"χ² is {self.chi_square:.1f} on {round(self.freedom, 1):.10g} degrees of freedom"
            if self.normal
            else f"the variance is {self.chi_square / self.freedom:.3g} times the model's"
        )
        tests = [
            (self.p_spread, spread),
            (self.p_trend, "the residuals have a trend"),
            (self.p_outlier, "there are outliers"),
            (self.p_errors, "the residuals follow the quoted errors"),
        ]
        return [f"{text} (p = {p:.1g})" for p, text in tests if p < _SIGNIFICANCE_LEVEL]


def _p_explained(
    residuals: Float[np.ndarray, " residual"],
    basis: Float[np.ndarray, "residual rank"],
    extra: Float[np.ndarray, "residual term"],
) -> float:
    """The p-value of the F test that `extra` explains nothing beyond the orthonormal `basis`."""
    extra = extra / column_norms(extra)
    directions, singular_values, _ = np.linalg.svd(
        extra - basis @ (basis.T @ extra), full_matrices=False
    )
    directions = directions[:, singular_values > 1e-5]
    extra_freedom = directions.shape[1]
    residual_freedom = len(residuals) - basis.shape[1] - extra_freedom
    explained = ((residuals @ directions) ** 2).sum()
    unexplained = residuals @ residuals - ((residuals @ basis) ** 2).sum() - explained
    if not extra_freedom or residual_freedom < 1:
        return 1.0
    return (
        float(
            special.fdtrc(
                extra_freedom,
                residual_freedom,
                explained * residual_freedom / extra_freedom / unexplained,
            )
        )
        if unexplained > 0
        else 0.0
    )
