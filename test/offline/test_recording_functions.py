import gymnasium
import numpy as np
import pytest
import torch

import rlkit
from rlkit.offline import read_dataset, record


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
