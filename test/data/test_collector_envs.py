"""Collectors on envs that reset themselves, reuse their memory, race or die."""

import functools
import os
import signal

import envpool
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from rlkit.data import AsyncCollector, Collector, ReplayBuffer, VectorReplayBuffer
from rlkit.env import SubprocVectorEnv
from test.data.corridor import Clock, Steady, Walker, column, vector

GYMNASIUM = {
    "sync": SyncVectorEnv,
    "wrapped": lambda *args, **kwargs: VectorWrapper(SyncVectorEnv(*args, **kwargs)),
    "workers": AsyncVectorEnv,
    "piped": functools.partial(AsyncVectorEnv, shared_memory=False),
}


def cartpoles(num_envs, **options):
    return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, seed=0, **options)


def assert_continuous(buffer):
    """Each step starts where the last one ended, unless that one ended an episode."""
    for ring in buffer.buffers:
        batch = ring[:]
        joined = (batch.obs_next[:-1] == batch.obs[1:]).all(axis=1)
        assert joined.tolist() == (~batch.done[:-1]).tolist()
        assert (batch.rew == 1).all()


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("kind", GYMNASIUM)
def test_gymnasium_vector_gives_no_step_from_a_final_to_a_first_observation(kind, mode):
    envs = GYMNASIUM[kind]([lambda: Clock(3)] * 2, autoreset_mode=mode)
    try:
        collector = Collector(Steady(), envs, VectorReplayBuffer(40, 2))
        assert collector.collect(n_step=12).returns.tolist() == [6] * 4
        assert column(collector.buffer, "obs") == [0, 1, 2] * 4
        assert column(collector.buffer, "obs_next") == [1, 2, 3] * 4
        assert column(collector.buffer, "terminated") == [0, 0, 1] * 4
        for count in (1, 3, 2):
            collector.reset_buffer()
            assert collector.collect(n_episode=count).lens.tolist() == [3] * count
            assert column(collector.buffer, "obs_next") == [1, 2, 3] * count
    finally:
        envs.close()


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_envs_that_cannot_pause_give_equal_shares_and_whole_episodes(mode):
    envs = GYMNASIUM["wrapped"]([lambda: Clock(2), lambda: Clock(5)], autoreset_mode=mode)
    collector = Collector(Steady(), envs, VectorReplayBuffer(40, 2), whole_episodes=True)
    assert collector.collect(n_episode=4, equal_share=True).lens.tolist() == [2, 2, 5, 5]
    for _ in range(2):
        collector.reset_buffer()
        collector.collect(n_step=4)
        assert column(collector.buffer, "obs") == [0, 1, 0, 1, 2, 3, 4]


def test_natively_vectorised_gymnasium_env():
    envs = gymnasium.make_vec("CartPole-v1", 4)
    envs.reset(seed=0)
    collector = Collector(Steady(), envs, VectorReplayBuffer(800, 4))
    assert 200 <= collector.collect(n_step=200).n_collected_steps < 204
    assert collector.collect(n_episode=6).n_collected_episodes == 6
    assert_continuous(collector.buffer)


def test_envpool_rings_carry_their_env_ids():
    pool = envpool.make_gymnasium("Pendulum-v1", num_envs=4, gym_reset_return_info=True)
    collector = Collector(Walker(shape=(1,)), pool, VectorReplayBuffer(40, 4), None, True)
    collector.collect(n_step=8)
    assert collector.buffer.info["env_id"].tolist() == [
        env * (slot < 2) for env in range(4) for slot in range(10)
    ]


def test_envpool_gives_two_short_episodes_as_six_transitions():
    collector = Collector(Steady(), cartpoles(1, max_episode_steps=3), ReplayBuffer(10))
    assert collector.collect(n_step=6).lens.tolist() == [3, 3]
    assert collector.buffer[:].info.elapsed_step.tolist() == [1, 2, 3] * 2
    assert column(collector.buffer, "truncated") == [0, 0, 1] * 2


def test_envpool_fills_an_on_policy_buffer_exactly():
    collector = Collector(Steady(), cartpoles(8), VectorReplayBuffer(8 * 32, 8), seed=0)
    for _ in range(4):
        collector.reset_buffer()
        stats = collector.collect(n_step=8 * 32, random=True)
        assert stats.n_collected_steps == len(collector.buffer) == 8 * 32
        assert stats.n_collected_episodes == collector.buffer.done.sum() > 0
        assert stats.returns.tolist() == stats.lens.tolist()
        assert_continuous(collector.buffer)


