"""Reads scattered rows of all columns in one native call that asks for their memory early."""

from typing import Any

import numpy as np

from rlkit.data.buffers import addresses
from rlkit.data.buffers.addresses import DATA, item, word_at
from rlkit.data.buffers.table import Columns, take
from rlkit.data.jit import kernel

# The processor itself fetches ahead within longer rows.
_SHORT_ROW_BYTES = 128
_ROWS_AHEAD = 12


class Gatherer:
    """`take`, but faster for `count` int64 slots in columns that are too long for the cache."""

    def __init__(self, columns: dict[str, Columns], count: int) -> None:
        self.columns, self.count = columns, count
        self._short: list[np.ndarray] = []
        self._layout = self._lay_out(columns)
        self._sources = tuple(self._short)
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
        fits = 0 < len(slots) == self.count
        if fits and _fill(id(self._sources), id(results), len(results), slots):
            return _assemble(self._layout, results, slots)
        return take(self.columns, slots)


def _assemble(layout: Any, results: tuple[np.ndarray, ...], slots: np.ndarray) -> Columns:
    if type(layout) is not dict:
        return layout.take(slots, 0)
    return {
        key: results[part] if type(part) is int else _assemble(part, results, slots)
        for key, part in layout.items()
    }


@kernel
def _fill(columns: int, results: int, arrays: int, slots: np.ndarray) -> bool:
    """`columns` and `results` are the addresses of tuples that the caller holds."""
    count, lowest, highest = len(slots), slots.min(), slots.max()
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
