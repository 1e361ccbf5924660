"""How much memory and how many cores this process may use, which is often not the whole machine.

Caches, thread pools and the checks that refuse a problem as too large all follow these figures.
"""

import math
import os
from functools import cache
from typing import NamedTuple

import psutil

from fisheral.runtime import cgroups

NEGLIGIBLE_BYTES = 2**24
"""Up to this much memory is used without a check, as reading the limits would slow small calls."""

_CACHE_SHARE = 0.25


class Memory(NamedTuple):
    """A number of free bytes, and the name of the limit that sets it, for error messages."""

    size: float
    limited_by: str


def host_memory() -> Memory:
    """Return the host memory that is left under the tightest limit on this process."""
    machine, process = psutil.virtual_memory(), psutil.Process()
    used = process.memory_info()
    # Linux kills a process when memory runs out. Other systems move idle programs to disk.
    free = machine.available if psutil.LINUX else machine.total - used.rss
    limits = [
        Memory(free, "the machine"),
        Memory(cgroups.memory_left(), "the limit of this container or batch job"),
    ]
    if psutil.LINUX:
        for kind, size, name in (
            (psutil.RLIMIT_AS, used.vms, "the limit on address space (ulimit -v)"),
            (psutil.RLIMIT_DATA, used.data, "the limit on data (ulimit -d)"),
        ):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                limits.append(Memory(limit - size, name))
    tightest = min(limits)
    return tightest._replace(size=max(0, tightest.size))


def cache_room(most: int) -> int:
    """Return the bytes that a cache may take: `most`, or a share of the free memory if less."""
    return min(most, max(NEGLIGIBLE_BYTES, int(_CACHE_SHARE * host_memory().size)))


def usable_cores() -> int:
    """Count the cores that this process may run on, or fewer if it has a quota of CPU time."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return math.ceil(min(cores, _cpu_quota()))


_cpu_quota = cache(cgroups.cpu_quota)  # it is asked for before every pass over a pool
