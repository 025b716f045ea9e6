"""Which envs to step, and until when, for each way of asking a collector for data."""

import numpy as np

from rlkit.checks import check_count
from rlkit.data.collect.rollout import Rollout


def check_request(n_step: object, n_episode: object, equal_share: bool = False) -> tuple[int, bool]:
    """The count that a `collect` is asked for, and whether it is of episodes."""
    if (n_step is None) == (n_episode is None):
        raise TypeError(
            f"Give exactly one of n_step and n_episode; got n_step={n_step}, n_episode={n_episode}."
        )
    if n_step is None:
        return check_count("n_episode", n_episode), True
    if equal_share:
        raise ValueError("equal_share=True divides n_episode among the envs. Drop it with n_step.")
    return check_count("n_step", n_step), False


def episode_shares(count: int, num_envs: int) -> np.ndarray:
    """Each env's equal share of `count` episodes. The lowest ids play the remainder."""
    share, remainder = divmod(count, num_envs)
    return share + (np.arange(num_envs) < remainder)


def run_equal_steps(rollout: Rollout, count: int) -> None:
    """An equal share of real transitions from each env of a synchronous set."""
    if partial := rollout.run(-(-count // len(rollout.all_envs))):
        if rollout.env.can_pause:
            catch_up(rollout, partial)
        else:
            run_steps(rollout, count)


def catch_up(rollout: Rollout, partial: list[np.ndarray]) -> None:
    """After `Rollout.run`, step the envs that spent steps on resets, while the others pause."""
    if not partial:
        return
    everyone = rollout.all_envs
    owed = len(partial) - np.bincount(np.concatenate(partial), minlength=len(everyone))
    while len(behind := owed.nonzero()[0]):
        owed[rollout.step(behind)[0]] -= 1


def run_steps(rollout: Rollout, count: int) -> None:
    """At least `count` transitions in this call, from whichever envs are ready."""
    while rollout.stats.log.steps < count:
        rollout.step(rollout.ready())


def run_whole_episodes(rollout: Rollout, count: int) -> None:
    """Each env plays on until it has its share of `count` and stands at an episode's end."""
    num_envs, buffer = len(rollout.all_envs), rollout.writer.recorder.buffer
    # A cached buffer moves each finished episode out of its env's ring.
    is_cached = hasattr(buffer, "main_buffer")
    ring_size = None if buffer is None or is_cached else buffer.maxsize // buffer.buffer_num
    share = -(-count // num_envs)
    given, wanted = np.zeros(num_envs, np.int64), np.ones(num_envs, bool)
    while wanted.any():
        if ring_size is not None and (full := wanted & (given >= ring_size)).any():
            raise ValueError(
                f"env {full.argmax()} has filled its {ring_size} slots of the buffer before "
                "giving its share in whole episodes, and would overwrite them. Use a buffer of "
                f"`collector.buffer_size_for({count})` slots, or set a `horizon`."
            )
        moved, closed, _ = rollout.step(rollout.ready(wanted))
        given[moved] += 1
        wanted[closed] = given[closed] < share
    if not rollout.env.can_pause:
        rollout.reset(rollout.all_envs)


def run_exact_episodes(rollout: Rollout, count: int) -> None:
    """Exactly `count` episodes: no more envs ever run than episodes are still wanted."""
    running = rollout.all_envs if count >= len(rollout.all_envs) else rollout.all_envs[:count]
    while len(running):
        finished = rollout.play_on(running)
        surplus = len(running) - (count - rollout.stats.log.episodes)
        if surplus > 0:
            running = np.setdiff1d(running, finished[:surplus], assume_unique=True)


def run_episodes(rollout: Rollout, count: int) -> None:
    """At least `count` episodes, from whichever envs are ready."""
    while rollout.stats.log.episodes < count:
        rollout.play_on(rollout.ready())


def run_equal_episodes(rollout: Rollout, count: int) -> None:
    """An equal share of `count` episodes from each env."""
    owed = episode_shares(count, len(rollout.all_envs))
    plays_all = rollout.has_free_envs()
    while (wanted := owed > 0).any():
        ended = rollout.play_beside(wanted) if plays_all else rollout.play_on(rollout.ready(wanted))
        owed[ended] -= 1
