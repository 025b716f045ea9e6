"""The Sampler: batches for learning from a buffer, or from a buffer and a dataset."""

import weakref
from collections.abc import Callable
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from rlkit.capture import across
from rlkit.checks import check_number
from rlkit.data.batch.conversion import to_numpy
from rlkit.data.batch.core import Batch
from rlkit.data.batch.leaves import Array
from rlkit.data.buffers.hindsight import HERReplayBuffer
from rlkit.data.buffers.prioritized import PrioritizedReplayBuffer
from rlkit.data.buffers.replay import ReplayBuffer
from rlkit.data.sampling import joining
from rlkit.data.sampling.sequences import SequenceReader
from rlkit.data.sampling.spec import AllColumns, Inputs, Mixture, Sequences, Spec, Transitions
from rlkit.data.sampling.stored import ColumnReader, RolloutReader
from rlkit.data.sampling.transitions import BoundSample, TransitionReader
from rlkit.data.sampling.views import check_masks

Process = Callable[[Batch, ReplayBuffer, np.ndarray], Batch]
_Reader = TransitionReader | RolloutReader | ColumnReader


class Sampler:
    """Draws batches of one kind from a buffer, with its priorities and hindsight if it has them.

    It has no state to save: draws come from the buffer's generator.

    Args:
        source: A buffer, which may still be empty, or a `Mixture`.
        spec: `Transitions`, `Sequences`, `Rollout` or `AllColumns`.
        inputs: What the networks read at each step.
        rng: Rounds a mixture's share of each batch. By default it is the dataset's generator.

    Raises:
        TypeError: If `source` or `spec` is of another kind.
        ValueError: If the spec or the inputs do not suit the source.
    """

    def __init__(
        self,
        source: ReplayBuffer | Mixture,
        spec: Spec,
        inputs: Inputs = Inputs(),  # noqa: B008 (it is frozen)
        rng: np.random.Generator | None = None,
    ) -> None:
        self.source, self.spec, self.inputs, self._rng = source, spec, inputs, rng
        self._own = source.own if isinstance(source, Mixture) else source
        parts = source[:2] if isinstance(source, Mixture) else [source]
        buffers = [buffer for buffer in parts if buffer is not None or buffer is source]
        self._readers = [(buffer, _reader_for(buffer, spec, inputs)) for buffer in buffers]
        """Of the own buffer, and then of the dataset."""
        if isinstance(source, Mixture):
            check_number("share", source.share, 0, 1)
            if not spec.size:
                raise ValueError(f"{spec} is all of one buffer, so it cannot hold a dataset.")
        self._has_gaps = isinstance(source, Mixture) or isinstance(spec, Sequences)

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        # Readers hold the addresses of this buffer's columns.
        return type(self), (self.source, self.spec, self.inputs, self._rng)

    def weak_reference(self, owner: object) -> weakref.ref[Self]:
        """For an owner that must not keep a large buffer alive: the buffer keeps its Sampler."""
        if isinstance(buffer := self._readers[0][0], ReplayBuffer):
            buffer._kept = buffer._kept or weakref.WeakKeyDictionary()
            buffer._kept[owner] = self
        return weakref.ref(self)

    @property
    def prioritized(self) -> bool:
        """Whether the buffer, or a mixture's own buffer, has priorities."""
        return isinstance(self._own, PrioritizedReplayBuffer)

    def sample(self, process: Process | None = None) -> tuple[Batch, np.ndarray]:
        """Draw a batch, in new arrays.

        Args:
            process: `process(batch, buffer, slots)` returns the batch to go on with. It sees each
                part of a mixture alone, with the buffer that it came from.

        Returns:
            The batch, and each row's slot: -1 for a dataset's rows and those that are not `valid`.

        Raises:
            ValueError: If the buffer is empty, or lacks a column that the inputs need.
        """
        if type(self.source) is Mixture:
            return self._sample_mixture(self.source, process)
        buffer, reader = self._readers[0]
        batch, slots = reader.draw(self.spec.size)
        return batch if process is None else process(batch, buffer, slots), slots

    def is_plain(self) -> bool:
        """Whether `bind_sample` can be expected to succeed, once a batch has been drawn."""
        reader = self._readers[0][1]
        return not self._has_gaps and type(reader) is TransitionReader and reader.can_bind()

    def bind_sample(self) -> BoundSample | None:
        """`sample` as rows of a native table, if it needs no Python."""
        reader = self._readers[0][1]
        if self.is_plain() and isinstance(reader, TransitionReader):
            return reader.bind(self.spec.size)
        return None

    def _sample_mixture(self, source: Mixture, process: Process | None) -> tuple[Batch, np.ndarray]:
        total = count = self.spec.size
        if source.own is not None:
            # Rounded at random, so that the share holds on average for any size of batch.
            draw = across.first((self._rng or source.dataset._rng).random())
            count = int(total * source.share + draw)
        counts, batches, places = (total - count, count), [], []
        for part, draws in enumerate(counts):
            if draws:
                buffer, reader = self._readers[-part]
                batch, slots = reader.draw(draws)
                batches.append(batch if process is None else process(batch, buffer, slots))
                places.append(np.full(len(slots), -1) if part else slots)
        if len(batches) == 1:
            return batches[0], places[0]
        if isinstance(self.spec, AllColumns):
            return Batch.cat(joining.completed(batches)), np.concatenate(places)
        return joining.join_views(batches, counts), joining.side_by_side(places, counts)

    def read(self, slots: ArrayLike) -> Batch:
        """One row for each of those slots, as it is stored: with no weight and no new goal.

        With memory, each row starts from its stored state.

        Raises:
            IndexError: If a slot holds no transition.
        """
        buffer, reader = self._readers[0]
        return reader.read(buffer._held_slots(slots))

    def update_priorities(self, slots: np.ndarray, errors: Array) -> None:
        """Give the rows of a sample the priorities for those errors, if the buffer has any.

        Raises:
            NonFiniteError: If an error is NaN or infinite.
        """
        if isinstance(self._own, PrioritizedReplayBuffer):
            if self._has_gaps:
                slots, errors = slots[slots >= 0], to_numpy(errors)[slots >= 0]
            self._own.update_weight(slots, errors)

    def check(self) -> None:
        """Look once, before learning, for data that would be learnt from wrongly.

        Raises:
            ValueError: If the buffer has masks that batches would lack, or rewards that differ
                from those which hindsight computes.
        """
        if isinstance(self.source, ReplayBuffer) and self.inputs.actions is not None:
            check_masks(self.source, self.inputs, self.inputs.actions)
        if isinstance(self._own, HERReplayBuffer):
            self._own.check_rewards()


def _reader_for(buffer: ReplayBuffer, spec: Spec, inputs: Inputs) -> _Reader:
    if not isinstance(spec, Spec):
        raise TypeError(f"spec is {spec!r}. Give Transitions, Sequences, Rollout or AllColumns.")
    if isinstance(spec, AllColumns):
        return ColumnReader(buffer)
    if not isinstance(buffer, ReplayBuffer):
        raise TypeError(f"A Sampler needs a whole replay buffer, not {type(buffer).__name__}.")
    if isinstance(spec, Transitions):
        return TransitionReader(buffer, spec, inputs)
    if isinstance(spec, Sequences):
        return SequenceReader(buffer, spec, inputs)
    return RolloutReader(buffer, inputs)
