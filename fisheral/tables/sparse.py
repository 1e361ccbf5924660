"""A sparse matrix as a column that is made dense a block of rows at a time."""

from collections.abc import Iterator

import numpy as np

from fisheral.tables.spool import Lazy
from fisheral.typing import TableLike

_BLOCK_NUMBERS = 2**21


def is_sparse(values: object) -> bool:
    """Return whether this is one of SciPy's or JAX's sparse matrices."""
    return hasattr(type(values), "todense")


def dense_rows(matrix: TableLike) -> Lazy | np.ndarray:
    """Return a sparse matrix as a column. SciPy's is made dense only when it is read."""
    if not hasattr(matrix, "tocsr") or matrix.ndim != 2:
        return np.asarray(matrix.todense())
    rows = matrix.tocsr()
    step = max(1, _BLOCK_NUMBERS // max(1, rows.shape[1]))

    def read(span: range) -> Iterator[np.ndarray]:
        for start in range(span.start, max(span.stop, span.start + 1), step):
            yield rows[start : min(start + step, span.stop)].toarray()

    return Lazy(range(rows.shape[0]), rows[:1].toarray(), read)
