import gymnasium
import pytest

import rlkit
from rlkit.data import Collector
from rlkit.env import DummyVectorEnv, VectorEnvNormObs, make_envs

SHORT = {"steps": 16, "rollout_steps": 8, "epochs": 1, "capture": False, "progress": False}


class Simulator(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.calls = []

    def reset(self, **kwargs):
        self.calls.append("reset")
        return super().reset(**kwargs)

    def step(self, action):
        self.calls.append("step")
        return super().step(action)

    def close(self):
        self.calls.append("close")


class Forwarding:
    """A wrapper that is not Gymnasium's, and has no `unwrapped`."""

    def __init__(self, env):
        self.env, self.step, self.reset, self.close = env, env.step, env.reset, env.close
        self.observation_space, self.action_space = env.observation_space, env.action_space


@pytest.mark.parametrize(
    "settings",
    [
        lambda env: {"env": lambda: env, "num_envs": 1},
        lambda env: {"env": lambda: env, "num_envs": 2},
        lambda env: {"env": lambda: Forwarding(env), "num_envs": 2},
        lambda env: {"env": lambda: gymnasium.wrappers.TimeLimit(env, 9), "num_envs": 1},
        lambda env: {"env": env, "eval_env": env},
        lambda env: {"env": env, "eval_env": lambda: Forwarding(env)},
        lambda env: {"env": lambda: env, "num_envs": 1, "eval_env": gymnasium.Wrapper(env)},
        lambda env: {"env": VectorEnvNormObs(v := DummyVectorEnv([lambda: env])), "eval_env": v},
        lambda env: {"env": gymnasium.vector.SyncVectorEnv([lambda: env]), "eval_env": env},
    ],
)
def test_one_object_for_two_uses_is_refused_and_left_open(settings):
    env = Simulator()
    with pytest.raises(ValueError, match=r"new env|of its own"):
        rlkit.train("ppo", **settings(env), eval_every=8, **SHORT)
    assert env.calls in ([], ["reset"])


def test_a_refused_evaluation_leaves_the_run_as_it_was():
    env = Simulator()
    trainer = rlkit.train("ppo", lambda: env, num_envs=1, eval_every=None, **SHORT)
    calls = list(env.calls)
    with pytest.raises(ValueError, match="envs of its own"):
        trainer.evaluate()
    assert env.calls == calls
    assert trainer.step()["env_steps"] == 24


def test_one_env_may_serve_one_collector_after_another():
    env = Simulator()
    policy = rlkit.train("ppo", lambda: env, num_envs=1, eval_every=None, **SHORT).policy
    for envs in (env, make_envs(lambda: env), env):
        assert Collector(policy, envs).collect(4).n_collected_steps == 4
