"""Copies scattered rows of many columns in one native call, which asks for their memory early."""

from collections.abc import Callable, Sequence
from operator import itemgetter

import numpy as np

from rlkit.data.batch.core import Batch
from rlkit.data.buffers.copying import ADDRESS, ROW_BYTES, address_table, copy, is_plain, prefetch
from rlkit.data.jit import light_kernel
from rlkit.spaces import Columns, Path, leaves_with_paths

_OFFSET, _IS_LATE = 2, 3  # Further fields of an address table.
_MOST_BYTES = 2**17  # Beside copying more than this, a call of NumPy's own costs nothing.
_ALIGNMENT = 64
_ROWS_AHEAD = 12


class Gatherer:
    """Makes a Batch of `count` rows of `columns`. It must not be copied or pickled.

    The small arrays of a Batch are parts of one new block of memory, so that the kernel needs
    only one address however many there are.

    Args:
        late: The key under which rows are taken at other slots.
    """

    def __init__(self, columns: dict[str, Columns], count: int, late: str | None = None) -> None:
        self.columns, self.count = columns, count
        found: dict[Path, np.ndarray] = dict(leaves_with_paths(columns))
        self._size = min(map(len, found.values()), default=0)
        # Kept, so that the addresses stay valid.
        self._small = small = {
            path: column
            for path, column in found.items()
            if is_plain(column) and 0 < count * column[:1].nbytes <= _MOST_BYTES
        }
        others = [path for path in found if path not in small]
        self._others = [(found[path], path[0] == late) for path in others]

        table = address_table(small.values())
        sizes = -(-count * table[:, ROW_BYTES] // _ALIGNMENT) * _ALIGNMENT
        offsets, is_late = sizes.cumsum() - sizes, [path[0] == late for path in small]
        self.table = np.column_stack([table, offsets, is_late]).astype(np.int64)
        self.block_bytes = int(sizes.sum())
        self._fields = [str(number) for number in range(len(small))]
        formats = [(column.dtype, (count, *column.shape[1:])) for column in small.values()]
        self._record = np.dtype({"names": self._fields, "formats": formats, "offsets": offsets})

        self._batches: list[tuple[list[str], Callable[[list[object]], Sequence[object]]]] = []
        self._plan(columns, (), [*small, *others])

    def _plan(self, columns: dict[str, Columns], path: Path, made: list[Path]) -> None:
        """List the Batches to make, inner ones first: their keys, and where their values lie."""
        for key, part in columns.items():
            if type(part) is dict:
                self._plan(part, (*path, key), made)
        places = [made.index((*path, key)) for key in columns]
        # A getter of one place would give the bare value. `zip` leaves out what is added here.
        getter = itemgetter(*places, 0) if places else tuple
        self._batches.append((list(columns), getter))
        made.append(path)

    def __call__(self, slots: np.ndarray) -> Batch:
        """The rows at `count` int64 slots, none of them negative."""
        block = np.empty(self.block_bytes, np.uint8)
        _check_and_copy(self.table, slots, self.count, self._size, block)
        return self.assemble(block, slots, slots)

    def assemble(self, block: np.ndarray, slots: np.ndarray, late_slots: np.ndarray) -> Batch:
        """The Batch for a block that `copy_rows` has filled."""
        values: list[object] = [*map(np.ndarray((), self._record, block).__getitem__, self._fields)]
        for column, is_late in self._others:
            values.append(column.take(late_slots if is_late else slots, 0))
        for keys, getter in self._batches:
            batch = object.__new__(Batch)
            batch.__dict__.update(zip(keys, getter(values)))  # noqa: B905 (see `_plan`)
            values.append(batch)
        return batch


@light_kernel
def _check_and_copy(
    table: np.ndarray, slots: np.ndarray, count: int, size: int, block: np.ndarray
) -> None:
    fits = len(slots) == count
    for slot in slots:
        fits &= 0 <= slot < size
    if not fits:
        raise IndexError("A slot is out of range for this buffer.")
    copy_rows(table, slots, slots, block)


@light_kernel
def copy_rows(table: np.ndarray, slots: np.ndarray, late: np.ndarray, block: np.ndarray) -> None:
    """Fill a Gatherer's block. Nothing here checks the slots."""
    count, start = len(slots), np.int64(block.ctypes.data)
    # Row by row, so that the columns which are slow to arrive overlap with those that are quick.
    for row in range(-_ROWS_AHEAD, count):
        coming, now = min(row + _ROWS_AHEAD, count - 1), max(row, 0)
        for column in range(len(table)):
            source, width = table[column, ADDRESS], table[column, ROW_BYTES]
            ahead = source + width * (late[coming] if table[column, _IS_LATE] else slots[coming])
            prefetch(ahead)
            if width > 8:
                prefetch(ahead + width - 1)
            if row >= 0:
                slot = late[now] if table[column, _IS_LATE] else slots[now]
                copy(start + table[column, _OFFSET] + row * width, source + slot * width, width)
