"""SimbaV2's layers, targets, losses and unit of returns, worked out by hand."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch.nn import functional as F

import rlkit
from rlkit.data import Batch
from rlkit.nn import SphereOutput
from rlkit.nn.sphere import Sphere, SphereLinear
from rlkit.policy import SimbaV2
from test.policy.support import buffer_of, filled, make

ATOMS = 3  # at -5, 0 and 5


@torch.no_grad()
def predict(critics, *distributions):
    for critic, probabilities in zip(critics.members, distributions, strict=True):
        critic.output.mix.gain.zero_()
        critic.output.bias.copy_(torch.tensor(probabilities).log())


def by_hand(**settings):
    """The critics' means are 0 and 1.25; those of their targets, 2.5 and 0."""
    settings = {"num_atoms": ATOMS, "gamma": 0.5, "batch_size": 1, "temperature": 0.0, **settings}
    policy = make(SimbaV2, Box(-9, 9, (1,)), Box(-1, 1, (1,)), **settings)
    predict(policy.critics, [0.25, 0.5, 0.25], [0.25, 0.25, 0.5])
    predict(policy.target_critics.module, [0.125, 0.25, 0.625], [0.4, 0.2, 0.4])
    return policy


def step(reward, discount=0.5):
    zero = torch.zeros(1, 1)
    rew, discount = torch.tensor([reward]), torch.tensor([discount])
    return Batch(obs=zero, act=zero, rew=rew, discount=discount, next=Batch(obs=zero))


def test_the_layers_match_a_plain_version():
    torch.manual_seed(0)
    network, x = Sphere(3, 8, 1, lambda width: [torch.nn.ReLU()]), torch.randn(5, 3)
    embed, widen, narrow = (m.weight for m in network.modules() if isinstance(m, SphereLinear))
    features = F.normalize(F.normalize(torch.cat([x, torch.full((5, 1), 3.0)], 1)) @ embed.T)
    goal = F.normalize(((features @ widen.T * math.sqrt(2 / 32)).relu() + 1e-8) @ narrow.T)
    torch.testing.assert_close(network(x), F.normalize(features + (goal - features) / 2))
    output = SphereOutput(8, 2)
    expected = features @ output.mix.weight.T @ output.output.weight.T
    torch.testing.assert_close(output(features), expected)


def test_every_units_weights_have_length_one_after_each_step():
    policy = make(SimbaV2, lr=0.1)
    layers = [m for part in (policy.actor, policy.critics) for m in part.modules()]
    layers = [layer for layer in layers if isinstance(layer, SphereLinear)]
    before = [layer.weight.clone() for layer in layers]
    policy.update(filled(policy))
    for layer, old in zip(layers, before, strict=True):
        assert not layer.weight.allclose(old)
        assert layer.weight.norm(dim=1).tolist() == pytest.approx([1] * len(old))


@pytest.mark.parametrize(
    ("reward", "discount", "unit", "expected"),
    [
        (0.0, 0.5, 1, [0.2, 0.6, 0.2]),  # the second target's atoms move to -2.5, 0 and 2.5
        (2.5, 0.5, 1, [0, 0.5, 0.5]),
        (5.0, 0.5, 2, [0, 0.5, 0.5]),
        (1.0, 0.0, 1, [0, 0.8, 0.2]),
        (99.0, 0.5, 1, [0, 0, 1]),
    ],
)
def test_the_target_is_the_moved_distribution_with_the_lowest_mean(
    reward, discount, unit, expected
):
    policy = by_hand()
    policy.return_unit.fill_(unit)
    assert policy.td_target(step(reward, discount))[0].tolist() == pytest.approx(expected, abs=1e-6)


def test_the_target_gains_the_entropy_of_the_next_action():
    policy = by_hand(temperature=0.5)

    class Known:
        def outcomes(self):
            return torch.zeros(1, 1), torch.ones(1, 1), torch.tensor([[-10.0]])

    policy.actor.forward = lambda view: Known()
    assert policy.td_target(step(0.0))[0].tolist() == pytest.approx([0, 0.5, 0.5], abs=1e-6)


def test_the_losses_are_cross_entropy_and_the_lowest_mean():
    metrics = by_hand().gradient_step(step(2.5))
    assert metrics["critic_loss"].item() == pytest.approx(2 * 1.5 * math.log(2))
    assert metrics["priority"].item() == pytest.approx((2.5 + 1.25) / 2)
    assert metrics["actor_loss"].item() == pytest.approx(0, abs=1e-6)
    loss = by_hand(temperature=0.5).actor_loss(torch.tensor([3.0]), torch.tensor([-2.0]))
    assert loss.item() == -4


@pytest.mark.parametrize(("spread", "rises"), [(-0.1, True), (0.1, False)])
def test_the_temperature_steers_to_half_a_nat_below_zero_for_each_coordinate(spread, rises):
    policy = make(SimbaV2, action_space=Box(-1, 1, (4,)), batch_size=4096, lr=0.01)
    head = policy.actor.head
    log_std = -0.5 - 0.5 * math.log(2 * math.pi * math.e) + spread  # tanh takes 0.02 more
    with torch.no_grad():
        head.mean.mix.gain.zero_()
        head.spread.mix.gain.zero_()
        head.spread.bias.fill_(math.atanh((log_std + 4) / 6))
    policy.update(filled(policy))
    assert (policy.log_factor.item() > 0) == rises


def test_the_largest_return_just_fits_the_atoms():
    rows = [{"obs": [0.0], "obs_next": [0.0], "act": [0.0], "rew": 40.0} for _ in range(3)]
    buffer = buffer_of(*rows[:2], {**rows[2], "terminated": True})
    policy = by_hand(batch_size=64)
    policy.update(buffer)
    assert policy.return_unit.item() == pytest.approx((40 + 20 + 10) / 5)


def test_a_run_that_starts_from_another_keeps_its_unit_of_returns():
    small = {"hidden": (4,), "critic_hidden": (4,), "batch_size": 8, "learning_starts": 16}
    small |= {"capture": False, "progress": False, "eval_every": None, "iteration_steps": 16}
    with rlkit.train("simbav2", "Pendulum-v1", 48, seed=0, **small) as first:
        second = rlkit.train("simbav2", "Pendulum-v1", 0, init_from=first, **small).policy
    assert second.returns_seen.tolist() == first.policy.returns_seen.tolist() != [0, 0]
    obs = np.ones(3, np.float32)
    values = [policy.act(obs, details=True)[2]["value"] for policy in (first.policy, second)]
    assert values[0] == pytest.approx(values[1])
