import sys

import gymnasium as gym
import pytest

from rlkit.env import make_envs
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
