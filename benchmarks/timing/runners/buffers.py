"""The buffer workloads. rlkit and Tianshou have the same interface, so they run the same code."""

from itertools import cycle
from types import ModuleType

import numpy as np

from timing.runners import Job, repeat
from timing.workloads import Workload

KINDS = ("add", "sample", "prioritized")
_SLOTS = 1_000_000
_EPISODE_LENGTH = 200


def build(workload: Workload, data: ModuleType) -> Job:
    """`data` is the library's module of buffers."""
    rng, rings = np.random.default_rng(0), workload.num_envs
    if workload.kind == "prioritized":
        buffer = data.PrioritizedVectorReplayBuffer(_SLOTS, rings, alpha=0.6, beta=0.4)
    else:
        buffer = data.VectorReplayBuffer(_SLOTS, rings)
    ids = np.arange(rings)
    batches = cycle(
        [
            data.Batch(
                obs=rng.random((rings, 17), np.float32),
                act=rng.random((rings, 6), np.float32),
                rew=rng.random(rings),
                terminated=(ids + step) % _EPISODE_LENGTH == 0,
                truncated=np.zeros(rings, bool),
                obs_next=rng.random((rings, 17), np.float32),
            )
            for step in range(_EPISODE_LENGTH)
        ]
    )

    def add() -> None:
        buffer.add(next(batches), ids)

    # Full, so that nobody is timed on first touches of memory or on a sample that fits in cache.
    for _ in range(_SLOTS // rings):
        add()
    if len(buffer) != _SLOTS:
        raise RuntimeError(f"The buffer holds {len(buffer)} transitions, not {_SLOTS}.")
    if workload.kind == "add":
        return repeat(add, 100)
    if workload.kind == "prioritized":
        buffer.update_weight(np.arange(_SLOTS), rng.exponential(size=_SLOTS))
    return repeat(lambda: buffer.sample(workload.batch_size), 100)
