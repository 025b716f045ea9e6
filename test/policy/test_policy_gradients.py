"""PG, A2C and IMPALA, and the log-probabilities that acting stores for stale rollouts."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from rlkit.data import Collector, VectorReplayBuffer
from rlkit.env import make_envs
from rlkit.errors import NonFiniteError
from rlkit.policy import A2C, IMPALA, PG, PPO
from rlkit.policy.built_in.pg import monte_carlo_returns
from rlkit.testing import RandomEnv, assert_close
from test.policy.support import sampled

OBS, ACTIONS, LOG_2 = Box(-9, 9, (1,)), Discrete(2), math.log(2)
IN_ENV_UNITS = {"normalize_obs": False, "scale_rewards": False}


def make(cls, **settings):
    return cls(ACTIONS, OBS, **{"seed": 0, "capture": False, **IN_ENV_UNITS, **settings})


def uniform(cls, **settings):
    """Both actions have probability 1/2, and the value of an observation is itself."""
    policy = make(cls, hidden=(), **settings)
    torch.nn.init.zeros_(policy.actor.head.leaves[0].output.weight)
    if policy.supports.values:
        torch.nn.init.ones_(policy.critic.output.weight)
    return policy


def episode(rewards, terminated, probabilities=None):
    """Observations count from 1."""
    buffer = VectorReplayBuffer(len(rewards), 1)
    for step, rew in enumerate(rewards, 1):
        row = {"obs": [[float(step)]], "obs_next": [[step + 1.0]], "act": [1], "rew": [rew]}
        row |= {"terminated": [terminated and step == len(rewards)], "truncated": [False]}
        if probabilities:
            row["policy"] = {"log_prob": np.log([probabilities[step - 1]]), "sampled": [True]}
        buffer.add(row, buffer_ids=[0])
    return buffer


def collected(policy, steps=16, **options):
    envs = make_envs(partial(RandomEnv, OBS, ACTIONS, length=5), 2, seed=0)
    collector = Collector(policy, envs, VectorReplayBuffer(64, 2))
    collector.collect(n_step=steps, **options)
    return collector


def test_integer_actions_do_not_round_the_return():
    metrics = uniform(PG, normalize_advantage=False).update(episode([0.7], terminated=True))
    assert metrics["actor_loss"] == pytest.approx(0.7 * LOG_2)


@pytest.mark.parametrize(
    ("terminated", "end", "gamma", "bootstrap", "returns"),
    [
        ([0, 1], [0, 1], 0.5, True, [1.5, 1]),
        ([0, 0], [0, 1], 0.5, False, [1.5, 1]),
        ([0, 0], [0, 1], 0.5, True, [2, 2]),
        ([1, 0], [1, 1], 0.5, True, [1, 1 + 0.5 * 4 / 3]),
        ([0, 0], [0, 1], 1.0, True, [2, 1]),
    ],
)
def test_a_cut_episode_goes_on_with_the_mean_return(terminated, end, gamma, bootstrap, returns):
    flags = np.array([terminated, end], bool)
    np.testing.assert_allclose(monte_carlo_returns(np.ones(2), *flags, gamma, bootstrap), returns)


@pytest.mark.parametrize("cls", [A2C, IMPALA])
@pytest.mark.parametrize(
    ("terminated", "advantages"), [(False, [1.25, 0.5, 0]), (True, [0.75, -0.5, -2])]
)
def test_actor_critic_losses(cls, terminated, advantages):
    metrics = uniform(cls, gamma=0.5).update(episode([1, 1, 1], terminated, [0.5] * 3))
    assert metrics["actor_loss"] == pytest.approx(np.mean(advantages) * LOG_2, abs=1e-6)
    assert metrics["critic_loss"] == pytest.approx(np.mean(np.square(advantages)))
    assert metrics["entropy"] == pytest.approx(LOG_2)


def test_impala_corrects_for_the_policy_that_acted():
    metrics = uniform(IMPALA, gamma=0.5).update(episode([1, 2, 3], False, [0.25, 1, 0.5]))
    assert metrics["actor_loss"] == pytest.approx(np.mean([1.625, 1.25, 2]) * LOG_2)
    assert metrics["log_ratio"] == pytest.approx(2 / 3 * LOG_2)


def test_ppo_takes_its_ratio_against_a_stored_log_probability():
    policy = uniform(PPO, epochs=1, normalize_advantage=False, clip=9.0)
    assert policy.update(episode([2], True, [0.25]))["actor_loss"] == pytest.approx(-2)


class Relayed(IMPALA):
    def forward(self, batch, state=None):
        return super().forward(batch, state)


@pytest.mark.parametrize("cls", [IMPALA, Relayed])
@pytest.mark.parametrize("memory", [None, "gru"])
def test_acting_stores_the_log_probability_under_the_weights_of_that_time(cls, memory):
    policy = make(cls, memory=memory, lr=0.1)
    buffer = collected(policy).buffer
    assert policy.update(buffer)["log_ratio"] < 1e-6
    assert policy.update(buffer)["log_ratio"] > 1e-2


def test_a_policy_stores_log_probabilities_only_when_asked():
    policy = make(PPO)
    assert not collected(policy).buffer.has("policy")
    policy.stores_log_prob = True
    batch, _ = sampled(policy, collected(policy).buffer)
    np.testing.assert_allclose(batch.log_prob, -LOG_2, atol=0.1)


def test_actions_of_unknown_probability_are_refused():
    policy = make(IMPALA)
    collector = collected(policy, random=True)
    with pytest.raises(ValueError, match=r"no column policy\.log_prob"):
        policy.update(collector.buffer)
    collector.collect(n_step=4)
    with pytest.raises(ValueError, match="probability is unknown"):
        policy.update(collector.buffer)


@pytest.mark.parametrize("settings", [{}, {"memory": "lstm", "sequence_length": 4}])
def test_a_padded_rollout_counts_each_row_once(settings):
    policy = make(A2C, **settings)
    batch, _ = sampled(policy, collected(policy, steps=18).buffer)
    batch.row = np.arange(18)
    view = policy.learner.whole(batch, "row")
    assert len(view["row"]) == 32
    np.testing.assert_allclose(np.bincount(view["row"], view["weight"]) / 32, [1 / 18] * 18)


@pytest.mark.parametrize(("batch_size", "steps"), [(None, 2), (4, 8)])
def test_gradient_steps_follow_batch_size_and_epochs(batch_size, steps):
    policy = make(IMPALA, batch_size=batch_size, epochs=2)
    policy.update(collected(policy).buffer)
    assert policy.gradient_steps == steps


@pytest.mark.parametrize("capture", [False, True])
def test_a_gradient_from_a_copy_makes_the_same_step_as_an_update(capture):
    worker = make(A2C, capture=capture)
    learner, alone, before = (copy.deepcopy(worker) for _ in range(3))
    buffer = collected(worker).buffer
    gradient, metrics = worker.compute_gradient(buffer)
    learner.apply_gradient(gradient)
    expected = alone.update(buffer)
    del expected["explained_variance"]
    assert metrics == pytest.approx(expected)
    assert_close(learner.state_dict(), alone.state_dict(), atol=1e-6)
    assert_close(worker.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert (worker.gradient_steps, learner.gradient_steps) == (0, 1)


def test_a_bad_gradient_changes_nothing():
    policy = make(A2C)
    before = copy.deepcopy(policy.state_dict())
    with pytest.raises(ValueError, match="has shape"):
        policy.apply_gradient(np.zeros(1))
    with pytest.raises(NonFiniteError):
        policy.apply_gradient(np.full(len(policy.optimizer.first), np.nan))
    assert_close(policy.state_dict(), before, atol=0, rtol=0)
