"""Batches of n-step transitions, drawn and read in one native call.

A small network's update takes less time than the NumPy calls that would gather its batch.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numba import carray

from rlkit.capture.noise import add_numpy_draw
from rlkit.capture.table import Table
from rlkit.data.batch.core import Batch
from rlkit.data.buffers import kernels
from rlkit.data.buffers.copying import at, prefetch
from rlkit.data.buffers.gathering import Gatherer, copy_rows
from rlkit.data.buffers.hindsight import Goals, HERReplayBuffer
from rlkit.data.buffers.prioritized import PrioritizedReplayBuffer
from rlkit.data.buffers.reading import discounted_sum, empty_buffer_error
from rlkit.data.buffers.replay import ReplayBuffer
from rlkit.data.jit import address_of, kernel
from rlkit.data.sampling.spec import Inputs, Sequences, Transitions
from rlkit.data.sampling.views import ViewReader, scalar_rewards, stored_costs, stored_state
from rlkit.spaces import Columns, leaves, tree_map

_MOST_SIZES = 8


class BoundSample(NamedTuple):
    """Rows that draw a batch into the same arrays each time."""

    table: Table
    batch: dict[str, Columns]
    holds: Callable[[], bool]
    """Whether the buffer still has the columns and the generator that the rows use."""


class TransitionReader:
    """Binds to a buffer's columns at its first use, and again whenever they are replaced."""

    def __init__(self, buffer: ReplayBuffer, spec: Transitions | Sequences, inputs: Inputs) -> None:
        self.buffer, self.inputs = buffer, inputs
        self.gamma, self.n_step = spec.gamma, spec.n_step or 0
        self.prioritized = buffer if isinstance(buffer, PrioritizedReplayBuffer) else None
        self.hindsight = buffer if isinstance(buffer, HERReplayBuffer) else None
        for name in ("previous_reward", "global_state"):
            if self.hindsight is not None and getattr(inputs, name):
                raise ValueError(
                    f"hindsight cannot be used with {name}: that input would belong to another "
                    "goal. Turn one of them off."
                )
        self._columns: dict[str, Columns] | None = None
        self._stack_num = 0

    def _bind(self) -> None:
        buffer, store = self.buffer, self.buffer._store
        if not store.table.columns:
            raise empty_buffer_error()
        self._present = ViewReader(buffer, self.inputs, following=False)
        self._present.add("act", "act")
        stored = self._present.stored
        if self.n_step:
            scalar_rewards(store.table.columns["rew"][:1])
            self._following = ViewReader(buffer, self.inputs, following=True)
            stored = {**stored, "next": self._following.stored}
        rew, terminated, _, done = store.core()
        self._held = store.rings, rew, terminated, done
        if not all(array.flags.c_contiguous for array in self._held):
            raise ValueError("The buffer's rewards and flags must be contiguous arrays.")
        self._core = np.array([(array.ctypes.data, len(array)) for array in self._held])
        self._draws_natively = _draws_uniformly(buffer)
        gatherer = partial(Gatherer, stored, late="next", floats=("rew", "discount"))
        self._gatherer_for = lru_cache(_MOST_SIZES)(gatherer)
        self._is_partial = True  # Until the views have shown that they compute nothing.
        self._columns, self._stack_num = store.table.columns, store.stack_num

    def draw(self, count: int) -> tuple[Batch, np.ndarray]:
        batch, slots = self.rows(count, None)
        if self.hindsight is not None:
            self.relabel(batch, slots, self.hindsight.draw_goals(slots))
        if self.prioritized is not None:
            batch.__dict__["weight"] = self.prioritized.importance_weights(slots)
        return batch, slots

    def can_bind(self) -> bool:
        """Whether native code alone makes its batches, as far as is known before the first."""
        store = self.buffer._store
        if self.prioritized is not None or self.hindsight is not None or store.finals is not None:
            return False
        return _draws_uniformly(self.buffer)

    def bind(self, count: int) -> BoundSample | None:
        """`draw` for a buffer that is not empty. None unless the last one needed no Python."""
        buffer, columns, rng = self.buffer, self._columns, self.buffer._rng

        def holds() -> bool:
            store = buffer._store
            return store.table.columns is columns and store.stack_num == 1 and buffer._rng is rng

        if not (self.can_bind() and holds()) or self._is_partial:
            return None
        gatherer, table = self._gatherer_for(count), Table()
        record = np.zeros((), gatherer.record)
        batch = tree_map(np.asarray, gatherer.assemble(record))
        if not all(np.may_share_memory(array, record) for array in leaves(batch)):
            return None  # NumPy gathers objects and very large columns.
        if self.n_step:
            batch["rew"], batch["discount"] = record["rew"], record["discount"]
        add_numpy_draw(table, rng, "uniform", record["rew"])
        table.keep((gatherer, self._held))
        arrays = map(table.data, (self._core, gatherer.table, record, np.array(self.gamma, float)))
        sizes = len(gatherer.table), count, buffer._ring_count, self.n_step
        table.add(address_of(_fill_at), table.block([*arrays, *sizes]))
        if self.inputs.costs and self.n_step:
            costs = batch["cost"] = np.zeros((count, len(self.inputs.costs)))
            table.call(lambda: np.copyto(costs, self._costs(record["slots"])))
        return BoundSample(table, batch, holds)

    def read(self, slots: np.ndarray) -> Batch:
        batch = self.rows(len(slots), slots)[0]
        if "memory" in self.inputs.state:
            batch.state = self.memory(slots)
            if self.n_step:
                last = self.buffer.windows(slots, 0, self.n_step - 1)[0][-1]
                batch.next.history, batch.next.position = self.history(last), np.arange(len(last))
        return batch

    def rows(self, count: int, given: np.ndarray | None) -> tuple[Batch, np.ndarray]:
        """The stored transitions at the `given` slots, or at drawn ones, and those slots."""
        buffer = self.buffer
        store = buffer._store
        if store.table.columns is not self._columns or store.stack_num != self._stack_num:
            self._bind()
        if given is None and not self._draws_natively:
            given = buffer.sample_indices(count)
            count = len(given)  # A subclass may draw fewer.
        gatherer = self._gatherer_for(count)
        record = np.empty((), gatherer.record)
        slots, rew = record["slots"], record["rew"]
        if given is None:
            buffer._rng.random(out=rew)
        else:
            slots[...] = given
        rings = buffer._ring_count if given is None else 0
        if not _fill(self._core, gatherer.table, slots, rings, self.gamma, self.n_step):
            raise empty_buffer_error()
        batch = gatherer.assemble(record)
        if self.n_step:
            entries = batch.__dict__
            entries["rew"], entries["discount"] = rew, record["discount"]
            if self.inputs.costs:
                entries["cost"] = self._costs(slots)
        if self._is_partial:
            is_partial = self._present.complete(batch, slots)
            if self.n_step:
                is_partial |= self._following.complete(batch.next, record["last"])
            self._is_partial = is_partial
        return batch, slots

    def _costs(self, slots: np.ndarray) -> np.ndarray:
        """The discounted sums over the same steps as `rew`."""
        window, valid = self.buffer.windows(slots, 0, self.n_step - 1)
        costs = stored_costs(self.buffer, self.inputs.costs, window)
        return discounted_sum(costs * valid[..., None], self.gamma)

    def memory(self, slots: np.ndarray) -> dict[str, np.ndarray]:
        return stored_state(self.buffer, self.inputs, slots, ["memory"])

    def history(self, slots: np.ndarray) -> Batch:
        """A view for memory to run over, after a call of `rows`."""
        view = self._present(slots)
        del view["act"]
        view.state = self.memory(slots)
        return view

    def relabel(self, batch: Batch, slots: np.ndarray, goals: Goals) -> None:
        """Give the rows those goals, and the rewards that they would have earned."""
        goals.put_in(batch.obs)
        if self.n_step:
            goals.put_in(batch.next.obs)
            batch.rew = discounted_sum(goals.rewards(slots, self.n_step), self.gamma).reshape(-1)


