"""Exchange small results between the processes that share a call, usually one on each host."""

import hashlib
import pickle
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from fisheral.arrays import bucket
from fisheral.errors import FisheralError, InputError

Result = TypeVar("Result")


def gather_results(work: Callable[[], Result], step: object, host: int) -> list[Result]:
    """Run `work` in every process, and return all their results in order of process.

    An error in one process is raised in all, so that none is left waiting.

    Args:
        work: what this process computes.
        step: identifies the place in the call, which must be the same in all processes.
        host: the index of this process.
    """
    digest = hashlib.blake2b(pickle.dumps(step)).digest()
    result_here: Result | FisheralError
    try:
        result_here = work()
    except FisheralError as error:
        result_here = error
    except Exception as error:
        _exchange((digest, FisheralError(f"Process {host} failed with {error!r}.")))
        raise
    digests, results = zip(*_exchange((digest, result_here)), strict=True)
    for result in results:
        if isinstance(result, FisheralError):
            raise result
    if len(set(digests)) > 1:
        raise InputError(
            "The processes have parted ways. Give them the same arguments and hardware."
        )
    return list(results)


def _exchange(item: Result) -> list[Result]:
    """Send `item` to all processes and return theirs, as bytes so that 64-bit numbers survive."""
    from jax.experimental.multihost_utils import process_allgather

    data = np.frombuffer(pickle.dumps(item), np.uint8)
    with jax.enable_x64(False):
        length_bytes = process_allgather(np.array([len(data)], np.int64).view(np.uint8))
        lengths = np.ascontiguousarray(length_bytes).view(np.int64).ravel()
        parts = process_allgather(np.pad(data, (0, bucket(int(lengths.max()), 4096) - len(data))))
    return [pickle.loads(part[:n].tobytes()) for part, n in zip(parts, lengths, strict=True)]
