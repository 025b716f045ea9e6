"""Checks, writes and counts rows in one native call, if they look like rows written before."""

from typing import Any

import numpy as np
from numba import carray

from rlkit.data.buffers import addresses
from rlkit.data.buffers.addresses import DATA, dict_item, dict_size, pointer, word_at
from rlkit.data.buffers.kernels import FIELDS, advance, locate
from rlkit.data.buffers.table import arrays_in
from rlkit.data.jit import kernel, light_kernel
from rlkit.spaces import Columns

# A recipe has a line for each dict and array in the rows, then one for each column that they lack.
_PARENT = 0  # The line of the dict that holds it.
_KEY = 1
_TYPE = 2  # 0 for a column that the rows lack.
_COLUMN = 3  # 0 for a dict.
_SIZE = 4  # A dict's number of keys, or the bytes in a column's row.
_FOUND = 5  # Scratch: the dict, or the array's data.


class Appender:
    """Holds every object whose address it has noted. It suits a table until its columns change.

    Args:
        rows: An example, whose arrays have just the dtypes and row shapes of their columns.
        counted: The arrays that `advance` takes, without the ids.
    """

    def __init__(
        self, rows: dict[str, Columns], columns: dict[str, Columns], counted: tuple[np.ndarray, ...]
    ) -> None:
        self._held: list[Any] = [*counted, *arrays_in(columns)]
        lines = [[0, 0, id(dict), 0, len(rows), 0]]
        self._describe(rows, columns, lines)
        written = {line[_COLUMN] for line in lines} | {id(columns["done"])}
        absent = [column for column in arrays_in(columns) if id(column) not in written]
        lines += [[0, 0, 0, id(column), column[:1].nbytes, 0] for column in absent]
        rings, rew = counted[:2]
        header = [len(lines), len(rings), *rew.shape, *(array.ctypes.data for array in counted)]
        self._recipe = np.concatenate([header, *lines], dtype=np.int64)
        self.address = self._recipe.ctypes.data

    def _describe(self, rows: Columns, columns: Columns, lines: list[list[int]]) -> None:
        parent = len(lines) - 1
        for key, value in rows.items():
            self._held.append(key)
            column = columns[key]
            if type(value) is dict:
                lines.append([parent, id(key), id(dict), 0, len(value), 0])
                self._describe(value, column, lines)
            else:
                lines.append([parent, id(key), id(np.ndarray), id(column), column[:1].nbytes, 0])


@kernel
def append(appender: int, rows: int, ring_ids: int, written: int, chosen: int, total: int) -> bool:
    """Write rows and fill in their slots, or change nothing and say so.

    The addresses are an Appender's, and those of a dict, its ids and a new int64 array as long.
    Unless `chosen` is 0, the dict has `total` rows, and an int64 array there says which are meant.
    """
    header = carray(pointer(appender), 10, np.int64)
    recipe = carray(pointer(appender + header.nbytes), (header[0], _FOUND + 1), np.int64)
    ring_count, size, width = header[1], header[2], header[3]
    count = addresses.length(written)
    if not addresses.is_column_like(ring_ids, written, count):
        return False
    if not _find(recipe, rows, total if chosen else count, size):
        return False
    places = carray(addresses.data(chosen or written), count, np.int64)
    ids = carray(addresses.data(ring_ids), count, np.int64)
    slots = carray(addresses.data(written), count, np.int64)
    rings = carray(pointer(header[4]), (ring_count, FIELDS), np.int64)
    locate(rings, ids, slots)
    for line in recipe:
        if line[_COLUMN]:
            target, source, step = word_at(line[_COLUMN] + DATA), line[_FOUND], line[_SIZE]
            for row in range(len(slots)):
                start = source and source + (places[row] if chosen else row) * step
                addresses.copy(target + slots[row] * step, start, step)
    advance(
        rings,
        ids,
        carray(pointer(header[5]), (size, width), np.float64),
        carray(pointer(header[6]), size, np.bool_),
        carray(pointer(header[7]), size, np.bool_),
        carray(pointer(header[8]), size, np.bool_),
        carray(pointer(header[9]), (ring_count, width), np.float64),
    )
    return True


@light_kernel
def _find(recipe: np.ndarray, rows: int, count: int, size: int) -> bool:
    """Note where each part of the rows is, unless one differs from the recipe."""
    for number in range(len(recipe)):
        line = recipe[number]
        if not line[_TYPE]:
            break
        found = dict_item(recipe[line[_PARENT], _FOUND], line[_KEY]) if number else rows
        if not found or word_at(found + addresses.TYPE) != line[_TYPE]:
            return False
        if line[_COLUMN]:
            if not addresses.is_column_like(found, line[_COLUMN], count):
                return False
            found = word_at(found + DATA)
            # A view of the column itself could be overwritten before all of it has been read.
            if 0 <= found - word_at(line[_COLUMN] + DATA) < size * line[_SIZE]:
                return False
        elif dict_size(found) != line[_SIZE]:
            return False
        line[_FOUND] = found
    return True
