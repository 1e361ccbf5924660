"""Named arrays and a JSON note in a folder, written whole or not at all, with orbax."""

import errno
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import jax
import numpy as np

from fisheral.arrays import PyTree
from fisheral.errors import FisheralError, InputError, check_version, optional
from fisheral.runtime.side_effects import logging_left_alone

VERSION = 2


@logging_left_alone()
def write(path: Path, kind: str, note: dict[str, Any], **trees: PyTree) -> None:
    """Each tree is stored as its numbered leaves."""
    arrays = {
        f"{name}-{i}": np.asarray(leaf)
        for name, tree in trees.items()
        for i, leaf in enumerate(jax.tree.leaves(tree))
    }
    # Orbax refuses an array without entries, so the note describes those.
    empty = {name: (a.shape, a.dtype.name) for name, a in arrays.items() if not a.size}
    whole = {"kind": kind, "version": VERSION, "empty": empty, **note}
    text = json.dumps(whole, default=lambda number: np.asarray(number, float).tolist())
    arrays = {name: a for name, a in arrays.items() if a.size}
    _check_room(path.parent, sum(a.nbytes + 4096 for a in arrays.values()) + len(text))
    _checkpointer().save(
        path.absolute(), {"note": np.frombuffer(text.encode(), np.uint8), **arrays}
    )


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """A hidden place to write to, which becomes `path` unless something fails."""
    if jax.process_index():  # orbax would write the folder without its arrays
        raise InputError("Every process holds the whole ensemble: save it from process 0 alone.")
    new = [folder for folder in path.absolute().parents if not folder.exists()]
    hidden = path.with_name(f".{uuid.uuid4().hex}")
    try:
        hidden.mkdir(parents=True)
        yield hidden / path.name
        (hidden / path.name).rename(path)
    except FisheralError:
        raise
    except Exception as error:  # orbax has no one kind of error for a full disk
        raise InputError(
            f"Nothing was saved, since {path.parent} cannot be written to. Check that its disk has "
            f"room. {type(error).__name__}: {str(error).partition(' [')[0]}"
        ) from error
    finally:
        _remove(hidden)
        for folder in new:
            with suppress(OSError):  # only an empty folder can be removed
                folder.rmdir()


@logging_left_alone()
def read(path: str | os.PathLike[str], kind: str) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """The note, and each tree's leaves."""
    checkpointer = _checkpointer()
    try:
        arrays = checkpointer.restore(Path(path).absolute())
        note = json.loads(arrays.pop("note").tobytes())
    except Exception as error:
        raise InputError(f"{path} does not hold a readable {kind}: {error}") from error
    if note["kind"] != kind:
        raise InputError(f"{path} holds a {note['kind']}, and not a {kind}.")
    check_version(path, note["version"], VERSION)
    arrays |= {name: np.empty(*form) for name, form in note["empty"].items()}
    trees: dict[str, list[Any]] = {}
    for name in sorted(arrays, key=lambda name: int(name.rpartition("-")[2])):
        trees.setdefault(name.rpartition("-")[0], []).append(np.asarray(arrays[name]))
    return note, trees


def like(template: PyTree, leaves: list[Any]) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def _check_room(folder: Path, size: int) -> None:
    """Fail before orbax starts, which on a full disk prints a traceback for every array."""
    if hasattr(os, "posix_fallocate"):
        with TemporaryFile(dir=folder) as file:
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise


def _remove(folder: Path) -> None:
    """After one write has failed, orbax's other threads may still make the folder again."""
    with suppress(OSError):
        folder.rmdir()
    for _ in range(20):
        if not folder.exists():
            return
        shutil.rmtree(folder, ignore_errors=True)
        time.sleep(0.5)


def _checkpointer() -> Any:
    """For this process alone: by default orbax would wait for all the others."""
    orbax, host = optional("orbax.checkpoint", "networks"), jax.process_index()
    alone = orbax.options.MultiprocessingOptions(host, {host}, f"fisheral-{host}")
    handler = orbax.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return orbax.Checkpointer(handler, multiprocessing_options=alone)
