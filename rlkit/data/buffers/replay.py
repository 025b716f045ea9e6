"""The replay buffer, with one ring or one ring per env."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from rlkit import checkpoint
from rlkit.checks import check_count
from rlkit.data.batch.conversion import to_columns
from rlkit.data.batch.core import Batch
from rlkit.data.buffers import hdf5_files, regrouping, windows
from rlkit.data.buffers.kernels import LENGTH, OPEN, SIZE
from rlkit.data.buffers.raw import refuse_replacement, show_rows
from rlkit.data.buffers.reading import STACKED, ReadableBuffer
from rlkit.data.buffers.saving import require
from rlkit.data.buffers.store import Store
from rlkit.data.buffers.table import FIXED, Table
from rlkit.data.buffers.view import RingView
from rlkit.data.checks import check_buffer_ids
from rlkit.errors import CheckpointError
from rlkit.seeding import stream
from rlkit.spaces import Columns

_STANDARD = frozenset((*FIXED, *STACKED))

AddResult = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


@checkpoint.register
class ReplayBuffer(ReadableBuffer):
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
    _one_ring: ClassVar[bool] = True
    _check_rows: Callable[[dict[str, Columns]], None] | None = None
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
        seed: int | Sequence[int] | None = None,
    ) -> None:
        count = 1 if self._one_ring else self._ring_count
        sizes = [-(-check_count("size", size, 0) // count)] * count
        stack_num = check_count("stack_num", stack_num)
        self._store = Store(sizes, stack_num, bool(ignore_obs_next), bool(save_only_last_obs))
        self._ring_count, self._size = count, sum(sizes)
        self._rng, self._lacks_seed = stream(seed, "buffer"), seed is None
        self.sample_avail = bool(sample_avail)

    @property
    def buffers(self) -> Sequence["RingView | ReplayBuffer"]:
        """A live view of each ring."""
        return [RingView(self, ring) for ring in range(self._ring_count)]

    def __repr__(self) -> str:
        keys = list(self._store.table.columns)
        return f"{type(self).__name__}({len(self)} of {self._size} slots, keys {keys})"

    def __getattr__(self, key: str) -> Any:
        store = self.__dict__.get("_store")
        if store is None or key not in store.table.columns:
            raise AttributeError(f"{type(self).__name__} has no attribute or column {key!r}.")
        return show_rows(store.table.columns[key], slice(self._size))

    def __setattr__(self, key: str, value: object) -> None:
        own = vars(self)
        column = own["_store"].table.columns.get(key) if "_store" in own else None
        if key not in _STANDARD and (column is None or key in own or hasattr(type(self), key)):
            super().__setattr__(key, value)
        else:
            refuse_replacement(key, None if column is None else getattr(self, key), value)

    def sample_with(self, rng: np.random.Generator) -> None:
        """Draw from this generator from now on, which its owner may share and save."""
        self._rng, self._lacks_seed = rng, False

    # Writing

    def check_writes_with(self, check: Callable[[dict[str, Columns]], None]) -> None:
        """Show `check` all that collectors write, for a policy that assumes something of it."""
        self._check_rows = check

    def add(self, batch: Batch | dict[str, Any], buffer_ids: ArrayLike | None = None) -> AddResult:
        """Add one transition, or one row for each of `buffer_ids` (by default, every ring).

        Returns:
            The slot, the episode's return and length (both 0 until it ends), and its first slot.

        Raises:
            ValueError: If a key is missing or has another shape than before. Nothing is written.
        """
        if not isinstance(batch, Batch):
            if not isinstance(batch, dict):
                raise TypeError(f"add takes a Batch or a dict, not {type(batch).__name__}.")
            batch = Batch(batch)
        rows = _rows_of(batch, buffer_ids is None and self._one_ring)
        ids = check_buffer_ids(buffer_ids, self.buffer_num)
        return self._add(self._compacted(rows, ids) if "state" in rows else rows, ids)

    def _compacted(self, rows: dict[str, Columns], ids: np.ndarray) -> dict[str, Columns]:
        """The rows, with only the new part of any transformer's window."""
        if not windows.has_window(rows):
            return rows
        cursors = self._store.rings[self._ring_count - self.buffer_num + ids]  # past a main ring
        return windows.compacted(rows, (cursors[:, LENGTH] > 0) & (cursors[:, OPEN] > 0))

    def _add(self, rows: dict[str, Columns], ids: np.ndarray) -> AddResult:
        return self._write(rows, ids, False), *self._store.episodes(ids)

    def _check_room(self) -> None:
        if not self._size:
            raise ValueError(
                "This buffer has size 0, so it can hold nothing. That suits only the main buffer "
                "of a CachedReplayBuffer; give any other a size of at least 1."
            )

    def write(self, rows: dict[str, Columns], ids: np.ndarray) -> np.ndarray:
        """Internal `add` for collectors: trusted columns and distinct int64 ids in, slots out.

        An `info` key that changes shape becomes an object column here, where `add` refuses it:
        whoever collects cannot mend the env.
        """
        if self._check_rows is not None:
            self._check_rows(rows)
        return self._write(self._compacted(rows, ids) if "state" in rows else rows, ids, True)

    def _write(self, rows: dict[str, Columns], ids: np.ndarray, lenient: bool) -> np.ndarray:
        if not self._size:
            self._check_room()
        slots = self._store.write(rows, ids, lenient)
        self._written(slots)
        return slots

    def _written(self, slots: np.ndarray) -> None:
        """Called with the slots of new transitions."""

    def _takes_native_rows(self, num_envs: int) -> bool:
        """Whether native code may append env i's rows to ring i, once `write` has seen the like."""
        has_rings = num_envs <= self.buffer_num == self._ring_count
        return has_rings and self._check_rows is None and type(self).write is ReplayBuffer.write

    def cut(self, buffer_ids: ArrayLike | None = None) -> None:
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
        slots = self._store.extend(buffer._store, buffer._store.stored(buffer._rings))
        self._written(slots)
        return slots

    def reset(self, keep_statistics: bool = False) -> None:
        """Forget all transitions. `keep_statistics` lets `add` go on counting open episodes."""
        self._store.clear(self._rings, keep_statistics)

    def regroup(self, buffer_num: int, size: int, lanes: int = 1) -> regrouping.Regrouped:
        """Serve another number of envs, with at least `size` slots. Open episodes are cut."""
        if self._one_ring and buffer_num > 1:
            raise TypeError(f"A {type(self).__name__} has one ring. Use a vector buffer.")
        self.cut()
        moved = regrouping.regroup(self._store, [-(-size // buffer_num)] * buffer_num, lanes)
        self.adopt(moved.store, moved.destination, self._priorities()[moved.source])
        return moved

    def deal(
        self, others: Sequence["ReplayBuffer"], count: int, buffer_num: int, size: int
    ) -> Iterator[tuple[Store, np.ndarray, np.ndarray]]:
        """Like `regroup`, from this buffer and `others` into `count` parts. It keeps the first.

        Returns:
            For each other part, the arguments of `adopt`.
        """
        buffers = [self, *others]
        for buffer in buffers:
            buffer.cut()
        priorities = np.concatenate([buffer._priorities() for buffer in buffers])
        stores, rings = [buffer._store for buffer in buffers], [-(-size // buffer_num)] * buffer_num
        dealt = regrouping.deal(stores, rings, count)
        parts = ((x.store, x.destination, priorities[x.source]) for x in dealt)
        self.adopt(*next(parts))
        return parts

    def _priorities(self) -> np.ndarray:
        """Of each slot."""
        return np.ones(self._size)

    def adopt(self, store: Store, slots: np.ndarray, priorities: np.ndarray) -> None:
        """Hold another store, whose transitions are in those slots."""
        self._store, self._ring_count, self._size = store, len(store.rings), store.size

    def set_batch(self, batch: Batch) -> None:
        """Replace all columns with copies from a Batch of `maxsize` rows. The cursors stay."""
        store, size = self._store, self._size
        if size != store.size:
            raise ValueError("This buffer is part of a cached buffer; call set_batch on that.")
        rows = _rows_of(Batch(batch), False)
        if store.finals is not None and "obs_next" in rows:
            raise ValueError("This buffer has ignore_obs_next=True; leave obs_next out.")
        table, slots = Table(size, FIXED), np.arange(size)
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
        cls,
        obs: object,
        act: object,
        rew: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike,
        done: ArrayLike,
        obs_next: object,
    ) -> Self:
        """A full buffer with copies of these columns."""
        if cls.__init__ is not ReplayBuffer.__init__:
            raise TypeError(f"Call ReplayBuffer.from_data, then update a {cls.__name__} with it.")
        given = {"obs": obs, "act": act, "rew": rew, "obs_next": obs_next}
        given |= {"terminated": terminated, "truncated": truncated}
        # Datasets on disk offer `__array__`, but are not arrays.
        lazy = [k for k, v in given.items() if hasattr(v, "__array__") and not hasattr(v, "detach")]
        batch = Batch(given | {key: np.asarray(given[key]) for key in lazy})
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
    def _checked(cls, buffer: object, path: str | os.PathLike[str]) -> Self:
        if not isinstance(buffer, cls):
            raise CheckpointError(f"{path} holds a {type(buffer).__name__}, not a {cls.__name__}.")
        if buffer.relabels and buffer.compute_reward_fn is None:
            raise CheckpointError(f"Cannot load {path}: pass `compute_reward_fn=...` again.")
        return buffer

    def _after_load(self) -> None:
        require(isinstance(self._store, Store), "it has no store")
        sizes, count = self._store.rings[:, SIZE].tolist(), self._ring_count
        fits = type(count) is type(self._size) is int and self._size == sum(sizes[:count])
        require(fits and count == (1 if self._one_ring else len(sizes)), "its size is wrong")
        require(isinstance(self._rng, np.random.Generator), "it has no generator")
        require(type(self.sample_avail) is bool, "sample_avail is not a flag")
        self._lacks_seed = False  # it goes on with the saved generator


@checkpoint.register
class VectorReplayBuffer(ReplayBuffer):
    """`buffer_num` rings of `ceil(total_size / buffer_num)` slots, one per env, end to end.

    The other arguments are those of `ReplayBuffer`.
    """

    _one_ring = False

    def __init__(self, total_size: int, buffer_num: int, *args: Any, **kwargs: Any) -> None:
        self._ring_count = check_count("buffer_num", buffer_num)
        super().__init__(check_count("total_size", total_size), *args, **kwargs)


def seed_if_unseeded(buffer: object, policy: object) -> None:
    """Let a buffer that was made without a seed sample by that of the policy that it serves."""
    if not isinstance(buffer, ReplayBuffer) or not buffer._lacks_seed:
        return
    if isinstance(seed := getattr(policy, "seed", None), int):
        buffer.sample_with(stream(seed, "unseeded buffer"))


def _rows_of(batch: Batch, add_axis: bool) -> dict[str, Columns]:
    """The columns to store. A transition's flag may come as an array of one element."""
    rows = dict(vars(batch))
    rows.pop("done", None)
    for key, value in rows.items():
        if add_axis or type(value) is not np.ndarray or value.dtype.hasobject:
            is_reserved = value is None and key in ("obs_next", "info", "policy")
            rows[key] = {} if is_reserved else to_columns(value, add_axis)
    for key in ("terminated", "truncated"):
        flags = rows.get(key)
        if type(flags) is np.ndarray and flags.ndim > 1 and flags.size == len(flags):
            rows[key] = flags.ravel()
    return rows
