"""Draws and reads a batch of n-step transitions in one native call, where the columns are plain.

A small network's update takes less time than the NumPy calls that would gather its batch.
"""

from typing import Any

import numpy as np
from numba import carray

from rlkit.data.buffers import addresses
from rlkit.data.buffers.addresses import DATA, item, next_double, word_at
from rlkit.data.buffers.kernels import FIELDS, nstep, pick
from rlkit.data.buffers.store import Store
from rlkit.data.jit import kernel

_COPIED = ("obs", "act", "obs_next")
# The slots, `obs`, `act`, `obs_next` after n steps, the sum of the rewards, and the discount.
Transitions = tuple[np.ndarray, ...]


class TransitionReader:
    """Reads `count` transitions at a time. It suits a store until its table's columns change."""

    def __init__(self, store: Store, count: int) -> None:
        self.count = count
        columns = store.table.columns
        copied: list[Any] = [columns.get(key) for key in _COPIED]
        self.applies = all(map(_is_plain, copied)) and columns["rew"].ndim == 1
        self.applies &= not (store.has("mask") or store.has("mask_next"))
        if not self.applies:
            return
        rew, terminated, _, done = store.core()
        self._sources = (*copied, store.rings, rew, terminated, done)
        shapes = [(count, *column.shape[1:]) for column in copied]
        self._shapes: list[Any] = [count, *shapes, count, count]
        self._dtypes = [np.int64, *(column.dtype for column in copied), np.float64, np.float64]
        self._rng: np.random.Generator | None = None

    def draw(self, rng: np.random.Generator, rings: int, gamma: float, n_step: int) -> Transitions:
        """Uniformly from the first `rings`, with the numbers that `rng.random` would give."""
        if rng is not self._rng:
            self._rng, self._bits = rng, rng.bit_generator.ctypes.bit_generator.value
        results = tuple(map(np.empty, self._shapes, self._dtypes))
        if not _fill(id(self._sources), id(results), self._bits, rings, gamma, n_step):
            raise ValueError("Cannot sample from an empty buffer; collect some steps first.")
        return results

    def read(self, slots: np.ndarray, gamma: float, n_step: int) -> Transitions:
        results = tuple(map(np.empty, self._shapes, self._dtypes))
        results[0][...] = slots
        _fill(id(self._sources), id(results), 0, 0, gamma, n_step)
        return results


def reader_for(store: Store, count: int) -> TransitionReader | None:
    """None if the store stacks frames, or holds masks, nested columns or vectors of rewards."""
    reader: TransitionReader | None = store.table.reader
    if reader is None or reader.count != count:
        reader = store.table.reader = TransitionReader(store, count)
    return reader if reader.applies and store.stack_num == 1 else None


def _is_plain(column: Any) -> bool:
    return type(column) is np.ndarray and column.flags.c_contiguous and not column.dtype.hasobject


@kernel
def _fill(sources: int, results: int, bits: int, drawn: int, gamma: float, n_step: int) -> bool:
    """Takes the addresses of two tuples, and that of a bit generator unless the slots are given."""
    count, size = addresses.length(item(results, 0)), addresses.length(item(sources, 0))
    slots = carray(addresses.data(item(results, 0)), count, np.int64)
    cursors = item(sources, 3)
    rings = carray(addresses.data(cursors), (addresses.length(cursors), FIELDS), np.int64)
    rew = carray(addresses.data(item(results, 4)), count, np.float64)
    discount = carray(addresses.data(item(results, 5)), count, np.float64)
    if bits:
        for row in range(count):
            rew[row] = next_double(bits)
        if not pick(rings[:drawn], rew, slots):
            return False
    # Asked for all at once, the rows' memory arrives together.
    for position in (0, 1, 2, 4, 5):
        column = item(sources, position)
        start, width = word_at(column + DATA), addresses.row_bytes(column)
        for row in range(count):
            addresses.prefetch(start + slots[row] * width)
    last = np.empty(count, np.int64)
    rew[:] = 0
    rewards = carray(addresses.data(item(sources, 4)), (size, 1), np.float64)
    terminated = carray(addresses.data(item(sources, 5)), size, np.bool_)
    done = carray(addresses.data(item(sources, 6)), size, np.bool_)
    nstep(rings, rewards, terminated, done, slots, gamma, n_step, rew, discount, last)
    for position in range(3):
        result, rows = item(results, position + 1), last if position == 2 else slots
        source, target = word_at(item(sources, position) + DATA), word_at(result + DATA)
        width = addresses.row_bytes(result)
        for row in range(count):
            addresses.copy(target + row * width, source + rows[row] * width, width)
    return True
