"""Keep a compiled program within memory, whatever a user's model needs for intermediate results.

Only the compiler knows how large those are, so its memory analysis is read before a program runs.
"""

import threading
from collections.abc import Callable
from functools import wraps
from typing import TypeVar

import jax
import numpy as np
from jax.stages import ArgInfo, Compiled, Wrapped

from fisheral.arrays import pad
from fisheral.runtime.devices import WIDE_VECTORS, Devices, check_memory, free_memory
from fisheral.runtime.tuning import tuning
from fisheral.typing import PyTree

Result = TypeVar("Result")

_SHARE = 0.4
"""The share of free memory for running programs. One may start before the last is released."""


def bytes_to_run(program: Compiled) -> int:
    """Return the memory that a compiled program needs beyond its arguments, or 0 if unknown.

    The figure is for one accelerator, or on a CPU for all of the program's devices together.
    """
    if (sizes := program.memory_analysis()) is None:
        return 0
    executable = program.runtime_executable()
    # The virtual devices of a CPU all draw on the same memory.
    sharing = len(executable.local_devices()) if executable and tuning().is_host else 1
    per_device = sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sharing * per_device


def refusing_what_cannot_fit(advice: str) -> Callable[[Wrapped], Callable[..., PyTree]]:
    """Return a decorator that makes a jitted function raise `InputError` if it would not fit.

    The message ends with `advice`. The function is lowered again at every call, so this is meant
    for long computations.
    """

    def guarded(function: Wrapped) -> Callable[..., PyTree]:
        @wraps(function)
        def run(*arguments: object) -> PyTree:
            # The call below finds this program in JAX's cache.
            needed = bytes_to_run(function.lower(*arguments).compile())
            # Other processes may run other programs, so each decides alone.
            check_memory(needed, advice, copies=1, devices=Devices())
            return function(*arguments)

        return run

    return guarded


def within_memory(
    program: Compiled, function: Callable[..., Result], devices: Devices, shared: tuple[object, ...]
) -> Callable[..., Result]:
    """Wrap a study's program so that it runs on only as many realizations at once as will fit.

    Args:
        program: `function`, compiled. It is compiled again for fewer realizations if need be.
        function: takes the `shared` arguments, and then arguments with a row for each realization.
        devices: the devices among which the realizations are split.
        shared: the arguments that all realizations have in common.

    Returns:
        A function with the same arguments and results as `program`, with results on the host.
        Threads that call it wait for each other if there is no room for all of them.
    """
    room = _SHARE * free_memory().size
    shapes = program.args_info[0][len(shared) :]
    size = full_size = jax.tree.leaves(shapes)[0].shape[0]

    def placeholder(leaf: ArgInfo) -> np.ndarray:
        return np.zeros((size, *leaf.shape[1:]), leaf.dtype)

    while (needed := bytes_to_run(program)) > room and size > devices.count:
        size = devices.count * max(1, int(size * room / needed) // devices.count)
        rows = devices.shard(jax.tree.map(placeholder, shapes))
        program = jax.jit(function).lower(*shared, *rows).compile(WIDE_VECTORS)
    check_memory(needed, "That is for one realization. Use a smaller pool or model.", copies=1)
    turns = threading.Semaphore(max(1, int(room // max(1, needed))))

    def part(rows: tuple[object, ...], start: int) -> Result:
        if size < full_size:
            rows = jax.tree.map(lambda leaf: pad(np.asarray(leaf)[start:][:size], size), rows)
        with turns:
            return jax.device_get(program(*shared, *devices.shard(rows)))

    def run(*arguments: object) -> Result:
        results = [part(arguments[len(shared) :], start) for start in range(0, full_size, size)]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:full_size], *results)

    return run
