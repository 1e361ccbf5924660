"""A sparse matrix as a column that is made dense a block of rows at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fisheral.tables.spool import Lazy

_BLOCK_NUMBERS = 2**21


def is_sparse(values: Any) -> bool:
    """Whether this is one of SciPy's or JAX's sparse matrices."""
    return hasattr(type(values), "todense")


def dense_rows(matrix: Any) -> Lazy | np.ndarray:
    """The rows of a sparse matrix. Those of a large SciPy matrix go to a temporary file."""
    if not hasattr(matrix, "tocsr") or matrix.ndim != 2:
        return np.asarray(matrix.todense())
    rows = matrix.tocsr()
    step = max(1, _BLOCK_NUMBERS // max(1, rows.shape[1]))

    def read(span: range) -> Iterator[np.ndarray]:
        for start in range(span.start, max(span.stop, span.start + 1), step):
            yield rows[start : min(start + step, span.stop)].toarray()

    return Lazy(range(rows.shape[0]), rows[:1].toarray(), read)
