"""Where work runs: this process's devices in a mesh, and the other processes that share it.

Every process runs the same steps on its own rows, and they trade small results by `gather`.
Devices never talk to each other: each runs the same pure function on its shard.
"""

import hashlib
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fisheral.arrays import PyTree, bucket
from fisheral.compat import setting
from fisheral.errors import FisheralError, InputError
from fisheral.runtime.resources import NEGLIGIBLE_BYTES, Memory, host_memory, usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

WIDE_VECTORS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
"""XLA leaves half of a CPU's vector width unused unless it is asked."""

_BYTES_A_THREAD = 2**28
"""Room for a thread's stack and heap, and for its work on a chunk of the usual size."""


@dataclass(frozen=True)
class Devices:
    """`mesh` has one axis and only this process's devices. `None` is JAX's default device."""

    mesh: Mesh | None = None
    host: int = 0
    hosts: int = 1

    @classmethod
    def of(cls, mesh: Any) -> "Devices":
        if mesh is None:
            return cls()
        if not isinstance(mesh, Mesh):
            raise InputError(
                "mesh must be a jax.sharding.Mesh, such as jax.make_mesh((jax.device_count(),), "
                f"('all',)); got {mesh!r}."
            )
        held = Counter(device.process_index for device in mesh.devices.flat)
        local = Mesh(np.array(mesh.local_devices), ("rows",)) if mesh.local_devices else None
        if local is not None and len(held) == 1:
            return cls(local)
        if len(held) < jax.process_count() or len(set(held.values())) > 1:
            raise InputError(
                "mesh must hold this process's devices alone, or equally many of every process's; "
                f"by process it holds {dict(held)}."
            )
        return cls(local, jax.process_index(), len(held))

    @property
    def count(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def is_host(self) -> bool:
        """Whether NumPy could do their work as well."""
        return self.mesh is None and on_cpu()

    @property
    def alone(self) -> "Devices":
        """Without the other processes."""
        return replace(self, host=0, hosts=1)

    def share(self, total: int) -> range:
        """This process's part of `total` items."""
        return range(total * self.host // self.hosts, total * (self.host + 1) // self.hosts)

    def groups(self, total: int, most: int, threads: int = 1) -> list[range]:
        """Even groups of jobs, with up to `most` for each device, that keep everyone busy."""
        # Processes that cut the jobs differently would leave some undone.
        most, threads = map(min, zip(*self.gather(lambda: (most, threads)), strict=True))
        lanes = threads * self.count * self.hosts
        size = self.count * -(-total // (lanes * -(-total // (max(1, most) * lanes))))
        return [range(start, min(start + size, total)) for start in range(0, total, size)]

    def padded(self, size: int) -> int:
        """The next size that the devices can share equally."""
        return self.count * -(-size // self.count)

    def shard(self, tree: PyTree) -> PyTree:
        """On the devices, with rows dealt among them."""
        return jax.device_put(tree, self.mesh and NamedSharding(self.mesh, _spec(0)))

    def copy(self, tree: PyTree) -> PyTree:
        """Whole on each device."""
        return jax.device_put(tree, self.mesh and NamedSharding(self.mesh, _spec(None)))

    def split(self, function: Callable[..., Any], in_axes: Any, out_axes: Any) -> Any:
        """`function` on each device's shard, inside `jit`. An axis of `None` is not split."""
        if self.mesh is None:
            return function
        ins, outs = jax.tree.map(_spec, (in_axes, out_axes), is_leaf=lambda axis: axis is None)
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=ins, out_specs=outs, check_vma=False
        )

    def gather(self, work: Callable[[], Result], about: Any = None) -> list[Result]:
        """Every process's result. An error in one is raised in all, so that none waits.

        They must all be at the same step, and agree on `about`. During `work` each is alone.
        """
        if self.hosts == 1:
            return [work()]
        step = getattr(work, "__qualname__", ""), hashlib.blake2b(pickle.dumps(about)).digest()
        try:
            with using(active().alone):
                own: Any = work()
        except FisheralError as error:
            own = error
        except Exception as error:
            _exchange((step, FisheralError(f"Process {self.host} failed with {error!r}.")))
            raise
        steps, results = zip(*_exchange((step, own)), strict=True)
        for result in results:
            if isinstance(result, FisheralError):
                raise result
        if len(set(steps)) > 1:
            raise InputError(
                "The processes have parted ways. Give them the same arguments and hardware."
            )
        return list(results)

    def together(self, work: Callable[[], Result]) -> Result:
        """This process's own result, once all have theirs."""
        found: list[Result] = []
        self.gather(lambda: found.append(work()))
        return found[0]

    def joined(self, work: Callable[[], PyTree], about: Any = None) -> PyTree:
        """Every process's rows, one after the other."""
        parts = self.gather(work, about)
        return parts[0] if len(parts) == 1 else jax.tree.map(lambda *p: np.concatenate(p), *parts)

    def fetch(
        self, positions: np.ndarray, own: range, read: Callable[[np.ndarray], PyTree]
    ) -> PyTree:
        """The rows at `positions`, of which each process reads those in its `own` range."""
        if self.hosts == 1:
            return read(positions)
        mine = np.flatnonzero((positions >= own.start) & (positions < own.stop))
        about = positions.astype(np.int64).tobytes()
        places, rows = self.joined(lambda: (mine, read(positions[mine])), about)
        return jax.tree.map(lambda column: column[np.argsort(places)], rows)


def sharded(in_axes: Any, out_axes: Any) -> Callable[[Callable[..., Any]], Any]:
    """`jit` a function of a chunk. It gains a first argument: the `Devices` to split it over."""

    def compiled(function: Callable[..., Any]) -> Any:
        def run(devices: Devices, *arguments: Any) -> Any:
            return devices.split(function, in_axes, out_axes)(*arguments)

        run.__name__ = function.__name__
        return jax.jit(run, static_argnums=0, compiler_options=WIDE_VECTORS)

    return compiled


_ACTIVE = ContextVar("devices", default=Devices())  # noqa: B039
active = _ACTIVE.get


@contextmanager
def using(devices: Devices) -> Iterator[Devices]:
    """Make these the `active` devices, for the length of a public call.

    If memory runs out all the same, as when something else takes it, the error names the limit.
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


def default_device() -> Any:
    chosen = setting("jax_default_device")
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def on_cpu() -> bool:
    return default_device().platform == "cpu"


@contextmanager
def on_host(wanted: bool = True) -> Iterator[None]:
    """Compute on the CPU, for small steps that the host reads at once or that need float64."""
    platforms = setting("jax_platforms")
    if not wanted or on_cpu() or (platforms and "cpu" not in platforms):
        yield
    else:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            yield


def lacks_float64() -> bool:
    """A TPU emulates it, slowly, and has no decompositions in it."""
    return default_device().platform == "tpu"


def device_memory(free: bool = False) -> int:
    """The bytes that an accelerator has, or has `free`. For a CPU, what is left on the host."""
    stats = default_device().memory_stats() or {}
    if not stats.get("bytes_limit"):
        return int(host_memory().size)
    return stats["bytes_limit"] - free * stats.get("bytes_in_use", 0)


def free_memory() -> Memory:
    """What is left where JAX computes."""
    return host_memory() if on_cpu() else Memory(device_memory(free=True), "the device")


def check_memory(
    needed: float,
    advice: str,
    on_device: bool = True,
    copies: int = 2,
    devices: Devices | None = None,
) -> None:
    """Refuse at once what would not fit. By default there must be room for a working copy too.

    If one process of `devices`, or else of the active ones, lacks the room, all refuse.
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
    """How many programs to keep in flight: on a CPU, XLA runs one's small loops on one core."""
    return max(1, min(usable_cores(), 64) // active().count) if on_cpu() else 2


def thread_map(
    job: Callable[[Item], Result],
    items: Iterable[Item],
    x64: bool = False,
    most: int = 64,
    job_bytes: int = 0,
) -> Iterator[Result]:
    """`map` in up to `most` threads, with results on the host.

    There are no more threads than there is memory for, if each job takes `job_bytes` of it and a
    few copies of its item.
    """
    items, device = iter(items), default_device()
    first = list(islice(items, 2))
    workers = min(most, thread_count()) if len(first) > 1 else 1
    if workers > 1:
        item_bytes = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(first[0]))
        each = _BYTES_A_THREAD + 8 * item_bytes + job_bytes
        workers = max(1, min(workers, int(host_memory().size // each)))
    # A GPU's default of TF32 would swamp the small differences that error bars are made of.
    products = setting("jax_default_matmul_precision") or "highest"

    def run(item: Item) -> Result:
        # JAX's scopes do not reach other threads.
        with (
            jax.enable_x64(x64),
            jax.default_device(device),
            jax.default_matmul_precision(products),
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


def _exchange(item: Any) -> list[Any]:
    """As bytes, which keep their float64 and int64 on any device."""
    from jax.experimental.multihost_utils import process_allgather

    data = np.frombuffer(pickle.dumps(item), np.uint8)
    with jax.enable_x64(False):
        digits = process_allgather(np.array([len(data)], np.int64).view(np.uint8))
        lengths = np.ascontiguousarray(digits).view(np.int64).ravel()
        parts = process_allgather(np.pad(data, (0, bucket(int(lengths.max()), 4096) - len(data))))
    return [pickle.loads(part[:n].tobytes()) for part, n in zip(parts, lengths, strict=True)]
