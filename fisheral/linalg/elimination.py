"""I + GΣG' factored for every candidate at once, unrolled over a candidate's few rows.

Candidates lie on the last axis, so each step is vector arithmetic and not a tiny LAPACK call.
Both routines return the pivots less one, which keeps log1p exact for small gains.
"""

from fisheral.arrays import Array, namespace


def eliminate_rows(rows: Array, carried: Array) -> tuple[Array, Array]:
    """With I + rows·rows' = CC', the excess pivots and C⁻¹·carried, as sums of squares.

    Both arguments are (block, row, dimension, candidate). This is Gram-Schmidt on [rows, I], which
    stays exact for dependent rows at any signal-to-noise ratio.
    """
    xp = namespace(rows)
    blocks, height, width, count = rows.shape
    unit = xp.eye(height, dtype=rows.dtype)[None, :, :, None]
    rows = xp.concatenate([rows, xp.broadcast_to(unit, (blocks, height, height, count))], axis=2)
    excesses, solved = [], []
    for i in range(height):
        head, rows = rows[:, :1], rows[:, 1:]
        lead, carried = carried[:, :1], carried[:, 1:]
        excess = (head[:, :, : width + i] ** 2).sum(axis=2, keepdims=True)
        ratio = (rows * head).sum(axis=2, keepdims=True) / (1 + excess)
        rows, carried = rows - ratio * head, carried - ratio * lead
        excesses.append(excess[:, :, 0])
        solved.append(lead / xp.sqrt(1 + excess))
    return xp.concatenate(excesses, axis=1), xp.concatenate(solved, axis=1)


def eliminate_form(form: Array, carried: Array) -> tuple[Array, Array]:
    """With I + form = CC', the excess pivots and C⁻¹·carried·C⁻ᵀ.

    Both arguments are (block, row, row, candidate).
    """
    xp = namespace(form)
    height = form.shape[1]
    if height == 1:
        excess = xp.maximum(form[:, 0], 0)
        return excess, carried / (1 + excess[:, None])
    order = xp.arange(height)[None, :, None]
    for i in range(height - 1):
        ratio = xp.where(order > i, form[:, :, i] / (1 + xp.maximum(form[:, i, i, None], 0)), 0)
        form = form - ratio[:, :, None] * form[:, None, i]
        carried = carried - ratio[:, :, None] * carried[:, None, i]
        carried = carried - carried[:, :, i, None] * ratio[:, None]
    excess = xp.maximum(diagonal(form), 0)
    scale = 1 / xp.sqrt(1 + excess)
    return excess, carried * scale[:, :, None] * scale[:, None]


def diagonal(form: Array) -> Array:
    """(block, row, row, candidate) to (block, row, candidate)."""
    return namespace(form).stack([form[:, i, i] for i in range(form.shape[1])], axis=1)
