"""SAC's relatives: TQC, CrossQ, and the presets REDQ, DroQ and SimBa."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import rlkit
from rlkit.data import Batch
from rlkit.errors import NonFiniteError
from rlkit.nn.renorm import BatchRenorm
from rlkit.policy import DQN, SAC, TD3, TQC, CrossQ
from rlkit.policy.built_in.tqc import truncate
from rlkit.testing import BanditEnv, assert_close, policy_checks
from test.policy.support import filled, make, set_linear, train, weights

NUMBER = Box(-9, 9, (1,))
PLAIN = {"temperature": 0.0, "tune_temperature": False}


def linear(cls, **settings):
    """Critics that are linear in `[obs, act]`, and an actor that always takes 0.5."""
    settings = {**PLAIN, "network": lambda size: nn.Identity(), **settings}
    policy = make(cls, NUMBER, Box(-1, 1, (1,)), **settings)
    (head,) = policy.actor.head.leaves
    set_linear(head.output, 0.0, math.atanh(0.5))
    set_linear(head.spread, 0.0, -20.0)
    return policy


def transitions(obs, act, obs_next, discount):
    def column(values):
        return torch.tensor(values, dtype=torch.float32).unsqueeze(1)

    rew, discount = torch.ones(len(obs)), torch.tensor(discount)
    following = Batch(obs=column(obs_next))
    return Batch(obs=column(obs), act=column(act), rew=rew, discount=discount, next=following)


@pytest.mark.parametrize(
    ("dropped", "kept"),
    [
        (0, [[1, 2, 3, 7, 8, 9], [0, 1, 4, 5, 5, 6]]),
        (1, [[1, 2, 3, 7], [0, 1, 4, 5]]),
        (2, [[1, 2], [0, 1]]),
    ],
)
def test_truncation_drops_the_highest_of_the_pool_and_not_of_each_critic(dropped, kept):
    quantiles = torch.tensor([[[3.0, 1, 2], [6, 0, 5]], [[9, 7, 8], [1, 5, 4]]])
    assert truncate(quantiles, dropped).tolist() == kept


def test_tqc_learns_from_the_truncated_target_and_its_actor_from_all_quantiles():
    policy = linear(TQC, num_quantiles=2, dropped_quantiles=1)
    for number in range(2):
        set_linear(policy.critics.members[number].output, 0.0, [2.0, 4.0 + 2 * number])
        target = policy.target_critics.module.members[number].output
        set_linear(target, [1.0, 2.0], [10.0 * number, 10.0 * number - 2])
    # The pool is 4, 2, 14, 12. The second row has terminated.
    batch = transitions([0, 0], [1, 1], [3, 3], [0.5, 0.0])
    assert_close(policy.td_target(batch), torch.tensor([[2.0, 3.0], [1.0, 1.0]]))
    metrics = policy.gradient_step(batch[:1])
    # Quantile 2, at 1/4, errs by 0 and 1; 4 and 6, at 3/4, err by -2, -1 and by -4, -3.
    first, second = 0.25 * (0.5 + 1.5 + 0.5) / 4, 0.25 * (0.5 + 3.5 + 2.5) / 4
    assert metrics["critic_loss"].item() == pytest.approx((first + second) / 2)
    assert metrics["actor_loss"].item() == pytest.approx(-3.5)
    assert metrics["priority"].item() == pytest.approx((0.5 + 1.5) / 2)


@pytest.mark.parametrize("cls", [TQC, CrossQ])
def test_the_target_counts_the_discounted_entropy_of_the_next_action(cls):
    batch, targets = transitions([0, 1], [1, 1], [3, 4], [0.5, 0.0]), []
    for temperature in (0.0, 2.0):
        policy = linear(cls, temperature=temperature)
        torch.manual_seed(0)
        found = (
            policy.td_target(batch) if cls is TQC else policy.values_and_target(batch, batch.obs)
        )
        targets.append(found.mean(1) if cls is TQC else found[1])
    torch.manual_seed(0)
    log_prob = policy.actor(batch.next).outcomes()[2][0].item()
    assert (targets[1] - targets[0]).tolist() == pytest.approx([-0.5 * 2 * log_prob, 0], abs=1e-4)


def test_crossq_normalises_present_and_next_steps_as_one_batch():
    policy = linear(CrossQ)
    for number, critic in enumerate(policy.critics.members):
        set_linear(critic.output, [1.0, 0.0], 2.0 * number)
    # Together the observations have mean 4 and spread 5: they become -1.4, -0.2, 0.2, 1.4.
    batch = transitions([-3, 3], [1, 1], [5, 11], [0.5, 0.0])
    q, target = policy.values_and_target(batch, batch.obs)
    assert_close(q.detach(), torch.tensor([[-1.4, -0.2], [0.6, 1.8]]), atol=2e-3)
    assert target.tolist() == pytest.approx([1 + 0.5 * 0.2, 1], abs=2e-3)
    assert not target.requires_grad
    assert policy.critics.members[0].body[0].running_mean[0].item() == pytest.approx(0.04)


def test_crossq_statistics_move_only_with_the_loss_of_their_own_network():
    policy = make(CrossQ, updates=6)
    train(policy, rounds=1)
    policy.act(np.zeros(3), deterministic=False, details=True)
    for network, expected in ((policy.actor, 2), (policy.critics, 6)):
        layers = [layer for layer in network.modules() if isinstance(layer, BatchRenorm)]
        assert {layer.batches.item() for layer in layers} == {expected}


def test_a_batch_that_overflows_leaves_crossq_usable():
    policy = linear(CrossQ)
    before = weights(policy)
    with pytest.raises(NonFiniteError):
        policy.gradient_step(transitions([-3e38, 3e38], [1, 1], [3e38, 3e38], [0.5, 0.5]))
    assert weights(policy).equal(before)
    assert all(buffer.isfinite().all() for buffer in policy.buffers())


@pytest.mark.parametrize(("subset", "lowest"), [(None, {0}), (1, {0, 1, 2, 3}), (2, {0, 1, 2})])
def test_a_target_is_the_lowest_of_distinct_critics_drawn_for_each_batch(subset, lowest):
    policy = linear(SAC, num_critics=4, critic_subset=subset)
    for number, critic in enumerate(policy.target_critics.module.members):
        set_linear(critic.output, 0.0, float(number))
    torch.manual_seed(0)
    batch = transitions([0, 0], [1, 1], [3, 3], [1.0, 1.0])
    targets = {tuple(policy.td_target(batch).tolist()) for _ in range(60)}
    assert targets == {(1 + value, 1 + value) for value in lowest}


@pytest.mark.parametrize(("actor_value", "expected"), [("min", 0.5), ("mean", 1.0)])
def test_the_actor_maximises_the_lowest_or_the_mean_value(actor_value, expected):
    policy = linear(SAC, num_critics=3, actor_value=actor_value)
    for number, critic in enumerate(policy.critics.members):
        set_linear(critic.output, [0.0, 1.0 + number], 0.0)
    metrics = policy.gradient_step(transitions([0], [1], [3], [1.0]))
    assert metrics["actor_loss"].item() == pytest.approx(-expected)


@pytest.mark.parametrize("cls", [SAC, TQC])
def test_critics_and_targets_move_in_every_step_and_the_actor_when_due(cls):
    policy = make(cls, actor_every=2)
    buffer, parts = filled(policy), (policy.actor, policy.critics, policy.target_critics)
    for due in (False, True):
        before = [weights(part) for part in parts]
        policy.update(buffer)
        moved = [not weights(part).equal(old) for part, old in zip(parts, before, strict=True)]
        assert moved == [due, True, True]


def test_dropout_is_in_critics_and_their_targets_but_not_in_acting():
    policy = make(SAC, critic_dropout=0.5, critic_layer_norm=True)
    kinds = [type(layer) for layer in policy.critics.members[0].body]
    assert kinds == [nn.Linear, nn.Dropout, nn.LayerNorm, nn.ReLU]
    assert [type(layer) for layer in policy.actor.body] == [nn.Linear, nn.ReLU]
    inputs = torch.ones(8, 3), torch.ones(8, 2)
    for critics in (policy.critics, policy.target_critics):
        assert not critics(*inputs).equal(critics(*inputs))
    assert len({float(policy.act(np.ones(3), details=True)[2].value) for _ in range(3)}) == 1


@pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")
@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (SAC, {"critic_dropout": 0.3, "critic_layer_norm": True, "critic_subset": 1}),
        (CrossQ, {"norm_warmup": 6, "actor_every": 1}),
    ],
)
def test_captured_steps_keep_to_eager_ones_after_their_checks(cls, settings):
    """So dropout and subsets are drawn anew, and the warm-up ends, in native code."""
    captured, eager = (make(cls, capture=flag, **settings) for flag in (True, False))
    buffer = filled(make(cls))
    twin = copy.deepcopy(buffer)
    for _ in range(12):
        assert_close(captured.update(buffer), eager.update(twin), rtol=1e-3, atol=1e-4)
    assert captured.capture_report()["gradient_step"].startswith("native")


@pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")
@pytest.mark.parametrize(
    ("cls", "settings", "pairs"),
    [
        (SAC, {"capture": True}, {"target_critics": "critics", "target_trunk": "actor.trunk"}),
        (TQC, {}, {"target_critics": "critics", "target_trunk": "actor.trunk"}),
        (TD3, {"actor_every": 1}, {"target_critics": "critics", "target_actor": "actor"}),
        (DQN, {"target_every": 1}, {"target": "actor"}),
    ],
)
def test_target_networks_carry_batch_norm_statistics(cls, settings, pairs):
    def layers(size):
        return nn.Sequential(nn.Linear(size, 4), nn.BatchNorm1d(4), nn.ReLU())

    policy = make(cls, network=layers, encoder=layers(3), normalize_obs=True, **settings)
    train(policy, rounds=6)
    for target, source in pairs.items():
        statistics = dict(policy.get_submodule(source).named_buffers())
        means = [value for name, value in statistics.items() if name.endswith("running_mean")]
        assert means
        assert all(mean.any() for mean in means)
        copied = dict(policy.get_submodule(target).module.named_buffers())
        assert_close(copied, statistics, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("cls", "settings", "message"),
    [
        (TQC, {"num_quantiles": 2}, "leaves none of the num_quantiles=2"),
        (SAC, {"critic_subset": 3}, "more than num_critics=2"),
        (SAC, {"critic_dropout": 1.0}, "critic_dropout must be between"),
        (SAC, {"network": nn.Linear, "critic_dropout": 0.1}, "no effect beside network"),
        (SAC, {"action_space": Discrete(2), "hidden": (), "critic_dropout": 0.1}, "without hidden"),
        (CrossQ, {"critic_hidden": ()}, "linear in the action"),
    ],
)
def test_settings_that_cannot_work_are_refused(cls, settings, message):
    with pytest.raises(ValueError, match=message):
        make(cls, **settings)


@pytest.mark.parametrize("name", ["redq", "droq", "simba"])
@pytest.mark.parametrize("check", ["capture[plain]", "resume[combined-discrete_start]"])
def test_a_preset_is_captured_and_resumes_exactly(name, check):
    smaller = {"redq": {"num_critics": 3}, "simba": {"critic_hidden": (8, 8)}}.get(name, {})
    policy_checks(name, actor_every=1, **smaller)[check]()


@pytest.mark.parametrize("algorithm", ["tqc", "crossq"])
def test_learns_a_bandit(algorithm):
    env = partial(BanditEnv, Box(2, 6, (1,)), contexts=2)
    settings = {"hidden": (16,), "batch_size": 32, "lr": 3e-3, "temperature": 0.05}
    settings |= {"learning_starts": 200, "actor_every": 1, "eval_every": None}
    obs = np.eye(2, dtype=np.float32)
    with rlkit.train(algorithm, env, 1200, seed=0, progress=False, **settings) as trainer:
        np.testing.assert_allclose(trainer.policy.act(obs)[0], env().best_action(obs), atol=0.5)
