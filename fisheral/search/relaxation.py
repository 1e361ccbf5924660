"""The optimal approximate design on a few candidates, by a primal-dual interior point method.

The continuous relaxation gives each candidate a fractional weight, which makes the problem convex.
`planning/duality.py` solves it on small working sets. Any weights give a valid efficiency bound,
so the accuracy here affects only how tight that bound is.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fisheral.information.criteria import Criterion
from fisheral.linalg.factorization import invert, qr_update, stacked, weighted
from fisheral.search.ranking import OverPool
from fisheral.typing import Float, InformationRoot, Rows, Square

_STEPS = 48


class Relaxed(NamedTuple):
    """The problem of choosing weights w to minimise the criterion at R'R + sum of w·G'G.

    Attributes:
        criterion: what to minimise.
        root: the factor R of the information that is held fixed.
        rows: the candidates' rows G.
    """

    criterion: Criterion
    root: InformationRoot
    rows: Rows

    def solve(
        self,
        weights: OverPool,
        most: OverPool,
        usage: Float[np.ndarray, "resource candidate"],
        totals: Float[np.ndarray, " resource"],
    ) -> OverPool:
        """Minimise the criterion subject to 0 ≤ w ≤ `most` and `usage` @ w ≤ `totals`.

        Args:
            weights: the weights to start from.
            most: their upper bounds.
            usage: how much of each resource a unit of weight takes. The resources are the number
                of picks and the budget.
            totals: how much there is of each resource.

        Returns:
            The improved weights.
        """
        from scipy.linalg import lapack

        size, scale = len(weights), np.maximum(totals, 1e-9 * usage.max(axis=1))
        usage = np.hstack([usage / scale[:, None], np.eye(len(usage))])  # adds slack variables
        uniform = np.minimum(most / 2, 1 / usage[:, :size].sum(axis=1).max())
        w = np.append(0.85 * weights + 0.1 * uniform, np.full(len(usage), 0.05))
        most = np.append(most, [2] * len(usage))
        derivatives = self._derivatives_near(w[:size])
        sensitivities, hessian = derivatives(w[:size])
        total_sensitivity = sensitivities @ w[:size]
        if not total_sensitivity > 0:
            return weights
        gap = total_sensitivity / len(w) / 8
        lower_duals, upper_duals, model_error = gap / w, gap / (most - w), 0.0
        for _ in range(_STEPS):
            room = most - w
            gap = (lower_duals @ w + upper_duals @ room) / (2 * len(w))
            if 2 * len(w) * (gap + model_error) < 5e-4 * total_sensitivity:
                break
            # Lower the barrier only as far as Newton's quadratic model has been accurate, or the
            # sensitivities would lag behind it.
            barrier = np.clip(model_error, 0.15 * gap, gap)
            system = np.diag(lower_duals / w + upper_duals / room)
            system[:size, :size] += hessian
            right_side = (
                np.append(sensitivities, np.zeros(len(usage))) + barrier / w - barrier / room
            )
            _, solved, failed = lapack.dposv(system, np.column_stack([right_side, usage.T]))
            if failed:
                break
            multipliers = np.linalg.solve(usage @ solved[:, 1:], usage @ (solved[:, 0] + w) - 1)
            step = solved[:, 0] - solved[:, 1:] @ multipliers
            dual_steps = (
                (barrier - lower_duals * step) / w - lower_duals,
                (barrier + upper_duals * step) / room - upper_duals,
            )
            step *= _step_length(np.append(step / w, -step / room), 0.9)
            w, predicted = w + step, sensitivities - hessian @ step[:size]
            length = _step_length(
                np.append(dual_steps[0] / lower_duals, dual_steps[1] / upper_duals), 0.99
            )
            lower_duals += length * dual_steps[0]
            upper_duals += length * dual_steps[1]
            try:
                sensitivities, hessian = derivatives(w[:size])
            except np.linalg.LinAlgError:
                break
            total_sensitivity = sensitivities @ w[:size]
            model_error = abs(sensitivities - predicted).max() * w[:size].mean() / 8
        return w[:size]

    def _derivatives_near(self, start: OverPool) -> Callable[[OverPool], tuple[OverPool, Square]]:
        """Return a function from the weights to minus the criterion's gradient, and its Hessian.

        It works in coordinates where the information at the weights `start` is the identity. The
        information is well conditioned there, so it is safe to form the normal equations.
        """
        criterion, (size, _, height, _) = self.criterion, self.rows.shape
        basis = invert(qr_update(self.root, weighted(self.rows, start)))
        root, candidates = self.root @ basis, stacked(self.rows) @ basis
        known = root.mT @ root

        def derivatives(weights: OverPool) -> tuple[OverPool, Square]:
            information = known + (candidates.mT * np.repeat(weights, height)) @ candidates
            whiten = np.linalg.inv(np.linalg.cholesky(information))
            rows = candidates @ whiten.mT
            covariance_form = numerator_form = rows @ rows.mT
            if criterion.targets is not None:
                rows = rows @ criterion.sensitivity_factor(basis @ whiten.mT)
                numerator_form = rows @ rows.mT
            hessian = criterion.hessian(covariance_form, numerator_form)
            sensitivities = np.einsum("bii->i", numerator_form).reshape(size, height).sum(axis=1)
            return sensitivities, hessian.reshape(-1, size, height, size, height).sum(
                axis=(0, 2, 4)
            )

        return derivatives


def _step_length(relative_changes: Float[np.ndarray, " _"], fraction: float) -> float:
    """Return the step length, up to 1, that takes no value over `fraction` of its way to zero."""
    return fraction / max(fraction, -relative_changes.min())
