"""Save the finished parts of a long run, so that the same call resumes to the same result.

A part is an `.npz` file that holds the format's version, a fingerprint, the numbers of its rows and
its arrays. The fingerprint has two digests. The one of the call's data must match. The one of the
user's code can change with an upgrade of JAX, so where it differs, some rows are computed again and
compared with the stored ones. Version 1 had a single digest, of fisheral's compiled program, and
its parts are always checked by computing again.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np

from fisheral.errors import InputError, check_version
from fisheral.files import atomically
from fisheral.runtime.agreement import arrays_in, check_same_arguments
from fisheral.runtime.devices import active
from fisheral.runtime.tuning import tuning
from fisheral.typing import PyTree

VERSION = 2
SECONDS_BETWEEN_SAVES = 10.0

Leaves = list[np.ndarray]


@dataclass(frozen=True)
class Checkpoint:
    """A folder of finished parts, with one `.npz` file for each.

    Attributes:
        folder: where the parts are kept, or `None` to keep nothing.
        data: the digest of the call's data.
        code: the digest of the user's code and the other settings.
    """

    folder: Path | None = None
    data: str = ""
    code: str = ""

    @classmethod
    def of(
        cls, folder: str | os.PathLike[str] | None, data: PyTree, code: Callable[[], PyTree]
    ) -> "Checkpoint":
        """Open the checkpoint of one call, after checking that all processes have the same data.

        Args:
            folder: where to keep the parts. It is created if need be. `None` keeps nothing.
            data: the call's arrays, sizes and seeds.
            code: returns digests of the user's functions, and descriptions of other settings.
        """
        check_same_arguments(lambda: data)
        if folder is None:
            return cls()
        active().together(_writing()(lambda: Path(folder).mkdir(parents=True, exist_ok=True)))
        return cls(Path(folder), _digest(data), _digest(code()))

    @property
    def parts(self) -> int:
        """The fewest groups into which to cut a device's work, so that some is saved early."""
        return 1 if self.folder is None else tuning().checkpoint_parts

    def within(self, name: str) -> "Checkpoint":
        """Return a checkpoint with the same fingerprint in the subfolder `name`."""
        return replace(self, folder=self.folder and self.folder / name)

    def kept(self, name: str, compute: Callable[[], Leaves]) -> Leaves:
        """Return the arrays stored as `name`, which the first process computes if they are not."""
        whole = self.stacked(
            name, [range(1)], lambda _: iter([[np.asarray(a)[None] for a in compute()]])
        )
        return [leaf[0] for leaf in whole]

    def stacked(
        self, name: str, groups: Sequence[range], compute: Callable[[list[range]], Iterator[object]]
    ) -> Leaves:
        """Assemble a result from groups of rows, computing and saving those that are not stored.

        Args:
            name: the prefix of this result's files.
            groups: consecutive ranges of row numbers from 0, which are dealt among the processes.
            compute: given some groups, yields a pytree for each, with the row as its first axis.

        Returns:
            The leaves of that pytree for all rows, in every process.

        Raises:
            InputError: if the folder holds a different run, or cannot be read or written.
        """
        devices, total = active(), groups[-1].stop
        columns: Leaves = []
        done = np.zeros(total, bool)

        def place(rows: np.ndarray, leaves: Leaves) -> None:
            columns[:] = columns or [np.empty((total, *a.shape[1:]), a.dtype) for a in leaves]
            for column, leaf in zip(columns, leaves, strict=True):
                column[rows] = leaf[: len(rows)]
            done[rows] = True

        def local_rows() -> tuple[np.ndarray, Leaves]:
            trusted = {f"{self.data} {self.code}"}
            for fingerprint, rows, leaves in self._read(name):
                if rows.max() >= total:
                    raise self._mismatch_error()
                if fingerprint not in trusted:
                    group = next(group for group in groups if rows[0] in group)
                    (part,) = compute([group])
                    if not _agree(rows, leaves, group, jax.tree.leaves(part)):
                        raise self._mismatch_error()
                    trusted.add(fingerprint)
                place(rows, leaves)
            local_groups = groups[devices.host :: devices.hosts]
            missing = [group for group in local_groups if not done[group].all()]
            unsaved, last_save = [], time.monotonic()
            for group, part in zip(missing, compute(missing) if missing else (), strict=True):
                place(np.array(group), jax.tree.leaves(part))
                unsaved += list(group)
                if group is missing[-1] or time.monotonic() - last_save >= SECONDS_BETWEEN_SAVES:
                    self._write(name, np.array(unsaved), columns)
                    unsaved, last_save = [], time.monotonic()
            rows = np.array(
                [row for group in local_groups for row in group if devices.hosts > 1], int
            )
            return rows, [column[rows] for column in columns]

        for rows, leaves in devices.gather(local_rows):
            if len(rows):
                place(rows, leaves)
        return columns

    def _mismatch_error(self) -> InputError:
        return InputError(
            f"{self.folder} holds the checkpoint of a run with other data, settings or results. "
            "Name another folder, or delete that one."
        )

    def _read(self, name: str) -> Iterator[tuple[str, np.ndarray, Leaves]]:
        for path in sorted(self.folder.glob(f"{name}-*.npz")) if self.folder else ():
            try:
                with path.open("rb") as file:
                    version, fingerprint, rows, *leaves = np.load(file).values()
            except Exception as error:
                raise InputError(f"{path} is not a readable checkpoint: {error}") from error
            check_version(path, int(version), VERSION)
            if version > 1 and str(fingerprint).split()[0] != self.data:
                raise self._mismatch_error()
            yield str(fingerprint), rows, leaves

    def _write(self, name: str, rows: np.ndarray, columns: Leaves) -> None:
        if self.folder is not None:
            # The format has no bfloat16, and float32 holds it exactly.
            leaves = (
                a[rows].astype(np.float32) if a.dtype.kind == "V" else a[rows] for a in columns
            )
            with _writing():
                self.folder.mkdir(exist_ok=True)
                with atomically(self.folder / f"{name}-{rows[0]}-{rows[-1]}.npz") as draft:
                    np.savez(draft, VERSION, f"{self.data} {self.code}", rows, *leaves)


def _digest(tree: PyTree) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for array in arrays_in(tree):
        digest.update(repr(array.shape).encode() + array.tobytes())
    return digest.hexdigest()


def _agree(rows: np.ndarray, stored: Leaves, group: range, computed: Leaves) -> bool:
    """Return whether a stored part and a computed group agree in the rows that they share."""
    if [a.shape[1:] for a in stored] != [a.shape[1:] for a in computed]:
        return False
    shared = np.isin(rows, group)
    for old, new in zip(stored, computed, strict=True):
        old, new = old[shared], np.asarray(new, old.dtype)[rows[shared] - group.start]
        tolerance = 0 if old.dtype.kind != "f" else 1e-6 if old.itemsize == 8 else 1e-3
        size = np.abs(old[np.isfinite(old)]).mean() if tolerance and np.isfinite(old).any() else 0
        if not np.allclose(new, old, tolerance, tolerance * size, equal_nan=True):
            return False
    return True


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError) as error:
        raise InputError(
            f"checkpoint must name a folder that can be written to: {error}"
        ) from error
