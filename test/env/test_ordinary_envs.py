"""Envs as people write them, which are not quite what Gymnasium asks for, train all the same."""

import array
from decimal import Decimal

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import vector as wrappers

import rlkit
from rlkit.data import Collector
from rlkit.env import TruncatedAsTerminated, make_envs
from rlkit.env.adapting import as_columnar
from test.env.test_resume_runs import SMALL
from test.env.toys import Clocks, Counter, Scripted, episode, transitions


class Series:
    def __init__(self, value):
        self.value = value

    def __array__(self, dtype=None, copy=None):
        return np.array([self.value], dtype)


pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.InexactResumeWarning")

FORMS = {
    "tensor": lambda t: torch.tensor([float(t)]),
    "with a gradient": lambda t: torch.tensor([float(t)], requires_grad=True) * 1,
    "list of tensors": lambda t: [torch.tensor(t)],
    "bare tensor": torch.tensor,
    "array-like": Series,
    "buffer": lambda t: array.array("d", [t]),
    "objects": lambda t: np.array([Decimal(t)]),
    "bare float": float,
    "bare int": int,
    "bare numpy": np.float32,
    "no axis": lambda t: np.array(t, np.float32),
}


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("form", FORMS)
def test_observations_become_arrays(form, count):
    assert transitions(make_envs(lambda: Scripted(FORMS[form]), count), 3) == [episode(3)] * count


def test_parts_of_a_nested_observation_become_arrays():
    box = spaces.Box(0, 9, (1,))
    space = spaces.Dict(a=box, b=spaces.Tuple((box, spaces.Discrete(9))))
    env = Scripted(lambda t: {"a": 1.5, "b": (torch.ones(1), torch.tensor(2))}, space=space)
    obs = as_columnar(env).reset(np.arange(1))[0]
    assert [obs["a"].tolist(), *(part.tolist() for part in obs["b"].values())] == [
        [[1.5]],
        [[1]],
        [2],
    ]


@pytest.mark.parametrize("form", [torch.from_numpy, np.ravel])
def test_observations_of_a_natively_vectorised_env_become_arrays(form):
    class Other(gym.vector.VectorObservationWrapper):
        def observations(self, observations):
            return form(observations)

    assert transitions(Other(Clocks(2)), 2) == transitions(Clocks(2), 2)


gym.register("Clocks-v0", vector_entry_point=Clocks, kwargs={"length": 4})


def carts(**kwargs):
    return gym.make_vec("CartPole-v1", 2, **kwargs)


@pytest.mark.parametrize(
    ("env", "options", "length"),
    [
        (lambda: Scripted(FORMS["tensor"]), {}, 3),
        (lambda: Scripted(float), {}, 3),
        ("Clocks-v0", {"num_envs": 2}, 4),
        ("Clocks", {"env_kwargs": {"length": 2}}, 2),
        (Clocks, {"num_envs": 4}, 3),
        (lambda: make_envs(Counter, 2), {}, 3),
        (lambda: wrappers.DictInfoToList(gym.vector.SyncVectorEnv([Counter] * 2)), {}, 3),
    ],
)
def test_trains_evaluates_and_resumes(env, options, length):
    with rlkit.train("ppo", env, steps=16, **SMALL, **options) as trainer:
        assert trainer.evaluate(episodes=3).lens.tolist() == [length] * 3
        slots = {} if isinstance(env, str) else {"env": env}
        with rlkit.load(trainer.save(), capture=False, **slots) as resumed:
            resumed.step()
            trainer.step()
            assert all(map(torch.equal, resumed.policy.parameters(), trainer.policy.parameters()))


@pytest.mark.parametrize("mode", [None, "sync"])
def test_vector_normaliser_trains_with_a_horizon(mode):
    envs = wrappers.NormalizeObservation(carts(vectorization_mode=mode))
    trainer = rlkit.train("ppo", envs, steps=64, horizon=15, **SMALL)
    lens = Collector(trainer.policy, envs, horizon=15).collect(300).lens
    assert max(lens) == 15 and min(lens) < 15


def test_a_function_that_makes_a_vector_env_decides_its_size_and_kind():
    with pytest.raises(ValueError, match=r"num_envs is 3, but .* has 2"):
        rlkit.train("ppo", lambda: Clocks(2), num_envs=3, steps=0)
    with pytest.raises(ValueError, match="takes no vectorize"):
        make_envs("Clocks-v0", vectorize="subprocess")


def test_a_stable_baselines3_vec_env_is_named():
    class DummyVecEnv:
        num_envs = 2
        observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)
        reset = step = step_async = step_wait = env_method = lambda self: None

    for env in (DummyVecEnv(), DummyVecEnv):
        with pytest.raises(TypeError, match="DummyVecEnv is a Stable-Baselines3 VecEnv"):
            rlkit.train("ppo", env, steps=0)


def test_an_error_in_making_an_env_shows_no_secret():
    with pytest.raises(TypeError, match="api_key") as caught:
        make_envs("CartPole-v1", env_kwargs={"api_key": "hunter2-hunter2"})
    assert "hunter2" not in str(caught.value)


def test_truncated_as_terminated_ends_the_task_at_the_time_limit():
    env = TruncatedAsTerminated(gym.wrappers.TimeLimit(Counter(9), 2))
    env.reset()
    assert [env.step(0)[2:4] for _ in range(2)] == [(False, False), (True, True)]
