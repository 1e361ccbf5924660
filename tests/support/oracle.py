"""Brute force that shares no algebra with the package: a new QR for every candidate."""

import numpy as np


def value(kind, stack, targets):
    """The criterion for rows (..., block, row, dimension) and L (block, dimension, target)."""
    root = np.linalg.qr(stack, mode="r")
    spread = np.linalg.solve(root.mT, np.broadcast_to(targets, root.shape[:-2] + targets.shape[1:]))
    if kind == "trace":
        return (spread**2).sum(axis=(-3, -2, -1))
    pivots = np.diagonal(np.linalg.qr(spread, mode="r"), axis1=-2, axis2=-1)
    return 2 * np.log(np.abs(pivots)).sum(axis=(-2, -1))


def with_rows(prior, rows):
    return np.concatenate([prior, *rows], axis=1)


def gains(kind, stack, rows, targets):
    everyone = np.concatenate([np.broadcast_to(stack, (len(rows), *stack.shape)), rows], axis=2)
    return value(kind, stack, targets) - value(kind, everyone, targets)


def assert_greedy(kind, prior, rows, targets, picks, found=None, replicates=False, rounding=1e-13):
    """Each pick is the best given those before it, and the first of its exact twins.

    The oracle subtracts two values, so it resolves a gain only to `rounding` of their size.
    """
    open_ = np.ones(len(rows), bool)
    for step, pick in enumerate(picks):
        stack = with_rows(prior, rows[picks[:step]])
        gain = np.where(open_, gains(kind, stack, rows, targets), -np.inf)
        blur = rounding * (abs(value(kind, stack, targets)) + (kind != "trace"))
        assert gain[pick] >= gain.max() * (1 - 2e-9) - blur, (step, pick, gain.argmax())
        twins = np.flatnonzero(open_ & (rows == rows[pick]).all(axis=(1, 2, 3)))
        assert pick == twins[0], (step, pick, twins)
        if found is not None:
            assert abs(found[step] - gain[pick]) <= 1e-8 * gain[pick] + blur, step
        open_[pick] = replicates


def sequence(kind, prior, rows, targets, n):
    picks = []
    for _ in range(n):
        gain = gains(kind, with_rows(prior, rows[picks]), rows, targets)
        gain[picks] = -np.inf
        picks.append(int(gain.argmax()))
    return picks
