"""Batches of sequences, with a burn-in from the stored state for memory (Kapturowski 2019)."""

import numpy as np

from rlkit.data.batch.core import AlignedBatch, Batch, wrap
from rlkit.data.buffers.replay import ReplayBuffer
from rlkit.data.sampling.spec import Inputs, Sequences
from rlkit.data.sampling.transitions import TransitionReader


class SequenceReader(TransitionReader):
    """Reads a window `[time, sequence]` around each drawn slot: burn-in, sequence, n more steps."""

    def __init__(self, buffer: ReplayBuffer, spec: Sequences, inputs: Inputs) -> None:
        super().__init__(buffer, spec, inputs)
        self.spec = spec
        self._burn_in = max(spec.burn_in, inputs.reach)
        if spec.burn_in and not inputs.has_memory:
            raise ValueError("burn_in has no effect unless the inputs have memory. Leave it out.")

    def draw(self, count: int) -> tuple[Batch, np.ndarray]:
        length, burn_in, n_step = self.spec.length, self._burn_in, self.n_step or 1
        lead = length // 2 if self.spec.centered else 0
        before, after = burn_in + lead, length - lead + n_step - 2
        reach = max(before, after, length - 1)
        drawn = self.buffer.sample_indices(count)
        around, exists = self.buffer.windows(drawn, reach, reach)
        used, trained = slice(reach - before, reach + after + 1), slice(burn_in, burn_in + length)
        window, valid = around[used], exists[used]

        batch, slots = self.rows(length * len(drawn), window[trained].ravel())
        histories = self._add_memory(batch, window, valid, length) if self.inputs.has_memory else []
        if self.hindsight is not None:
            # All steps of a window get one goal: that which its drawn step would get alone.
            goals = self.hindsight.draw_goals(drawn)
            self.relabel(batch, slots, goals)
            for history in histories:
                goals.put_in(history.obs)

        weight = valid[trained].astype(float)
        if self.spec.centered:
            # Fewer sequences hold a row near its episode's edge. Were that not made up for, steps
            # that end an episode would count for less than steps that go on, and bias the values.
            known = exists[reach - length + 1 : reach + length].cumsum(axis=0)
            holders = known[length - 1 :].copy()
            holders[1:] -= known[: length - 1]
            weight = weight * length / holders
        if self.prioritized is not None:
            weight *= self.prioritized.importance_weights(drawn)
        batch.weight, batch.valid = weight.ravel(), valid[trained].ravel()
        # Repeated rows have no weight, and no say in priorities.
        return wrap(vars(batch), AlignedBatch), np.where(batch.valid, slots, -1)

    def read(self, slots: np.ndarray) -> Batch:
        batch = super().read(slots)
        if self.inputs.reach:
            window, valid = self.buffer.windows(slots, self._burn_in, max(self.n_step - 1, 0))
            self._add_memory(batch, window, valid, 1)
        return batch

    def memory(self, slots: np.ndarray) -> dict[str, np.ndarray]:
        return {} if self.inputs.reach else super().memory(slots)

    def _add_memory(
        self, batch: Batch, window: np.ndarray, valid: np.ndarray, length: int
    ) -> list[Batch]:
        """Add what `rlkit.nn.trunk` needs to run memory over the rows. Returns their histories."""
        burn_in, count = self._burn_in, window.shape[1]
        times, sequences = np.arange(burn_in, burn_in + length), np.arange(count)
        # Before an episode's start the window repeats its first slot; each repeat starts afresh.
        restart = np.ones_like(valid)
        restart[1:] = window[1:] == window[:-1]
        batch.state, batch.restart = self.memory(window[times].ravel()), restart[times]
        histories = []

        def add_history(view: Batch, steps: int, position: np.ndarray) -> None:
            history = self.history(window[:steps].ravel())
            history.restart = restart[:steps]
            view.history, view.position = history, (position * count + sequences).ravel()
            histories.append(history)

        if burn_in:
            add_history(batch, burn_in, np.array(burn_in - 1))
        if self.n_step:
            # Where in the window each row's n steps end: n - 1 further on, or at the episode's end.
            final = len(valid) - 1 - valid[::-1].argmax(axis=0)
            position = np.minimum(times[:, None] + self.n_step - 1, final)
            add_history(batch.next, len(window), position)
        return histories