def test_envpool_hard_horizon_resets_single_envs():
    collector = Collector(Steady(), cartpoles(4), VectorReplayBuffer(400, 4), horizon=15, seed=0)
    lens = collector.collect(n_step=400, random=True).lens
    assert lens.min() < lens.max() == 15
    assert collector.buffer[:].info.elapsed_step.max() == 15
    assert_continuous(collector.buffer)


def test_async_envpool_keeps_each_env_in_order():
    buffer = VectorReplayBuffer(6000, 6)
    collector = AsyncCollector(Steady(), cartpoles(6, batch_size=2), buffer, seed=0)
    for count in (1, 7, 50, 100):
        assert collector.collect(n_step=count, random=True).n_collected_steps >= count
    assert collector.collect(n_episode=5).n_collected_episodes >= 5
    collector.reset_env()
    stats = collector.collect(n_episode=12, equal_share=True)
    assert stats.returns.tolist() == stats.lens.tolist() and len(stats.lens) == 12
    collector.collect(n_step=50)
    assert len(buffer) == collector.collect_step
    assert_continuous(buffer)


def test_async_envpool_gives_whole_episodes():
    buffer = VectorReplayBuffer(400, 4)
    collector = AsyncCollector(Steady(), cartpoles(4, batch_size=3), buffer, whole_episodes=True)
    for _ in range(3):
        stats = collector.collect(n_step=40)
        assert stats.lens.sum() == stats.n_collected_steps >= 40
        assert not len(buffer.unfinished_index())
    assert_continuous(buffer)


def test_sync_collector_refuses_an_async_env():
    with pytest.raises(TypeError, match="Use AsyncCollector"):
        Collector(Steady(), cartpoles(4, batch_size=2))


def test_atari_plays_later_lives_and_reports_whole_unclipped_games():
    pool = envpool.make_gymnasium(
        "SpaceInvaders-v5", num_envs=1, seed=0, episodic_life=True, reward_clip=True
    )
    buffer = ReplayBuffer(3000, ignore_obs_next=True, save_only_last_obs=True)
    stats = Collector(Steady(), pool, buffer, seed=0).collect(n_episode=1, random=True)
    slots = buffer.sample_indices(0)
    assert buffer.info.lives[slots][buffer.done[slots]].tolist() == [2, 1, 0]
    assert stats.lens.tolist() == [len(buffer)]
    assert buffer.rew.max() == 1
    assert stats.returns.tolist() == [buffer.info.reward.sum()]
    assert stats.returns[0] > buffer.rew.sum()


class Thrifty(Clock):
    """Returns one array, and one info dict, for ever."""

    def __init__(self, length, as_dict):
        super().__init__(length)
        self.array = np.zeros(1, np.float32)
        self.shown = {"time": self.array} if as_dict else self.array
        self.info = {"time": self.array}
        if as_dict:
            self.observation_space = spaces.Dict(time=self.observation_space)

    def observe(self):
        self.array[0] = self.time
        return self.shown

    def describe(self):
        return self.info


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("num_envs", [1, 2])
def test_env_that_reuses_its_memory_is_stored_step_by_step(as_dict, num_envs):
    envs = vector(Thrifty, [3] * num_envs, as_dict=as_dict)
    collector = Collector(Steady(), envs, VectorReplayBuffer(20, num_envs))
    collector.collect(n_step=4 * num_envs)
    batch = collector.buffer[:]
    obs, obs_next = (
        (batch.obs.time, batch.obs_next.time) if as_dict else (batch.obs, batch.obs_next)
    )
    assert obs[:, 0].tolist() == [0, 1, 2, 0] * num_envs
    assert obs_next[:, 0].tolist() == batch.info.time[:, 0].tolist() == [1, 2, 3, 1] * num_envs


class Mortal(Clock):
    def __init__(self, length, marker):
        super().__init__(length)
        self.marker = marker

    def step(self, action):
        if self.length == 4 and self.time == 2 and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


def test_restarted_worker_has_its_episode_cut(tmp_path):
    with vector(
        Mortal, [4], SubprocVectorEnv, {"max_restarts": 1}, marker=tmp_path / "died"
    ) as envs:
        collector = Collector(Walker(), envs, ReplayBuffer(10), extra_columns=["episode_id"])
        with pytest.warns(Warning, match="env"):
            stats = collector.collect(n_step=6)
    assert (stats.lens.tolist(), stats.returns.tolist()) == ([4], [10])
    assert column(collector.buffer, "obs") == [0, 1, 0, 1, 2, 3]
    assert column(collector.buffer, "truncated") == [0, 1, 0, 0, 0, 0]
    assert column(collector.buffer, "episode_id") == [0, 0, 1, 1, 1, 1]
    assert collector.buffer.state[:6, 0].tolist() == [0, 1, 0, 1, 2, 3]
