"""Buffers in HDF5: numeric columns as datasets that any tool reads, the rest as a checkpoint."""

import os
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import numpy as np

from rlkit import checkpoint
from rlkit.data import hdf5
from rlkit.data.batch.leaves import NUMERIC_KINDS
from rlkit.data.buffers.memory import check_fits, memory_limit
from rlkit.data.buffers.reading import ReadableBuffer
from rlkit.data.buffers.store import Store
from rlkit.data.buffers.table import FIXED
from rlkit.errors import CheckpointError, DatasetError
from rlkit.spaces import Columns, allocate, leaves

STATE = "rlkit_buffer"
VERSION = 1


def save(buffer: ReadableBuffer, path: str | os.PathLike[str], compression: str | None) -> None:
    if compression not in (None, "gzip", "lzf"):
        raise ValueError(f'compression must be None, "gzip" or "lzf", not {compression!r}.')
    store = buffer._store
    whole, slots = store.table.columns, _used(store)
    arrays, rest, names = _split(whole, slots, store.size)
    # Loading checks the cursors against rewards and flags, so those stay in the checkpoint too.
    rest |= {key: whole[key] for key, dtype in FIXED.items() if dtype and whole}
    store.table.columns = rest
    try:
        state = checkpoint.save(buffer, meta={"version": VERSION, "columns": names})
    finally:
        store.table.columns = whole
    arrays[STATE] = np.frombuffer(state, np.uint8)
    try:
        hdf5.write_file(path, lambda file: hdf5.write_tree(file, arrays, compression))
    except OSError as error:
        raise CheckpointError(
            f"Cannot save {path}: {error}. Whatever was there before is unchanged."
        ) from error


def load(path: str | os.PathLike[str], objects: dict[str, Any]) -> Any:
    try:
        with hdf5.reading(Path(path)) as file:
            tree = read_entries(file, _reserve)
        return rebuild(tree, lambda saved: saved.build(**objects))
    except (DatasetError, CheckpointError, OSError) as error:
        raise CheckpointError(f"Cannot load {path}: {error}") from error


def _reserve(size: int) -> None:
    if (limit := memory_limit()) is not None and size > limit:
        raise DatasetError(
            f"its columns take at least {size:,} bytes, but this process may use {limit:,}. Load "
            "it where there is more memory."
        )


def read_entries(file: Container[str], reserve: Callable[[int], None]) -> dict[str, Any]:
    if STATE not in file:
        raise DatasetError(
            "save_hdf5 did not write it. For datasets, call rlkit.offline.read_dataset."
        )
    return hdf5.read_tree(file, reserve)


def rebuild(tree: dict[str, Any], build: Callable[[checkpoint.Checkpoint], Any]) -> Any:
    with checkpoint.read(np.asarray(tree.pop(STATE)).tobytes()) as saved:
        meta = saved.meta if type(saved.meta) is dict else {}
        if meta.get("version") != VERSION:
            raise DatasetError(
                f"it has buffer version {meta.get('version')!r:.40}, and this rlkit reads version "
                f"{VERSION}. Upgrade rlkit."
            )
        buffer = build(saved)
    store = getattr(buffer, "_store", None)
    if not isinstance(store, Store):
        raise DatasetError("it holds no buffer.")
    used = _used(store)
    row_bytes = sum(array[:1].nbytes for array in leaves(tree) if array.ndim)
    check_fits(row_bytes * store.size, store.size)
    columns = store.table.columns
    _join(columns, tree, meta.get("columns"), used, store.size, "")
    if columns and (columns["done"] != columns["terminated"] | columns["truncated"]).any():
        raise DatasetError("'done' is not 'terminated' or 'truncated' in every row.")
    store.table.replace(dict(columns))
    return buffer


def _used(store: Store) -> np.ndarray:
    return np.sort(store.stored())


def _split(columns: dict[str, Columns], slots: np.ndarray, size: int) -> tuple[Any, Any, Any]:
    """The used rows for HDF5, the columns with stand-ins for those, and the dtypes of those."""
    arrays, rest, names = {}, dict(columns), {}
    for key, column in columns.items():
        if not hdf5.is_name(key) or key == STATE:
            continue
        if type(column) is dict:
            arrays[key], rest[key], names[key] = _split(column, slots, size)
        elif column.dtype.kind in NUMERIC_KINDS:
            from_start = not len(slots) or slots[-1] == len(slots) - 1
            arrays[key] = column[: len(slots)] if from_start else column[slots]
            rest[key], names[key] = np.zeros((size, 0), bool), (column.dtype, column.shape[1:])
    return arrays, rest, names


def _join(columns: Any, tree: Any, names: Any, slots: np.ndarray, size: int, path: str) -> None:
    if {type(columns), type(tree), type(names)} != {dict} or names.keys() - columns:
        raise DatasetError(f"the column {path.rstrip('/')!r} is missing or damaged.")
    if unknown := tree.keys() - names.keys():
        raise DatasetError(f"the buffer has no column {path + min(unknown)!r}.")
    for key, expected in names.items():
        values: Any = tree.get(key)
        if type(expected) is dict:
            _join(columns[key], values, expected, slots, size, f"{path}{key}/")
            continue
        fixed = columns[key] if FIXED.get(path + key) else None
        fits = type(values) is np.ndarray and values.shape[:1] == slots.shape
        found = (values.dtype, values.shape[1:]) if fits else None
        if not fits or found != expected or values.dtype.kind not in NUMERIC_KINDS:
            raise DatasetError(
                f"the column {path + key!r} is missing, or has another shape or type."
            )
        if fixed is not None and found != (fixed.dtype, fixed.shape[1:]):
            raise DatasetError(f"the column {key!r} is damaged.")
        if len(slots) == size:
            columns[key] = values
        else:
            columns[key] = allocate((size, *values.shape[1:]), values.dtype)
            columns[key][slots] = values
