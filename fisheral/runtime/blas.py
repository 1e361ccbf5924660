"""Keep the linear algebra library of NumPy and SciPy (BLAS) to one thread during a call."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_OWNER = threading.RLock()


@contextmanager
def one_host_thread(wanted: bool = True) -> Iterator[None]:
    """Run BLAS on one thread, because its idle threads spin and halve JAX's speed on a CPU.

    The number of threads usually belongs to the whole process. When calls overlap, only the first
    changes it and puts it back. A second would mistake that 1 for the user's setting, and restore
    it at the end. If not `wanted`, nothing is changed.
    """
    with ExitStack() as undo:
        if wanted and _OWNER.acquire(blocking=False):
            undo.callback(_OWNER.release)
            undo.enter_context(_libraries().limit(limits=1))
        yield


@cache
def _libraries() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  JAX's LAPACK, which it loads only on first use

    return ThreadpoolController().select(user_api="blas")
