"""Reads scattered rows of all columns in one native call that asks for their memory early."""

from typing import Any

import numpy as np
from numba import carray

from rlkit.data.buffers import addresses
from rlkit.data.buffers.addresses import DATA, item, word_at
from rlkit.data.buffers.table import take
from rlkit.data.jit import kernel
from rlkit.spaces import Columns

# The processor itself fetches ahead within longer rows.
_SHORT_ROW_BYTES = 128
_ROWS_AHEAD = 12
_SLOTS = np.zeros(1, np.int64)


class Gatherer:
    """`take`, but faster for `count` int64 slots in columns that are too long for the cache."""

    def __init__(self, columns: dict[str, Columns], count: int) -> None:
        self.columns, self.count = columns, count
        self._short: list[np.ndarray] = []
        self._layout = self._lay_out(columns)
        self._sources = tuple(self._short)
        self._is_flat = all(type(part) is int for part in self._layout.values())
        self._shapes = [(count, *column.shape[1:]) for column in self._short]
        self._dtypes = [column.dtype for column in self._short]

    def _lay_out(self, columns: Columns) -> Any:
        """Like `columns`, with each column of short rows replaced by its place in `_short`."""
        if type(columns) is dict:
            return {key: self._lay_out(column) for key, column in columns.items()}
        if columns.dtype.hasobject or columns.strides[0] > _SHORT_ROW_BYTES:
            return columns
        self._short.append(columns)
        return len(self._short) - 1

    def __call__(self, slots: np.ndarray) -> dict[str, Columns]:
        results = tuple(map(np.empty, self._shapes, self._dtypes))
        if not _fill(id(self._sources), id(results), len(results), id(slots), id(_SLOTS)):
            return take(self.columns, slots)
        if self._is_flat:
            return dict(zip(self._layout, results))  # noqa: B905 (strict= is slow)
        return _assemble(self._layout, results, slots)


def _assemble(layout: Any, results: tuple[np.ndarray, ...], slots: np.ndarray) -> Columns:
    if type(layout) is not dict:
        return layout.take(slots, 0)
    return {
        key: results[part] if type(part) is int else _assemble(part, results, slots)
        for key, part in layout.items()
    }


@kernel
def _fill(columns: int, results: int, arrays: int, index: int, example: int) -> bool:
    """Takes the addresses of two tuples of `arrays` arrays, of the slots and of `_SLOTS`."""
    count = addresses.length(item(results, 0)) if arrays else 0
    if not (count and addresses.is_column_like(index, example, count)):
        return False
    slots = carray(addresses.data(index), count, np.int64)
    lowest = highest = slots[0]
    for row in range(count):
        lowest, highest = min(lowest, slots[row]), max(highest, slots[row])
    places = np.empty((arrays, 3), np.int64)
    for position in range(arrays):
        column, result = item(columns, position), item(results, position)
        size = addresses.length(column)
        if lowest < 0 or highest >= size or not addresses.is_column_like(column, result, size):
            return False
        places[position, 0] = word_at(column + DATA)
        places[position, 1] = word_at(result + DATA)
        places[position, 2] = addresses.row_bytes(result)
    # Row by row, so that the columns which are slow to arrive overlap with those that are quick.
    for row in range(-_ROWS_AHEAD, count):
        coming, slot = slots[min(row + _ROWS_AHEAD, count - 1)], slots[max(row, 0)]
        for position in range(arrays):
            source, target, width = places[position, 0], places[position, 1], places[position, 2]
            addresses.prefetch(source + coming * width)
            if width > 8:
                addresses.prefetch(source + coming * width + width - 1)
            if row >= 0:
                addresses.copy(target + row * width, source + slot * width, width)
    return True