def _draws_uniformly(buffer: ReplayBuffer) -> bool:
    """Whether it draws its slots as `_fill` does."""
    kind = type(buffer)
    is_uniform = kind.sample_indices is ReplayBuffer.sample_indices and buffer._store.stack_num == 1
    return is_uniform and kind._draw is ReplayBuffer._draw


@kernel
def _fill_at(arguments: int) -> int:
    """`_fill` as a row of a table, with the words that `bind` gives it."""
    words = at(arguments, np.int64)
    core = carray(at(words[0], np.int64), (4, 2))
    table = carray(at(words[1], np.int64), (words[4], 4))
    slots, gamma = carray(at(words[2], np.int64), words[5]), at(words[3], np.float64)[0]
    return 0 if _fill(core, table, slots, words[6], gamma, words[7]) else 1


@kernel
def _fill(
    core: np.ndarray, table: np.ndarray, slots: np.ndarray, drawn: int, gamma: float, n_step: int
) -> bool:
    """Fill the record that starts with `slots`. Returns false if there was nothing to draw.

    With `drawn` rings, the uniform numbers in "rew" first pick the slots from those. Each array
    that a kernel takes costs time, so the store's come in `core`, as address and length.
    """
    rings = carray(at(core[0, 0], np.int64), (core[0, 1], kernels.FIELDS))
    rewards = carray(at(core[1, 0], np.float64), (core[1, 1], 1))
    terminated = carray(at(core[2, 0], np.bool_), core[2, 1])
    done = carray(at(core[3, 0], np.bool_), core[3, 1])
    record, count = np.int64(slots.ctypes.data), len(slots)
    last = carray(at(record + 8 * count, np.int64), count)
    rew = carray(at(record + 16 * count, np.float64), count)
    discount = carray(at(record + 24 * count, np.float64), count)
    if drawn and not kernels.pick(rings[:drawn], rew, slots):
        return False
    for row in range(count):
        prefetch(core[1, 0] + 8 * slots[row])
        prefetch(core[2, 0] + slots[row])
        rew[row] = 0
    kernels.nstep(rings, rewards, terminated, done, slots, gamma, n_step, rew, discount, last)
    copy_rows(table, slots, last)  # `nstep` has checked the slots.
    return True
