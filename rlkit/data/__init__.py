"""Batches, replay buffers, samplers, returns and collectors."""

from rlkit.data.batch.conversion import to_numpy, to_torch, to_torch_as
from rlkit.data.batch.core import Batch
from rlkit.data.buffers.cached import CachedReplayBuffer
from rlkit.data.buffers.hindsight import (
    HERReplayBuffer,
    HERVectorReplayBuffer,
    PrioritizedHERVectorReplayBuffer,
)
from rlkit.data.buffers.prioritized import PrioritizedReplayBuffer, PrioritizedVectorReplayBuffer
from rlkit.data.buffers.replay import ReplayBuffer, VectorReplayBuffer
from rlkit.data.buffers.segment_tree import SegmentTree
from rlkit.data.collect.stats import Summary
from rlkit.data.collector import AsyncCollector, Collector, CollectStats, Episode
from rlkit.data.returns import (
    compute_episodic_return,
    compute_nstep_return,
    gae,
    nstep_window,
    vtrace,
)
from rlkit.data.sampling.sampler import Sampler
from rlkit.data.sampling.spec import AllColumns, Inputs, Mixture, Rollout, Sequences, Transitions

__all__ = [
    "AllColumns", "AsyncCollector", "Batch", "CachedReplayBuffer", "CollectStats", "Collector",
    "Episode", "HERReplayBuffer", "HERVectorReplayBuffer", "Inputs", "Mixture",
    "PrioritizedHERVectorReplayBuffer", "PrioritizedReplayBuffer", "PrioritizedVectorReplayBuffer",
    "ReplayBuffer", "Rollout", "Sampler", "SegmentTree", "Sequences", "Summary", "Transitions",
    "VectorReplayBuffer", "compute_episodic_return", "compute_nstep_return", "gae", "nstep_window",
    "to_numpy", "to_torch", "to_torch_as", "vtrace",
]  # fmt: skip
