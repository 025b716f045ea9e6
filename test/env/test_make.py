import sys

import gymnasium as gym
import numpy as np
import pytest

from rlkit.env import VectorEnvNormObs, make_envs
from test.env.toys import Counter


def test_env_kwargs_reach_ids_and_functions():
    assert make_envs("Pendulum-v1", 2, env_kwargs={"g": 2.0}).get_env_attr("g") == [2.0, 2.0]
    assert make_envs(Counter, env_kwargs={"length": 8}).get_env_attr("length") == [8]


def test_id_registered_here_works_in_a_new_process(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Local-v0", entry_point=Counter, kwargs={"length": 4})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with make_envs("Local-v0", vectorize="subprocess", context="spawn") as envs:
        assert envs.get_env_attr("length") == [4]


def test_without_envpool_errors_give_the_nearest_id_and_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[envpool\]"'):
        make_envs("envpool:Pong-v5")
    with pytest.raises(ValueError, match=r'pip install "\.\[envpool\]"'):
        make_envs("Pong-v5")
    with pytest.raises(ValueError, match="Did you mean 'CartPole-v1'"):
        make_envs("cartpol-v1")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"env": Counter()}, TypeError, "function that makes"),
        ({"num_envs": 0}, ValueError, "num_envs"),
        ({"seed": -1}, ValueError, "seed"),
        ({"seed": 0.5}, TypeError, "seed"),
        ({"vectorize": "threads"}, ValueError, "subprocess"),
        ({"max_restarts": 1}, TypeError, "vectorize="),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        make_envs(**{"env": Counter, **arguments})


def test_steps_and_time_limits_are_those_of_gymnasium():
    envs = make_envs("CartPole-v1", seed=0, env_kwargs={"max_episode_steps": 12})
    plain, ends = gym.make("CartPole-v1", max_episode_steps=12), set()
    np.testing.assert_array_equal(envs.reset()[0][0], plain.reset(seed=0)[0])
    for action in np.random.default_rng(0).integers(2, size=300).tolist():
        got, want = envs.step([action]), plain.step(action)
        np.testing.assert_equal([column[0] for column in got[:4]], list(want[:4]))
        if any(want[2:4]):
            ends.add(want[2:4])
            np.testing.assert_array_equal(envs.reset()[0][0], plain.reset()[0])
    assert ends >= {(True, False), (False, True)}


def test_wrapper_that_foreach_env_adds_takes_effect():
    envs = make_envs("CartPole-v1", seed=0)
    for _ in range(2):
        envs.reset()
        assert [envs.step([0])[1][0] for _ in range(3)] == [1, 1, 1]
    envs.foreach_env(lambda env: setattr(env, "env", gym.wrappers.ClipReward(env.env, 0, 0.5)))
    assert envs.step([0])[1][0] == 0.5


class Doubling(gym.Env):
    """Not a `Wrapper`, yet it names another env as `unwrapped`."""

    def __init__(self):
        self.inner = inner = gym.make("CartPole-v1").unwrapped
        self.observation_space, self.action_space = inner.observation_space, inner.action_space
        self.reset = inner.reset

    @property
    def unwrapped(self):
        return self.inner

    @property
    def spec(self):
        return self.inner.spec

    def step(self, action):
        obs, reward, *rest = self.inner.step(action)
        return obs, 2 * reward, *rest


def test_env_that_stands_in_front_of_another_is_not_passed_by(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Doubling-v0", entry_point=Doubling, max_episode_steps=9)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    envs = make_envs(spec.id, seed=0)
    for _ in range(2):
        envs.reset()
        assert [envs.step([0])[1][0] for _ in range(3)] == [2, 2, 2]


def test_a_vector_wrapper_among_the_wrappers_is_refused():
    with pytest.raises(TypeError, match="this one makes a vector env"):
        make_envs(lambda: gym.make("CartPole-v1"), 4, wrappers=[VectorEnvNormObs])


def test_a_time_limit_beyond_the_envs_own_is_warned_of():
    with pytest.warns(UserWarning, match="ends episodes after 500 steps"):
        make_envs("CartPole-v1", wrappers={"wrapper": "TimeLimit", "max_episode_steps": 900})


def test_a_wrappers_error_shows_no_secret_of_its_keywords():
    def log_in(env, api_key):
        raise ConnectionError(f"refused {api_key}")

    with pytest.raises(ConnectionError, match="refused <hidden>"):
        make_envs("CartPole-v1", wrappers={"wrapper": log_in, "api_key": "hunter2hunter2"})
