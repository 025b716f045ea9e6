"""The replay buffer, with one ring or one ring per env."""

import os
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import numpy as np

from rlkit import checkpoint
from rlkit.checks import check_count
from rlkit.data.batch.conversion import from_columns, to_columns
from rlkit.data.batch.core import Batch, wrap
from rlkit.data.buffers import hdf5_files, kernels, regrouping
from rlkit.data.buffers.kernels import EPISODE_LENGTH, EPISODE_START, LENGTH, OPEN, SIZE
from rlkit.data.buffers.raw import refuse_replacement, show_rows
from rlkit.data.buffers.saving import require
from rlkit.data.buffers.store import FIXED, Store
from rlkit.data.buffers.table import Table, take
from rlkit.data.buffers.view import RingView
from rlkit.data.checks import check_buffer_ids, check_indices
from rlkit.errors import CheckpointError
from rlkit.seeding import stream
from rlkit.spaces import Columns

_STACKED = ("obs", "obs_next", "info", "policy")
_STANDARD = frozenset((*FIXED, *_STACKED))
_REDRAWS = 8
_INT64 = np.dtype(np.int64)
# From these sizes on, reading a sample is mostly waiting for memory.
_MANY_SLOTS, _MANY_ROWS = 2**16, 64

AddResult = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


