"""An async env that is slow to reset holds up no other."""

import os
import time
from functools import partial

import numpy as np
import pytest

from rlkit.data import AsyncCollector, Batch, VectorReplayBuffer
from rlkit.env import SubprocVectorEnv, VectorEnvNormObs
from rlkit.policy import BasePolicy
from test.env.toys import Counter

STEPS_MEANWHILE = 10


class Still(BasePolicy):
    def forward(self, batch, state=None):
        return Batch(act=np.zeros(len(batch.obs), int))


class Blocked(Counter):
    """Its second reset ends only once the other env has stepped on; `step_timeout` ends a wait."""

    def __init__(self, folder, then=None):
        super().__init__(length=2)
        self.folder, self.then, self.resets = folder, then, 0

    def reset(self, **kwargs):
        self.resets += 1
        if self.resets == 2 and not (self.folder / "resetting").exists():
            (self.folder / "resetting").touch()
            while not (self.folder / "stepped").exists():
                time.sleep(0.002)
            if self.then:
                self.then()
        obs, info = super().reset(**kwargs)
        return obs, {**info, "only_at_reset": 1}


class Busy(Counter):
    def __init__(self, folder):
        super().__init__(length=5)
        self.folder, self.meanwhile = folder, 0

    def step(self, action):
        self.meanwhile += (self.folder / "resetting").exists()
        if self.meanwhile == STEPS_MEANWHILE:
            (self.folder / "stepped").touch()
        return super().step(action)


def make(folder, then=None, **options):
    functions = [partial(Blocked, folder, then), partial(Busy, folder)]
    return SubprocVectorEnv(functions, wait_num=1, step_timeout=10, **options)


def play_three_episodes(envs, collect=None, **options):
    policy, buffer = Still(envs.single_action_space), VectorReplayBuffer(100_000, 2)
    collector = AsyncCollector(policy, envs, buffer, **options)
    while len(buffer.buffers[0]) < 6:
        collector.collect(n_step=5, **collect or {})
    return buffer


@pytest.mark.parametrize(
    ("options", "collect", "first_steps"),
    [
        ({}, {}, [0, 1, 0, 1, 0, 1]),
        ({"horizon": 1}, {}, [0] * 6),
        ({"preprocess_fn": lambda **_: None}, {}, [0, 1, 0, 1, 0, 1]),
        ({}, {"gym_reset_kwargs": {"options": {"start": 1}}}, [0, 1, 1, 1, 1, 1]),
    ],
)
def test_the_others_step_on_while_one_env_resets(tmp_path, options, collect, first_steps):
    with make(tmp_path) as envs:
        buffer = play_three_episodes(envs, collect, **options)
    assert buffer.buffers[0][:6].obs.ravel().tolist() == first_steps
    stored = buffer[:]
    assert (stored.obs_next == stored.obs + 1).all()
    assert set(stored.info.keys()) == {"t", "env_id"}


def test_they_step_on_behind_a_normaliser_too(tmp_path):
    with VectorEnvNormObs(make(tmp_path)) as envs:
        assert play_three_episodes(envs).buffers[0][:6].rew.tolist() == [10, 20] * 3


def test_an_error_in_such_a_reset_reaches_the_caller(tmp_path):
    with make(tmp_path, lambda: {}["door"]) as envs, pytest.raises(KeyError, match="door"):
        play_three_episodes(envs)


def test_a_worker_that_dies_in_such_a_reset_is_replaced(tmp_path):
    dying = make(tmp_path, lambda: os._exit(7), max_restarts=1)
    with dying as envs, pytest.warns(RuntimeWarning, match="exit code 7"):
        stored = play_three_episodes(envs).buffers[0][:6]
    assert stored.obs.ravel().tolist() == [0, 1] * 3 and not stored.truncated.any()
