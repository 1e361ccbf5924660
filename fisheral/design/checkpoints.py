"""Keep a long run's finished parts, so that the same call resumes to the same result."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from fisheral.design.agreement import check_same_arguments
from fisheral.design.arrays import PyTree
from fisheral.design.devices import active, on_cpu
from fisheral.errors import InputError, check_version
from fisheral.files import atomically

VERSION = 1
SECONDS_BETWEEN_SAVES = 10.0

Leaves = list[np.ndarray]


@dataclass(frozen=True)
class Checkpoint:
    """A folder of finished parts, one `.npz` each. Without a folder it keeps nothing."""

    folder: Path | None = None
    fingerprint: str = ""

    @classmethod
    def of(
        cls, folder: str | os.PathLike[str] | None, identity: Callable[[], PyTree]
    ) -> "Checkpoint":
        """For the run that the arrays, text and numbers in `identity()` determine."""
        check_same_arguments(identity)
        if folder is None:
            return cls()
        active().together(_writing()(lambda: Path(folder).mkdir(parents=True, exist_ok=True)))
        digest = hashlib.blake2b(jax.__version__.encode())
        for leaf in jax.tree.leaves(identity()):
            digest.update(np.asarray(leaf).tobytes())
        return cls(Path(folder), digest.hexdigest())

    @property
    def parts(self) -> int:
        """The fewest groups to cut a device's work into. A GPU could take it all at once."""
        return 1 if self.folder is None or on_cpu() else 8

    def within(self, name: str) -> "Checkpoint":
        return Checkpoint(self.folder and self.folder / name, self.fingerprint)

    def kept(self, name: str, compute: Callable[[], Leaves]) -> Leaves:
        """Some arrays, which the first process computes if they are not there yet."""
        whole = self.stacked(
            name, [range(1)], lambda _: iter([[np.asarray(a)[None] for a in compute()]])
        )
        return [leaf[0] for leaf in whole]

    def stacked(
        self, name: str, groups: Sequence[range], compute: Callable[[list[range]], Iterator[PyTree]]
    ) -> Leaves:
        """The leaves of all groups' rows. `compute` gets this process's groups that are missing."""
        devices, total = active(), groups[-1].stop
        whole: Leaves = []
        done = np.zeros(total, bool)

        def place(rows: np.ndarray, leaves: Leaves) -> None:
            whole[:] = whole or [np.empty((total, *a.shape[1:]), a.dtype) for a in leaves]
            for column, leaf in zip(whole, leaves, strict=True):
                column[rows] = leaf[: len(rows)]
            done[rows] = True

        def own_part() -> tuple[np.ndarray, Leaves]:
            for rows, *leaves in self._read(name):
                place(rows, leaves)
            own = groups[devices.host :: devices.hosts]
            missing = [group for group in own if not done[group].all()]
            unsaved, last = [], time.monotonic()
            for group, part in zip(missing, compute(missing) if missing else (), strict=True):
                place(np.array(group), jax.tree.leaves(part))
                unsaved += list(group)
                if group is missing[-1] or time.monotonic() - last >= SECONDS_BETWEEN_SAVES:
                    self._write(name, np.array(unsaved), whole)
                    unsaved, last = [], time.monotonic()
            rows = np.array([row for group in own for row in group if devices.hosts > 1], int)
            return rows, [column[rows] for column in whole]

        for rows, leaves in devices.gather(own_part):
            if len(rows):
                place(rows, leaves)
        return whole

    def _read(self, name: str) -> Iterator[Leaves]:
        for path in sorted(self.folder.glob(f"{name}-*.npz")) if self.folder else ():
            try:
                with path.open("rb") as file:
                    version, fingerprint, *arrays = np.load(file).values()
            except Exception as error:
                raise InputError(f"{path} is not a readable checkpoint: {error}") from error
            check_version(path, int(version), VERSION)
            if fingerprint != self.fingerprint:
                raise InputError(
                    f"{self.folder} holds the checkpoint of a run with other data, settings or "
                    "library versions. Name another folder, or delete that one."
                )
            yield arrays

    def _write(self, name: str, rows: np.ndarray, whole: Leaves) -> None:
        if self.folder is not None:
            # The format has no bfloat16, and float32 holds it exactly.
            leaves = (a[rows].astype(np.float32) if a.dtype.kind == "V" else a[rows] for a in whole)
            with _writing():
                self.folder.mkdir(exist_ok=True)
                with atomically(self.folder / f"{name}-{rows[0]}-{rows[-1]}.npz") as draft:
                    np.savez(draft, VERSION, self.fingerprint, rows, *leaves)


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError) as error:
        raise InputError(
            f"checkpoint must name a folder that can be written to: {error}"
        ) from error
