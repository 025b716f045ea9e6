"""The way from a collector's transitions to its buffer."""

from collections.abc import Callable

import numpy as np

from rlkit.data.acting import CollectorBuffer, Sink
from rlkit.data.buffers.copying import is_plain
from rlkit.data.buffers.native_table import NativeTable
from rlkit.data.buffers.replay import ReplayBuffer
from rlkit.data.buffers.table import Pairs
from rlkit.data.collect.hooks import FollowedEpisodes
from rlkit.spaces import Columns, ObservationCodec, blank, concatenate, take

_MAX_OBSERVED = 256


def write_enabled(
    buffer: Sink, rows: dict[str, Columns], rings: np.ndarray
) -> dict[str, Columns] | None:
    """Write the rows that their `info` does not keep out of training, and return those, if any."""
    if (flags := rows["info"].get("training_enabled")) is not None:
        enabled = np.array([flag is None or bool(flag) for flag in flags])
        if not enabled.all():
            # The step before a gap must look like an end, or returns would be summed across.
            buffer.cut(rings[~enabled])
            rows, rings = take(rows, enabled), rings[enabled]
    if not len(rings):
        return None
    buffer.write(rows, rings)
    return rows


class Recorder:
    """A `Sink` in front of a buffer, which lets `on_trajectory` edit rows on their way.

    Attributes:
        observe: Is shown the `obs` of what is stored, many steps at once where they fit `codec`.
        observed: What it has yet to be shown.
    """

    def __init__(self, episodes: FollowedEpisodes, all_envs: np.ndarray) -> None:
        self._episodes, self._all_envs = episodes, all_envs
        self.buffer: CollectorBuffer | None = None
        self.observe: Callable[[Columns], None] | None = None
        self.codec: ObservationCodec | None = None
        self.observed: list[Columns] = []
        self._observed_steps = 0
        self.has_written = False

    @property
    def wants_rows(self) -> bool:
        return self.buffer is not None or self._episodes.hooks.on_trajectory is not None

    def write(self, rows: dict[str, Columns], envs: np.ndarray) -> None:
        """`rows` must not be changed afterwards."""
        if self._episodes.hooks.on_trajectory is not None:
            self._episodes.hold(rows, envs, self._store)
        else:
            self._store(rows, envs)

    def cut(self, envs: np.ndarray) -> None:
        """End the stored episodes of `envs` as truncated, where they are open."""
        if self._episodes.held:
            self._episodes.release(envs, self._store, cut=True)
        if self.buffer is not None:
            self.buffer.cut(envs)

    def flush(self) -> None:
        """Store the fragments of episodes that go on after this call."""
        self._episodes.release(np.array(sorted(self._episodes.held)), self._store)

    def note(self, obs: Columns, steps: int = 1) -> None:
        """Keep stored observations for `observe`. They must not be changed afterwards."""
        self.observed.append(obs)
        self._observed_steps += steps
        if self._observed_steps >= _MAX_OBSERVED or self.codec is None:
            self.show_observed()

    def note_steps(self, obs: Columns, steps: int) -> None:
        """`note` for the rows of so many steps of all envs, with the same pieces for `observe`."""
        while steps > (room := _MAX_OBSERVED - self._observed_steps if self.codec else 1):
            rows = room * len(self._all_envs)
            self.note(take(obs, slice(rows)), room)
            obs, steps = take(obs, slice(rows, None)), steps - room
        self.note(obs, steps)

    def show_observed(self) -> None:
        observed, self.observed, codec = self.observed, [], self.codec
        self._observed_steps = 0
        if len(observed) > 1 and codec is not None:
            is_bare = not codec.leaves[0].path
            declared = observed if is_bare else [codec.declared(x) for x in observed]
            observed = [concatenate(declared)]
        if observed and self.observe is not None:
            self.observe(observed[0])

    def destination(self, columns: dict[str, Columns]) -> "Destination | None":
        """Where native code can put these arrays, of which `write` has just taken some rows."""
        buffer, count = self.buffer, len(self._all_envs)
        if self._episodes.hooks.on_trajectory is not None or "training_enabled" in columns["info"]:
            return None
        if not (isinstance(buffer, ReplayBuffer) and buffer._takes_native_rows(count)):
            return None
        rows, obs_next = buffer._store.split(columns)
        pairs = buffer._store.table.match(rows)
        return Destination(buffer, pairs, obs_next) if pairs else None

    def _store(self, rows: dict[str, Columns], envs: np.ndarray) -> None:
        if self.buffer is None:
            return
        if not self.has_written:
            # Episodes that someone else left open in the buffer must not run on into ours.
            self.buffer.cut(self._all_envs)
            self.has_written = True
        self.buffer.write(rows, envs)
        if self.observe is not None:
            self.note(rows["obs"])


class Destination:
    """Appends arrays with a row for each env to the rings of a replay buffer, as `write` would.

    Attributes:
        needs_python: Whether `complete` must follow each run of its `table`.
    """

    def __init__(self, buffer: ReplayBuffer, pairs: Pairs, obs_next: Columns) -> None:
        self._buffer, self._columns = buffer, buffer._store.table.columns
        self._native = [pair for pair in pairs if _copies_as_bytes(*pair)]
        self._others = [pair for pair in pairs if not _copies_as_bytes(*pair)]
        self._obs_next, self._slots = obs_next, np.zeros(buffer.buffer_num, np.int64)
        is_told = type(buffer)._written is not ReplayBuffer._written
        self.needs_python = bool(self._others) or is_told or buffer.ignore_obs_next

    def is_stale(self) -> bool:
        """Whether the buffer has other arrays by now."""
        return self._buffer._store.table.columns is not self._columns

    def table(self, where: np.ndarray) -> NativeTable:
        envs = np.arange(len(where))
        return self._buffer._store.append_table(where, self._native, envs, self._slots)

    def complete(self, envs: np.ndarray) -> None:
        """Store objects and other dtypes, and let the buffer follow up, as with priorities."""
        slots, store = self._slots.take(envs), self._buffer._store
        for column, source in self._others:
            column[slots] = blank(column) if source is None else source.take(envs, 0)
        if (finals := store.finals) is not None:
            obs_next = take(self._obs_next, envs)
            aside = None if obs_next is None else finals.prepare(obs_next, len(envs))
            store.set_aside(aside, slots, envs)
        self._buffer._written(slots)


def _copies_as_bytes(column: np.ndarray, source: np.ndarray | None) -> bool:
    is_alike = source is None or (is_plain(source) and source.dtype == column.dtype)
    return is_alike and is_plain(column)
