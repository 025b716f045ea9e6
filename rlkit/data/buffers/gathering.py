"""Copies scattered rows of many columns in one native call, which asks for their memory early."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from rlkit.data.batch.core import Batch
from rlkit.data.buffers.copying import copy, is_plain, prefetch
from rlkit.data.jit import light_kernel
from rlkit.spaces import Columns, leaves

# A line of the table: where a column starts, the size of a row, and where it goes in a record.
_ADDRESS, _ROW_BYTES, _OFFSET, _IS_LATE = range(4)
_MOST_BYTES = 2**20  # Beside copying more than this, a call of NumPy's own costs nothing.
_ALIGNMENT = 16
_ROWS_AHEAD = 12


class Gatherer:
    """Makes a Batch of `count` rows of `columns`. It must not be copied or pickled.

    The small arrays of a Batch are the fields of one new `record`, so that a kernel needs only one
    address however many there are: that of the first field, "slots".

    Args:
        late: The key under which rows are taken at the second field, "last", and not at "slots".
        floats: An even number of further fields, of float64, that follow those without a gap.
    """

    def __init__(
        self,
        columns: dict[str, Columns],
        count: int,
        late: str | None = None,
        floats: Sequence[str] = (),
    ) -> None:
        self.columns, self.count = columns, count
        self._size = min(map(len, leaves(columns)), default=0)
        self._steps: list[tuple[int, str, str | tuple[np.ndarray, str] | None]] = []
        """For each key: which Batch holds it, and its field, its column, or None for a Batch."""
        self._lines: list[tuple[int, int, int, bool]] = []
        self._fields: dict[str, tuple[object, int]] = {}
        """The format and offset of each, by name."""
        for number, name in enumerate(["slots", "last", *floats]):
            self._fields[name] = ("f8" if name in floats else "i8", (count,)), 8 * count * number
        self._end = 8 * count * len(self._fields)
        self._lay_out(columns, late, False)
        self.record = np.dtype(cast(Any, self._fields))
        self.table = np.array(self._lines, np.int64).reshape(-1, 4)

    def _lay_out(self, columns: dict[str, Columns], late: str | None, is_late: bool) -> None:
        owner = sum(source is None for _, _, source in self._steps)
        for key, column in columns.items():
            if type(column) is dict:
                self._steps.append((owner, key, None))
                self._lay_out(column, None, is_late or key == late)
            elif is_plain(column) and 0 < self.count * (width := column[:1].nbytes) <= _MOST_BYTES:
                self._steps.append((owner, key, name := str(len(self._lines))))
                self._fields[name] = (column.dtype, (self.count, *column.shape[1:])), self._end
                self._lines.append((column.ctypes.data, width, self._end, is_late))
                self._end += -(-self.count * width // _ALIGNMENT) * _ALIGNMENT
            else:
                self._steps.append((owner, key, (column, "last" if is_late else "slots")))

    def __call__(self, slots: np.ndarray) -> Batch:
        """The rows at `count` slots."""
        record = np.empty((), self.record)
        _check_and_copy(self.table, slots, self._size, record["slots"])
        return self.assemble(record)

    def assemble(self, record: np.ndarray) -> Batch:
        """The Batch for a record that `copy_rows` has filled."""
        batch = object.__new__(Batch)
        owners = [batch.__dict__]
        for owner, key, source in self._steps:
            if isinstance(source, str):
                owners[owner][key] = record[source]
            elif source is None:
                inner = owners[owner][key] = object.__new__(Batch)
                owners.append(inner.__dict__)
            else:
                owners[owner][key] = source[0].take(record[source[1]], 0)
        return batch


@light_kernel
def _check_and_copy(table: np.ndarray, given: np.ndarray, size: int, slots: np.ndarray) -> None:
    for row in range(len(slots)):
        if len(given) != len(slots) or not -size <= given[row] < size:
            raise IndexError("A slot is out of range for this buffer.")
        slots[row] = given[row] + size * (given[row] < 0)
    copy_rows(table, slots, slots)


@light_kernel
def copy_rows(table: np.ndarray, slots: np.ndarray, last: np.ndarray) -> None:
    """Fill the record whose first field is `slots`. Nothing here checks them."""
    record, count = np.int64(slots.ctypes.data), len(slots)
    # Row by row, so that the columns which are slow to arrive overlap with those that are quick.
    for row in range(-_ROWS_AHEAD, count):
        coming, now = np.uint64(min(row + _ROWS_AHEAD, count - 1)), np.uint64(max(row, 0))
        for column in range(len(table)):
            source, width = table[column, _ADDRESS], table[column, _ROW_BYTES]
            is_late, target = table[column, _IS_LATE], record + table[column, _OFFSET]
            ahead = source + width * (last[coming] if is_late else slots[coming])
            prefetch(ahead)
            if width > 8:
                prefetch(ahead + width - 1)
            if row >= 0:
                slot = last[now] if is_late else slots[now]
                copy(target + row * width, source + slot * width, width)
