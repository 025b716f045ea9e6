"""HDF5 files as trees of arrays. Reading stays inside the file, and never unpickles."""

import contextlib
import io
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rlkit.atomic import replace_file
from rlkit.errors import DatasetError
from rlkit.extras import require
from rlkit.spaces.columns import MAX_DEPTH

MAGIC = b"\x89HDF\r\n\x1a\n"
MAX_ENTRIES = 100_000
_CHUNK_BYTES = 2**20
_VARIABLE_BYTES = 64  # What Python spends on an item of variable length, at the least.


def _h5py() -> Any:
    return require("h5py", "offline", "HDF5")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Any]:
    """An open file. Whatever the HDF5 library cannot read in it becomes a `DatasetError`."""
    h5py = _h5py()
    path.open("rb").close()  # For the system's own error, if the file is missing or locked away.
    try:
        with h5py.File(path, "r") as file:
            yield file
    except DatasetError:
        raise
    except (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError) as error:
        raise DatasetError(f"it is cut off, damaged or not HDF5 ({error!s:.200}).") from error


def child(group: Any, name: str) -> Any:
    if not isinstance(name, str):
        raise DatasetError(f"the name {name!r:.80} is not UTF-8.")
    if not isinstance(group.get(name, getlink=True), _h5py().HardLink):
        raise DatasetError(f"{name!r} is missing, or is a link. Store the data in its place.")
    return group[name]


def read_tree(node: Any, reserve: Callable[[int], None], skip: str | None = None) -> Any:
    """A group as nested dicts, or a dataset as an array. `reserve` sees the size so far, first."""
    h5py, size, entries = _h5py(), 0, 0

    def read(node: Any, depth: int) -> Any:
        nonlocal size, entries
        entries += 1
        if depth > MAX_DEPTH or entries > MAX_ENTRIES:
            raise DatasetError(
                f"{node.name:.80} is past the limit of {MAX_DEPTH} levels or {MAX_ENTRIES:,} "
                "entries in a group."
            )
        if isinstance(node, h5py.Group):
            names = (name for name in node if depth or name != skip)
            return {name: read(child(node, name), depth + 1) for name in names}
        if not isinstance(node, h5py.Dataset) or node.shape is None:
            raise DatasetError(f"{node.name} is not an array.")
        if node.is_virtual or node.external:
            raise DatasetError(f"{node.name} is stored in other files. Copy it into this one.")
        dtype = node.dtype
        size += math.prod(node.shape) * (_VARIABLE_BYTES if dtype.hasobject else dtype.itemsize)
        reserve(size)
        try:
            is_text = h5py.check_string_dtype(dtype)
            values = np.asarray(node.asstr("utf-8")[()], object) if is_text else node[...]
        except (OSError, ValueError) as error:
            raise DatasetError(f"{node.name} is damaged ({error!s:.200}).") from error
        return in_native_order(values)

    return read(node, 0)


def in_native_order(values: np.ndarray) -> np.ndarray:
    dtype = values.dtype
    return values if dtype.isnative else values.astype(dtype.newbyteorder("="))


class _Sink(io.FileIO):
    """Raises a failed write only once HDF5 has closed the file, as HDF5 itself crashes on one."""

    _error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest and self._error is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._error = error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = self._error or error
            return 0

    def __exit__(self, *_: object) -> None:
        self.close()
        if self._error is not None:
            raise self._error


def write_file(path: str | os.PathLike[str], fill: Callable[[Any], None]) -> None:
    """Have `fill` write a new file, which takes the place of `path` once it is whole."""
    h5py = _h5py()

    def write(partial: BinaryIO) -> None:
        # From this version of the layout on, HDF5's own tables have checksums.
        with _Sink(partial.name, "r+") as sink, h5py.File(sink, "w", libver=("v110",) * 2) as file:
            fill(file)

    replace_file(Path(path), write)


def write_tree(group: Any, tree: dict[str, Any], compression: str | None = None) -> None:
    """Store nested dicts of numbers, with checksums, and of strings."""
    for name, values in tree.items():
        if type(values) is dict:
            write_tree(group.create_group(name), values, compression)
        elif values.dtype.hasobject:
            group.create_dataset(name, data=values, dtype=_h5py().string_dtype())
        elif not values.size:
            group.create_dataset(name, data=values)
        else:
            rows = min(len(values), max(1, _CHUNK_BYTES // values[:1].nbytes))
            chunks = (rows, *values.shape[1:])
            group.create_dataset(
                name, data=values, chunks=chunks, fletcher32=True, compression=compression
            )


def is_name(key: str) -> bool:
    """Whether a key can name an entry. A slash would make it a path."""
    return key not in ("", ".", "..") and key.isprintable() and not {"/", "\\"} & set(key)
