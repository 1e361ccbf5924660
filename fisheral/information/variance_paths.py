"""The targets' variances after each label of a batch, which make up a selection's forecast."""

import numpy as np
from jaxtyping import Float

from fisheral.linalg.factorization import Inverse, qr_update
from fisheral.typing import Array, InformationFactor, TargetJacobian

_STRIDE = 64
"""The most picks that are handled by one Cholesky factorization."""


def explained(
    covariance: Float[Array, "... label label"], cross: Float[Array, "... label target"]
) -> Float[np.ndarray, "... label target"]:
    """Compute how much of each target's variance each label explains beyond the earlier labels.

    Args:
        covariance: the labels' covariance with their noise.
        cross: their covariance with the targets.

    Returns:
        C⁻¹·cross, with C the lower Cholesky factor of `covariance`. The square of an entry is the
        fall in that target's variance when that label arrives.
    """
    return np.linalg.solve(np.linalg.cholesky(covariance), cross)


def variance_path(
    root: InformationFactor,
    rows: Float[Array, "pick block row dimension"],
    targets: TargetJacobian,
    tolerance: float,
    jointly: bool,
) -> Float[np.ndarray, "pick+1 target"]:
    """Compute the targets' variances before the first pick and after each one.

    Args:
        root: the information factor before the picks, which may be singular.
        rows: the picks' rows in order.
        targets: the targets' gradients L.
        tolerance, jointly: see `Inverse.not_estimable`.

    Returns:
        Variances summed over blocks. They are infinite while a target is not estimable.
    """
    (count, blocks, height, width), path = rows.shape, list[Array]()
    while len(path) <= count:
        inverse, start = Inverse.of(root, tolerance), len(path)
        path.append(before := inverse.variances(targets, tolerance, jointly))
        part = rows[start : start + _STRIDE].astype(np.float64)
        # Subtracting explained variance works up to the first pick that raises the rank or is so
        # informative that digits would cancel. From there the factor is inverted again.
        scaled = part / inverse.scale[None, :, None]
        in_null_space = np.square(scaled @ inverse.null_space.mT).sum(axis=(1, 2, 3))
        whitened = part @ inverse.whiten
        safe = (in_null_space <= tolerance**2 * np.square(scaled).sum(axis=(1, 2, 3))) & (
            np.square(whitened).sum(axis=(1, 2, 3)).cumsum() < 1e6
        )
        steps = int(safe.cumprod().sum())
        whitened = whitened[:steps].swapaxes(0, 1).reshape(blocks, steps * height, width)
        reductions = explained(
            np.eye(steps * height) + whitened @ whitened.mT, whitened @ inverse.whiten.mT @ targets
        )
        reductions = (
            np.square(reductions).reshape(blocks, steps, height, len(before)).sum(axis=(0, 2))
        )
        path += list(before - reductions.cumsum(axis=0))
        if len(path) <= count:
            root = qr_update(root, rows[start : len(path)])
    return np.array(path)
