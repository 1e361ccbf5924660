"""Keep a long run's finished parts, so that the same call resumes to the same result."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fisheral.design.arrays import PyTree
from fisheral.errors import InputError
from fisheral.sources.networks import archive
from fisheral.sources.networks.modules import Weights
from fisheral.sources.networks.trained import Trained

SECONDS_BETWEEN_SAVES = 10.0

_KIND = "checkpoint"


@dataclass(frozen=True)
class Checkpoint:
    """A folder of finished parts. Without a folder it keeps nothing."""

    folder: Path | None = None
    fingerprint: str = ""

    @classmethod
    def of(cls, folder: str | os.PathLike[str] | None, start: Trained, *more: Any) -> "Checkpoint":
        """For the run that `start` and `more` determine, optimizer and loss included."""
        if folder is None:
            return cls()
        digest = hashlib.blake2b(start.network.identity + start.trainer.program(start.batches()))
        digest.update(repr(replace(start.recipe, loss=None, optimizer=None)).encode())
        for leaf in jax.tree.leaves((start, more)):
            digest.update(np.ascontiguousarray(leaf).data)
        return cls(Path(folder), digest.hexdigest())

    def within(self, name: str) -> "Checkpoint":
        return replace(self, folder=self.folder and self.folder / name)

    def kept(self, name: str, compute: Callable[[], list[Any]]) -> list[Any]:
        """Some arrays, computed only if they are not there yet."""
        if (found := self._read(name)) is None:
            self._write(name, found := compute())
        return found

    def warm_start(self, start: Trained, train: Callable[[Trained], Trained]) -> Trained:
        def compute() -> list[Any]:
            done = train(start)
            return jax.tree.leaves(
                (done.weights, done.scaling, done.scatter, done.memory, done.basis)
            )

        leaves, shape = self.kept("warm-start", compute), (start.weights, start.scaling, 0, 0)
        basis = leaves.pop() if len(leaves) > len(jax.tree.leaves(shape)) else None
        weights, scaling, scatter, memory = archive.like(shape, leaves)
        return replace(
            start, weights=weights, scaling=scaling, scatter=scatter, memory=memory, basis=basis
        )

    def members(
        self,
        template: Weights,
        groups: Sequence[range],
        train: Callable[[int], Iterator[Weights]],
    ) -> Weights:
        """All members' weights, stacked. `train` is told the first group that is not there yet."""
        total = groups[-1].stop
        whole = [np.empty((total, *leaf.shape), leaf.dtype) for leaf in jax.tree.leaves(template)]

        def place(first: int, leaves: list[Any]) -> int:
            for column, leaf in zip(whole, leaves, strict=True):
                column[first : first + len(leaf)] = leaf
            return first + len(leaves[0])

        saved = 0
        while saved < total and (leaves := self._read(f"members-{saved}")) is not None:
            saved = place(saved, leaves)
        first, last = sum(group.stop <= saved for group in groups), time.monotonic()
        for group, weights in zip(groups[first:], train(first), strict=True):
            done = place(group.start, jax.tree.leaves(weights))
            if done == total or time.monotonic() - last >= SECONDS_BETWEEN_SAVES:
                self._write(f"members-{saved}", [column[saved:done] for column in whole])
                saved, last = done, time.monotonic()
        return archive.like(template, whole)

    def _read(self, name: str) -> list[Any] | None:
        if self.folder is None or not (self.folder / name).exists():
            return None
        note, trees = archive.read(self.folder / name, _KIND)
        if note["fingerprint"] != self.fingerprint:
            raise InputError(
                f"{self.folder} holds the checkpoint of a run with other data, settings or library "
                "versions. Name another folder, or delete that one."
            )
        return trees["arrays"]

    def _write(self, name: str, arrays: PyTree) -> None:
        if self.folder is not None:
            archive.write(
                self.folder / name, _KIND, {"fingerprint": self.fingerprint}, arrays=arrays
            )
