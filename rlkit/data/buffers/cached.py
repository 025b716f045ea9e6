"""A buffer in which every finished episode is contiguous, though many envs write at once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from rlkit.checkpoint import register
from rlkit.checks import check_count
from rlkit.data.buffers.kernels import EPISODE_START, LENGTH, OPEN, SIZE
from rlkit.data.buffers.regrouping import Regrouped, regroup
from rlkit.data.buffers.replay import AddResult, ReplayBuffer
from rlkit.data.buffers.saving import require
from rlkit.data.buffers.view import RingView
from rlkit.data.checks import check_buffer_ids
from rlkit.seeding import stream
from rlkit.spaces import Columns


@register
class CachedReplayBuffer(ReplayBuffer):
    """The slots of `main_buffer`, then one cache per env; finished episodes move to the former.

    `main_buffer` gives the options, and stays live: it holds exactly the finished episodes. If
    its size is 0 they are dropped, and their slots are reported as -1.
    """

    _one_ring = False

    def __init__(
        self,
        main_buffer: ReplayBuffer,
        cached_buffer_num: int,
        max_episode_length: int,
        *,
        seed: int | None = None,
    ) -> None:
        if type(main_buffer) is not ReplayBuffer:
            raise TypeError(
                f"main_buffer must be a plain ReplayBuffer, not {type(main_buffer).__name__}."
            )
        if len(main_buffer._store.rings) > 1:
            raise ValueError("main_buffer already belongs to another CachedReplayBuffer.")
        length = check_count("max_episode_length", max_episode_length)
        caches = [length] * check_count("cached_buffer_num", cached_buffer_num)
        self._store = main_buffer._store = main_buffer._store.with_more_rings(caches)
        self._ring_count = len(self._store.rings)
        self._size = self._store.size
        self._rng = main_buffer._rng.spawn(1)[0] if seed is None else stream(seed, "cached")
        self._lacks_seed = seed is None and main_buffer._lacks_seed
        self.sample_avail = main_buffer.sample_avail
        self.main_buffer = main_buffer

    def _after_load(self) -> None:
        super()._after_load()
        main = self.main_buffer
        require(type(main) is ReplayBuffer and main._store is self._store, "it has no main buffer")

    @property
    def buffer_num(self) -> int:
        return self._ring_count - 1

    @property
    def cached_buffer_num(self) -> int:
        return self.buffer_num

    @property
    def buffers(self) -> Sequence[RingView | ReplayBuffer]:
        """The main buffer, then a live view of each cache."""
        return [self.main_buffer, *super().buffers[1:]]

    @property
    def cached_buffers(self) -> Sequence[RingView | ReplayBuffer]:
        return self.buffers[1:]

    def _add(self, rows: dict[str, Columns], ids: np.ndarray) -> AddResult:
        slots = self._cache(rows, ids, False)
        returns, lengths, starts = self._store.episodes(ids + 1)
        self._move_finished(ids + 1, slots, starts)
        return slots, returns, lengths, starts

    def _write(self, rows: dict[str, Columns], ids: np.ndarray, lenient: bool) -> np.ndarray:
        slots = self._cache(rows, ids, lenient)
        self._move_finished(ids + 1, slots, slots.copy())
        return slots

    def _cache(self, rows: dict[str, Columns], ids: np.ndarray, lenient: bool) -> np.ndarray:
        cursors = self._store.rings[ids + 1]
        if (full := cursors[:, LENGTH] == cursors[:, SIZE]).any():
            raise ValueError(
                f"The episode of env {ids[full][0]} is longer than max_episode_length="
                f"{cursors[0, SIZE]}. Nothing was written. Raise it, or give the env a time limit."
            )
        return self._store.write(rows, ids + 1, lenient)

    def _move_finished(self, rings: np.ndarray, slots: np.ndarray, starts: np.ndarray) -> None:
        """Move the episodes that have ended, and correct `slots` and `starts` for them."""
        store = self._store
        finished = np.flatnonzero(store.rings[rings, OPEN] == 0)
        for row in finished[np.argsort(rings[finished])]:
            cache = slice(rings[row], rings[row] + 1)
            if self.main_buffer.maxsize:
                slots[row] = store.extend(store, store.stored(cache))[-1]
                starts[row] = store.rings[0, EPISODE_START]
            else:
                slots[row] = starts[row] = -1
            store.rewind(cache)

    def cut(self, buffer_ids: ArrayLike | None = None) -> None:
        rings = self._store.cut(check_buffer_ids(buffer_ids, self.buffer_num) + 1)
        self._move_finished(rings, rings.copy(), rings.copy())

    def regroup(self, buffer_num: int, size: int, lanes: int = 1) -> Regrouped:
        """Only the number of caches changes; the main buffer keeps its size."""
        self.cut()
        moved = regroup(self._store, [self.main_buffer.maxsize])
        caches = [int(self._store.rings[-1, SIZE])] * buffer_num
        self._store = self.main_buffer._store = moved.store.with_more_rings(caches)
        self._ring_count, self._size = 1 + buffer_num, self._store.size
        return moved._replace(store=self._store)

    def reset(self, keep_statistics: bool = False) -> None:
        super().reset(keep_statistics)
        self._store.table.erase(slice(self.main_buffer.maxsize, None))
