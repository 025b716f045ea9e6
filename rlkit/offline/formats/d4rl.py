"""D4RL's layout, in HDF5 or NPZ: one array for each field, with all episodes end to end."""

import json
import math
import tokenize
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlkit.atomic import replace_file
from rlkit.data import hdf5
from rlkit.errors import DatasetError
from rlkit.offline.formats import extra_columns, names, native, space_json
from rlkit.offline.formats.text import ARCHIVE_ERRORS
from rlkit.offline.log import Log, reported_as
from rlkit.offline.rows import put
from rlkit.spaces import Columns, leaves_with_paths

HEADER = "rlkit"
_NOT_DATA = "metadata"  # D4RL keeps the weights of the behaviour policy there.
NAMES = names.by_field(
    "observations", "next_observations", "actions", "rewards", "terminals", "timeouts"
) | {"info": "infos"}
_NPY_ERRORS = (*ARCHIVE_ERRORS, ValueError, SyntaxError, TypeError, tokenize.TokenError)


def write_hdf5(path: Path, columns: dict[str, Columns], given: dict[str, Any]) -> None:
    tree = _tree(columns, given)
    hdf5.write_file(path, lambda file: hdf5.write_tree(file, tree))


def write_npz(path: Path, columns: dict[str, Columns], given: dict[str, Any]) -> None:
    arrays = {"/".join(keys): values for keys, values in leaves_with_paths(_tree(columns, given))}
    replace_file(path, lambda file: np.savez(file, allow_pickle=False, **arrays))


def _tree(columns: dict[str, Columns], given: dict[str, Any]) -> dict[str, Columns]:
    plain, others = extra_columns.split(columns, text=False)
    tree = {NAMES[key]: values for key, values in plain.items()}
    if others:
        tree[extra_columns.KEY] = extra_columns.pack(others)
    arrays = ["/".join(keys) for keys, _ in leaves_with_paths(tree)]
    header = {"version": native.VERSION, "arrays": arrays, **space_json.encode_both(given)}
    return {**tree, HEADER: np.frombuffer(json.dumps(header).encode(), np.uint8)}


def read_hdf5(name: str, file: Mapping[str, Any], log: Log) -> None:
    log.formats.append("hdf5")
    _add(name, hdf5.read_tree(file, log.reserve, skip=_NOT_DATA), log)


def read_npz(name: str, archive: zipfile.ZipFile, log: Log) -> None:
    log.formats.append("npz")
    log.reserve(sum(member.file_size for member in archive.infolist()))
    tree: dict[str, Columns] = {}
    for member in archive.infolist():
        key = member.filename.removesuffix(".npy")
        if key.split("/")[0] != _NOT_DATA:
            with reported_as(f"{key!r} is cut off or damaged", *_NPY_ERRORS):
                put(tree, tuple(key.split("/")), _read_array(archive, member, key))
    _add(name, tree, log)


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo, key: str) -> np.ndarray:
    npy = np.lib.format
    with archive.open(member) as stream:
        is_first = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        if dtype.hasobject:
            raise DatasetError(
                f"{key!r} is a pickle, which could run code and is not read. Save each of its "
                f"parts as an array of numbers, named like '{key}/part'."
            )
        if stream.tell() + math.prod(shape) * dtype.itemsize != member.file_size:
            raise ValueError(f"its size does not match its shape {shape}")
        stream.seek(0)
        values = hdf5.in_native_order(npy.read_array(stream, allow_pickle=False))
    return values.astype(object) if dtype.kind in "SU" else values


def _add(name: str, tree: dict[str, Columns], log: Log) -> None:
    log.open(name, lambda _, row: f"row {row}")
    if is_ours := HEADER in tree:
        _read_header(tree, log)
    packed = tree.pop(extra_columns.KEY, None)
    fields = names.assign(tree)
    if packed is None:
        names.require(fields, NAMES, tree)
    log.file.names.update(NAMES | fields)
    columns = {field: tree.pop(key) for field, key in fields.items()}
    for field in ("rew", *names.FLAGS):
        if not is_ours and np.shape(columns.get(field, ()))[1:] == (1,):
            columns[field] = columns[field][:, 0]
    count = np.shape(columns.get("rew", ()))[:1]
    for keys, values in leaves_with_paths(tree):
        if values.shape[:1] == count and values.dtype.kind in "biufcO":
            is_info = len(keys) > 1 and names.plain_name(keys[0]) in names.INFO
            put(columns, ("info" if is_info else names.OTHERS, *keys[is_info:]), values)
        else:
            log.note(f"{name}: {'/'.join(keys)!r} is left out, as it is not one row for each step.")
    if packed is not None:
        extra_columns.unpack_into(columns, packed)
    log.add(columns, exact=is_ours, **names.standardize(columns, log, len(log.files)))


def _read_header(tree: dict[str, Columns], log: Log) -> None:
    errors = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
    with reported_as(f"{HEADER!r} is damaged", *errors):
        header = json.loads(tree.pop(HEADER).tobytes().decode())
        native.check_version(header["version"])
        expected = set(header["arrays"])
    for missing in expected - {"/".join(keys) for keys, _ in leaves_with_paths(tree)}:
        raise DatasetError(f"the column {missing!r} is missing.")
    log.store_spaces(space_json.decode_both(header))
