"""Noisy layers: where their noise is on, and where it comes from."""

import numpy as np
import pytest
import torch
from torch import nn

import rlkit
from rlkit.nn.noise import supplied
from rlkit.nn.noisy import NoisyLinear, exploring
from rlkit.policy import C51, DQN, IQN, QRDQN
from rlkit.testing import assert_close, policy_checks
from test.policy.support import make, set_linear, train

FAMILY = [DQN, C51, QRDQN, IQN]
RAINBOW = policy_checks("rainbow")
T = torch.tensor


def test_noise_is_the_outer_product_of_signed_roots():
    layer = NoisyLinear(nn.Linear(4, 1), std=1.0).eval().requires_grad_(False)
    set_linear(layer, 1.0, 10.0)
    x = T([[1.0, 2, 0, 0]] * 2)
    with exploring(True), supplied({"normal": T([[4.0, -9, 1, 1, 16], [0, 0, 0, 0, -1]])}):
        # Each spread is 1/2. The first row gets 4 * (2 * 1 - 3 * 2 + 1) / 2.
        assert_close(layer(x), [[13 - 6], [13 - 0.5]])
    assert_close(layer(x), [[13], [13]])


def test_learning_draws_the_same_noise_as_exploring_but_once_for_all_rows():
    layer, x = NoisyLinear(nn.Linear(3, 2), std=0.5).requires_grad_(False), torch.ones(2, 3)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        learning = layer(x)
        torch.manual_seed(0)
        with exploring(True):
            acting = layer(x)
    assert_close(learning, acting[[0, 0]], atol=1e-6)
    assert not acting[0].equal(acting[1])


@pytest.mark.parametrize("cls", FAMILY)
def test_noise_explores_and_is_off_when_deterministic(cls):
    noisy, plain = (make(cls, noisy=flag, epsilon=0) for flag in (True, False))
    obs = np.ones((64, 3), np.float32)
    assert len(set(noisy.act(obs, deterministic=False)[0])) > 1
    assert_close(noisy.act(obs, details=True)[2].value, plain.act(obs, details=True)[2].value)


@pytest.mark.parametrize("cls", FAMILY)
def test_every_spread_is_learnt(cls):
    policy = make(cls, noisy=True, dueling=True)
    spreads = {name: p for name, p in policy.actor.named_parameters() if name.endswith("_std")}
    before = {name: spread.clone() for name, spread in spreads.items()}
    train(policy, rounds=1)
    assert len(spreads) == 6 and not any(spreads[name].equal(before[name]) for name in spreads)


def test_acting_takes_all_its_noise_as_an_input():
    policies = [make(DQN, noisy=True, epsilon=0, capture=flag) for flag in (True, False)]
    start = policies[0].acting_noise.get_state()
    played = [[p({"obs": np.ones((1, 3))}).act[0] for _ in range(30)] for p in policies]
    assert played[0] == played[1] and len(set(played[0])) > 1
    assert policies[0].capture_report()["act"].startswith("native")
    assert all(policy.acting_noise.get_state().equal(start) for policy in policies)


def test_the_users_own_layers_stay_as_they_are():
    actor = make(DQN, noisy=True, network=lambda size: nn.Sequential(nn.Linear(size, 4))).actor
    assert (type(actor.body[0]), type(actor.head.output)) == (nn.Linear, NoisyLinear)


def test_an_exported_file_has_noise_only_if_it_samples(tmp_path):
    # Enough noise that 64 equal actions cannot be chance.
    policy, inputs = make(IQN, noisy=True, noisy_std=5.0, epsilon=0), {"obs": torch.ones(64, 3)}
    for deterministic in (True, False):
        path = tmp_path / f"{deterministic}.pt2"
        rlkit.export(policy, path, deterministic=deterministic)
        actions = torch.export.load(path).module()(inputs)["action"]
        assert (len(actions.unique()) == 1) == deterministic


@pytest.mark.parametrize("name", [name for name in RAINBOW if not name.startswith("refuses")])
def test_rainbow_conforms(name):
    RAINBOW[name]()
