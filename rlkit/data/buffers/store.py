"""The segmented ring under every buffer: its columns, its cursors, and time within episodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlkit.capture.table import Table as CallTable
from rlkit.checkpoint import register
from rlkit.checks import check_count
from rlkit.data.buffers import kernels, saving
from rlkit.data.buffers.copying import is_plain
from rlkit.data.buffers.final_observations import FinalObservations, Prepared
from rlkit.data.buffers.kernels import EPISODE_START, HEAD, LENGTH, OPEN, SIZE, START
from rlkit.data.buffers.native_table import GOES_ON, NativeTable
from rlkit.data.buffers.table import FIXED, Append, Pairs, Table
from rlkit.spaces import Columns, blank, has_leaves, leaves, take, tree_map
from rlkit.spaces.rows import Index, aligned, is_padded

_INT64 = np.dtype(np.int64)
_MAX_APPENDERS = 64
_SMALL_BYTES = 2**16  # NumPy scatters larger arrays as fast as a kernel does.


@register
class Store:
    """Rings of transitions, laid end to end. Ids and slots are int64 arrays, and trusted."""

    def __init__(
        self, sizes: Sequence[int], stack_num: int, ignore_obs_next: bool, save_only_last_obs: bool
    ) -> None:
        self.size = sum(sizes)
        self.stack_num = stack_num
        self.save_only_last_obs = save_only_last_obs
        self.rings = np.zeros((len(sizes), kernels.FIELDS), np.int64)
        self.rings[:, SIZE] = sizes
        self.rings[:, START] = self.rings[:, EPISODE_START] = np.cumsum(sizes) - sizes
        self.returns = np.zeros((len(sizes), 1))  # Of each ring's latest episode.
        self.table = Table(self.size, FIXED)
        self.finals = FinalObservations(self.size, len(sizes)) if ignore_obs_next else None
        self._seen: dict[str, Columns] | None = None
        self._core: tuple[np.ndarray, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_seen": None, "_core": ()}

    def _save_state(self) -> dict[str, Any]:
        options = {"stack_num": self.stack_num, "save_only_last_obs": self.save_only_last_obs}
        contents = saving.pack(self.rings, self.table.columns, self.finals)
        return {"rings": self.rings, "returns": self.returns, **options, **contents}

    def _load_state(self, tree: dict[str, Any]) -> None:
        columns, finals = saving.unpack(tree)
        rings, stack_num = tree["rings"], check_count("stack_num", tree["stack_num"])
        store = Store(rings[:, SIZE].tolist(), stack_num, False, bool(tree["save_only_last_obs"]))
        store.rings[:], store.returns, store.finals = rings, tree["returns"].copy(), finals
        store.table.replace(columns)
        self.__dict__ = vars(store)

    def with_more_rings(self, sizes: list[int]) -> "Store":
        """A copy of this one-ring store, with empty rings after the first."""
        aside = self.finals is not None
        store = Store([self.size, *sizes], self.stack_num, aside, self.save_only_last_obs)
        store.rings[0, HEAD] = self.rings[0, HEAD] if self.rings[0, LENGTH] == self.size else 0
        store.extend(self, self.stored())
        store.rings[0] = self.rings[0]
        if store.table.columns:
            store.returns[0] = self.returns[0]
        return store

    def core(self) -> tuple[np.ndarray, ...]:
        """The columns that kernels read: rew [slot, k], terminated, truncated and done."""
        columns = self.table.columns
        if self._seen is not columns:
            if not columns:
                flags = np.zeros(self.size, bool)
                return np.zeros((self.size, 1)), flags, flags, flags
            rew = columns["rew"].reshape(self.size, -1)
            if self.returns.shape[1] != rew.shape[1]:
                self.returns = np.zeros((len(self.rings), rew.shape[1]))
            self._core = (rew, columns["terminated"], columns["truncated"], columns["done"])
            self._seen = columns
        return self._core

    def write(self, rows: dict[str, Columns], ids: np.ndarray, lenient: bool) -> np.ndarray:
        """Append one row to each of the rings `ids`, and return the slots."""
        count, table, finals, aside = len(ids), self.table, self.finals, None
        if not count:
            return np.empty(0, _INT64)
        if finals is not None or self.save_only_last_obs:
            rows, obs_next = self.split(rows)
            aside = None if finals is None or obs_next is None else finals.prepare(obs_next, count)
        if (append := table.appenders.get(count)) is None or (slots := append(rows, ids)) is None:
            slots = self._write_by_plan(rows, ids, lenient)
        if finals is not None:
            self.set_aside(aside, slots, ids)
        return slots

    def _write_by_plan(
        self, rows: dict[str, Columns], ids: np.ndarray, lenient: bool
    ) -> np.ndarray:
        count, table = len(ids), self.table
        plan, values = table.prepare(rows, count, self.stored, lenient)
        if plan.is_reused and count not in plan.appenders and len(plan.appenders) < _MAX_APPENDERS:
            plan.appenders[count] = self._bind(rows, count)
        if (append := plan.appenders.get(count)) and (slots := append(rows, ids)) is not None:
            table.appenders[count] = append
            return slots
        kernels.locate(self.rings, ids, slots := np.empty(count, _INT64))
        table.commit(plan, values, slots)
        rew, terminated, truncated, done = self.core()
        kernels.advance(self.rings, ids, rew, terminated, truncated, done, self.returns)
        return slots

    def _bind(self, rows: dict[str, Columns], count: int) -> Append | None:
        """One native call for rows like these, if they are small and hold only numbers."""
        if "done" in rows or any(array.nbytes > _SMALL_BYTES for array in leaves(rows)):
            return None
        arrays = tree_map(lambda array: np.zeros(array.shape, array.dtype), rows)
        (done, *unused), (rings, slots) = np.zeros((3, count), bool), np.zeros((2, count), _INT64)
        pairs = self.table.match({**arrays, "done": done})
        if not pairs or not all(is_plain(column) for column, _ in pairs):
            return None
        calls, arguments = CallTable(), dict[str, object]()
        calls.load({"rows": arrays, "ids": rings}, arguments)
        for number, (column, source) in enumerate(pairs):
            if source is not None and source.dtype != column.dtype:
                calls.copy(widened := source.astype(column.dtype), source)
                pairs[number] = column, widened
        where, ends, locating = np.ones(count, bool), NativeTable(), NativeTable()
        locating.locate(where, self.rings, rings, slots)
        ends.find_ends(where, arrays["terminated"], arrays["truncated"], unused[0], done, unused[1])
        storing = self.append_table(where, pairs, rings, slots)
        calls.check(locating.runner(count), GOES_ON)
        calls.call(NativeTable(ends, storing).runner(count))
        run = calls.runner()

        def append(rows: dict[str, Columns], ids: np.ndarray) -> np.ndarray | None:
            arguments["rows"], arguments["ids"] = rows, ids
            return None if run() else slots.copy()

        return append

    def append_table(
        self, where: np.ndarray, pairs: Pairs, ids: np.ndarray, slots: np.ndarray
    ) -> NativeTable:
        """Lines that append row i of arrays, each paired with its column, to the ring `ids[i]`."""
        self.core()  # It gives `returns` the width of the rewards.
        table = NativeTable()
        table.locate(where, self.rings, ids, slots)
        for column, source in pairs:
            table.copy(where, column, slots, source)
        sources = {id(column): source for column, source in pairs if source is not None}
        rew, done = (sources[id(self.table.columns[key])] for key in ("rew", "done"))
        table.advance(where, self.rings, ids, self.returns, rew, done)
        return table

    def split(self, rows: dict[str, Columns]) -> tuple[dict[str, Columns], Columns]:
        """Views of what goes in the columns, and of any next observations to set aside."""
        if self.save_only_last_obs:
            rows = {key: _last_frame(key, value) for key, value in rows.items()}
        if self.finals is None or "obs_next" not in rows:
            return rows, None
        obs_next = (rows := dict(rows)).pop("obs_next")
        return rows, obs_next if has_leaves(obs_next) else None

    def set_aside(self, obs_next: Prepared | None, slots: np.ndarray, ids: np.ndarray) -> None:
        """Keep the next observations of new transitions, in place of those that they replace."""
        assert self.finals is not None
        self.finals.release(slots)
        if obs_next is not None:
            self.finals.commit(obs_next, slots, ids)
            if len(ended := slots[self.core()[3][slots]]):
                self.finals.keep(ended)

    def episodes(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For rings just written: their episodes' returns and lengths (0 if open), and starts."""
        count, rew = len(ids), self.table.columns.get("rew")
        returns = np.empty(count if rew is None or rew.ndim == 1 else (count, *rew.shape[1:]))
        lengths, starts = np.empty(count, _INT64), np.empty(count, _INT64)
        kernels.episodes(self.rings, ids, self.returns, returns, lengths, starts)
        return returns, lengths, starts

    def cut(self, ids: np.ndarray) -> np.ndarray:
        """End the open episodes of those rings as truncated. Returns the rings that had one."""
        was_open = ids[(self.rings[ids, OPEN] > 0) & (self.rings[ids, LENGTH] > 0)]
        self.rings[ids, OPEN] = 0
        if len(was_open):
            slots = self.newest(was_open)
            _, _, truncated, done = self.core()
            truncated[slots] = done[slots] = True
            if self.finals is not None:
                self.finals.keep(slots)
        return was_open

    def extend(self, source: "Store", origin: np.ndarray) -> np.ndarray:
        """Append the transitions in the slots `origin` of `source` to the first ring.

        An episode that would run into another one is truncated. Returns the new slots; where
        more come than fit, the earlier ones have already been overwritten.
        """
        ring, first = self.rings[0], np.zeros(1, np.int64)
        destination = (ring[HEAD] + np.arange(len(origin))) % ring[SIZE]
        if not len(origin):
            return destination
        rew, _, _, done = source.core()
        ends = source.ends(origin)
        episode = origin[np.flatnonzero(np.append(True, ends[:-1]))[-1] :]
        returns, is_open = rew[episode].sum(0), not done[origin[-1]]
        origin, slots, ends = (array[-ring[SIZE] :] for array in (origin, destination, ends))

        rows, obs_next, known = self._convert(source, origin, ends)
        seams = ends & ~rows["done"]
        seams[-1] = False
        rows["truncated"] |= seams
        rows["done"] |= seams
        plan, values = self.table.prepare(rows, len(slots), self.stored, False)
        if self.finals is not None and obs_next is not None:
            self.finals.prepare(obs_next, len(known))

        if ring[OPEN]:
            # The plan may hold widened copies of other columns, but never of the flags.
            self.cut(first)
        self.table.commit(plan, values, slots)
        self.core()
        if self.finals is not None:
            self.finals.release(slots)
            if obs_next is not None:
                self.finals.put(obs_next, slots[known])
                if is_open and known[-1] == len(slots) - 1:
                    last = self.finals.prepare(self.finals.read(slots[-1:]), 1)
                    self.finals.release(slots[-1:])
                    self.finals.commit(last, slots[-1:], first)
        ring[HEAD] = (destination[-1] + 1) % ring[SIZE]
        ring[LENGTH] = min(ring[LENGTH] + len(destination), ring[SIZE])
        ring[OPEN], ring[kernels.EPISODE_LENGTH] = is_open, len(episode)
        ring[EPISODE_START] = destination[-len(episode)]
        self.returns[0] = returns
        return destination

    def _convert(
        self, source: "Store", origin: np.ndarray, ends: np.ndarray
    ) -> tuple[dict[str, Columns], Columns, np.ndarray]:
        """The source's rows as we store them, and the observations to keep aside for some rows."""
        rows = take(source.table.columns, origin)
        obs_next, known = None, np.flatnonzero(ends)
        if self.finals is None:
            if source.finals is not None and (source.finals.table.columns or self.has("obs_next")):
                rows["obs_next"] = source.next_frames(origin)
        elif source.has("obs_next"):
            obs_next = take(rows["obs_next"], known)
        elif source.finals is not None:
            known = known[source.finals.row_of[origin[known]] > 0]
            obs_next = source.finals.read(origin[known]) if len(known) else None
        if self.finals is not None:
            rows.pop("obs_next", None)
        if source.save_only_last_obs and not self.save_only_last_obs:
            raise ValueError(
                "The other buffer keeps only the last frame of each observation, so this one "
                "needs save_only_last_obs=True as well."
            )
        if self.save_only_last_obs and not source.save_only_last_obs:
            rows = {key: _last_frame(key, value) for key, value in rows.items()}
            obs_next = None if obs_next is None else _last_frame("obs_next", obs_next)
        return rows, obs_next, known

    def fill(self) -> None:
        """Take all slots of the one ring as written, in order."""
        rew, _, _, done = self.core()
        ring, start = self.rings[0], np.flatnonzero(np.append(True, done[:-1]))[-1]
        ring[LENGTH], ring[OPEN] = self.size, not done[-1]
        ring[EPISODE_START], ring[kernels.EPISODE_LENGTH] = start, self.size - start
        self.returns[0] = rew[start:].sum(0)

    def clear(self, rings: slice, keep_statistics: bool) -> None:
        """Empty those rings and zero what they held."""
        is_full = self.rings[rings, LENGTH].sum() == self.size
        self.table.erase(slice(None) if is_full else self.stored(rings))
        self.rewind(rings, keep_statistics)

    def rewind(self, rings: slice, keep_statistics: bool = False) -> None:
        """Empty those rings by moving their cursors only."""
        if self.finals is not None:
            self.finals.release(self.stored(rings))
        cursors = self.rings[rings]
        cursors[:, HEAD] = cursors[:, LENGTH] = 0
        cursors[:, EPISODE_START] = cursors[:, START]
        if not keep_statistics:
            cursors[:, OPEN] = 0

    def has(self, key: str) -> bool:
        """Whether the key holds data; a key that is only reserved does not."""
        column = self.table.columns.get(key)
        return type(column) is np.ndarray or has_leaves(column)

    def stored(self, rings: slice = slice(None)) -> np.ndarray:
        """The slots in use, oldest first, ring by ring."""
        start, size, head, length = self.rings[rings, : LENGTH + 1].T
        slots = np.arange(length.sum()) + np.repeat(start - length.cumsum() + length, length)
        if (wrapped := (length == size) & (head > 0)).any():
            slots += np.repeat(head * wrapped, length)
            slots -= np.repeat(size, length) * (slots >= np.repeat(start + size, length))
        return slots

    def holds(self, slots: np.ndarray) -> np.ndarray:
        """Whether each slot is in use."""
        ring = self.rings[:, START].searchsorted(slots, "right") - 1
        return slots < self.rings[ring, START] + self.rings[ring, LENGTH]

    def newest(self, ids: np.ndarray | list[int]) -> np.ndarray:
        rings = self.rings[ids]
        return rings[:, START] + (rings[:, HEAD] - 1) % rings[:, SIZE]

    def windows(self, slots: np.ndarray, before: int, after: int) -> np.ndarray:
        """Neighbours in time, [before + 1 + after, *slots.shape], clamped to each episode."""
        out = np.empty((before + 1 + after, slots.size), np.int64)
        kernels.windows(self.rings, self.core()[3], slots.ravel(), before, out)
        return out.reshape(len(out), *slots.shape)

    def ends(self, slots: np.ndarray) -> np.ndarray:
        return self.windows(slots, 0, 1)[1] == slots

    def history(self, slots: np.ndarray, frames: int) -> np.ndarray:
        """The slots of each frame stack, [*slots.shape, frames], oldest first."""
        return self.windows(slots.ravel(), frames - 1, 0).T.reshape(*slots.shape, frames)

    def next_frames(self, slots: np.ndarray) -> Columns:
        """The true next observation of each slot, as one frame."""
        columns = self.table.columns
        if self.has("obs_next"):
            return take(columns["obs_next"], slots)
        following = self.windows(slots, 0, 1)[1, ...]
        frames = take(columns["obs"], following.ravel())
        if len(rows := np.flatnonzero(following == slots)):
            last, finals = slots.ravel()[rows], self.finals
            known = np.zeros(len(last), bool) if finals is None else finals.row_of[last] > 0
            if len(unknown := last[~known & ~self.core()[1][last]]):
                raise ValueError(
                    f"The observation after slot {unknown[0]} is unknown, and its episode has "
                    "not terminated. Pass obs_next to add, also with ignore_obs_next=True."
                )
            if finals is not None and known.any():
                frames = _overlay(frames, rows[known], finals.read(last[known]))
        return tree_map(lambda frame: frame.reshape(slots.shape + frame.shape[1:]), frames)

    def next_obs(self, slots: np.ndarray) -> Columns:
        """The true next observation of each slot, stacked as the policy would have seen it."""
        column = self.table.columns.get("obs_next")
        frames = column.take(slots, 0) if type(column) is np.ndarray else self.next_frames(slots)
        if self.stack_num == 1:
            return frames
        index = self.history(slots, self.stack_num)
        stacks = take(self.table.columns["obs"], np.roll(index, -1, -1))
        return _overlay(stacks, (slice(None),) * slots.ndim + (-1,), frames)


def _overlay(target: Columns, index: Index, source: Columns) -> Columns:
    """`target` with `source` at `index`, widened if need be. Keys that `source` lacks are zero."""
    if is_padded(target) and is_padded(source):
        axes = len(index) if isinstance(index, tuple) else 1
        target, source = aligned([target, source], [axes, max(axes - 1, 1)])
    if type(target) is dict:
        return {key: _overlay(column, index, source.get(key)) for key, column in target.items()}
    if source is None:
        target[index] = blank(target)
        return target
    target = target.astype(np.result_type(target, np.asarray(source)), copy=False)
    target[index] = source
    return target


def _last_frame(key: str, value: Columns) -> Columns:
    def last(frames: np.ndarray) -> np.ndarray:
        if frames.ndim < 2:
            raise ValueError(f"save_only_last_obs needs a leading axis of frames in {key!r}.")
        return frames[:, -1]

    return tree_map(last, value) if key in ("obs", "obs_next") else value
