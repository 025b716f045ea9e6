"""`Series`: values that a table reads or writes one after another, as it repeats."""

import numpy as np

from rlkit.capture.cpu.runtime import runtime_function
from rlkit.capture.table import Table


class Series:
    """Moves values between a fixed `cell`, which must be contiguous, and the rows of an array.

    Args:
        room: How many values can be written before they are taken.

    Attributes:
        position: A cell with the number of values that have been read or written.
    """

    def __init__(self, cell: np.ndarray, room: int = 0) -> None:
        self.cell = cell
        self._words = np.array([0, 0, 0, cell.ctypes.data, cell.nbytes], np.int64)
        self.position = self._words[:1].reshape(())
        self.load(np.empty((room, *cell.shape), cell.dtype))

    def load(self, values: np.ndarray) -> None:
        """Start again, with these values to read."""
        values = np.ascontiguousarray(values, self.cell.dtype)
        self._values = values.reshape(len(values), *self.cell.shape)
        self._words[:3] = 0, len(values), values.ctypes.data

    def take(self) -> np.ndarray:
        """A copy of the values that have been read or written. The series starts again."""
        values = self._values[: self._words[0]].copy()
        self._words[0] = 0
        return values

    def add_read(self, table: Table) -> None:
        """A row that puts the next value in the cell, or stops if there is none."""
        table.keep(self)
        table.add(runtime_function("next_in_series"), table.data(self._words), False)

    def add_write(self, table: Table) -> None:
        """A row that appends what the cell holds, or stops if there is no room."""
        table.keep(self)
        table.add(runtime_function("next_in_series"), table.data(self._words), True)
