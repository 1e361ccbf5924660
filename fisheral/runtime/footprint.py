"""Keep a compiled program within memory, whatever a user's model needs for its intermediate steps.

Nothing but the compiler knows how large those are, so it is asked before the program runs.
"""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import numpy as np

from fisheral.arrays import PyTree, pad
from fisheral.runtime.devices import WIDE_VECTORS, Devices, check_memory, free_memory, on_cpu

_SHARE = 0.4
"""The share of free memory for running programs. One may start before the last has let go."""


def bytes_to_run(program: Any) -> int:
    """What a compiled program takes beyond its arguments: on one accelerator, or on the host."""
    if (sizes := program.memory_analysis()) is None:
        return 0
    # The virtual devices of a CPU all draw on the same memory.
    sharing = len(program.runtime_executable().local_devices()) if on_cpu() else 1
    own = sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sharing * own


def refusing_what_cannot_fit(advice: str) -> Callable[[Any], Callable[..., Any]]:
    """Make a function under `jit` check its memory before it runs. It is for long computations."""

    def guarded(function: Any) -> Callable[..., Any]:
        @wraps(function)
        def run(*arguments: Any) -> Any:
            # The call below finds this program in JAX's cache.
            needed = bytes_to_run(function.lower(*arguments).compile())
            # Other processes may run other programs, so each decides alone.
            check_memory(needed, advice, copies=1, devices=Devices())
            return function(*arguments)

        return run

    return guarded


def within_memory(
    program: Any, function: Callable[..., PyTree], devices: Devices, shared: tuple[PyTree, ...]
) -> Callable[..., PyTree]:
    """Run `program`, which is `function` compiled, on as many realizations at once as will fit.

    Both take the `shared` arguments and then some with a row for each realization, and so does
    what is returned. It makes threads wait for each other if there is no room for all of them.
    """
    room, shapes = _SHARE * free_memory().size, program.args_info[0][len(shared) :]
    size = whole = jax.tree.leaves(shapes)[0].shape[0]

    def blank(leaf: Any) -> np.ndarray:
        return np.zeros((size, *leaf.shape[1:]), leaf.dtype)

    while (needed := bytes_to_run(program)) > room and size > devices.count:
        size = devices.count * max(1, int(size * room / needed) // devices.count)
        rows = devices.shard(jax.tree.map(blank, shapes))
        program = jax.jit(function).lower(*shared, *rows).compile(WIDE_VECTORS)
    check_memory(needed, "That is for one realization. Use a smaller pool or model.", copies=1)
    turns = threading.Semaphore(max(1, int(room // max(1, needed))))

    def part(rows: PyTree, start: int) -> PyTree:
        if size < whole:
            rows = jax.tree.map(lambda leaf: pad(np.asarray(leaf)[start:][:size], size), rows)
        with turns:
            return jax.device_get(program(*shared, *devices.shard(rows)))

    def run(*arguments: PyTree) -> PyTree:
        found = [part(arguments[len(shared) :], start) for start in range(0, whole, size)]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:whole], *found)

    return run
