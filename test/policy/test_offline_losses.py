"""The losses of the algorithms that learn from a dataset, against values worked out by hand."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from rlkit.data import Batch, Mixture, ReplayBuffer
from rlkit.policy import AWAC, BC, CQL, CRR, GAIL, IQL, TD3BC
from test.policy.support import set_linear, weights

OBS, BOX = Box(-9, 9, (1,)), Box(-1, 1, (1,))
HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)


def linear(cls, action_space, **settings):
    """Every network is one linear layer, and learning changes nothing."""
    settings = {"batch_size": 2, "lr": 0.0, "normalize_obs": False, "capture": False, **settings}
    if "gamma" in cls.hyperparameters:
        settings["gamma"] = 0.5
    return cls(action_space, OBS, seed=0, network=lambda size: torch.nn.Identity(), **settings)


def one_step(act, terminated=False, obs=0.0, **extra):
    """Reward 1, from observation 0 to 3."""
    buffer = ReplayBuffer(1)
    flags = {"terminated": terminated, "truncated": not terminated}
    buffer.add({"obs": [obs], "act": act, "rew": 1.0, "obs_next": [3.0], **flags, **extra})
    return buffer


def set_box_critics(policy):
    """Q = a + 1 and a - 1; their targets are 2a + s + 4 and 2a + s + 2."""
    for number, critic in enumerate(policy.critics.members):
        set_linear(critic.output, [[0.0, 1.0]], [1.0 - 2 * number])
        target = policy.target_critics.module.members[number]
        set_linear(target.output, [[1.0, 2.0]], [4.0 - 2 * number])


def set_discrete(policy):
    """The actor takes its three options 1:1:2. All critics and targets give Q = (0, 1, 2) + s."""
    set_linear(policy.actor.head.leaves[0].output, [[0.0]] * 3, np.log([1, 1, 2]))
    for critic in (*policy.critics.members, *policy.target_critics.module.members):
        set_linear(critic.output, [[1.0]] * 3, [0.0, 1.0, 2.0])


def test_cloning_is_the_negative_log_likelihood_among_legal_actions():
    policy = linear(BC, Discrete(3))
    set_linear(policy.actor.head.leaves[0].output, [[0.0]] * 3, np.log([1, 1, 2]))
    assert policy.update(one_step(1))["loss"] == pytest.approx(math.log(4))
    masks = {"mask": [False, True, True], "mask_next": [True] * 3}
    assert policy.update(one_step(1, **masks))["loss"] == pytest.approx(math.log(3))


def test_cloning_a_box_is_gaussian_with_an_entropy_bonus():
    policy = linear(BC, BOX, entropy_weight=0.1)
    set_linear(policy.actor.head.leaves[0].output, [[0.0]], [0.5])
    expected = 0.5 * 1.5**2 + HALF_LOG_TAU - 0.1 * (0.5 + HALF_LOG_TAU)
    assert policy.update(one_step([-1.0]))["loss"] == pytest.approx(expected)


def test_td3bc_weighs_value_by_its_typical_size_against_the_distance_from_the_data():
    policy = linear(TD3BC, BOX, target_noise=0.0, actor_every=1)
    set_linear(policy.actor.head.output, [[0.0]], [math.atanh(0.5)])
    set_linear(policy.target_actor.module.head.output, [[0.0]], [math.atanh(-0.5)])
    set_box_critics(policy)
    metrics = policy.update(one_step([1.0]))
    # The target is 1 + 0.5 * (2 * -0.5 + 3 + 2) = 3, and Q(act) is 2 and 0.
    assert metrics["critic_loss"] == pytest.approx(1 + 9)
    assert metrics["actor_loss"] == pytest.approx(0.25 - 2.5)
    q = torch.tensor([1.0, -3.0], requires_grad=True)
    loss = policy.actor_loss(q, torch.tensor([[0.0, 1.0]] * 2), torch.zeros(2, 2))
    assert loss.tolist() == [0.5 - 1.25, 0.5 + 3.75]
    assert torch.autograd.grad(loss.sum(), q)[0].tolist() == [-1.25, -1.25]


@pytest.mark.parametrize(("terminated", "target"), [(False, 1 + 0.5 * 6.5), (True, 1)])
def test_iql_bootstraps_from_the_state_value_and_clones_by_advantage(terminated, target):
    policy = linear(IQL, BOX, advantage_scale=2.0)
    set_linear(policy.actor.head.leaves[0].output, [[0.0]], [0.0])
    set_linear(policy.state_value.output, [[1.0]], [3.5])
    set_box_critics(policy)
    metrics = policy.update(one_step([1.0], terminated))
    assert metrics["critic_loss"] == pytest.approx((2 - target) ** 2 + target**2)
    # The lower target critic gives 4, so the advantage is 0.5.
    assert metrics["value_loss"] == pytest.approx(0.7 * 0.25)
    assert metrics["actor_loss"] == pytest.approx(math.e * (0.5 + HALF_LOG_TAU))


def test_iql_expectile_is_lopsided_and_its_weights_are_bounded():
    policy = linear(IQL, BOX, expectile=0.9)
    assert policy.value_loss(torch.tensor([2.0, -2.0])).tolist() == pytest.approx([3.6, 0.4])
    losses = policy.actor_loss(torch.tensor([-1.0, -1.0]), torch.tensor([1e6, -1e6]))
    assert losses.tolist() == pytest.approx([100, 0])


def test_awac_measures_advantage_and_targets_under_its_own_actor():
    policy = linear(AWAC, Discrete(3), advantage_scale=2.0)
    set_discrete(policy)
    metrics = policy.update(one_step(1))
    # The actor's mean Q is 1.25 + s.
    assert metrics["critic_loss"] == pytest.approx(2 * (1 - (1 + 0.5 * 4.25)) ** 2)
    assert metrics["actor_loss"] == pytest.approx(math.exp(2 * (1 - 1.25)) * math.log(4))


@pytest.mark.parametrize(
    ("masks", "total", "following"),
    [
        ({}, 1 + math.e + math.e**2, 4.25),
        ({"mask": [True, True, False], "mask_next": [True, True, False]}, 1 + math.e, 3.5),
    ],
)
def test_discrete_cql_lowers_the_log_sum_exp_of_legal_actions(masks, total, following):
    policy = linear(CQL, Discrete(3), penalty_weight=2.0)
    set_discrete(policy)
    metrics = policy.update(one_step(1, **masks))
    penalty, error = math.log(total) - 1, 1 - (1 + 0.5 * following)
    assert metrics["penalty"] == pytest.approx(penalty, rel=1e-5)
    assert metrics["critic_loss"] == pytest.approx(2 * (0.5 * error**2 + 2 * penalty), rel=1e-5)


def test_continuous_cql_estimates_the_integral_of_exp_q_whatever_its_actor_is():
    policy = linear(CQL, BOX, penalty_samples=4000)
    head = policy.actor.head.leaves[0]
    set_linear(head.output, [[1.0]], [0.3])
    set_linear(head.spread, [[0.0]], [0.0])
    for critic in policy.critics.members:
        set_linear(critic.output, [[1.0, 2.0]], [0.0])
    view = Batch(obs=torch.tensor([[0.0], [-0.5]]))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        found = policy.soft_maximum(view.obs, policy.actor(view))
    # The integral of exp(s + 2a) over [-1, 1] is exp(s) sinh(2).
    expected = [[math.log(math.sinh(2)) + s for s in (0, -0.5)]] * 2
    np.testing.assert_allclose(found.detach(), expected, atol=0.03)


def test_gail_is_rewarded_for_passing_as_a_demonstration_and_not_by_the_env():
    settings = {"discriminator_lr": 0.0, "epochs": 1, "rollout_steps": 1}
    policy = linear(GAIL, Discrete(2), **settings)
    set_linear(policy.discriminator.network.output, [[0.0, -math.log(3), math.log(4)]], [0.0])
    set_linear(policy.critic.output, [[0.0]], [0.0])
    metrics = policy.update(Mixture(one_step(0, terminated=True), one_step(1), 0.5))
    # D is 1/4 for its own action and 4/5 for the one that was shown.
    assert metrics["discriminator_loss"] == pytest.approx(-math.log(3 / 4) - math.log(4 / 5))
    assert metrics["discriminator_accuracy"] == 1
    assert metrics["imitation_reward"] == pytest.approx(-math.log(3 / 4))
    assert float(policy.return_statistics.mean) == pytest.approx(-math.log(3 / 4))


def test_gail_keeps_a_bonus_for_curiosity_while_it_drops_the_envs_reward():
    policy = linear(GAIL, Discrete(2), imitation_weight=0.0, rollout_steps=1, curiosity="icm")
    mixtures = [Mixture(one_step(0, terminated=True), one_step(1), 0.5) for _ in range(2)]
    bonus = np.mean([policy.update(mixture)["curiosity_bonus"] for mixture in mixtures])
    assert bonus > 0
    assert float(policy.return_statistics.mean) == pytest.approx(bonus, rel=1e-3)


def test_gail_without_demonstrations_says_so():
    with pytest.raises(ValueError, match="needs demonstrations"):
        linear(GAIL, Discrete(2)).update(one_step(0))


@pytest.mark.parametrize(
    ("settings", "act", "weight"),
    [
        ({"advantage_scale": 2.0}, 1, math.exp(2 * (1 - 1.25))),
        ({"advantage_scale": 9.0}, 2, 20),
        ({"exponential": False}, 1, 0),
        ({"exponential": False}, 2, 1),
    ],
)
def test_crr_filters_cloning_by_the_advantage_over_its_actor(settings, act, weight):
    policy = linear(CRR, Discrete(3), **settings)
    set_discrete(policy)
    assert policy.update(one_step(act))["actor_loss"] == pytest.approx(
        weight * math.log([4, 4, 2][act])
    )


@pytest.mark.parametrize(
    ("masks", "total", "following"),
    [
        ({}, 1 + math.e + math.e**2, 3.75),
        ({"mask": [True, True, False], "mask_next": [False, True, True]}, 1 + math.e, 4.5),
    ],
)
def test_discrete_crr_bootstraps_under_the_target_actor_and_has_a_penalty(masks, total, following):
    policy = linear(CRR, Discrete(3), penalty_weight=2.0)
    set_discrete(policy)
    set_linear(policy.target_actor.module.head.leaves[0].output, [[0.0]] * 3, np.log([2, 1, 1]))
    expected = 0.5 * (1 - (1 + 0.5 * following)) ** 2 + 2 * (math.log(total) - 1)
    assert policy.update(one_step(1, **masks))["critic_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("terminated", "target"), [(False, 1 + 0.5 * 9), (True, 1)])
def test_continuous_crr_values_its_actors_samples_as_the_env_would_clip_them(terminated, target):
    policy = linear(CRR, BOX)
    set_box_critics(policy)
    set_linear(policy.actor.head.leaves[0].output, [[0.0]], [-9.0])
    set_linear(policy.target_actor.module.head.leaves[0].output, [[0.0]], [9.0])
    metrics = policy.update(one_step([1.0], terminated))
    # The target's action is 1, worth 2 + 3 + 4. The actor's is -1, worth 0 where the data's is 2.
    assert metrics["critic_loss"] == pytest.approx(0.5 * (2 - target) ** 2)
    assert metrics["actor_loss"] == pytest.approx(math.exp(2) * (50 + HALF_LOG_TAU))


def test_crr_copies_its_targets_every_so_many_steps():
    policy, copied = linear(CRR, BOX, lr=0.1, target_every=2), []
    for _ in range(4):
        policy.update(one_step([1.0]))
        pairs = (policy.actor, policy.target_actor), (policy.critics, policy.target_critics)
        copied.append([weights(own).equal(weights(target)) for own, target in pairs])
    assert copied == [[False, False], [True, True]] * 2
