"""Cholesky elimination of I + GΣG' for all candidates at once.

A candidate that has several rows G, such as one for each output, is scored through this small
matrix. The loops run over those few rows and the candidates lie on the last axis, so each step is
vector arithmetic and not one tiny LAPACK call per candidate.

The two eliminations return the excess pivots, which are the squared diagonal of the Cholesky factor
minus one. The log determinant is the sum of their `log1p`, which stays accurate for small gains.
"""

from fisheral.arrays import namespace, while_loop
from fisheral.typing import Array, Float, Index

RowsLast = Float[Array, "block row dimension candidate"]
Form = Float[Array, "block row row candidate"]
Pivots = Float[Array, "block row candidate"]


def eliminate_rows(rows: RowsLast, carried: RowsLast) -> tuple[Pivots, RowsLast]:
    """Factor I + rows·rows' = CC' without forming the product, and solve with C.

    This is Gram-Schmidt on [rows, I]. The pivots are sums of squares, so they stay accurate for
    linearly dependent rows at any signal-to-noise ratio.

    Args:
        rows: whitened rows.
        carried: the right-hand side.

    Returns:
        The excess pivots and C⁻¹·carried.
    """
    xp = namespace(rows)
    blocks, height, width, count = rows.shape
    identity = xp.eye(height, dtype=rows.dtype)[None, :, :, None]
    rows = xp.concatenate(
        [rows, xp.broadcast_to(identity, (blocks, height, height, count))], axis=2
    )
    excesses, solved = [], []
    for i in range(height):
        pivot_row, rows = rows[:, :1], rows[:, 1:]
        pivot_carried, carried = carried[:, :1], carried[:, 1:]
        excess = (pivot_row[:, :, : width + i] ** 2).sum(axis=2, keepdims=True)
        multiplier = (rows * pivot_row).sum(axis=2, keepdims=True) / (1 + excess)
        rows, carried = rows - multiplier * pivot_row, carried - multiplier * pivot_carried
        excesses.append(excess[:, :, 0])
        solved.append(pivot_carried / xp.sqrt(1 + excess))
    return xp.concatenate(excesses, axis=1), xp.concatenate(solved, axis=1)


def eliminate_form(form: Form, carried: Form) -> tuple[Pivots, Form]:
    """Factor I + form = CC', and apply C⁻¹ to both sides of `carried`.

    Args:
        form: positive semi-definite matrices such as GΣG'.
        carried: symmetric matrices.

    Returns:
        The excess pivots and C⁻¹·carried·C⁻ᵀ.
    """
    xp = namespace(form)
    height = form.shape[1]
    if height == 1:
        excess = xp.maximum(form[:, 0], 0)
        return excess, carried / (1 + excess[:, None])
    row_numbers = xp.arange(height)[None, :, None]
    for i in range(height - 1):
        multiplier = xp.where(
            row_numbers > i, form[:, :, i] / (1 + xp.maximum(form[:, i, i, None], 0)), 0
        )
        form = form - multiplier[:, :, None] * form[:, None, i]
        carried = carried - multiplier[:, :, None] * carried[:, None, i]
        carried = carried - carried[:, :, i, None] * multiplier[:, None]
    excess = xp.maximum(diagonal(form), 0)
    scale = 1 / xp.sqrt(1 + excess)
    return excess, carried * scale[:, :, None] * scale[:, None]


def diagonal(form: Form) -> Pivots:
    """Return the diagonal of each candidate's matrix."""
    return namespace(form).stack([form[:, i, i] for i in range(form.shape[1])], axis=1)


def inverse_form(form: Form) -> tuple[Form, Float[Array, "block candidate"]]:
    """Invert positive definite matrices by the sweep operator (Goodnight, 1979).

    Returns:
        The inverses, and the log determinants of `form`.
    """
    xp, height = namespace(form), form.shape[1]
    if height == 1:
        return 1 / form, xp.log(form[:, 0, 0])

    def sweep(state: tuple[Form, Array, Index]) -> tuple[Form, Array, Index]:
        form, log_det, i = state
        pivot, is_other = form[:, i, i], (xp.arange(height) != i).astype(form.dtype)[None, :, None]
        column = form[:, i] * is_other + (is_other - 1)
        form = form * is_other[:, :, None] * is_other[:, None]
        form -= column[:, :, None] * column[:, None] / pivot[:, None, None]
        return form, log_det + xp.log(pivot), i + 1

    start = form, xp.zeros_like(form[:, 0, 0]), xp.zeros((), xp.int32)
    swept, log_det, _ = while_loop(lambda state: state[2] < height, sweep, start)
    return -swept, log_det
