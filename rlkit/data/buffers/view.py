"""One ring of a larger buffer, read as if it were a buffer of its own."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlkit.data.batch.core import Batch
from rlkit.data.buffers.kernels import LENGTH, SIZE, START
from rlkit.data.buffers.raw import refuse_replacement, show_rows
from rlkit.data.buffers.reading import ReadableBuffer, Slots
from rlkit.data.buffers.store import Store
from rlkit.data.checks import check_indices


class RingView:
    """A live view whose slots count from the start of its ring."""

    def __init__(self, buffer: ReadableBuffer, ring: int) -> None:
        self._buffer = buffer
        self._rings = slice(ring, ring + 1)
        self._start, self._size = buffer._store.rings[ring, [START, SIZE]].tolist()

    @property
    def _store(self) -> Store:
        return self._buffer._store

    @property
    def maxsize(self) -> int:
        return self._size

    @property
    def stack_num(self) -> int:
        return self._buffer.stack_num

    def __len__(self) -> int:
        return int(self._store.rings[self._rings.start, LENGTH])

    def __repr__(self) -> str:
        return f"Ring {self._rings.start} of {self._buffer!r}"

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self._store.table.columns:
            raise AttributeError(
                f"A ring has no attribute or column {key!r}. It is a view for reading; "
                "write through the whole buffer."
            )
        rows = slice(self._start, self._start + self.maxsize)
        return show_rows(self._store.table.columns[key], rows)

    def __setattr__(self, key: str, value: object) -> None:
        if key.startswith("_"):
            super().__setattr__(key, value)
        elif key in self._store.table.columns:
            refuse_replacement(key, getattr(self, key), value, "buffers[i].")
        else:
            raise AttributeError(f"A ring is only a view; set {key!r} on the whole buffer.")

    def _slots(self, index: Slots) -> np.ndarray:
        if not isinstance(index, slice):
            return check_indices(index, self.maxsize) + self._start
        if index == slice(None):
            return self._buffer._available(self._rings)
        return np.arange(len(self))[index] + self._start

    def __getitem__(self, index: Slots) -> Batch:
        return self._buffer[self._slots(index)]

    def __iter__(self) -> Iterator[Batch]:
        return (self[slot] for slot in self.sample_indices(0))

    def get(
        self, index: Slots, key: str, default_value: object = None, stack_num: int | None = None
    ) -> Any:
        return self._buffer.get(self._slots(index), key, default_value, stack_num)

    def prev(self, index: Slots) -> np.ndarray:
        return self._buffer.prev(self._slots(index)) - self._start

    def next(self, index: Slots) -> np.ndarray:
        return self._buffer.next(self._slots(index)) - self._start

    def unfinished_index(self) -> np.ndarray:
        slots = self._buffer.unfinished_index() - self._start
        return slots[(slots >= 0) & (slots < self.maxsize)]

    def sample_indices(self, batch_size: int | None) -> np.ndarray:
        return self._buffer._sample(batch_size, self._rings) - self._start

    def sample(self, batch_size: int | None) -> tuple[Batch, np.ndarray]:
        slots = self.sample_indices(batch_size)
        return self._buffer._read_sample(slots + self._start), slots
