"""Where work runs: this process's devices and threads, and the other processes that share a call.

Every process runs the same steps on its own rows of a pool, and they exchange small results through
`Devices.gather`. Devices never communicate: each runs the same pure function on its shard.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import TypeAlias, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fisheral.compat import setting
from fisheral.errors import InputError
from fisheral.runtime.hosts import gather_results
from fisheral.runtime.resources import NEGLIGIBLE_BYTES, Memory, host_memory, usable_cores
from fisheral.runtime.tuning import default_device, tuning
from fisheral.typing import Positions

Item = TypeVar("Item")
Result = TypeVar("Result")
Tree = TypeVar("Tree")

Axes: TypeAlias = int | tuple[object, ...] | None
"""The axis along which each argument or result is split, or `None` if each device has it all."""

WIDE_VECTORS: dict[str, str | bool] = {"xla_cpu_prefer_vector_width": "512"}
"""Compiler options without which XLA leaves half of a CPU's vector width unused."""

_BYTES_PER_THREAD = 2**28
"""The memory for a thread's stack and heap, and for its work on a chunk of the usual size."""


@dataclass(frozen=True)
class Devices:
    """The devices that this process computes on, and its place among the cooperating processes.

    Attributes:
        mesh: this process's devices along one axis, or `None` for JAX's default device.
        host: the index of this process.
        hosts: the number of processes that share the work.
    """

    mesh: Mesh | None = None
    host: int = 0
    hosts: int = 1

    @classmethod
    def of(cls, mesh: object) -> "Devices":
        """Check the `mesh` argument of a public call, and find this process's part of it."""
        if mesh is None:
            return cls()
        if not isinstance(mesh, Mesh):
            raise InputError(
                "mesh must be a jax.sharding.Mesh, such as jax.make_mesh((jax.device_count(),), "
                f"('all',)); got {mesh!r}."
            )
        per_process = Counter(device.process_index for device in mesh.devices.flat)
        local = Mesh(np.array(mesh.local_devices), ("rows",)) if mesh.local_devices else None
        if local is not None and len(per_process) == 1:
            return cls(local)
        if len(per_process) < jax.process_count() or len(set(per_process.values())) > 1:
            raise InputError(
                "mesh must hold this process's devices alone, or equally many of every process's; "
                f"by process it holds {dict(per_process)}."
            )
        return cls(local, jax.process_index(), len(per_process))

    @property
    def count(self) -> int:
        """The number of devices in this process."""
        return 1 if self.mesh is None else self.mesh.size

    @property
    def is_host(self) -> bool:
        """Whether the work runs on the CPU without a mesh, so that NumPy could do it as well."""
        return self.mesh is None and tuning().is_host

    @property
    def alone(self) -> "Devices":
        """The same devices, without the other processes."""
        return replace(self, host=0, hosts=1)

    def share(self, total: int) -> range:
        """Return this process's contiguous part of `total` items."""
        return range(total * self.host // self.hosts, total * (self.host + 1) // self.hosts)

    def groups(self, total: int, most: int, threads: int = 1) -> list[range]:
        """Cut `total` jobs into even groups that keep all processes, devices and threads busy.

        A group has at most `most` jobs for each device. Every process gets the same list.
        """
        # Processes that cut the jobs differently would leave some undone.
        most, threads = map(min, zip(*self.gather(lambda: (most, threads)), strict=True))
        workers = threads * self.count * self.hosts
        size = self.count * -(-total // (workers * -(-total // (max(1, most) * workers))))
        return [range(start, min(start + size, total)) for start in range(0, total, size)]

    def padded(self, size: int) -> int:
        """Round `size` up to a multiple of the number of devices."""
        return self.count * -(-size // self.count)

    def shard(self, tree: Tree) -> Tree:
        """Put arrays on the devices, split along their first axis."""
        return jax.device_put(tree, self.mesh and NamedSharding(self.mesh, _spec(0)))

    def copy(self, tree: Tree) -> Tree:
        """Put a whole copy of the arrays on each device."""
        return jax.device_put(tree, self.mesh and NamedSharding(self.mesh, _spec(None)))

    def split(
        self, function: Callable[..., Result], in_axes: Axes, out_axes: Axes
    ) -> Callable[..., Result]:
        """Wrap `function` so that, inside `jit`, each device runs it on its own shard.

        `in_axes` and `out_axes` name the split axis of each argument and result, or `None`.
        """
        if self.mesh is None:
            return function
        ins, outs = jax.tree.map(_spec, (in_axes, out_axes), is_leaf=lambda axis: axis is None)
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=ins, out_specs=outs, check_vma=False
        )

    def gather(self, work: Callable[[], Result], about: object = None) -> list[Result]:
        """Run `work` in every process, and return all their results in order of process.

        An error in one process is raised in all, so that none is left waiting. All must be at the
        same step and pass the same `about`. While `work` runs, the active devices are `alone`.
        """
        if self.hosts == 1:
            return [work()]
        step = getattr(work, "__qualname__", ""), about
        return gather_results(using(active().alone)(work), step, self.host)

    def together(self, work: Callable[[], Result]) -> Result:
        """Run `work` in every process, and return this one's result once all have finished."""
        results: list[Result] = []
        self.gather(lambda: results.append(work()))
        return results[0]

    def joined(self, work: Callable[[], Tree], about: object = None) -> Tree:
        """Like `gather`, but concatenate the processes' arrays along their first axis."""
        parts = self.gather(work, about)
        return parts[0] if len(parts) == 1 else jax.tree.map(lambda *p: np.concatenate(p), *parts)

    def fetch(self, positions: Positions, span: range, read: Callable[[Positions], Tree]) -> Tree:
        """Return the rows at `positions` in every process. Each reads those in its own `span`."""
        if self.hosts == 1:
            return read(positions)
        local = np.flatnonzero((positions >= span.start) & (positions < span.stop))
        about = positions.astype(np.int64).tobytes()
        places, rows = self.joined(lambda: (local, read(positions[local])), about)
        return jax.tree.map(lambda column: column[np.argsort(places)], rows)


def sharded(in_axes: Axes, out_axes: Axes) -> Callable[[Callable[..., object]], jax.stages.Wrapped]:
    """Return a decorator that compiles a function of a chunk; see `Devices.split` for the axes.

    The compiled function takes one more argument, in first place: the `Devices` to split it over.
    """

    def compiled(function: Callable[..., object]) -> jax.stages.Wrapped:
        def run(devices: Devices, *arguments: object) -> object:
            return devices.split(function, in_axes, out_axes)(*arguments)

        run.__name__ = function.__name__
        return jax.jit(run, static_argnums=0, compiler_options=WIDE_VECTORS)

    return compiled


_ACTIVE = ContextVar("devices", default=Devices())  # noqa: B039
active = _ACTIVE.get


@contextmanager
def using(devices: Devices) -> Iterator[Devices]:
    """Make these the `active` devices for the duration of a public call.

    If memory runs out despite the checks, as when another program takes it, the error is turned
    into an `InputError` that names the limit.
    """
    token = _ACTIVE.set(devices)
    try:
        with jax.set_mesh(None):
            yield devices
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        left = host_memory() if isinstance(error, MemoryError) else free_memory()
        raise InputError(
            f"This needs more memory than {left.limited_by} leaves. Allow more, or make the "
            f"problem smaller. {error}"
        ) from error
    finally:
        _ACTIVE.reset(token)


@contextmanager
def on_host(wanted: bool = True) -> Iterator[None]:
    """Compute on the CPU, for small steps that the host reads at once or that need float64.

    This does nothing if not `wanted`, or if JAX's settings exclude the CPU.
    """
    platforms = setting("jax_platforms")
    if not wanted or tuning().is_host or (platforms and "cpu" not in platforms):
        yield
    else:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            yield


def device_memory(free: bool = False) -> int:
    """Return an accelerator's total or `free` bytes. For a CPU, return the host's free bytes."""
    stats = default_device().memory_stats() or {}
    if not stats.get("bytes_limit"):
        return int(host_memory().size)
    return stats["bytes_limit"] - free * stats.get("bytes_in_use", 0)


def free_memory() -> Memory:
    """Return the memory that is left where JAX computes."""
    return host_memory() if tuning().is_host else Memory(device_memory(free=True), "the device")


def check_memory(
    needed: float,
    advice: str,
    on_device: bool = True,
    copies: int = 2,
    devices: Devices | None = None,
) -> None:
    """Raise `InputError` in advance if an allocation would not fit in memory.

    Args:
        needed: its size in bytes.
        advice: what the message tells the user to do.
        on_device: whether it is made where JAX computes, and not on the host.
        copies: how many copies must fit. The default leaves room for a working copy.
        devices: the processes that all raise if one lacks the room; by default the active ones.
    """

    def check() -> None:
        left = free_memory() if on_device else host_memory()
        if copies * needed > left.size:
            raise InputError(
                f"This needs about {_gigabytes(copies * needed)}, and {left.limited_by} leaves "
                f"{_gigabytes(left.size)}. {advice}"
            )

    if copies * needed > NEGLIGIBLE_BYTES:
        (devices or active()).gather(check)


def thread_count() -> int:
    """Return how many programs to run at once. On a CPU, XLA gives a small loop only one core."""
    return max(1, min(usable_cores(), 64) // active().count) if tuning().is_host else 2


def thread_map(
    job: Callable[[Item], Result],
    items: Iterable[Item],
    x64: bool = False,
    most: int = 64,
    job_bytes: int = 0,
) -> Iterator[Result]:
    """Apply `job` to the items in threads, and yield the results in order, on the host.

    Args:
        job, items: as for `map`.
        x64: whether JAX may use float64 in the threads.
        most: the most threads to use. There are fewer if cores or memory are short.
        job_bytes: the memory that a job needs besides a few copies of its item.
    """
    items, device = iter(items), default_device()
    first = list(islice(items, 2))
    workers = min(most, thread_count()) if len(first) > 1 else 1
    if workers > 1:
        item_bytes = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(first[0]))
        bytes_per_job = _BYTES_PER_THREAD + 8 * item_bytes + job_bytes
        workers = max(1, min(workers, int(host_memory().size // bytes_per_job)))
    # A GPU's default of TF32 would swamp the small differences that error bars are made of.
    matmul_precision = setting("jax_default_matmul_precision") or "highest"

    def run(item: Item) -> Result:
        # JAX's scopes do not reach other threads.
        with (
            jax.enable_x64(x64),
            jax.default_device(device),
            jax.default_matmul_precision(matmul_precision),
        ):
            return jax.device_get(job(item))

    threads, items = ThreadPoolExecutor(workers), chain(first, items)
    try:
        waiting = [threads.submit(run, item) for item in islice(items, 2 * workers)]
        while waiting:
            waiting += [threads.submit(run, item) for item in islice(items, 1)]
            yield waiting.pop(0).result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.{0 if size >= 1e10 else 2}f} GB"


def _spec(axis: int | None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "rows")
