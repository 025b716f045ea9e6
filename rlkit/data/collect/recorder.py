"""The way from a collector's transitions to its buffer."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlkit.data.buffers.appender import Appender, append
from rlkit.data.buffers.replay import ReplayBuffer, VectorReplayBuffer
from rlkit.data.collect.hooks import HookCaller
from rlkit.data.collect.rows import take_rows
from rlkit.spaces import Columns

# Not their subclasses: a prioritised buffer, for one, does more on a write than store the rows.
_PLAIN = (VectorReplayBuffer, ReplayBuffer)


class Recorder:
    """Writes rows, except those kept out of training, and marks where episodes were broken off."""

    def __init__(self, hooks: HookCaller) -> None:
        self.hooks = hooks
        self.buffer: Any = None
        self.observe: Callable[[Columns], None] | None = None
        self.has_written = False

    def use(self, buffer: Any) -> None:
        self.buffer = buffer
        self.has_written = False

    def record(self, rows: dict[str, Columns], envs: np.ndarray) -> None:
        if "training_enabled" in rows["info"]:
            enabled = _enabled(rows["info"]["training_enabled"])
            if not enabled.all():
                # The step before a gap must look like an end, or returns would be summed across.
                self.cut(envs[~enabled])
                kept = enabled.nonzero()[0]
                if not len(kept):
                    return
                rows, envs = take_rows(rows, kept), envs[kept]
        if self.hooks.on_trajectory is not None:
            self.hooks.hold(rows, envs, self.write)
        else:
            self.write(rows, envs)

    def record_some(
        self, rows: dict[str, Columns], envs: np.ndarray, kept: np.ndarray, total: int
    ) -> None:
        """`record` for the rows at the int64 positions `kept`, of `total`. `envs` are theirs."""
        plain = self.hooks.on_trajectory is None and "training_enabled" not in rows["info"]
        if plain and not self.observe and (appender := self.appender()):
            slots = np.empty_like(kept)
            if append(appender.address, id(rows), id(envs), id(slots), id(kept), total):
                return
        self.record(take_rows(rows, kept), envs)

    def cut(self, envs: np.ndarray) -> None:
        """End the stored episodes of `envs` as truncated, where they are open."""
        if self.hooks.held:
            self.hooks.release(envs, self.write, cut=True)
        if self.buffer is not None:
            self.buffer.cut(envs)

    def flush(self) -> None:
        """Store the fragments of episodes that go on after this call."""
        self.hooks.release(np.array(sorted(self.hooks.held)), self.write)

    def appender(self) -> Appender | None:
        """What may take the place of `write`, for rows that it accepts. It calls no `observe`."""
        buffer = self.buffer
        if type(buffer) not in _PLAIN or not self.has_written:
            return None
        store = buffer._store
        edits_rows = store.finals is not None or store.save_only_last_obs
        return None if edits_rows or buffer._check_rows else store.table.appender

    def write(self, rows: dict[str, Columns], envs: np.ndarray) -> None:
        if self.buffer is None:
            return
        if not self.has_written:
            # Episodes that someone else left open in the buffer must not run on into ours.
            self.buffer.cut(np.arange(len(self.hooks.tally.lens)))
            self.has_written = True
        self.buffer.write(rows, envs)
        if self.observe is not None:
            self.observe(rows["obs"])


def _enabled(flags: np.ndarray) -> np.ndarray:
    if flags.dtype == object:
        return np.array([flag is None or bool(flag) for flag in flags])
    return flags.astype(bool).reshape(len(flags))
