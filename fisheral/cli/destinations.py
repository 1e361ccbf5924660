"""Where a result may be written: never over an input, and never over somebody's work.

Users type their labels into the table of picks. So a hidden file beside each output records its
checksum, and an existing file is replaced only while it still has that checksum.
"""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fisheral.cli.workbooks import file_and_sheet
from fisheral.errors import InputError
from fisheral.files import atomically


def check_destination(path: Path | None, suffixes: tuple[str, ...], inputs: Iterable[Path]) -> None:
    """Refuse a destination that cannot or must not be written, before any work is done.

    Args:
        path: the destination, or `None` if nothing is to be written.
        suffixes: the endings that it may have.
        inputs: the files and folders that the command reads.
    """
    if path is None:
        return
    for file, _ in map(file_and_sheet, inputs):
        within = file.is_dir() and file.resolve() in path.resolve().parents
        if within or (path.exists() and file.exists() and path.samefile(file)):
            raise InputError(f"{path} would be written over the input {file}. Name another file.")
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path} must end in one of {', '.join(suffixes)}.")
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"{path} must be a file in a folder that exists.")
    _check_unedited(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write to, which becomes `path` unless that would lose a user's work."""
    with atomically(path) as draft:
        yield draft
        _check_unedited(path)  # again, as it may have been saved meanwhile
    with atomically(_checksum_file(path)) as draft:
        draft.write_bytes(_checksum(path))


def _check_unedited(path: Path) -> None:
    if path.exists() and path.stat().st_size:
        record = _checksum_file(path)
        if not record.exists() or record.read_bytes() != _checksum(path):
            reason = "has been edited" if record.exists() else "is not known to be unedited output"
            raise InputError(
                f"{path} {reason}, so it is left as it is. Name another file, or remove it."
            )


def _checksum_file(path: Path) -> Path:
    return path.with_name(f".{path.name}.fisheral")


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()
