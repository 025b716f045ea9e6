"""Ornstein-Uhlenbeck exploration in TD3 and DDPG."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import rlkit
from rlkit.data import Collector
from rlkit.env import make_envs
from rlkit.nn.deterministic import OrnsteinUhlenbeck, Point
from rlkit.nn.noise import supplied
from rlkit.policy import DDPG
from rlkit.testing import RandomEnv, policy_checks
from test.policy.support import VECTOR, make, set_linear

UNIT = Box(-1, 1, (1,))


def centred(**settings):
    """Its own action is 0, so what it takes is the noise."""
    policy = make(DDPG, VECTOR, UNIT, ou_noise=True, **settings)
    set_linear(policy.actor.head.output, 0.0, 0.0)
    return policy


def test_a_step_keeps_part_of_the_last_noise_and_adds_a_gaussian():
    process = OrnsteinUhlenbeck(Point(torch.tensor([[0.1]]), (1,)), torch.tensor([[4.0]]), 0.25)
    with supplied({"normal": torch.tensor([[-1.0]])}):
        act = process.sample(0.2)
    assert (process.position.item(), act.item()) == pytest.approx((2, 0.5))
    expected = -0.5 - math.log(0.2 * math.sqrt(2 * math.pi))
    assert process.log_prob(act, 0.2).item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")
def test_each_env_has_its_own_process_which_restarts_with_its_episode():
    policy, twin = centred(ou_theta=0.25, capture=True), centred(ou_theta=1.0)
    acts = []
    for each in (policy, twin):
        env = partial(RandomEnv, VECTOR, UNIT, length=9, termination_probability=0.2)
        collector = Collector(each, make_envs(env, 3, seed=0), each.make_buffer(3))
        for _ in range(10):
            collector.collect(n_step=12)
        rows = collector.buffer[collector.buffer.sample_indices(0)]
        acts.append(rows.act.reshape(3, 40))
    done = (rows.terminated | rows.truncated).reshape(3, 40)
    assert (done.any(0) & ~done.all(0)).any()
    # With theta = 1 nothing lingers, so the twin shows the Gaussian of each step.
    expected, kept = acts[1].copy(), np.zeros(3)
    for step in range(40):
        expected[:, step] += kept
        kept = 0.75 * expected[:, step] * ~done[:, step]
    np.testing.assert_allclose(acts[0], expected, atol=1e-6)


def test_the_noise_settles_at_the_spread_and_correlation_of_the_process():
    policy, obs, state = centred(), np.zeros((2048, 3), np.float32), None
    for _ in range(20):
        last, state = policy.act(obs, state, deterministic=False)
    act, _, details = policy.act(obs, state, deterministic=False, details=True)
    assert act.std() == pytest.approx(0.1 / math.sqrt(1 - 0.85**2), rel=0.05)
    assert np.corrcoef(act[:, 0], last[:, 0])[0, 1] == pytest.approx(0.85, abs=0.02)
    assert -details.log_prob.mean() == pytest.approx(math.log(0.1 * 4.1327), abs=0.05)
    assert not policy.act(obs, state)[0].any()


@pytest.mark.parametrize("check", ["resume[plain]", "resume[combined-integer_box]"])
def test_a_run_resumes_in_the_middle_of_its_noise(check):
    policy_checks("ddpg", ou_noise=True)[check]()


def test_only_a_file_that_explores_carries_the_noise(tmp_path):
    policy, path = centred(memory="gru"), tmp_path / "policy.pt2"
    assert list(rlkit.export(policy, path)["inputs"]) == ["obs", "state.memory"]
    rlkit.export(centred(), path, deterministic=False)
    inputs = {"obs": torch.zeros(2, 3), "state.noise": torch.tensor([[100.0], [-100.0]])}
    outputs = torch.export.load(path).module()(inputs)
    assert outputs["action"].tolist() == [[1], [-1]]
    assert outputs["next_state.noise"].ravel().tolist() == pytest.approx([85, -85], abs=6)


def test_theta_alone_is_refused():
    with pytest.raises(ValueError, match="ou_theta has no effect without ou_noise"):
        make(DDPG, ou_theta=0.5)
