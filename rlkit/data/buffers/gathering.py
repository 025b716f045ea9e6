"""Reads scattered rows of all columns in one native call that asks for their memory early."""

import numpy as np

from rlkit.data.buffers import addresses
from rlkit.data.buffers.addresses import DATA, item, word_at
from rlkit.data.buffers.table import Columns, take
from rlkit.data.jit import light_kernel

# The processor itself fetches ahead within longer rows.
_SHORT_ROW_BYTES = 128
_ROWS_AHEAD = 32


def gather(columns: dict[str, Columns], slots: np.ndarray) -> dict[str, Columns]:
    """`take`, but faster for one axis of int64 slots in columns that are too long for the cache."""
    if not len(slots):
        return take(columns, slots)
    pairs: list[np.ndarray] = []
    rows = _lay_out(columns, slots, pairs)
    held = tuple(pairs)
    return rows if _fill(id(held), len(held), slots) else take(columns, slots)


def _lay_out(columns: Columns, slots: np.ndarray, pairs: list[np.ndarray]) -> dict[str, Columns]:
    """The result. Each array that is still empty goes into `pairs`, after its column."""
    rows: dict[str, Columns] = {}
    count = len(slots)
    for key, column in columns.items():
        if type(column) is dict:
            rows[key] = _lay_out(column, slots, pairs)
        elif (dtype := column.dtype).hasobject or column.strides[0] > _SHORT_ROW_BYTES:
            rows[key] = column.take(slots, 0)
        else:
            rows[key] = empty = np.empty((count,) + column.shape[1:], dtype)  # noqa: RUF005
            pairs += (column, empty)
    return rows


@light_kernel
def _fill(pairs: int, arrays: int, slots: np.ndarray) -> bool:
    count = len(slots)
    for position in range(0, arrays, 2):
        column, result = item(pairs, position), item(pairs, position + 1)
        size, width = addresses.length(column), addresses.row_bytes(result)
        if not addresses.is_column_like(column, result, size):
            return False
        source, target = word_at(column + DATA), word_at(result + DATA)
        for row in range(-_ROWS_AHEAD, count):
            if row + _ROWS_AHEAD < count:
                first = source + slots[row + _ROWS_AHEAD] * width
                # As many hints for every row, since a loop of varying length is mispredicted.
                addresses.prefetch(first)
                addresses.prefetch(first + width - 1)
            if row >= 0:
                if not 0 <= slots[row] < size:
                    return False
                addresses.copy(target + row * width, source + slots[row] * width, width)
    return True
