"""The reading side of every buffer: indexing, neighbours in time, and drawing slots."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from rlkit.checks import check_count
from rlkit.data.batch.conversion import from_columns
from rlkit.data.batch.core import Batch, wrap
from rlkit.data.buffers import kernels
from rlkit.data.buffers.gathering import Gatherer
from rlkit.data.buffers.kernels import LENGTH
from rlkit.data.buffers.store import Store
from rlkit.data.checks import check_indices
from rlkit.spaces import Columns, take

STACKED = ("obs", "obs_next", "info", "policy")
_REDRAWS = 8
_INT64 = np.dtype(np.int64)
# From these sizes on, reading a sample is mostly waiting for memory.
_MANY_SLOTS, _MANY_ROWS = 2**16, 64

Slots = ArrayLike | slice


class ReadableBuffer:
    """The first `_ring_count` rings of a store; a cached buffer's main buffer has only one."""

    _store: Store
    _ring_count: int
    _size: int
    _rng: np.random.Generator
    sample_avail: bool
    _shows_true_next = False
    _gatherer: Gatherer | None = None
    _kept: WeakKeyDictionary[object, object] | None = None
    """What lives only as long as both this buffer and its key do, such as a learner's Sampler."""
    _unsaved: ClassVar[tuple[str, ...]] = ("_gatherer", "_kept")

    def __getstate__(self) -> dict[str, object]:
        return {k: v for k, v in vars(self).items() if k not in ReadableBuffer._unsaved}

    @property
    def maxsize(self) -> int:
        return self._size

    @property
    def buffer_num(self) -> int:
        """How many envs can write to it."""
        return self._ring_count

    @property
    def stack_num(self) -> int:
        return self._store.stack_num

    @stack_num.setter
    def stack_num(self, value: int) -> None:
        self._store.stack_num = check_count("stack_num", value)

    @property
    def ignore_obs_next(self) -> bool:
        return self._store.finals is not None

    @property
    def save_only_last_obs(self) -> bool:
        return self._store.save_only_last_obs

    @property
    def _rings(self) -> slice:
        return slice(self._ring_count)

    def __len__(self) -> int:
        rings, count = self._store.rings, self._ring_count
        return rings.item(0, LENGTH) if count == 1 else sum(rings[:count, LENGTH].tolist())

    def _slots(self, index: Slots) -> np.ndarray:
        if not isinstance(index, slice):
            return check_indices(index, self._size)
        if index == slice(None):
            return self._available(self._rings)
        return np.sort(self._store.stored(self._rings))[index]

    def __getitem__(self, index: Slots) -> Batch:
        """Copies of the transitions in those slots; `[:]` is all of them, oldest first."""
        return self._read(self._slots(index))

    def __iter__(self) -> Iterator[Batch]:
        return (self[slot] for slot in self._available(self._rings))

    def _read(self, slots: np.ndarray) -> Batch:
        store = self._store
        columns, frames = store.table.columns, store.stack_num
        if not columns:
            if slots.size:
                raise IndexError("The buffer is empty; add a transition before reading.")
            return Batch()
        if frames > 1:
            index = dict.fromkeys(STACKED, store.history(slots, frames))
            batch = wrap({key: take(part, index.get(key, slots)) for key, part in columns.items()})
        elif slots.ndim == 1 and len(slots) >= _MANY_ROWS and store.size >= _MANY_SLOTS:
            gatherer = self._gatherer
            if gatherer is None or gatherer.columns is not columns or gatherer.count != len(slots):
                gatherer = self._gatherer = Gatherer(columns, len(slots))
            batch = gatherer(slots)
        else:
            batch = wrap(take(columns, slots))
        rows = batch.__dict__
        if self._shows_true_next and (store.finals is not None or store.has("obs_next")):
            rows["obs_next"] = from_columns(store.next_obs(slots))
        elif store.finals is not None:
            rows["obs_next"] = self._stack(store.windows(slots, 0, 1)[1, ...], "obs", frames)
        for key in STACKED:
            if key not in rows:
                rows[key] = object.__new__(Batch)
        return batch

    def _stack(self, slots: np.ndarray, key: str, frames: int) -> Batch | np.ndarray:
        index = slots if frames == 1 else self._store.history(slots, frames)
        return from_columns(take(self._store.table.columns[key], np.asarray(index)))

    def get(
        self, index: Slots, key: str, default_value: object = None, stack_num: int | None = None
    ) -> Any:
        """One column at those slots, stacked `stack_num` deep (by default as the buffer is).

        Raises:
            KeyError: If there is no such column, and no `default_value` to return in its place.
        """
        slots = self._slots(index)
        frames = self.stack_num if stack_num is None else check_count("stack_num", stack_num)
        if key in self._store.table.columns:
            return self._stack(slots, key, frames)
        if default_value is None:
            raise self._no_column(key)
        return default_value

    def _no_column(self, key: str) -> KeyError:
        return KeyError(f"The buffer stores {list(self._store.table.columns)}, but no {key!r}.")

    def prev(self, index: Slots) -> np.ndarray:
        """The slots one step earlier; an episode's first or oldest slot gives itself."""
        return self._store.windows(self._slots(index), 1, 0)[0]

    def next(self, index: Slots) -> np.ndarray:
        """The slots one step later; an episode's last or newest slot gives itself."""
        return self._store.windows(self._slots(index), 0, 1)[1]

    def unfinished_index(self) -> np.ndarray:
        """The newest slots of open episodes."""
        store = self._store
        newest = store.newest(np.flatnonzero(store.rings[self._rings, LENGTH]))
        return newest[~store.core()[3][newest]]

    # For learning code: plain columns out.

    def _quick_slots(self, index: Slots) -> np.ndarray:
        """Slots as `sample_indices` gives them go straight through."""
        return index if type(index) is np.ndarray and index.dtype == _INT64 else self._slots(index)

    def _held_slots(self, index: ArrayLike) -> np.ndarray:
        slots = check_indices(index, self._size)
        if slots.ndim != 1:
            raise ValueError(f"indices must have one axis, not shape {slots.shape}.")
        if len(empty := slots[~self._store.holds(slots)]):
            raise IndexError(f"Slot {empty[0]} holds no transition.")
        return slots

    def has(self, key: str) -> bool:
        return self._store.has(key)

    def gather(self, slots: Slots, key: str) -> Columns:
        """One column at slots of any shape. Only `obs` is frame-stacked."""
        store, slots = self._store, self._quick_slots(slots)
        if store.stack_num > 1 and key == "obs":
            slots = store.history(slots, store.stack_num)
        if (column := store.table.columns.get(key)) is None:
            raise self._no_column(key)
        return take(column, slots)

    def gather_next_obs(self, slots: Slots) -> Columns:
        """The true next observations, stacked as the policy saw them: what targets need."""
        return self._store.next_obs(self._quick_slots(slots))

    def for_targets(self) -> Self:
        """A view of the same data whose indexing shows `gather_next_obs` as `obs_next`."""
        view = object.__new__(type(self))
        vars(view).update(vars(self), _shows_true_next=True)
        return view

    def ends(self, slots: np.ndarray) -> np.ndarray:
        """Whether each slot is done, or the newest of its ring."""
        return self._store.ends(slots)

    def windows(self, slots: Slots, before: int, after: int) -> tuple[np.ndarray, np.ndarray]:
        """Each slot's neighbours in time and whether they exist, both [before + 1 + after, n].

        Past the ends of an episode its first or last slot is repeated.
        """
        before, after = check_count("before", before, 0), check_count("after", after, 0)
        window = self._store.windows(self._quick_slots(slots), before, after)
        valid = np.ones(window.shape, bool)
        moved = window[1:] != window[:-1]
        valid[:before], valid[before + 1 :] = moved[:before], moved[before:]
        return window, valid

    # Sampling

    def sample(self, batch_size: int | None) -> tuple[Batch, np.ndarray]:
        """The transitions at `sample_indices(batch_size)`, and those slots."""
        slots = self.sample_indices(batch_size)
        return self._read_sample(slots), slots

    def _read_sample(self, slots: np.ndarray) -> Batch:
        return self._read(slots)

    def sample_indices(self, batch_size: int | None) -> np.ndarray:
        """Draw slots with replacement. 0 gives all, oldest first; `None` draws `len(self)`.

        Raises:
            ValueError: If there is nothing to draw from.
        """
        return self._sample(batch_size, self._rings)

    def _sample(self, count: int | None, rings: slice) -> np.ndarray:
        if count is None:
            count = int(self._store.rings[rings, LENGTH].sum())
        elif type(count) is not int:
            count = check_count("batch_size", count, -(2**63))
        if count <= 0:
            return self._available(rings) if count == 0 else np.zeros(0, np.int64)
        slots = self._draw(count, rings)
        if not self.sample_avail or self._store.stack_num == 1:
            return slots
        # Full stacks are the rule, so drawing again is far cheaper than listing them.
        rows = np.flatnonzero(~self._full(slots))
        for _ in range(_REDRAWS):
            if not len(rows):
                return slots
            slots[rows] = self._draw(len(rows), rings)
            rows = rows[~self._full(slots[rows])]
        candidates = self._available(rings)
        if not len(candidates):
            raise ValueError(f"No stored transition has a full stack of {self.stack_num} yet.")
        slots[rows] = self._draw_among(len(rows), candidates)
        return slots

    def _draw(self, count: int, rings: slice) -> np.ndarray:
        slots = np.empty(count, np.int64)
        if not kernels.pick(self._store.rings[rings], self._rng.random(count), slots):
            raise empty_buffer_error()
        return slots

    def _draw_among(self, count: int, candidates: np.ndarray) -> np.ndarray:
        return self._rng.choice(candidates, count)

    def _available(self, rings: slice) -> np.ndarray:
        slots = self._store.stored(rings)
        return slots[self._full(slots)] if self.sample_avail and self.stack_num > 1 else slots

    def _full(self, slots: np.ndarray) -> np.ndarray:
        window = self._store.windows(slots, self.stack_num - 1, 0)
        return window[0] != window[1]


def discounted_sum(terms: np.ndarray, gamma: float) -> np.ndarray:
    """The n-step sum of terms `[n_step, ...]` that are 0 past an episode's end.

    For whatever is computed along `windows`. `kernels.nstep` sums only the stored `rew`.
    """
    return (gamma ** np.arange(len(terms)) @ terms.reshape(len(terms), -1)).reshape(terms.shape[1:])


def empty_buffer_error() -> ValueError:
    return ValueError("Cannot sample from an empty buffer; collect some steps first.")
