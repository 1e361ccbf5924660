"""How variances fall as a batch's labels arrive, one by one."""

import numpy as np

from fisheral.linalg.factorization import Inverse, qr_update

_STRIDE = 64


def explained(covariance: np.ndarray, cross: np.ndarray) -> np.ndarray:
    """What each label tells of each target, beyond those before it: the square roots of variances.

    `covariance` is the labels', with their noise, and `cross` is theirs with the targets.
    """
    return np.linalg.solve(np.linalg.cholesky(covariance), cross)


def variance_path(
    root: np.ndarray, rows: np.ndarray, targets: np.ndarray, tolerance: float, jointly: bool
) -> np.ndarray:
    """The targets' variances before the first of `rows` and after each, as (pick, target)."""
    (count, blocks, height, width), found = rows.shape, list[np.ndarray]()
    while len(found) <= count:
        inverse, start = Inverse.of(root, tolerance), len(found)
        found.append(before := inverse.variances(targets, tolerance, jointly))
        part = rows[start : start + _STRIDE].astype(np.float64)
        # Differences serve up to a pick that opens a new direction, or that would cost digits.
        unit = part / inverse.scale[None, :, None]
        leak = np.square(unit @ inverse.null_space.mT).sum(axis=(1, 2, 3))
        seen = part @ inverse.whiten
        plain = (leak <= tolerance**2 * np.square(unit).sum(axis=(1, 2, 3))) & (
            np.square(seen).sum(axis=(1, 2, 3)).cumsum() < 1e6
        )
        steps = int(plain.cumprod().sum())
        seen = seen[:steps].swapaxes(0, 1).reshape(blocks, steps * height, width)
        falls = explained(
            np.eye(steps * height) + seen @ seen.mT, seen @ inverse.whiten.mT @ targets
        )
        falls = np.square(falls).reshape(blocks, steps, height, len(before)).sum(axis=(0, 2))
        found += list(before - falls.cumsum(axis=0))
        if len(found) <= count:
            root = qr_update(root, rows[start : len(found)])
    return np.array(found)
