"""Stores the columns that a foreign format has no place for, as the bytes of a checkpoint."""

import re

import numpy as np

from rlkit import checkpoint
from rlkit.data.hdf5 import is_name
from rlkit.errors import CheckpointError, DatasetError
from rlkit.offline.log import REQUIRED
from rlkit.offline.rows import check_depth, put
from rlkit.spaces import Columns, leaves_with_paths

KEY = "rlkit_columns"
_COMMON = (*REQUIRED, "obs_next", "info")


def split(columns: dict[str, Columns], text: bool) -> tuple[dict[str, Columns], dict[str, Columns]]:
    """The usual columns of numbers and, with `text`, of strings; and all the others."""
    plain: dict[str, Columns] = {}
    others: dict[str, Columns] = {}
    for path, values in leaves_with_paths(columns):
        fits = values.dtype.kind in "biuf" and values.itemsize <= 8 and values.size
        fits = fits or (text and values.ndim == 1 and all(map(_is_text, values)))
        is_usual = path[0] in _COMMON and path != ("info",) and all(map(is_name, path))
        put(plain if fits and is_usual else others, path, values)
    return plain, others


def pack(columns: dict[str, Columns]) -> np.ndarray:
    return np.frombuffer(checkpoint.save(columns), np.uint8)


def unpack_into(columns: dict[str, Columns], data: bytes | np.ndarray) -> None:
    try:
        with checkpoint.read(data if type(data) is bytes else np.asarray(data).tobytes()) as saved:
            others = saved.build()
    except CheckpointError as error:
        raise DatasetError(f"{KEY!r} is damaged. {error}") from error
    if type(others) is not dict:
        raise DatasetError(f"{KEY!r} holds no columns.")
    check_depth(others)
    for path, values in leaves_with_paths(others):
        put(columns, path, values)


def _is_text(item: object) -> bool:
    return type(item) is str and not re.search("[\0\ud800-\udfff]", item)
