"""Uneventful steps take a short cut, which must store just what the long way does."""

import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlkit.data import Collector
from rlkit.data.collect import sprint
from rlkit.env import DummyVectorEnv, make_envs
from rlkit.errors import NonFiniteError
from rlkit.policy import PPO
from rlkit.testing import assert_close


class Drift(gymnasium.Env):
    """Returns one array again and again. `odd` edits the result of its fifth step."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def __init__(self, action_space, odd=None):
        self.action_space, self.odd, self.steps = action_space, odd, 0
        self.obs = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = self.np_random.random(2)
        return self.obs, {}

    def step(self, action):
        self.steps += 1
        self.obs += action
        ends = self.np_random.random(2) < 0.05
        result = [self.obs, float(self.obs[0]), ends[0], ends[1], {}]
        if self.odd and self.steps == 5:
            result[self.odd[0]] = self.odd[1]
        return tuple(result)


class Watching:
    """A hook on episodes keeps a collector on the long way."""

    def on_episode_end(self, episode):
        pass


class Spoiling(torch.nn.Module):
    def forward(self, x):
        return x.mul_(2)


def make(envs, action_space, odd=None, hooks=None, **settings):
    venv = DummyVectorEnv([lambda: Drift(action_space, odd)] * envs)
    venv.seed(0)
    policy = PPO(action_space, Drift.observation_space, seed=0, hidden=(), **settings)
    return Collector(policy, venv, policy.make_buffer(envs), hooks=hooks)


@pytest.mark.parametrize(
    ("envs", "action_space", "odd", "settings"),
    [
        (1, spaces.Discrete(3), None, {"normalize_obs": True}),
        (3, spaces.Discrete(3), (4, {"note": 7}), {}),
        (3, spaces.Box(-1, 1, (2,)), (0, np.ones(2)), {}),
        (1, spaces.Box(-1, 1, (2,)), (1, 3), {"encoder": Spoiling()}),
    ],
)
def test_the_short_cut_stores_what_the_long_way_does(
    envs, action_space, odd, settings, monkeypatch
):
    verdicts, stage = [], sprint._stage
    monkeypatch.setattr(sprint, "_stage", lambda *a: verdicts.append(stage(*a)) or verdicts[-1])
    short = make(envs, action_space, odd, **settings)
    long = make(envs, action_space, odd, Watching(), **settings)
    for steps in (1, 7, 40, 50):
        got, expected = short.collect(steps * envs), long.collect(steps * envs)
        assert got.n_collected_steps == expected.n_collected_steps == steps * envs
        assert got.returns.tolist() == expected.returns.tolist()
        assert got.lens.tolist() == expected.lens.tolist()
    assert 50 < np.count_nonzero(verdicts) < len(verdicts) <= 98
    assert sprint._STORED in verdicts
    for key in ("obs", "act", "rew", "terminated", "truncated", "obs_next"):
        np.testing.assert_array_equal(getattr(short.buffer, key), getattr(long.buffer, key))
    assert short.buffer.info.keys() == long.buffer.info.keys()
    for (_, ours), (_, theirs) in zip(
        short.policy.normalizers, long.policy.normalizers, strict=True
    ):
        np.testing.assert_array_equal(ours.take_pending().mean, theirs.take_pending().mean)


@pytest.mark.parametrize("odd", [(0, np.array([0, np.nan], np.float32)), (1, float("inf"))])
def test_a_value_that_is_not_finite_is_refused_and_not_stored(odd):
    collector = make(1, spaces.Discrete(3), odd)
    with pytest.raises(NonFiniteError, match="env 0"):
        collector.collect(10)
    assert len(collector.buffer) == collector.collect_step == 4


def test_only_one_thread_is_lent_the_arrays_of_the_acting_step():
    policy, offers = make(1, spaces.Discrete(3)).policy, []
    thread = threading.Thread(target=lambda: offers.append(policy.repeater(False)))
    thread.start()
    thread.join()
    assert offers == [None] and policy.repeater(False) is not None


def test_an_env_that_runs_out_of_data_raises_its_own_error():
    collector = make(3, spaces.Discrete(3))
    collector.collect(30)
    collector.env.set_env_attr("step", lambda action: next(iter(())), 1)
    with pytest.raises(StopIteration):
        collector.collect(30)
    assert len(collector.buffer) == 30


def test_real_rows_of_a_pool_are_stored_as_the_long_way_stores_them():
    def collect(hooks):
        envs = make_envs("envpool:CartPole-v1", 5, seed=0)
        policy = PPO(envs.single_action_space, envs.single_observation_space, seed=0, hidden=())
        collector = Collector(policy, envs, policy.make_buffer(5), hooks=hooks)
        assert collector.collect(500).n_collected_episodes > 10
        return collector.buffer[:]

    assert_close(collect(None), collect(Watching()), atol=0, rtol=0)
