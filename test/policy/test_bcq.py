"""BCQ's losses against values worked out by hand, and the actions that it keeps to."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import rlkit
from rlkit.data import ReplayBuffer
from rlkit.exporting import trial
from rlkit.exporting.signature import Signature
from rlkit.offline import Dataset
from rlkit.policy import BCQ, CRR
from test.policy.support import TORQUE, VECTOR, make, set_linear, train
from test.policy.test_offline_losses import BOX, linear, one_step

ZERO = np.zeros(1, np.float32)


def discrete(**settings):
    """The data takes its options 4:2:1. Q is (0, 1, 2), and the target's is (9, 3, 5) + s."""
    policy = linear(BCQ, Discrete(3), **settings)
    set_linear(policy.actor.head.behaviour.leaves[0].output, [[0.0]] * 3, np.log([4, 2, 1]))
    set_linear(policy.actor.head.values.output, [[0.0]] * 3, [0.0, 1.0, 2.0])
    set_linear(policy.target.module.head.values.output, [[1.0]] * 3, [9.0, 3.0, 5.0])
    return policy


@pytest.mark.parametrize(
    ("min_likelihood", "mask", "action"),
    [(0.3, None, 1), (0.0, None, 2), (1.0, None, 0), (0.3, [False, True, True], 2)],
)
def test_it_takes_the_best_of_the_legal_options_that_are_likely(min_likelihood, mask, action):
    assert discrete(min_likelihood=min_likelihood).act(ZERO, mask=mask)[0] == action


def test_it_explores_unlikely_options_too():
    actions = discrete(epsilon=1.0).act(np.zeros((64, 1), np.float32), deterministic=False)[0]
    assert set(actions) == {0, 1, 2}


@pytest.mark.parametrize(("terminated", "loss"), [(False, 2 - 0.5), (True, 0.5)])
def test_the_target_values_the_likely_option_that_the_online_network_picks(terminated, loss):
    metrics = discrete(logit_penalty=0.5).update(one_step(2, terminated))
    # Option 1 is picked, so the target is 1 + 0.5 * 6, or 1; and Q(2) is 2.
    assert metrics["critic_loss"] == pytest.approx(loss)
    penalty = 0.5 * (math.log(4) ** 2 + math.log(2) ** 2) / 3
    assert metrics["cloning_loss"] == pytest.approx(math.log(7) + penalty)


def continuous(**settings):
    """It proposes 0.5 and adds 0.1. Q = a + 1 and a - 1; the targets are 2a + s + 4 and + 2."""
    policy = linear(BCQ, BOX, max_perturbation=0.2, **settings)
    head, target = policy.actor.head, policy.target.module.head
    set_linear(head.encoder.output, [[0.0, 0.0]] * 4, [1.0, 0.0, 0.0, math.log(2)])
    for each, move in ((head, 0.5), (target, -0.5)):
        set_linear(each.decoder.output, [[0.0] * 3], [math.atanh(0.5)])
        set_linear(each.perturbation.output, [[0.0, 0.0]], [math.atanh(move)])
    for number in range(2):
        set_linear(head.critics.members[number].output, [[0.0, 1.0]], [1.0 - 2 * number])
        set_linear(target.critics.members[number].output, [[1.0, 2.0]], [4.0 - 2 * number])
    return policy


@pytest.mark.parametrize(("terminated", "target"), [(False, 1 + 0.5 * 6.3), (True, 1)])
def test_the_losses_of_a_box(terminated, target):
    metrics = continuous().update(one_step([1.0], terminated))
    # The target's action is 0.4, with the values 7.8 and 5.8, which count 1:3.
    assert metrics["critic_loss"] == pytest.approx((2 - target) ** 2 + target**2)
    kl = (0.5 + (1.5 - math.log(2))) / 2  # of N(1, 1) and of N(0, 4)
    assert metrics["cloning_loss"] == pytest.approx(0.25 + 0.5 * kl)
    assert metrics["actor_loss"] == pytest.approx(-1.6)


