"""A small buffer of each kind. The files in `version_1` hold them, so they must not change."""

from rlkit.data import (
    CachedReplayBuffer,
    HERReplayBuffer,
    PrioritizedVectorReplayBuffer,
    ReplayBuffer,
)
from test.data.transitions import goal_reward, goal_step, steps


def prioritized(count=5, seed=0):
    buffer = PrioritizedVectorReplayBuffer(
        12, 3, alpha=0.6, beta=0.4, ignore_obs_next=True, seed=seed
    )
    for t in range(count):
        info = {"name": ["a", "b"]}
        buffer.add(steps([t, -t], t, truncated=t == 2, obs_next=[t + 1, -t - 1], info=info), [0, 2])
        slots = buffer.sample_indices(0)
        buffer.update_weight(slots, slots + 0.3)
    return buffer


def cached():
    buffer = CachedReplayBuffer(ReplayBuffer(5, seed=0), 2, 3)
    buffer.add(steps([1, 2], terminated=[True, False], info={"a/b": [3, 4]}))
    return buffer


def hindsight():
    buffer = HERReplayBuffer(5, goal_reward, 3, seed=0)
    buffer.add(goal_step(0))
    return buffer
