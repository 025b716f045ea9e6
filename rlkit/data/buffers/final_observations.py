"""The next observations that a buffer without an `obs_next` column cannot find in `obs`."""

import numpy as np

from rlkit.data.buffers.memory import check_fits
from rlkit.data.buffers.table import Plan, Table
from rlkit.spaces import Columns, leaves, take

Prepared = tuple[Plan, list[np.ndarray]]


class FinalObservations:
    """A small pool of observations: one row per ring for its newest transition, one per episode.

    `row_of[slot]` is the pool row with the observation that followed `slot`. Row 0 means none.
    """

    def __init__(self, slots: int, rings: int) -> None:
        check_fits(slots * 8, slots)
        self.row_of = np.zeros(slots, np.int64)
        self.reserved = 1 + rings
        self.table = Table(self.reserved)
        self.free: list[int] = []

    def prepare(self, obs_next: Columns, count: int) -> Prepared:
        return self.table.prepare({"obs_next": obs_next}, count, self._all_rows, False)

    def commit(self, prepared: Prepared, slots: np.ndarray, ids: np.ndarray) -> None:
        """Hold the observations after the newest transitions, until those rings move on."""
        rows = ids + 1
        self.table.commit(*prepared, rows)
        self.row_of[slots] = rows

    def keep(self, slots: np.ndarray) -> None:
        """Give lasting rows to newest transitions that have ended their episodes."""
        if len(slots := slots[self.row_of[slots] > 0]):
            rows = self._claim(len(slots))
            for column in leaves(self.table.columns):
                column[rows] = column[self.row_of[slots]]
            self.row_of[slots] = rows

    def put(self, obs_next: Columns, slots: np.ndarray) -> None:
        """Give lasting rows to observations that `prepare` has accepted."""
        rows = self._claim(len(slots))
        self.table.commit(*self.prepare(obs_next, len(slots)), rows)
        self.row_of[slots] = rows

    def release(self, slots: np.ndarray) -> None:
        if np.count_nonzero(rows := self.row_of[slots]):
            self.free += rows[rows >= self.reserved].tolist()
            self.row_of[slots] = 0

    def read(self, slots: np.ndarray) -> Columns:
        return take(self.table.columns["obs_next"], self.row_of[slots])

    def _all_rows(self) -> np.ndarray:
        return np.arange(self.table.size)

    def _claim(self, count: int) -> np.ndarray:
        table = self.table
        if count > len(self.free):
            size, rows = 2 * table.size + count, self._all_rows()
            table.replace(table.resized(size, rows, rows))
            self.free += range(size - 1, table.size - 1, -1)
            table.size = size
        return np.array([self.free.pop() for _ in range(count)], np.int64)
