"""Lets a saved run go on with another number of envs, or with longer rollouts."""

from collections.abc import Iterator
from contextlib import contextmanager

from rlkit.data import ReplayBuffer
from rlkit.multiagent.buffers import PolicyBuffers
from rlkit.policy.families.population import Scores
from rlkit.trainer.sources.base import Rollouts, Source


@contextmanager
def keeping_room(source: Source) -> Iterator[None]:
    """Around a restore, after which the buffer of rollouts has at least the size that it had.

    The saved one was sized for the saved options, and others, such as whole episodes, need more.
    """
    has_rollouts = isinstance(getattr(source, "online", source), Rollouts)
    least_size = source.collector.buffer.maxsize if has_rollouts else 0
    yield
    buffer = source.collector.buffer if has_rollouts else None
    if isinstance(buffer, ReplayBuffer) and buffer.maxsize < least_size:
        buffer.regroup(buffer.buffer_num, least_size)


@contextmanager
def resized(source: Source, saved_envs: int, regroups: bool = True) -> Iterator[None]:
    """Around the restore of a run that had `saved_envs`.

    The collector takes all but its open episodes, and the buffer is then laid out for the new envs.
    Without `regroups`, that is left to the caller for a replay buffer.
    """
    collector, online = source.collector, getattr(source, "online", source)
    if not isinstance(collector.buffer, ReplayBuffer | PolicyBuffers | Scores | None):
        raise TypeError(
            f"A {type(collector.buffer).__name__} cannot be laid out for another number of envs. "
            f"Load the run with its {saved_envs}, or use one of rlkit's buffers."
        )
    # What was built for the new envs, before the saved sizes take its place.
    least_size = getattr(collector.buffer, "maxsize", 0)
    rollout_steps = online.steps if isinstance(online, Rollouts) else 0
    collector.is_resizing = True
    try:
        yield
    finally:
        collector.is_resizing = False
    if isinstance(online, Rollouts):
        online.steps = rollout_steps
    buffer = collector.buffer
    if isinstance(buffer, ReplayBuffer) and regroups:
        buffer.regroup(collector.env_num, max(buffer.maxsize, least_size))
    elif isinstance(buffer, PolicyBuffers):
        buffer.regroup(-(-saved_envs // collector.env_num))
    elif isinstance(buffer, Scores):
        collector.buffer = Scores(collector.env_num)
