"""The best fractional weights for a few candidates, by a primal-dual interior point method.

Any weights give a true bound, so this affects only how tight the bound is.
"""

from typing import NamedTuple

import numpy as np

from fisheral.information.criteria import Criterion, DCriterion, LCriterion
from fisheral.linalg.factorization import invert, qr_update, stacked

_STEPS = 48


class Relaxed(NamedTuple):
    """Minimise the criterion at the information of `root` plus weighted `rows`."""

    criterion: Criterion
    root: np.ndarray
    rows: np.ndarray

    def solve(
        self, weights: np.ndarray, most: np.ndarray, usage: np.ndarray, totals: np.ndarray
    ) -> np.ndarray:
        """Weights within 0 and `most` that keep `usage @ weights` at or below `totals`."""
        from scipy.linalg import lapack

        size, scale = len(weights), np.maximum(totals, 1e-9 * usage.max(axis=1))
        usage = np.hstack([usage / scale[:, None], np.eye(len(usage))])  # with a slack for each
        even = np.minimum(most / 2, 1 / usage[:, :size].sum(axis=1).max())
        w, most = (
            np.append(0.85 * weights + 0.1 * even, np.full(len(usage), 0.05)),
            np.append(most, [2] * len(usage)),
        )
        local = _Whitened(self, w[:size])
        slopes, curvature = local.derivatives(w[:size])
        stake = slopes @ w[:size]
        if not stake > 0:
            return weights
        gap = stake / len(w) / 8
        below, above, surprise = gap / w, gap / (most - w), 0.0
        for _ in range(_STEPS):
            room = most - w
            gap = (below @ w + above @ room) / (2 * len(w))
            if 2 * len(w) * (gap + surprise) < 5e-4 * stake:
                break
            # The barrier falls no faster than Newton's model stays true, or slopes would lag
            # behind.
            aim, system = np.clip(surprise, 0.15 * gap, gap), np.diag(below / w + above / room)
            system[:size, :size] += curvature
            pull = np.append(slopes, np.zeros(len(usage))) + aim / w - aim / room
            _, solved, failed = lapack.dposv(system, np.column_stack([pull, usage.T]))
            if failed:
                break
            prices = np.linalg.solve(usage @ solved[:, 1:], usage @ (solved[:, 0] + w) - 1)
            step = solved[:, 0] - solved[:, 1:] @ prices
            changes = (aim - below * step) / w - below, (aim + above * step) / room - above
            step *= _reach(np.append(step / w, -step / room), 0.9)
            w, foreseen = w + step, slopes - curvature @ step[:size]
            length = _reach(np.append(changes[0] / below, changes[1] / above), 0.99)
            below, above = below + length * changes[0], above + length * changes[1]
            try:
                slopes, curvature = local.derivatives(w[:size])
            except np.linalg.LinAlgError:
                break
            stake, surprise = slopes @ w[:size], abs(slopes - foreseen).max() * w[:size].mean() / 8
        return w[:size]


def _reach(shares: np.ndarray, caution: float) -> float:
    """The length of a step that takes no value more than `caution` of its way to zero."""
    return caution / max(caution, -shares.min())


class _Whitened:
    """The problem in coordinates where the information starts as the identity, so that normal
    equations are safe."""

    def __init__(self, problem: Relaxed, weights: np.ndarray) -> None:
        criterion, root, rows = problem
        whiten = invert(qr_update(root, rows * np.sqrt(weights)[:, None, None, None]))
        self.criterion, self.height, self.rows = criterion, rows.shape[2], stacked(rows) @ whiten
        self.known = (root := root @ whiten).mT @ root
        self.whiten = whiten

    def derivatives(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Minus the criterion's gradient, and its Hessian."""
        weighted = self.rows.mT * np.repeat(weights, self.height)
        whiten = np.linalg.inv(np.linalg.cholesky(self.known + weighted @ self.rows))
        rows = self.rows @ whiten.mT
        whole = aimed = rows @ rows.mT
        trace = isinstance(self.criterion, LCriterion)
        if not isinstance(self.criterion, DCriterion):
            rows = rows @ self.criterion.toward(self.whiten @ whiten.mT)
            aimed = rows @ rows.mT
        curvature = (aimed * (2 * whole if trace else 2 * whole - aimed)).sum(axis=0)
        size, slopes = len(weights), np.einsum("bii->i", aimed)
        if self.height == 1:
            return slopes, curvature
        return slopes.reshape(size, -1).sum(axis=1), curvature.reshape(
            size, self.height, size, -1
        ).sum(axis=(1, 3))
