"""Keeps a state that is a queue of the latest steps, without a whole queue for every step.

From one step to the next, such a state only drops its oldest entry and gains one. So a row keeps
its newest entry, and the rows before it hold the others. Only a row that goes on with an episode
whose earlier steps are not in the buffer keeps the whole queue.
"""

import warnings

import numpy as np

from rlkit.spaces import Columns

WINDOW = "memory_window"
"""The part of a state that is such a queue: `[rows, slot, entry]`, oldest first. The last number
of an entry is 1, and an empty slot is zeros."""


def has_window(rows: dict[str, Columns]) -> bool:
    return type(state := rows.get("state")) is dict and WINDOW in state


def compacted(rows: dict[str, Columns], follows: np.ndarray) -> dict[str, Columns]:
    """The rows with the column `window` in place of that part of their state.

    Args:
        follows: For each row, whether the step before it is stored too.
    """
    state = dict(rows["state"])
    queues, whole = state.pop(WINDOW), np.full(len(follows), None)
    for row in np.flatnonzero(~follows & (queues[:, -1, -1] != 0)):
        whole[row] = queues[row].copy()
    others = {key: part for key, part in {**rows, "state": state}.items() if key != "state" or part}
    return {**others, "window": {"newest": queues[:, -1].copy(), "whole": whole}}


class Queues:
    """The queues before each step of a rollout, which are put together as they are asked for.

    Args:
        window: The rollout's column `window`.
        end: Whether each row is the last of its episode that the rollout has.
        slots: Of a queue.

    Attributes:
        resumed: The rows that go on with an episode from before the rollout.
    """

    def __init__(self, window: Columns, end: np.ndarray, slots: int) -> None:
        newest, whole = window["newest"], window["whole"]
        rows, is_first = np.arange(len(end)), np.append(True, end[:-1])
        self.resumed = np.flatnonzero(is_first & (newest[:, -1] != 0))
        kept = [row for row in self.resumed if whole[row] is not None]
        if len(kept) < len(self.resumed):
            warnings.warn(
                "The start of this rollout has been overwritten, so its first steps are learnt "
                "from with less memory than they were taken with. Update before the buffer is "
                "full, or use a larger one.",
                stacklevel=2,
            )
        # The rows' entries, then the whole queues, and last an empty slot.
        self._entries = np.concatenate([newest, *whole[kept], np.zeros_like(newest[:1])])
        self._first = np.maximum.accumulate(np.where(is_first, rows, 0))
        self._newest_of_whole = np.full(len(end), -1)
        self._newest_of_whole[kept] = len(end) + slots * np.arange(1, len(kept) + 1) - 1
        self._ages = np.arange(slots - 1, -1, -1)

    def before(self, rows: np.ndarray) -> np.ndarray:
        """`[rows, slot, entry]`."""
        first, earlier = self._first[rows, None], rows[:, None] - self._ages
        anchor = self._newest_of_whole[first]
        outside = np.where(anchor < 0, -1, anchor + earlier - first)
        return self._entries[np.where(earlier >= first, earlier, outside)]
