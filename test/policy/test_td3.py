"""TD3 and DDPG, and priorities for transitions that have not been learnt from."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from rlkit.data import Collector, VectorReplayBuffer
from rlkit.env import make_envs
from rlkit.nn.deterministic import Point
from rlkit.policy import DDPG, DQN, SAC, TD3
from rlkit.testing import RandomEnv, assert_close
from test.policy.support import set_linear

OBS, BOX = Box(-9, 9, (1,)), Box(-2, 2, (1,))


def by_hand(cls, **settings):
    """Online: act 0.5, Q = a + 1 and a - 1. Targets: act -0.5, Q = 2a + s + 4 and 2a + s + 2."""
    settings = {"gamma": 0.5, "batch_size": 2, "target_noise": 0.0, "capture": False, **settings}
    policy = cls(BOX, OBS, seed=0, network=lambda size: torch.nn.Identity(), **settings)
    set_linear(policy.actor.head.output, [0.0], math.atanh(0.5))
    set_linear(policy.target_actor.module.head.output, [0.0], math.atanh(-0.5))
    for number, critic in enumerate(policy.critics.members):
        set_linear(critic.output, [0.0, 1.0], 1 - 2 * number)
        set_linear(policy.target_critics.module.members[number].output, [1.0, 2.0], 4 - 2 * number)
    return policy


def one_transition(terminated=False):
    buffer = VectorReplayBuffer(1, 1)
    row = {"obs": [[0.0]], "act": [[1.0]], "rew": [1.0], "obs_next": [[3.0]]}
    buffer.add({**row, "terminated": [terminated], "truncated": [not terminated]}, buffer_ids=[0])
    return buffer


@pytest.mark.parametrize(
    ("cls", "terminated", "errors"),
    [(TD3, False, [2 - 3, 0 - 3]), (TD3, True, [2 - 1, 0 - 1]), (DDPG, False, [2 - 4])],
)
def test_critics_aim_at_the_lowest_target_value_of_the_target_action(cls, terminated, errors):
    policy, buffer = by_hand(cls, actor_every=1, **IN_ENV_UNITS), one_transition(terminated)
    assert policy.learner.priorities(buffer, np.array([0])) == pytest.approx(np.abs(errors).mean())
    metrics = policy.update(buffer)
    assert metrics["critic_loss"] == pytest.approx(np.square(errors).sum())
    assert metrics["actor_loss"] == pytest.approx(-1.5)


def test_actor_and_targets_move_only_every_second_step():
    policy, buffer = by_hand(TD3, tau=0.5, lr=0.1), one_transition()
    actor, target = policy.actor.head.output.bias, policy.target_actor.module.head.output.bias
    assert "actor_loss" not in policy.update(buffer)
    assert (actor.item(), target.item()) == pytest.approx((math.atanh(0.5), math.atanh(-0.5)))
    policy.update(buffer)
    assert (actor.item(), target.item()) == pytest.approx((math.atanh(0.5) + 0.1, 0.05), abs=1e-6)


def test_target_noise_is_clipped():
    policy = by_hand(TD3, target_noise=1e4, target_noise_clip=0.25)
    found = policy.learner.priorities(one_transition(), np.zeros(32, np.int64))
    assert set(found.round(4).tolist()) == {1.75, 2.25}


def test_exploration_has_the_spread_of_action_noise_and_stays_in_bounds():
    policy, obs = by_hand(DDPG), np.zeros((2000, 1), np.float32)
    actions = policy.act(obs, deterministic=False)[0]
    assert (actions.mean(), actions.std()) == pytest.approx((1, 0.2), abs=0.02)
    policy.action_noise = 100.0
    assert np.abs(policy.act(obs, deterministic=False)[0]).max() == 2
    np.testing.assert_allclose(policy.act(obs)[0], 1, rtol=1e-6)


def test_log_probability_is_that_of_the_noise():
    point = Point(torch.zeros(1, 1), (1,))
    expected = -0.5 - math.log(0.5 * math.sqrt(2 * math.pi))
    assert point.log_prob(torch.tensor([[0.5]]), 0.5).item() == pytest.approx(expected)
    assert point.log_prob(point.mode(), 0.0).isfinite()


IN_ENV_UNITS = {"normalize_obs": False, "scale_rewards": False}


def filled(cls, actions, **settings):
    policy = cls(actions, OBS, seed=0, hidden=(8,), n_step=2, prioritized=True, **settings)
    envs = make_envs(partial(RandomEnv, OBS, actions, length=5), 2, seed=0)
    collector = Collector(policy, envs, policy.make_buffer(2))
    collector.collect(n_step=22)
    return policy, collector.buffer


@pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")
@pytest.mark.parametrize(("cls", "actions"), [(DQN, Discrete(3)), (DDPG, BOX)])
@pytest.mark.parametrize("memory", [None, "gru"])
def test_priorities_are_those_that_a_gradient_step_would_set(cls, actions, memory, monkeypatch):
    policy, buffer = filled(cls, actions, memory=memory, batch_size=16, **IN_ENV_UNITS)
    slots, before = buffer.sample_indices(0), copy.deepcopy(policy.state_dict())
    found = dict(zip(slots.tolist(), policy.learner.priorities(buffer, slots), strict=True))
    assert_close(policy.state_dict(), before, atol=0, rtol=0)
    updates = []
    monkeypatch.setattr(buffer, "update_weight", lambda *arguments: updates.append(arguments))
    policy.capture = False
    policy.update(buffer)
    ((sampled, expected),) = updates
    np.testing.assert_allclose([found[slot] for slot in sampled.tolist()], expected, atol=1e-5)


def test_an_algorithm_without_td_errors_has_no_priorities():
    with pytest.raises(TypeError, match="SAC defines no td_error"):
        SAC(BOX, OBS).learner.priorities(one_transition(), np.array([0]))
