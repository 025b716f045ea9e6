"""`noise_correlation`: exploration noise that lasts, with each action's Gaussian unchanged."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import distributions as td
from torch import nn

import rlkit
from rlkit.data import Batch, Collector
from rlkit.env import make_envs
from rlkit.nn.noise import correlated, normal_like, supplied
from rlkit.policy import DDPG, DQN, ES, PPO, SAC, algorithms
from rlkit.testing import RandomEnv
from test.policy.support import VECTOR, make, set_linear, weights

UNIT = Box(-1, 1, (2,))
OBS = np.zeros((4096, 3), np.float32)


def two_steps(policy):
    """The details of an episode's first action and of its second."""
    _, state, first = policy.act(OBS, deterministic=False, details=True)
    return first, policy.act(OBS, state, deterministic=False, details=True)[2]


def correlation(first, second):
    return np.corrcoef(first, second)[0, 1]


def with_head(distribution):
    class Head(nn.Module):
        def forward(self, features, mask):
            return distribution(torch.ones_like(features[:, :2]))

    policy = make(PPO, VECTOR, UNIT, noise_correlation=0.8)
    policy.actor.head = Head()
    return policy


def test_a_step_mixes_the_last_noise_with_new_and_an_episode_starts_with_new_alone():
    last = torch.tensor([[2.0], [0.0]])
    with supplied({"normal": -torch.ones(2, 1)}), correlated(last, 0.6) as noise:
        assert normal_like(last).equal(noise)
    assert noise.ravel().tolist() == pytest.approx([0.6 * 2 - 0.8, -1])


@pytest.mark.parametrize("name", ["ppo", "a2c", "sac", "tqc", "crossq", "simbav2", "td3", "td7"])
def test_each_action_keeps_its_distribution_and_follows_the_last(name):
    cls = algorithms()[name]
    first, second = two_steps(make(cls, VECTOR, UNIT, noise_correlation=0.8))
    plain = two_steps(make(cls, VECTOR, UNIT))[0]
    np.testing.assert_allclose(first.unscaled, plain.unscaled, atol=1e-6)
    np.testing.assert_allclose(second.unscaled.std(0), plain.unscaled.std(0), rtol=0.05)
    assert second.log_prob.mean() == pytest.approx(plain.log_prob.mean(), abs=0.1)
    # A tanh takes a little off.
    assert 0.7 < correlation(first.unscaled[:, 0], second.unscaled[:, 0]) < 0.83
    assert abs(correlation(first.unscaled[:, 0], second.unscaled[:, 1])) < 0.06


def test_a_deterministic_action_has_no_noise_and_passes_the_state_on():
    policy = make(PPO, VECTOR, UNIT, noise_correlation=0.8)
    state = policy.act(OBS[0], deterministic=False)[1]
    action, after = policy.act(OBS[0], state)
    assert action.tolist() == policy.act(OBS[0])[0].tolist()
    assert after["noise"].tolist() == state["noise"].tolist()


def test_each_box_of_a_nested_action_has_its_own_noise_and_choices_have_none():
    actions = Dict(arm=UNIT, grip=Discrete(2), wheel=Box(-1, 1, (1,)))
    a, b = (x.unscaled for x in two_steps(make(PPO, VECTOR, actions, noise_correlation=0.8)))
    pairs = [(a.arm[:, 1], b.arm[:, 1]), (a.wheel[:, 0], b.wheel[:, 0])]
    pairs += [(a.arm[:, 0], b.wheel[:, 0]), (a.grip, b.grip)]
    assert [correlation(*pair) for pair in pairs] == pytest.approx([0.8, 0.8, 0, 0], abs=0.05)


LOWER = torch.tensor([[1.0, 0.0], [3.0, 4.0]])


@pytest.mark.parametrize(
    ("distribution", "spread"),
    [
        (lambda ones: td.Independent(td.Normal(ones, 2 * ones), 1), [2, 2]),
        (lambda ones: td.MultivariateNormal(ones, scale_tril=LOWER), [1, 5]),
        (lambda x: td.TransformedDistribution(td.Normal(x, x), td.AffineTransform(-2, 3)), [3, 3]),
    ],
)
def test_a_gaussian_of_pytorchs_takes_the_noise_too(distribution, spread):
    first, second = (x.unscaled for x in two_steps(with_head(distribution)))
    np.testing.assert_allclose(second.std(0), spread, rtol=0.05)
    np.testing.assert_allclose(second.mean(0), 1, atol=0.25)
    assert correlation(first[:, 1], second[:, 1]) == pytest.approx(0.8, abs=0.03)


@pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")
def test_each_env_has_its_own_noise_which_restarts_with_its_episode():
    acts = []
    for settings in ({"noise_correlation": 0.6, "capture": True}, {}):
        policy = make(PPO, VECTOR, Box(-1, 1, (1,)), hidden=(), **settings)
        set_linear(policy.actor.head.leaves[0].output, 0.0, 0.0)
        env = partial(RandomEnv, VECTOR, policy.action_space, termination_probability=0.2)
        collector = Collector(
            policy, make_envs(env, 3, seed=0), rlkit.data.VectorReplayBuffer(120, 3)
        )
        for _ in range(10):
            collector.collect(n_step=12)
        rows = collector.buffer[collector.buffer.sample_indices(0)]
        assert "state" not in rows
        acts.append(rows.act.reshape(3, 40))
    done = (rows.terminated | rows.truncated).reshape(3, 40)
    assert (done.any(0) & ~done.all(0)).any()
    expected = acts[1].copy()  # the new noise of each step
    for step in range(1, 40):
        mixed = 0.6 * expected[:, step - 1] + 0.8 * expected[:, step]
        expected[:, step] = np.where(done[:, step - 1], expected[:, step], mixed)
    np.testing.assert_allclose(acts[0], expected, atol=1e-5)


@pytest.mark.parametrize("memory", [None, "gru"])
def test_v_trace_finds_no_lag_where_the_weights_that_acted_learn(memory):
    settings = {"rollout_steps": 8, "num_envs": 2, "hidden": (4,), "memory": memory, "seed": 0}
    settings |= {"noise_correlation": 0.9, "capture": False, "eval_every": None, "progress": False}
    assert rlkit.train("impala", "Pendulum-v1", 32, **settings).result["losses"]["log_ratio"] < 1e-5


def test_a_run_resumes_in_the_middle_of_its_noise():
    settings = {"rollout_steps": 8, "epochs": 1, "num_envs": 2, "hidden": (4,), "memory": "gru"}
    settings |= {"noise_correlation": 0.8, "capture": False, "eval_every": None, "progress": False}
    unbroken = rlkit.train("ppo", "Pendulum-v1", 16, seed=0, **settings)
    resumed = rlkit.load(unbroken.save(), capture=False)
    for trainer in (unbroken, resumed):
        trainer.run(steps=32)
    assert weights(resumed.policy).equal(weights(unbroken.policy))


def test_only_a_file_that_explores_carries_the_noise(tmp_path):
    policy, path = make(SAC, VECTOR, UNIT, noise_correlation=1.0), tmp_path / "policy.pt2"
    assert list(rlkit.export(policy, path)["inputs"]) == ["obs"]
    rlkit.export(policy, path, deterministic=False)
    noise = torch.tensor([[99.0, -99.0]] * 2)
    outputs = torch.export.load(path).module()({"obs": torch.zeros(2, 3), "state.noise": noise})
    assert outputs["action"].tolist() == [[1, -1]] * 2
    assert outputs["next_state.noise"].equal(noise)


def test_a_recording_has_no_log_probabilities_that_would_mislead_importance_sampling():
    for value in (0.0, 0.8):
        policy = make(PPO, VECTOR, UNIT, noise_correlation=value)
        env = partial(RandomEnv, VECTOR, UNIT)
        data = rlkit.offline.record(policy, env, episodes=1, deterministic=False)
        assert data.buffer.has("policy") == (not value)


class Forgetful(PPO):
    def forward(self, batch, state=None):
        return Batch(act=super().forward(batch).act)


def test_it_is_refused_where_it_could_not_take_effect():
    with pytest.raises(ValueError, match="noise_correlation has no effect without a Box"):
        make(DQN, VECTOR, Discrete(2), noise_correlation=0.5)
    with pytest.raises(TypeError, match="no hyperparameter 'noise_correlation'"):
        make(ES, VECTOR, UNIT, noise_correlation=0.5)
    with pytest.raises(ValueError, match="as ou_noise does"):
        make(DDPG, VECTOR, UNIT, noise_correlation=0.5, ou_noise=True)
    with pytest.raises(ValueError, match="explores with no Gaussian"):
        two_steps(with_head(lambda ones: td.Beta(ones, ones)))
    with pytest.raises(ValueError, match="forward returns no `state`"):
        make(Forgetful, VECTOR, UNIT, noise_correlation=0.5).act(OBS[0], deterministic=False)
