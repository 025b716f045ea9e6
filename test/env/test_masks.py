"""A mask that an env gives by its method `action_masks()` is obeyed wherever the env runs."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

import rlkit
from rlkit.data import Collector
from rlkit.env import MultiDiscreteToDiscrete, VectorEnvNormObs, VectorEnvWrapper, make_envs
from rlkit.policy import PPO
from rlkit.testing import check_env
from test.env.test_resume_runs import SMALL
from test.env.toys import Clocks, Counter


class Doors(Counter):
    """Only one door in eight is open, and there is none to look up after the end."""

    def __init__(self):
        super().__init__(length=3)
        self.action_space = spaces.Discrete(8)

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.open = self.np_random.integers(8, size=4).tolist()
        return result

    def legal(self):
        return [door == self.open[self.t] for door in range(8)]

    def step(self, action):
        assert self.legal()[action]
        return super().step(action)


class Masked(Doors):
    def action_masks(self):
        return self.legal()


class ActionMasker(gym.Wrapper):
    """As sb3-contrib's."""

    def action_masks(self):
        return self.env.legal()


def wrapped():
    return gym.wrappers.TimeLimit(ActionMasker(Doors()), 2)


class Asking(VectorEnvWrapper):
    def action_masks(self):
        return np.array(self.venv.foreach_env(Doors.legal))


HOSTS = {
    "dummy": lambda: make_envs(Masked, 2),
    "single": Masked,
    "wrapper": lambda: make_envs(wrapped, 2),
    "subprocess": lambda: make_envs(wrapped, 2, vectorize="subprocess"),
    "normalised": lambda: VectorEnvNormObs(make_envs(Masked, 2)),
    "of a vector": lambda: VectorEnvWrapper(Asking(make_envs(Doors, 2))),
    "sync": lambda: SyncVectorEnv([Masked] * 2),
    "next step": lambda: VectorWrapper(SyncVectorEnv([wrapped] * 2)),
    "same step": lambda: VectorWrapper(
        SyncVectorEnv([Masked] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    ),
    "async": lambda: AsyncVectorEnv([wrapped] * 2),
}


@pytest.mark.parametrize("host", HOSTS)
def test_no_action_is_illegal(host):
    envs, env = HOSTS[host](), Doors()
    policy = PPO(
        observation_space=env.observation_space, action_space=env.action_space, capture=False
    )
    collector = Collector(policy, envs)
    for random in (False, True):
        assert collector.collect(n_step=16, random=random).n_collected_steps >= 16
    assert collector.collect(n_episode=3).n_collected_episodes == 3
    envs.close()


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}], ids=str)
def test_training_and_evaluation_obey_it(options):
    with rlkit.train("ppo", Masked, num_envs=2, steps=16, **SMALL, **options) as trainer:
        assert trainer.evaluate(episodes=4).returns.tolist() == [60] * 4


def test_the_mask_after_a_time_limit_is_given_if_there_is_one():
    class Short(Masked):
        def legal(self):
            return [[True] * 8][self.t]

    envs = make_envs(lambda: gym.wrappers.TimeLimit(Masked(), 1))
    short = make_envs(lambda: gym.wrappers.TimeLimit(Short(), 1))
    action = envs.reset()[1][0]["action_mask"].argmax()
    assert envs.step([action])[4][0]["action_mask"].tolist() == envs.get_env_attr("legal")[0]()
    short.reset()
    assert "action_mask" not in short.step([0])[4][0]


def test_a_natively_vectorised_env_gives_all_masks_at_once():
    class Locked(Clocks):
        def action_masks(self):
            return np.tile([False, True], (self.num_envs, 1))

    assert make_envs(Locked, 2).reset()[1][1]["action_mask"].tolist() == [False, True]


def test_a_mask_follows_our_action_wrapper_and_is_refused_behind_others():
    class Pair(Counter):
        def __init__(self):
            super().__init__()
            self.action_space = spaces.MultiDiscrete([2, 2])

        def action_masks(self):
            return [0, 1, 1, 1]

    def renumbered():
        env = gym.Wrapper(Pair())
        env.action_space = spaces.Discrete(4)
        return env

    infos = make_envs(lambda: MultiDiscreteToDiscrete(Pair())).reset()[1]
    assert infos[0]["action_mask"].tolist() == [False, False, True, True]
    with pytest.raises(TypeError, match=r"Pair.action_masks\(\) is a mask for MultiDiscrete"):
        make_envs(renumbered)


def test_check_env_obeys_it():
    assert not [each for each in check_env(Masked).findings if each.severity == "error"]
