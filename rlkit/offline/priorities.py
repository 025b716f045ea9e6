"""Prioritised replay of a dataset, for the steps that a run takes offline."""

from rlkit.data import PrioritizedReplayBuffer, ReplayBuffer
from rlkit.data.buffers.dataset_columns import with_priorities
from rlkit.data.buffers.segment_tree import SegmentTree
from rlkit.policy import BasePolicy


class Priorities:
    """Those of each dataset's rows. Checkpoints hold them, though not the rows."""

    _unsaved = ("_buffers",)

    def __init__(self) -> None:
        self.trees: dict[str, tuple[str, SegmentTree]] = {}
        """By the name of who learns: the hash of the dataset, and its priorities."""
        self._buffers: dict[str, tuple[ReplayBuffer, PrioritizedReplayBuffer]] = {}

    def ranked(
        self, policy: BasePolicy, dataset: ReplayBuffer, sha256: str, name: str = ""
    ) -> PrioritizedReplayBuffer:
        """`dataset` with its priorities. For data that is new to `name`, they are all 1."""
        if name not in self._buffers or self._buffers[name][0] is not dataset:
            ranked = with_priorities(dataset, policy.priority_alpha, policy.priority_beta)
            self._buffers[name] = dataset, ranked
        if name not in self.trees or self.trees[name][0] != sha256:
            self.trees[name] = sha256, SegmentTree(len(dataset))
            self.trees[name][1][:] = 1.0
        ranked = self._buffers[name][1]
        ranked.weight = self.trees[name][1]  # loading a checkpoint may have replaced it
        return ranked

    def clear(self) -> None:
        self.trees.clear()
        self._buffers.clear()
