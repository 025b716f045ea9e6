"""Replace a file so that a kill, a power cut or a full disk leaves the old one or the new one."""

import contextlib
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_SUFFIX = ".rlkit-partial"


def replace_file(path: Path, write: Callable[[BinaryIO], None]) -> None:
    """Have `write` fill a new file beside `path`, then sync it and rename it into place.

    A file that was there keeps its mode. An `OSError` from the system names `path`.
    """
    with naming(path):
        _replace(Path(os.path.realpath(path)), write)


def replace_bytes(path: Path, data: bytes) -> None:
    replace_file(path, lambda file: file.writelines([data]))


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """An `OSError` from the system, such as that of a full disk, names `path`."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def _replace(path: Path, write: Callable[[BinaryIO], None]) -> None:
    if path.exists() and not path.is_file():
        raise OSError("it is a folder or a device; give the name of a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    # First, because the leftovers may be what fills the disk.
    _remove_leftovers(path.parent)
    partial, file = _create_partial(path.parent)
    try:
        with file:
            if path.exists():  # before any data, so that a private file is never open to others
                shutil.copymode(path, partial)
            write(file)
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # which cannot rename an open file
                file.close()
            os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
    _sync_folder(path.parent)


def _create_partial(folder: Path) -> tuple[Path, BinaryIO]:
    """Open a new file under a lock, which tells other savers that its writer is alive."""
    while True:
        partial = folder / f".{secrets.token_hex(8)}{_SUFFIX}"
        file = partial.open("xb")
        with contextlib.suppress(OSError):  # some network file systems have no locks
            lock(file, wait=True)
        if partial.exists():  # another saver can take it for a leftover until it is locked
            return partial, file
        file.close()


def _remove_leftovers(folder: Path) -> None:
    for partial in folder.glob(f".*{_SUFFIX}"):
        with contextlib.suppress(OSError), partial.open("r+b") as file:
            lock(file, wait=False)
            if sys.platform == "win32":  # which refuses to remove a file that anyone has open
                file.close()
            partial.unlink()


def unlock(file: BinaryIO) -> None:
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_UN)


def lock(file: BinaryIO, wait: bool) -> None:
    """An advisory lock, which the system drops if the process dies. Windows has none."""
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _sync_folder(folder: Path) -> None:
    # Makes the rename survive a power cut. Not every system can open or sync a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
