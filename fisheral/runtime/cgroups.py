"""Read the limits that Linux control groups put on this process.

Containers and batch systems use them to give a job a part of a machine. Groups are nested, and the
limit of every enclosing group applies: Slurm, for one, limits the job and not the task inside it.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PROCESS_FOLDER = Path("/proc/self")

_NO_LIMIT = 2**62
"""Version 1 writes a number above this where version 2 writes "max"."""


def memory_left() -> float:
    """Return the bytes that the tightest group still allows, or infinity if none has a limit."""
    return min(map(_memory_left_in, _groups("memory")), default=math.inf)


def cpu_quota() -> float:
    """Return how many cores' worth of time the tightest group allows, or infinity."""
    cores = math.inf
    for group in _groups("cpu"):
        words = _read(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us").split()
        # Both versions give a quota and then its period. No quota is written "max" or "-1".
        if len(words) == 2 and words[0].isdigit():
            cores = min(cores, int(words[0]) / int(words[1]))
    return cores


def _memory_left_in(group: Path) -> float:
    stats = dict(line.partition(" ")[::2] for line in _read(group, "memory.stat").splitlines())
    # Version 2 all but halts a group above memory.high. Version 1 also reports the limit of
    # enclosing groups that a container cannot see.
    limits = _read(group, "memory.max", "memory.high", "memory.limit_in_bytes").split()
    limits.append(stats.get("hierarchical_memory_limit", ""))
    limit = min((int(text) for text in limits if text.isdigit()), default=_NO_LIMIT)
    if limit >= _NO_LIMIT:
        return math.inf
    used = int(_read(group, "memory.current", "memory.usage_in_bytes").strip() or 0)
    # Cached files count as use, but the kernel drops them to make room.
    cached = sum(
        int(stats.get(f"total_{name}", stats.get(name, 0)))
        for name in ("active_file", "inactive_file", "slab_reclaimable")
    )
    return limit - max(0, used - cached)


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and its visible ancestors, in both versions."""
    group_paths = {}
    for line in _read(PROCESS_FOLDER, "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group_paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _read(PROCESS_FOLDER, "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.partition(" ")[0], filesystem.rpartition(" ")[2].split(",")
        if kind in group_paths and (kind == "cgroup2" or controller in options):
            # A container is shown only the part of the tree below `root`.
            root, folder = (Path(field.replace(r"\040", " ")) for field in mount.split(" ")[3:5])
            if group_paths[kind].is_relative_to(root):
                inner = group_paths[kind].relative_to(root)
                yield from (folder / group for group in (inner, *inner.parents))


def _read(folder: Path, *names: str) -> str:
    """Join the text of those files that can be read. Other operating systems have none of them."""
    texts = []
    for name in names:
        with suppress(OSError):
            texts.append((folder / name).read_text(errors="surrogateescape"))
    return " ".join(texts)
