"""Deals the replay buffers of a saved run's learners out among another number of them."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np

from rlkit import checkpoint
from rlkit.checkpoint.classes import opted_out
from rlkit.data import ReplayBuffer


def buffers_in(saved: Sequence[bytes], like: ReplayBuffer) -> list[ReplayBuffer]:
    """The buffer in each of these checkpoints of a learner."""
    code = [getattr(like, name, None) for name in (*opted_out(type(like)), "_kept")]
    buffers = [copy.deepcopy(like, {id(each): each for each in code}) for _ in saved]
    for each, buffer in zip(saved, buffers, strict=True):
        with checkpoint.read(each) as learner:
            learner.restore(buffer, at=("buffer",))
    return buffers


def deal(
    buffers: Sequence[ReplayBuffer], count: int, num_envs: int, least_size: int
) -> Iterator[tuple[bytes, np.ndarray, np.ndarray]]:
    """Share all transitions out among `count` learners, each with so many envs.

    The first buffer takes its part at once.

    Returns:
        For each other learner: a checkpoint of its store, the slots in use and their priorities.
    """
    size = max(least_size, -(-sum(buffer.maxsize for buffer in buffers) // count))
    parts = buffers[0].deal(buffers[1:], count, num_envs, size)
    return ((checkpoint.save(store), slots, priorities) for store, slots, priorities in parts)