@checkpoint.register
class ReplayBuffer:
    """A ring of `size` transitions; a new one replaces the oldest.

    Args:
        size: how many transitions it holds; 0 only for a cached buffer's main buffer.
        stack_num: frames of `obs`, `obs_next`, `info` and `policy` to stack when reading.
        ignore_obs_next: store no `obs_next` column, which halves the memory for observations.
        save_only_last_obs: store `obs[-1]`, for envs that stack frames themselves.
        sample_avail: sample only transitions that have a full stack.
        seed: seeds the sampling. Without one, the first policy that fills the buffer or learns
            from it lends its own.
    """

    relabels: ClassVar[bool] = False
    _shows_true_next = False
    _one_ring: ClassVar[bool] = True
    _check_rows: Callable[[dict[str, Columns]], None] | None = None
    """Sees what collectors write, for a policy that has made assumptions about it."""
    _lacks_seed = False
    _unsaved: ClassVar[tuple[str, ...]] = ("_check_rows", "_lacks_seed")

    def __init__(
        self,
        size: int,
        stack_num: int = 1,
        ignore_obs_next: bool = False,
        save_only_last_obs: bool = False,
        sample_avail: bool = False,
        *,
        seed: Any = None,
    ) -> None:
        sizes = self._ring_sizes(check_count("size", size, 0))
        stack_num = check_count("stack_num", stack_num)
        self._store = Store(sizes, stack_num, bool(ignore_obs_next), bool(save_only_last_obs))
        # A cached buffer's main buffer owns only the first ring of its store.
        self._ring_count = len(sizes)
        self._size = sum(sizes)
        self._rng, self._lacks_seed = stream(seed, "buffer"), seed is None
        self.sample_avail = bool(sample_avail)

    def _ring_sizes(self, size: int) -> list[int]:
        return [size]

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
    def buffers(self) -> list[Any]:
        """A live view of each ring."""
        return [RingView(self, ring) for ring in range(self._ring_count)]

    @property
    def _rings(self) -> slice:
        return slice(self._ring_count)

    def __len__(self) -> int:
        rings, count = self._store.rings, self._ring_count
        return rings.item(0, LENGTH) if count == 1 else sum(rings[:count, LENGTH].tolist())

    def __repr__(self) -> str:
        keys = list(self._store.table.columns)
        return f"{type(self).__name__}({len(self)} of {self._size} slots, keys {keys})"

    def __getattr__(self, key: str) -> Any:
        store = self.__dict__.get("_store")
        if store is None or key not in store.table.columns:
            raise AttributeError(f"{type(self).__name__} has no attribute or column {key!r}.")
        return show_rows(store.table.columns[key], slice(self._size))

    def __setattr__(self, key: str, value: Any) -> None:
        own = vars(self)
        column = own["_store"].table.columns.get(key) if "_store" in own else None
        if key not in _STANDARD and (column is None or key in own or hasattr(type(self), key)):
            super().__setattr__(key, value)
        else:
            refuse_replacement(key, None if column is None else getattr(self, key), value)

    # Writing

    def add(self, batch: Batch | dict[str, Any], buffer_ids: Any = None) -> AddResult:
        """Add one transition, or one row for each of `buffer_ids` (by default, every ring).

        Returns four arrays: the slot, the episode's return and length (both 0 until it ends),
        and the slot of its start.
        """
        if not isinstance(batch, Batch | dict):
            raise TypeError(f"add takes a Batch or a dict, not {type(batch).__name__}.")
        single = buffer_ids is None and self._one_ring
        batch = batch if isinstance(batch, Batch) else Batch(batch)
        rows, entries = to_columns(batch, single), vars(batch)
        for key in ("obs_next", "info", "policy"):
            if entries.get(key, True) is None:
                rows[key] = {}
        rows.pop("done", None)
        _flatten_flags(rows)
        return self._add(rows, check_buffer_ids(buffer_ids, self.buffer_num))

    def _add(self, rows: dict[str, Columns], ids: np.ndarray) -> AddResult:
        self._check_room()
        return self._write(rows, ids, False), *self._episodes(ids)

    def _check_room(self) -> None:
        if not self._size:
            raise ValueError(
                "This buffer has size 0, so it can hold nothing. That suits only the main buffer "
                "of a CachedReplayBuffer; give any other a size of at least 1."
            )

    def _episodes(self, rings: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        store = self._store
        cursors, returns = store.rings.take(rings, 0), store.returns.take(rings, 0)
        is_open, lengths = cursors[:, OPEN].astype(bool), cursors[:, EPISODE_LENGTH]
        columns = store.table.columns
        returns = returns.reshape(rings.shape + (columns["rew"].shape[1:] if columns else ()))
        returns[is_open] = lengths[is_open] = 0
        return returns, lengths, cursors[:, EPISODE_START]

    def write(self, rows: dict[str, Columns], ids: np.ndarray) -> np.ndarray:
        """Internal `add` for collectors: trusted columns and distinct int64 ids in, slots out.

        An `info` key that changes shape becomes an object column here, where `add` refuses it:
        whoever collects cannot mend the env.
        """
        if not self._size:
            self._check_room()
        if self._check_rows is not None:
            self._check_rows(rows)
        return self._write(rows, ids, True)

    def _write(self, rows: dict[str, Columns], ids: np.ndarray, lenient: bool) -> np.ndarray:
        return self._store.write(rows, ids, lenient)

    def cut(self, buffer_ids: Any = None) -> None:
        """Mark the newest transition of those rings as truncated, if its episode is open."""
        self._store.cut(check_buffer_ids(buffer_ids, self.buffer_num))

    def update(self, buffer: "ReplayBuffer | RingView") -> np.ndarray:
        """Append another buffer's transitions, oldest first, and return their slots.

        An open episode that other transitions come to follow is marked as truncated.
        """
        if not self._one_ring:
            raise NotImplementedError(
                f"A {type(self).__name__} cannot tell which ring to append to; "
                "merge into a ReplayBuffer instead."
            )
        if not isinstance(buffer, ReplayBuffer | RingView):
            raise TypeError(f"update takes another buffer, not {type(buffer).__name__}.")
        self._check_room()
        return self._store.extend(buffer._store, buffer._store.stored(buffer._rings))

    def reset(self, keep_statistics: bool = False) -> None:
        """Forget all transitions. `keep_statistics` lets `add` go on counting open episodes."""
        self._store.clear(self._rings, keep_statistics)

    def _regroup(self, buffer_num: int, size: int, lanes: int = 1) -> regrouping.Regrouped:
        """Serve another number of envs, with at least `size` slots. Open episodes are cut."""
        if self._one_ring and buffer_num > 1:
            raise TypeError(f"A {type(self).__name__} has one ring. Use a vector buffer.")
        self.cut()
        moved = regrouping.regroup(self._store, [-(-size // buffer_num)] * buffer_num, lanes)
        self._store, self._ring_count, self._size = moved.store, buffer_num, moved.store.size
        return moved

    def set_batch(self, batch: Batch) -> None:
        """Replace all columns with copies from a Batch of `maxsize` rows. The cursors stay."""
        store, size = self._store, self._size
        if size != store.size:
            raise ValueError("This buffer is part of a cached buffer; call set_batch on that.")
        rows = to_columns(Batch(batch))
        rows.pop("done", None)
        _flatten_flags(rows)
        if store.finals is not None and "obs_next" in rows:
            raise ValueError("This buffer has ignore_obs_next=True; leave obs_next out.")
        table, slots = Table(size, store.table.rings, FIXED), np.arange(size)
        table.commit(*table.prepare(rows, size, store.stored, False), slots)
        columns = table.columns
        if store.table.columns and columns["rew"].shape != store.table.columns["rew"].shape:
            raise ValueError(f"'rew' must keep its shape {store.table.columns['rew'].shape}.")
        np.logical_or(columns["terminated"], columns["truncated"], out=columns["done"])
        store.table = table
        if store.finals is not None:
            store.finals.release(slots)  # They followed the old observations.
        filled = np.flatnonzero(store.rings[:, LENGTH])
        store.rings[filled, OPEN] = ~columns["done"][store.newest(filled)]

    @classmethod
    def from_data(
        cls, obs: Any, act: Any, rew: Any, terminated: Any, truncated: Any, done: Any, obs_next: Any
    ) -> Self:
        """A full buffer with copies of these columns."""
        if cls.__init__ is not ReplayBuffer.__init__:
            raise TypeError(f"Call ReplayBuffer.from_data, then update a {cls.__name__} with it.")
        given = {"obs": obs, "act": act, "rew": rew, "obs_next": obs_next}
        given |= {"terminated": terminated, "truncated": truncated}
        # Datasets on disk offer `__array__`, but are not arrays.
        batch = Batch({k: np.asarray(v) if _is_lazy(v) else v for k, v in given.items()})
        buffer = cls(len(batch.rew))
        buffer.set_batch(batch)
        if not np.array_equal(np.asarray(done, bool).ravel(), buffer.done):
            raise ValueError("done must equal terminated | truncated in every row.")
        buffer._store.fill()
        return buffer

    # Files

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint of the buffer, its generator included, but not its unused slots."""
        checkpoint.save(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **objects: Any) -> Self:
        """Read a saved buffer of this class or a subclass.

        Code is never saved: a hindsight buffer needs `compute_reward_fn=` again.
        """
        checkpoint.register(cls)
        with checkpoint.read(path) as saved:
            return cls._checked(saved.build(**objects), path)

    def save_hdf5(self, path: str | os.PathLike[str], compression: str | None = None) -> None:
        """Like `save`, but as HDF5 with a dataset for each numeric column, and no pickle.

        `compression` is None, "gzip" or "lzf". It needs the extra `offline`.
        """
        hdf5_files.save(self, path, compression)

    @classmethod
    def load_hdf5(cls, path: str | os.PathLike[str], **objects: Any) -> Self:
        """Like `load`, for what `save_hdf5` wrote."""
        checkpoint.register(cls)
        return cls._checked(hdf5_files.load(path, objects), path)

    @classmethod
    def _checked(cls, buffer: Any, path: str | os.PathLike[str]) -> Self:
        if not isinstance(buffer, cls):
            raise CheckpointError(f"{path} holds a {type(buffer).__name__}, not a {cls.__name__}.")
        return buffer

    def _after_load(self) -> None:
        require(isinstance(self._store, Store), "it has no store")
        sizes, count = self._store.rings[:, SIZE].tolist(), self._ring_count
        fits = type(count) is type(self._size) is int and self._size == sum(sizes[:count])
        require(fits and count == (1 if self._one_ring else len(sizes)), "its size is wrong")
        require(isinstance(self._rng, np.random.Generator), "it has no generator")
        require(type(self.sample_avail) is bool, "sample_avail is not a flag")
        self._lacks_seed = False  # it goes on with the saved generator

    # Reading

    def _slots(self, index: Any) -> np.ndarray:
        if not isinstance(index, slice):
            return check_indices(index, self._size)
        if index == slice(None):
            return self._available(self._rings)
        return np.sort(self._store.stored(self._rings))[index]

    def __getitem__(self, index: Any) -> Batch:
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
            stacks = store.history(slots, frames)
            rows = {
                k: take(part, stacks if k in _STACKED else slots) for k, part in columns.items()
            }
        elif store.size >= _MANY_SLOTS and slots.ndim == 1 and len(slots) >= _MANY_ROWS:
            rows = store.gather(slots)
        else:
            rows = take(columns, slots)
        if self._shows_true_next and (store.finals is not None or store.has("obs_next")):
            rows["obs_next"] = store.next_obs(slots)
        elif store.finals is not None:
            following = store.windows(slots, 0, 1)[1, ...]
            rows["obs_next"] = self._stack(following, "obs", frames)
        for key in _STACKED:
            if key not in rows:
                rows[key] = {}
        return wrap(rows)

    def _stack(self, slots: np.ndarray, key: str, frames: int) -> Columns:
        store = self._store
        return take(
            store.table.columns[key], slots if frames == 1 else store.history(slots, frames)
        )

    def get(
        self, index: Any, key: str, default_value: Any = None, stack_num: int | None = None
    ) -> Any:
        """One column at those slots, stacked `stack_num` deep (by default as the buffer is)."""
        slots = self._slots(index)
        frames = self.stack_num if stack_num is None else check_count("stack_num", stack_num)
        if key in self._store.table.columns:
            return from_columns(self._stack(slots, key, frames))
        if default_value is None:
            raise self._no_column(key)
        return default_value

    def _no_column(self, key: str) -> KeyError:
        return KeyError(f"The buffer stores {list(self._store.table.columns)}, but no {key!r}.")

    def prev(self, index: Any) -> np.ndarray:
        """The slots one step earlier; an episode's first or oldest slot gives itself."""
        return self._store.windows(self._slots(index), 1, 0)[0]

    def next(self, index: Any) -> np.ndarray:
        """The slots one step later; an episode's last or newest slot gives itself."""
        return self._store.windows(self._slots(index), 0, 1)[1]

    def unfinished_index(self) -> np.ndarray:
        """The newest slots of open episodes."""
        store = self._store
        newest = store.newest(np.flatnonzero(store.rings[self._rings, LENGTH]))
        return newest[~store.core()[3][newest]]

    # Reading for learners: plain columns out. Slots in an int64 array go straight through.

    def has(self, key: str) -> bool:
        return self._store.has(key)

    def gather(self, slots: Any, key: str) -> Columns:
        """One column at slots of any shape. Only `obs` is frame-stacked."""
        if type(slots) is not np.ndarray or slots.dtype != _INT64:
            slots = self._slots(slots)
        store = self._store
        if store.stack_num > 1 and key == "obs":
            slots = store.history(slots, store.stack_num)
        if (column := store.table.columns.get(key)) is None:
            raise self._no_column(key)
        return take(column, slots)

    def gather_next_obs(self, slots: Any) -> Columns:
        """The true next observations, stacked as the policy saw them: what targets need."""
        if type(slots) is not np.ndarray or slots.dtype != _INT64:
            slots = self._slots(slots)
        return self._store.next_obs(slots)

    def for_targets(self) -> Self:
        """A view of the same data whose indexing shows `gather_next_obs` as `obs_next`."""
        view = object.__new__(type(self))
        vars(view).update(vars(self), _shows_true_next=True)
        return view

    def ends(self, slots: np.ndarray) -> np.ndarray:
        """Whether each slot is done, or the newest of its ring."""
        return self._store.ends(slots)

    def windows(self, slots: Any, before: int, after: int) -> tuple[np.ndarray, np.ndarray]:
        """Each slot's neighbours in time and whether they exist, both [before + 1 + after, n].

        Past the ends of an episode its first or last slot is repeated.
        """
        if type(slots) is not np.ndarray or slots.dtype != _INT64:
            slots = self._slots(slots)
        before, after = check_count("before", before, 0), check_count("after", after, 0)
        window = self._store.windows(slots, before, after)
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
        """Draw slots with replacement. 0 gives all, oldest first; `None` draws `len(self)`."""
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
            raise ValueError("Cannot sample from an empty buffer; collect some steps first.")
        return slots

    def _draw_among(self, count: int, candidates: np.ndarray) -> np.ndarray:
        return self._rng.choice(candidates, count)

    def _available(self, rings: slice) -> np.ndarray:
        slots = self._store.stored(rings)
        return slots[self._full(slots)] if self.sample_avail and self.stack_num > 1 else slots

    def _full(self, slots: np.ndarray) -> np.ndarray:
        window = self._store.windows(slots, self.stack_num - 1, 0)
        return window[0] != window[1]


@checkpoint.register
class VectorReplayBuffer(ReplayBuffer):
    """`buffer_num` rings of `ceil(total_size / buffer_num)` slots, one per env, end to end.

    The other arguments are those of `ReplayBuffer`.
    """

    _one_ring = False

    def __init__(self, total_size: int, buffer_num: int, *args: Any, **kwargs: Any) -> None:
        self._ring_count = check_count("buffer_num", buffer_num)
        super().__init__(check_count("total_size", total_size), *args, **kwargs)

    def _ring_sizes(self, size: int) -> list[int]:
        return [-(-size // self._ring_count)] * self._ring_count


def seed_if_unseeded(buffer: Any, policy: object) -> None:
    """Let a buffer that was made without a seed sample by that of the policy that it serves."""
    lacks_seed = isinstance(buffer, ReplayBuffer) and buffer._lacks_seed
    if lacks_seed and isinstance(seed := getattr(policy, "seed", None), int):
        buffer._rng, buffer._lacks_seed = stream(seed, "unseeded buffer"), False


def _flatten_flags(rows: dict[str, Columns]) -> None:
    """A transition's flag may come as an array of one element."""
    for key in ("terminated", "truncated"):
        flags = rows.get(key)
        if type(flags) is np.ndarray and flags.ndim > 1 and flags.size == len(flags):
            rows[key] = flags.ravel()


def _is_lazy(value: Any) -> bool:
    return hasattr(value, "__array__") and not hasattr(value, "detach")