def test_targets_and_acting_take_the_best_proposal():
    policy = continuous(candidates=100)
    for head in (policy.actor.head, policy.target.module.head):
        set_linear(head.decoder.output, [[0.0, 1.0, 0.0]], [0.0])
    best = math.tanh(0.5)  # latents are clipped
    assert policy.act(ZERO)[0] == pytest.approx(best + 0.1)
    target = 1 + 0.5 * (2 * (best - 0.1) + 5.5)
    assert policy.update(one_step([1.0]))["critic_loss"] == pytest.approx(
        (2 - target) ** 2 + target**2
    )


def two_proposals(gain):
    """Both are worth about -100, and the second `gain` more."""
    policy = continuous(candidates=2)
    head = policy.actor.head
    head.latents[:, 0] = torch.tensor([-0.5, 0.5])
    set_linear(head.decoder.output, [[0.0, 1.0, 0.0]], [0.0])
    set_linear(head.critics.members[0].output, [[0.0, gain / 2 / math.tanh(0.5)]], [-100.0])
    return policy


def test_proposals_whose_values_differ_by_rounding_do_not_displace_the_first():
    assert two_proposals(1e-4).act(ZERO)[0] == pytest.approx(0.1 - math.tanh(0.5))


@pytest.mark.parametrize(
    ("gain", "rows_that_differ", "passes"),
    [(1.05e-3, (1, 13), True), (0.1, (1,), False), (0.1, (), True)],
)
def test_an_exported_file_may_take_another_proposal_only_in_a_tie(gain, rows_that_differ, passes):
    policy, first = two_proposals(gain), two_proposals(0)
    signature = Signature(policy, None, False, False)

    def file(inputs):
        acting = first if len(inputs["obs"]) in rows_that_differ else policy
        return trial._act(acting, signature, inputs, None)[0]

    assert (trial.find_difference(file, policy, signature) is None) == passes
    assert policy.act(ZERO)[0] == pytest.approx(0.1 + math.tanh(0.5))


def test_a_box_action_repeats_after_loading_and_in_an_exported_file(tmp_path):
    policy, obs = make(BCQ, VECTOR, TORQUE), np.eye(3, dtype=np.float32)
    train(policy, 1)
    actions = policy.act(obs)[0]
    policy.save(tmp_path / "policy")
    for each in (policy, rlkit.load_policy(tmp_path / "policy", capture=False)):
        np.testing.assert_array_equal(each.act(obs)[0], actions)
    assert (policy.act(obs, deterministic=False)[0] != actions).all()
    rlkit.export(policy, tmp_path / "policy.pt2")
    exported = torch.export.load(tmp_path / "policy.pt2").module()({"obs": torch.tensor(obs)})
    np.testing.assert_allclose(exported["action"].detach(), actions, atol=1e-5)


def test_it_takes_the_better_of_two_kinds_of_action_where_cloning_would_go_between():
    act = np.resize(np.float32([-0.8, 0.8]), (64, 1))
    obs, ends = np.zeros((64, 1), np.float32), np.ones(64, bool)
    data = Dataset(ReplayBuffer.from_data(obs, act, act[:, 0], ends, ~ends, ends, obs), BOX, BOX)
    settings = {"hidden": (16,), "batch_size": 64, "lr": 3e-3, "seed": 0, "progress": False}
    policy = rlkit.train("bcq", dataset=data, steps=1000, **settings).policy
    assert policy.act(ZERO)[0] > 0.4


def test_a_setting_of_the_other_kind_of_action_is_refused():
    with pytest.raises(ValueError, match="min_likelihood has no effect without a Discrete"):
        make(BCQ, VECTOR, TORQUE, min_likelihood=0.5)
    with pytest.raises(ValueError, match="candidates has no effect without a Box"):
        make(BCQ, Box(-1, 1, (1,)), Discrete(2), candidates=5)


def test_an_integer_box_with_a_mask_takes_the_settings_of_a_discrete_action():
    masked, action = Dict(x=VECTOR, action_mask=MultiBinary(3)), Box(0, 2, (), int)
    assert make(BCQ, masked, action, min_likelihood=0.5).actor.head.threshold == 0.5
    assert make(CRR, masked, action, penalty_weight=1.0).critics.discrete
    with pytest.raises(ValueError, match="candidates has no effect where a mask"):
        make(BCQ, masked, action, candidates=5)
    with pytest.raises(ValueError, match="min_likelihood has no effect without a Discrete"):
        make(BCQ, VECTOR, action, min_likelihood=0.5)
