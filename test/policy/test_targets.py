"""Losses and targets against values worked out by hand."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from rlkit.data import Batch, VectorReplayBuffer
from rlkit.errors import NonFiniteError
from rlkit.policy import DQN, PPO, SAC
from rlkit.policy.losses import standardize, weighted_mean
from rlkit.testing import assert_close
from test.policy.support import CORE, buffer_of, filled, make, sampled, set_linear, tensors, weights

NUMBER = Box(-10, 10, (1,), np.float32)
T = torch.tensor


def linear_dqn(weight, bias, observation_space=NUMBER, action_space=None, **settings):
    actions = action_space or Discrete(len(bias))
    policy = make(DQN, observation_space, actions, hidden=(), gamma=0.5, **settings)
    set_linear(policy.actor.head.output, weight, bias)
    policy.target.follow()
    return policy


def targets(policy, buffer):
    batch, slots = sampled(policy, buffer)
    return dict(zip(slots.tolist(), policy.td_target(tensors(batch)).tolist(), strict=True))


def observing_ppo(**settings):
    """Its value is its observation."""
    policy = make(PPO, NUMBER, hidden=(), gamma=0.5, gae_lambda=1, **settings)
    set_linear(policy.critic.output, 1.0, 0.0)
    return policy


def processed(policy, buffer):
    batch, slots = sampled(policy, buffer)
    return policy.process_fn(batch, buffer, slots)


def counting(ending, **options):
    rows = [{"obs": [float(n)], "obs_next": [n + 1.0], "rew": 1.0} for n in (1, 2, 3)]
    return buffer_of(*rows[:2], {**rows[2], **ending}, **options)


def test_the_clipped_objective_stops_rewarding_at_the_clip():
    loss = make(PPO).actor_loss(T([1.5, 0.5, 1.5, 0.5]), T([1.0, 1, -1, -1]))
    assert_close(-loss, [1.2, 0.5, -1.5, -0.8])


def test_dual_clip_bounds_only_bad_actions():
    assert_close(-make(PPO, dual_clip=3).actor_loss(T([1.0, 10]), T([1.0, -1])), [1, -3])


def test_value_clip_charges_the_worse_of_both_errors():
    arguments = T([2.0, -1]), T([0.0, 0]), T([3.0, 3])
    assert_close(make(PPO).critic_loss(*arguments), [1, 16])
    assert_close(make(PPO, value_clip=0.5).critic_loss(*arguments), [6.25, 16])


def test_a_loss_that_would_drop_the_weights_of_its_samples_is_refused():
    assert weighted_mean(T(2.0), Batch()) == 2
    with pytest.raises(ValueError, match="without taking its mean"):
        weighted_mean(T(2.0), Batch(weight=T([2.0, 0])))


def test_shared_formulas():
    assert_close(make(DQN).td_loss(T([0.5, -3.0])), [0.125, 2.5])
    assert weighted_mean(T([1.0, 3]), Batch(weight=T([2.0, 0]))) == 1
    assert_close(standardize(T([1.0, 2, 3])), [-1, 0, 1])
    assert standardize(T([5.0])) == 5


@pytest.mark.parametrize("ignore_obs_next", [False, True])
@pytest.mark.parametrize(
    ("ending", "advantages"),
    [
        ({"truncated": True}, [1.25, 0.5, 0]),
        ({}, [1.25, 0.5, 0]),
        ({"terminated": True}, [0.75, -0.5, -2]),
    ],
)
def test_ppo_bootstraps_unless_terminated(ending, advantages, ignore_obs_next):
    batch = processed(observing_ppo(), counting(ending, ignore_obs_next=ignore_obs_next))
    assert_close(batch.advantage, advantages, atol=1e-6)


def test_normalized_returns_scale_the_critic_and_not_the_values_reported():
    policy = observing_ppo(normalize_returns=True, lr=0)
    metrics = policy.update(counting({"terminated": True}))
    returns, critic = np.array([1.75, 1.5, 1]), np.array([1, 2, 3])
    scale = np.sqrt(np.mean(returns**2))
    assert_close(policy.return_statistics.root_mean_square(), scale)
    assert_close(policy.act([2.0], details=True)[2].value, 2 * scale)
    # The minibatch of four repeats one of the three rows.
    errors = (critic - returns / scale) ** 2
    assert np.isclose(metrics["critic_loss"], (errors.sum() + errors) / 4).any()


@pytest.mark.parametrize(
    ("ending", "target"), [({}, 4), ({"truncated": True}, 4), ({"terminated": True}, 2)]
)
def test_n_step_target_in_a_part_filled_buffer(ending, target):
    row = {"obs": [0.0], "obs_next": [0.0]}
    buffer = buffer_of({**row, "rew": 1.0}, {**row, "rew": 2.0, **ending})
    assert targets(linear_dqn(0.0, [8.0, 8], n_step=3), buffer)[0] == target


@pytest.mark.parametrize("ignore_obs_next", [False, True])
def test_a_truncated_episode_bootstraps_from_its_final_observation(ignore_obs_next):
    buffer = buffer_of(
        {"obs": [4.0], "obs_next": [5.0], "truncated": True},
        {"obs": [0.0], "obs_next": [1.0]},
        ignore_obs_next=ignore_obs_next,
    )
    assert targets(linear_dqn(1.0, [0.0, 0]), buffer) == {0: 2.5, 1: 0.5}


def test_single_frames_bootstrap_from_the_final_stack():
    policy = linear_dqn([[1.0, 10]], [0.0], Box(0, 9, (2, 1)), single_frames=True, batch_size=32)
    buffer = policy.make_buffer(1)
    for stack, following, truncated in [(33, 34, False), (34, 45, True), (0, 1, False)]:
        obs, obs_next = (np.float32(divmod(n, 10)).reshape(1, 2, 1) for n in (stack, following))
        flags = {"terminated": [False], "truncated": [truncated]}
        buffer.add(Batch(obs=obs, obs_next=obs_next, act=[0], rew=[0.0], **flags))
    assert targets(policy, buffer) == {0: 43 / 2, 1: 54 / 2, 2: 10 / 2}


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("place", ["columns", "action_mask", "mask"])
def test_the_target_bootstraps_from_legal_actions_only(double, place):
    masks = np.int8([1, 1]), np.int8([0, 1])
    if place == "columns":
        space, row = (
            NUMBER,
            {"obs": [0.0], "obs_next": [0.0], "mask": masks[0], "mask_next": masks[1]},
        )
    else:
        space = Dict({place: MultiBinary(2), "obs": NUMBER})
        obs, obs_next = ({place: mask, "obs": [0.0]} for mask in masks)
        row = {"obs": obs, "obs_next": obs_next}
    assert targets(linear_dqn(0.0, [9.0, 1], space, double=double), buffer_of(row)) == {0: 0.5}


@pytest.mark.parametrize("extra", [{"mask": [1, 0, 1]}, {"info": {"action_mask": [1, 0, 1]}}])
def test_masks_that_learning_would_miss_are_refused(extra):
    with pytest.raises(ValueError, match="mask_next"):
        make(DQN, NUMBER).update(buffer_of({"obs": [0.0], "obs_next": [0.0], **extra}))


@pytest.mark.parametrize(("double", "target"), [(False, 3), (True, 1)])
def test_double_q_lets_the_online_network_choose(double, target):
    policy = linear_dqn(0.0, [6.0, 2], double=double)
    set_linear(policy.actor.head.output, 0.0, [0.0, 1])
    assert targets(policy, buffer_of({"obs": [0.0], "obs_next": [0.0]})) == {0: target}


def test_branches_share_the_mean_of_their_best_values():
    policy = linear_dqn(0.0, [-4.0, -2, 1, 10, 3], action_space=MultiDiscrete([2, 3]))
    assert targets(policy, buffer_of({"obs": [0.0], "obs_next": [0.0], "act": [0, 0]})) == {0: 2}


def test_the_target_network_is_copied_on_schedule():
    policy = make(DQN, target_every=3)
    buffer, copied = filled(policy), []
    for _ in range(6):
        policy.update(buffer)
        copied.append(torch.equal(weights(policy.target), weights(policy.actor)))
    assert copied == [False, False, True] * 2


def test_discrete_sac_takes_the_soft_value_of_the_lower_critic_over_legal_actions():
    policy = make(SAC, NUMBER, Discrete(3), hidden=(), gamma=0.5, temperature=2)
    set_linear(policy.actor.head.leaves[0].output, 0.0, 0.0)
    for member, q in zip(policy.critics.members, ([9.0, 1, 5], [9.0, 2, 3]), strict=True):
        set_linear(member.output, 0.0, q)
    policy.target_critics.follow()
    row = {"obs": [0.0], "obs_next": [0.0], "rew": 1.0, "mask": [1, 1, 1], "mask_next": [0, 1, 1]}
    assert_close(targets(policy, buffer_of(row)), {0: 1 + 0.5 * ((1 + 3) / 2 + 2 * math.log(2))})


@pytest.mark.parametrize(("target_entropy", "rises"), [(10, True), (-10, False)])
def test_the_temperature_steers_towards_the_target_entropy(target_entropy, rises):
    policy = make(SAC, target_entropy=target_entropy)
    policy.update(filled(policy))
    assert (policy.alpha() > 1) == rises


@pytest.mark.parametrize(("settings", "target"), [({}, -2), ({"coordinate_entropy": -0.5}, -1)])
def test_the_target_entropy_is_so_much_for_each_coordinate(settings, target):
    policy = make(SAC, **settings)
    loss = policy.temperature_loss(torch.ones(1), policy.actor({"obs": torch.zeros(1, 3)}))
    assert_close(torch.autograd.grad(loss.sum(), policy.log_factor)[0], 1 - target)


def test_sac_targets_move_by_tau():
    policy = make(SAC, tau=0.25, lr=0.1)
    before = weights(policy.target_critics)
    policy.update(filled(policy))
    expected = 0.75 * before + 0.25 * weights(policy.critics)
    assert_close(weights(policy.target_critics), expected, atol=1e-6)


def test_priorities_become_the_size_of_the_error():
    policy = linear_dqn(0.0, [0.0, 0], prioritized=True, priority_alpha=1, priority_beta=1, lr=0)
    buffer = policy.make_buffer(1)
    for rew in (1.0, 3.0):
        flags = {"terminated": [True], "truncated": [False]}
        buffer.add(Batch(obs=[[0.0]], obs_next=[[0.0]], act=[0], rew=[rew], **flags))
    policy.update(buffer)
    assert_close(buffer.importance_weights(np.arange(2)), [1, 1 / 3], rtol=1e-4)


def test_a_buffer_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="holds transitions"):
        make(DQN).update(VectorReplayBuffer(8, 2))
    with pytest.raises(TypeError, match="no priorities"):
        make(DQN, prioritized=True).update(filled(make(DQN)))
    for cls in (PPO, DQN):
        policy = make(cls, frame_stack=2)
        with pytest.raises(ValueError, match="stack_num"):
            policy.update(filled(policy, buffer=VectorReplayBuffer(16, 2, stack_num=3)))


@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize("broken", ["loss", "gradient"])
@pytest.mark.parametrize("cls", CORE)
def test_a_non_finite_step_changes_nothing(cls, broken, capture):
    name = "td_loss" if cls is DQN else "actor_loss"

    def loss(self, *arguments):
        sound = getattr(cls, name)(self, *arguments)
        # The root of zero is finite, and its slope is not.
        return sound / self.gap if broken == "loss" else (sound.square() * self.gap).sqrt()

    policy = make(type("Fragile", (cls,), {name: loss}), capture=capture, batch_size=16)
    policy.gap, buffer = 1.0, filled(policy)
    for _ in range(4):
        policy.update(buffer)
    before = {key: value.clone() for key, value in policy.state_dict().items()}
    policy.gap = 0.0
    with pytest.raises(NonFiniteError, match=f"The {broken} of"):
        policy.update(buffer)
    assert_close(policy.state_dict(), before, rtol=0, atol=0)
    assert policy.gradient_steps == 4
    policy.gap = 1.0
    assert np.isfinite(list(policy.update(buffer).values())).all()
