"""The files of a saved ensemble: arrays and a JSON note, written by orbax whole or not at all."""

import errno
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, TypedDict

import jax
import numpy as np

from fisheral.errors import FisheralError, InputError, check_version, optional
from fisheral.models.inputs import Leaf
from fisheral.runtime.side_effects import logging_left_alone
from fisheral.tables.columns import Levels
from fisheral.typing import PyTree

if TYPE_CHECKING:
    from orbax.checkpoint import Checkpointer  # type: ignore[import-untyped]

VERSION = 2
_KIND = "saved ensemble"


class Note(TypedDict):
    """What a save holds besides arrays. JSON returns its tuples as lists.

    Attributes:
        x, params, state: the forms of the table and of the weights, as Python literals. One that
            has containers of the user's own is `None`. Format 1 has no `state`.
        weights: the name and the shape of each array of weights.
        fields, levels, order: those of the network's `Inputs`.
        recipe: the user's settings for training, apart from code.
        likelihood: the name of the likelihood's class.
        options: the arguments that the user gave to it, or `None` if the class is the user's own.
        own: which of "loss" and "optimizer" were the user's own.
    """

    x: str
    params: str | None
    state: str | None
    weights: list[str]
    fields: tuple[Leaf, ...]
    levels: Levels
    order: tuple[int, ...] | None
    recipe: dict[str, PyTree]
    likelihood: str
    options: dict[str, PyTree] | None
    own: list[str]


@logging_left_alone()
def write(path: Path, note: Note, trees: Mapping[str, object]) -> None:
    """Write the note, and each of the named pytrees as its leaves `name-0`, `name-1` and so on."""
    arrays = {
        f"{name}-{i}": np.asarray(leaf)
        for name, tree in trees.items()
        for i, leaf in enumerate(jax.tree.leaves(tree))
    }
    # Orbax refuses an array without entries, so the note describes those.
    empty = {name: (a.shape, a.dtype.name) for name, a in arrays.items() if not a.size}
    whole = {"kind": _KIND, "version": VERSION, "empty": empty, **note}
    text = json.dumps(whole, default=lambda number: np.asarray(number, float).tolist())
    arrays = {name: a for name, a in arrays.items() if a.size}
    _check_room(path.parent, sum(a.nbytes + 4096 for a in arrays.values()) + len(text))
    _checkpointer().save(
        path.absolute(), {"note": np.frombuffer(text.encode(), np.uint8), **arrays}
    )


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Give a hidden place to write to, which is renamed to `path` unless something fails."""
    if jax.process_index():  # Orbax would write the folder without its arrays.
        raise InputError("Every process holds the whole ensemble: save it from process 0 alone.")
    new = [folder for folder in path.absolute().parents if not folder.exists()]
    hidden = path.with_name(f".{uuid.uuid4().hex}")
    try:
        hidden.mkdir(parents=True)
        yield hidden / path.name
        (hidden / path.name).rename(path)
    except FisheralError:
        raise
    except Exception as error:  # Orbax has no one kind of error for a full disk.
        raise InputError(
            f"Nothing was saved, since {path.parent} cannot be written to. Check that its disk has "
            f"room. {type(error).__name__}: {str(error).partition(' [')[0]}"
        ) from error
    finally:
        _remove(hidden)
        for folder in new:
            with suppress(OSError):  # Only an empty folder can be removed.
                folder.rmdir()


@logging_left_alone()
def read(path: Path) -> tuple[int, Note, dict[str, list[np.ndarray]]]:
    """Return the format's version, the note, and the leaves of each named pytree."""
    checkpointer = _checkpointer()
    try:
        arrays = checkpointer.restore(path.absolute())
        note = json.loads(arrays.pop("note").tobytes())
    except Exception as error:
        raise InputError(f"{path} does not hold a readable {_KIND}: {error}") from error
    if note["kind"] != _KIND:
        raise InputError(f"{path} holds a {note['kind']}, and not a {_KIND}.")
    check_version(path, note["version"], VERSION)
    arrays |= {name: np.empty(*form) for name, form in note["empty"].items()}
    trees: dict[str, list[np.ndarray]] = {}
    for name in sorted(arrays, key=lambda name: int(name.rpartition("-")[2])):
        trees.setdefault(name.rpartition("-")[0], []).append(np.asarray(arrays[name]))
    return note["version"], note, trees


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
    """Remove a folder repeatedly, since after a failed write orbax's threads may make it again."""
    with suppress(OSError):
        folder.rmdir()
    for _ in range(20):
        if not folder.exists():
            return
        shutil.rmtree(folder, ignore_errors=True)
        time.sleep(0.5)


def _checkpointer() -> "Checkpointer":
    """Make a checkpointer for this process alone. By default it would wait for all the others."""
    orbax, host = optional("orbax.checkpoint", "networks"), jax.process_index()
    alone = orbax.options.MultiprocessingOptions(host, {host}, f"fisheral-{host}")
    handler = orbax.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return orbax.Checkpointer(handler, multiprocessing_options=alone)
