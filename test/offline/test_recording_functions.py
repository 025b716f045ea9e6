import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlkit
from rlkit.offline import read_dataset, record
from rlkit.testing import RandomEnv


def lean(obs):
    return int(obs[2] + obs[3] > 0)


@pytest.mark.parametrize("env", ["CartPole-v1", gymnasium.make("CartPole-v1")])
def test_a_function_gets_one_observation_and_gives_the_action(env):
    buffer = record(lean, env, steps=30).buffer
    assert buffer.act.tolist() == [lean(obs) for obs in buffer.obs]
    assert not buffer.has("policy")


def test_a_functions_actions_are_in_the_envs_units():
    data = record(lambda obs: [1.5], "Pendulum-v1", steps=6, num_envs=2)
    assert np.all(data.buffer.act == 1.5)


def test_a_function_may_reuse_its_array():
    out = np.zeros(1, np.float32)

    def first_entry(obs):
        out[:] = obs[0]
        return out

    buffer = record(first_entry, "Pendulum-v1", steps=6, num_envs=2).buffer
    assert np.array_equal(buffer.act[:, 0], buffer.obs[:, 0])


def test_a_controller_with_memory_sees_one_episode_after_another():
    seen = []
    buffer = record(lambda obs: seen.append(obs.copy()) or 0, "CartPole-v1", episodes=3).buffer
    assert np.array_equal(seen, buffer.obs)


@pytest.mark.parametrize(
    ("env", "action", "stored"),
    [
        ("CartPole-v1", np.True_, 1),
        ("CartPole-v1", np.array([1.0]), 1),
        ("Pendulum-v1", 1.5, [1.5]),
        ("Pendulum-v1", [2.001], [2.0]),
        ("Pendulum-v1", torch.ones(1, requires_grad=True) * 1.5, [1.5]),
    ],
)
def test_a_functions_action_is_brought_into_the_form_of_the_space(env, action, stored):
    assert record(lambda obs: action, env, steps=1).buffer.act.tolist() == [stored]


def test_a_function_gives_nested_actions():
    space = spaces.Dict(gear=spaces.Discrete(2, start=1), arm=spaces.Tuple([spaces.Box(0, 9)]))
    env = RandomEnv(spaces.Discrete(2), space)
    act = record(lambda obs: {"gear": 2, "arm": (7,)}, env, steps=1).buffer.act
    assert act["gear"].tolist() == [2] and act["arm"]["0"].tolist() == [[7.0]]
    pairs = RandomEnv(spaces.Discrete(2), spaces.Tuple([spaces.MultiDiscrete([5, 5])] * 2))
    assert record(lambda obs: [(1, 2), (3, 4)], pairs, steps=1).buffer.act["0"].tolist() == [[1, 2]]
    with pytest.raises(ValueError, match="not in Dict"):
        record(lambda obs: {"gear": 2}, env, steps=1)


def test_a_function_may_give_a_tuples_parts_in_one_array():
    env = RandomEnv(spaces.Discrete(2), spaces.Tuple([spaces.Discrete(3)] * 2))
    act = record(lambda obs: np.array([2, 1]), env, steps=1).buffer.act
    assert (act["0"].tolist(), act["1"].tolist()) == ([2], [1])


@pytest.mark.parametrize(
    ("env", "action"),
    [
        *(("CartPole-v1", action) for action in (0.7, 2, None, (1, None))),
        *(("Pendulum-v1", action) for action in ([5.0], [np.nan], [1.0, 1.0])),
    ],
)
def test_an_action_outside_the_space_is_refused_before_the_env_takes_it(env, action):
    calls = []
    with pytest.raises(ValueError, match="The function to record returned"):
        record(lambda obs: calls.append(obs) or action, env, steps=100)
    assert len(calls) == 1


def test_a_function_that_draws_repeats_with_the_seed():
    def draw(obs):
        return np.random.randint(2)

    first, second = (record(draw, "CartPole-v1", steps=40, seed=3).buffer.act for _ in range(2))
    assert np.array_equal(first, second)


@pytest.mark.parametrize("name", ["a.rlkit", "a.jsonl", "a.csv", "a.npz"])
def test_sampled_actions_come_with_their_probabilities(tmp_path, name):
    policy = rlkit.train("dqn", "CartPole-v1", 0, epsilon=0.5, seed=0, capture=False).policy
    record(policy, "CartPole-v1", tmp_path / name, steps=40, num_envs=2, deterministic=False)
    buffer = read_dataset(tmp_path / name).buffer
    expected = np.where(buffer.act == policy.act(buffer.obs)[0], 0.75, 0.25)
    assert np.allclose(np.exp(buffer.policy.log_prob), expected)


def test_a_box_has_the_density_of_the_policys_own_action():
    policy = rlkit.train("ppo", "Pendulum-v1", 0, seed=0, log_std=-2.0).policy
    buffer = record(policy, "Pendulum-v1", steps=20, deterministic=False).buffer
    normal = torch.distributions.Normal(torch.tensor(policy.act(buffer.obs)[0] / 2), np.exp(-2))
    expected = normal.log_prob(torch.tensor(buffer.act / 2))[:, 0]
    assert np.allclose(buffer.policy.log_prob, expected, atol=1e-4)
    assert not record(policy, "Pendulum-v1", steps=5).buffer.has("policy")
