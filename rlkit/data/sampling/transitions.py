"""Batches of n-step transitions, drawn and read in one native call.

A small network's update takes less time than the NumPy calls that would gather its batch.
"""

import numpy as np

from rlkit.data.batch.core import Batch
from rlkit.data.buffers import kernels
from rlkit.data.buffers.gathering import Gatherer, copy_rows
from rlkit.data.buffers.hindsight import Goals, HERReplayBuffer
from rlkit.data.buffers.prioritized import PrioritizedReplayBuffer
from rlkit.data.buffers.reading import empty_buffer_error
from rlkit.data.buffers.replay import ReplayBuffer
from rlkit.data.jit import kernel
from rlkit.data.sampling.spec import Inputs, Sequences, Transitions
from rlkit.data.sampling.views import ViewReader, scalar_rewards, stored_state
from rlkit.spaces import Columns

_MOST_SIZES = 8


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
        buffer, store, kind = self.buffer, self.buffer._store, type(self.buffer)
        if not store.table.columns:
            raise empty_buffer_error()
        self.present = ViewReader(buffer, self.inputs, following=False)
        self.present.add("act", "act")
        self._stored = self.present.stored
        if self.n_step:
            scalar_rewards(store.table.columns["rew"][:1])
            self._following = ViewReader(buffer, self.inputs, following=True)
            self._stored = {**self._stored, "next": self._following.stored}
        rew, terminated, _, done = store.core()
        self._arguments = store.rings, rew, terminated, done, self.gamma, self.n_step or 1
        is_uniform = kind.sample_indices is ReplayBuffer.sample_indices and store.stack_num == 1
        self._draws_natively = is_uniform and kind._draw is ReplayBuffer._draw
        self._gatherers: dict[int, Gatherer] = {}
        self._columns, self._stack_num = store.table.columns, store.stack_num

    def draw(self, count: int) -> tuple[Batch, np.ndarray]:
        batch, slots, _ = self.rows(count, None)
        if self.hindsight is not None:
            self.relabel(batch, slots, self.hindsight.draw_goals(slots))
        if self.prioritized is not None:
            batch.__dict__["weight"] = self.prioritized.importance_weights(slots)
        return batch, slots

    def read(self, slots: np.ndarray) -> Batch:
        batch, slots, last = self.rows(len(slots), slots)
        if "memory" in self.inputs.state:
            batch.state = self.memory(slots)
            if self.n_step:
                batch.next.history = Batch(self.view(last), state=self.memory(last))
                batch.next.position = np.arange(len(last))
        return batch

    def rows(self, count: int, slots: np.ndarray | None) -> tuple[Batch, np.ndarray, np.ndarray]:
        """The stored transitions at `slots`, or at drawn ones; their slots; their last slots."""
        buffer = self.buffer
        store = buffer._store
        if store.table.columns is not self._columns or store.stack_num != self._stack_num:
            self._bind()
        gatherer = self._gatherers.get(count) or self._new_gatherer(count)
        if slots is None and self._draws_natively:
            rings, rew, slots = buffer._ring_count, buffer._rng.random(count), np.empty(count, int)
        else:
            slots = np.array(buffer.sample_indices(count) if slots is None else slots, int)
            if len(slots) != count:  # A subclass may draw fewer than it is asked for.
                return self.rows(len(slots), slots)
            rings, rew = 0, np.empty(count)
        last, discount = np.empty(count, int), np.empty(count)
        block = np.empty(gatherer.block_bytes, np.uint8)
        if not _fill(*self._arguments, rings, gatherer.table, block, slots, last, rew, discount):
            raise empty_buffer_error()
        batch = gatherer.assemble(block, slots, last)
        self.present.complete(batch, slots)
        if self.n_step:
            entries = batch.__dict__
            entries["rew"], entries["discount"] = rew, discount
            self._following.complete(entries["next"], last)
        return batch, slots, last

    def _new_gatherer(self, count: int) -> Gatherer:
        if len(self._gatherers) >= _MOST_SIZES:
            self._gatherers.clear()
        gatherer = self._gatherers[count] = Gatherer(self._stored, count, late="next")
        return gatherer

    def view(self, slots: np.ndarray) -> Batch:
        """Only the networks' inputs. `rows` must have been called since the last write."""
        view = self.present(slots)
        del view["act"]
        return view

    def memory(self, slots: np.ndarray) -> dict[str, np.ndarray]:
        return stored_state(self.buffer, self.inputs, slots, ["memory"])

    def relabel(self, batch: Batch, slots: np.ndarray, goals: Goals) -> None:
        """Give the rows those goals, and the rewards that they would have earned."""
        goals.put_in(batch.obs)
        if self.n_step:
            goals.put_in(batch.next.obs)
            discounts = self.gamma ** np.arange(self.n_step)
            batch.rew = np.tensordot(discounts, goals.rewards(slots, self.n_step), 1).reshape(-1)


@kernel
def _fill(
    rings: np.ndarray,
    rewards: np.ndarray,
    terminated: np.ndarray,
    done: np.ndarray,
    gamma: float,
    n_step: int,
    drawn_rings: int,
    table: np.ndarray,
    block: np.ndarray,
    slots: np.ndarray,
    last: np.ndarray,
    rew: np.ndarray,
    discount: np.ndarray,
) -> bool:
    """With `drawn_rings`, the slots are first picked by the uniform numbers in `rew`."""
    if drawn_rings and not kernels.pick(rings[:drawn_rings], rew, slots):
        return False
    rew[:] = 0
    kernels.nstep(rings, rewards, terminated, done, slots, gamma, n_step, rew, discount, last)
    copy_rows(table, slots, last, block)  # `nstep` has checked the slots.
    return True
