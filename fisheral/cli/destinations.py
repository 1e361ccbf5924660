"""Where a result may be written: never over an input, and never over somebody's work.

Users type their labels into the table of picks. So a hidden file beside each output records its
checksum, and an existing file is replaced only while it still has that checksum. A file without
a record, such as a copy, is replaced only if its content shows that nothing would be lost.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fisheral.cli.workbooks import file_and_sheet
from fisheral.errors import InputError
from fisheral.files import atomically


def check_destination(path: Path | None, kinds: tuple[str, ...], inputs: Iterable[Path]) -> None:
    """Refuse a destination that cannot or must not be written, before any work is done."""
    if path is None:
        return
    for own, _ in map(file_and_sheet, inputs):
        within = own.is_dir() and own.resolve() in path.resolve().parents
        if within or (path.exists() and own.exists() and path.samefile(own)):
            raise InputError(f"{path} would be written over the input {own}. Name another file.")
    if path.suffix.lower() not in kinds:
        raise InputError(f"{path} must end in one of {', '.join(kinds)}.")
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"{path} must be a file in a folder that exists.")
    _check_unedited(path, lambda _: True)  # the content can be judged only once the result is known


@contextmanager
def replacing(path: Path, is_disposable: Callable[[Path], bool]) -> Iterator[Path]:
    """A draft to write to, which becomes `path` unless that would lose what a user has saved.

    `is_disposable` judges an existing file that has no record.
    """
    with atomically(path) as draft:
        yield draft
        checksum = _checksum(draft)
        if path.exists() and _checksum(path) != checksum:
            _check_unedited(path, is_disposable)  # again, as it may have been saved meanwhile
    with atomically(_record(path)) as draft:
        draft.write_bytes(checksum)


def _check_unedited(path: Path, is_disposable: Callable[[Path], bool]) -> None:
    if not path.exists() or not path.stat().st_size:
        return
    if _record(path).exists():
        if _record(path).read_bytes() == _checksum(path):
            return
        reason = "has been edited since fisheral wrote it"
    elif is_disposable(path):
        return
    else:
        reason = "holds something that this command did not write"
    raise InputError(f"{path} {reason}, so it is left as it is. Name another file, or remove it.")


def _record(path: Path) -> Path:
    return path.with_name(f".{path.name}.fisheral")


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()
