"""The files of a saved ensemble: arrays and a JSON note, written by orbax whole or not at all."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import TYPE_CHECKING

import jax
import numpy as np

from fisheral.errors import InputError, check_version, optional
from fisheral.runtime.side_effects import logging_left_alone
from fisheral.typing import PyTree

if TYPE_CHECKING:
    from orbax.checkpoint import Checkpointer  # type: ignore[import-untyped]

VERSION = 2
_KIND = "saved ensemble"


Note = dict[str, PyTree]
"""What a save holds besides arrays. JSON returns its tuples as lists."""


@logging_left_alone()
def write(path: Path, note: Note, trees: Mapping[str, object]) -> None:
    """Write the note, and each of the named pytrees as its leaves `name-0`, `name-1` and so on.

    They go to a hidden folder first, which is renamed to `path` once it has been read back.
    """
    if jax.process_index():  # Orbax would write the folder without its arrays.
        raise InputError("Every process holds the whole ensemble: save it from process 0 alone.")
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
    arrays["note"] = np.frombuffer(text.encode(), np.uint8)
    checkpointer = _checkpointer()
    new = [folder for folder in path.absolute().parents if not folder.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Try the disk first. On a full one, orbax prints a traceback for every array.
        with TemporaryFile(dir=path.parent) as trial:
            trial.writelines(bytes(a.nbytes + 4096) for a in arrays.values())
        with TemporaryDirectory(prefix=".", dir=path.parent, ignore_cleanup_errors=True) as hidden:
            draft = Path(hidden, path.name).absolute()
            checkpointer.save(draft, arrays)
            checkpointer.restore(draft)
            draft.rename(path)
    except Exception as error:  # Orbax has no one kind of error for a full disk.
        raise InputError(
            f"Nothing was saved, since {path.parent} cannot be written to. Check that it is a "
            "folder, and that its disk has room. "
            f"{type(error).__name__}: {str(error).partition(' [')[0]}"
        ) from error
    finally:
        for folder in new:
            with suppress(OSError):  # Only an empty folder can be removed.
                folder.rmdir()


@logging_left_alone()
def read(path: Path) -> tuple[Note, dict[str, list[np.ndarray]]]:
    """Return the note, which has the format's `version`, and the leaves of each named pytree."""
    checkpointer = _checkpointer()
    try:
        arrays = checkpointer.restore(path.absolute())
        note = json.loads(arrays.pop("note").tobytes())
    except Exception as error:
        raise InputError(f"{path} does not hold a readable {_KIND}: {error}") from error
    check_version(path, note["version"], VERSION)
    arrays |= {name: np.empty(*form) for name, form in note["empty"].items()}
    trees: dict[str, list[np.ndarray]] = {}
    for name in sorted(arrays, key=lambda name: int(name.rpartition("-")[2])):
        trees.setdefault(name.rpartition("-")[0], []).append(np.asarray(arrays[name]))
    return note, trees


def _checkpointer() -> "Checkpointer":
    """Make a checkpointer for this process alone. By default it would wait for all the others."""
    orbax, host = optional("orbax.checkpoint", "networks"), jax.process_index()
    alone = orbax.options.MultiprocessingOptions(host, {host}, f"fisheral-{host}")
    handler = orbax.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return orbax.Checkpointer(handler, multiprocessing_options=alone)
