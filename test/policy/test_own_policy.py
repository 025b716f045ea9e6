"""A policy with only `forward` and `learn`, and `check_policy` on sound and faulty classes."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

import rlkit
from rlkit.data import Batch
from rlkit.policy import DQN, BasePolicy, Supports, hyperparameter
from rlkit.testing import BanditEnv, assert_close, check_policy, policy_check, policy_checks
from test.policy.support import weights


class Reinforce(BasePolicy):
    on_policy = True
    supports = Supports(actions=("Discrete",), masks=False, memory=False, values=False)
    rollout_steps = hyperparameter(32, "Steps of each env between updates")

    def __init__(self, observation_space, action_space, **options):
        super().__init__(action_space, observation_space, **options)
        self.logits = nn.Linear(observation_space.shape[0], action_space.n)
        self.optimizer = torch.optim.Adam(self.parameters(), lr=0.1)

    def distribution(self, obs):
        return torch.distributions.Categorical(logits=self.logits(torch.as_tensor(obs)))

    def forward(self, batch, state=None):
        distribution = self.distribution(batch.obs)
        return Batch(act=distribution.sample() if self.training else distribution.mode)

    def map_action(self, act):
        return act + self.action_space.start

    def learn(self, batch):
        log_prob = self.distribution(batch.obs).log_prob(torch.as_tensor(batch.act))
        loss = -(log_prob * torch.as_tensor(batch.rew - batch.rew.mean())).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss}


def test_an_own_policy_trains_evaluates_and_saves(tmp_path):
    with rlkit.train(Reinforce, BanditEnv, 1200, seed=0, num_envs=2, progress=False) as trainer:
        assert trainer.evaluate(episodes=20).returns.mean() == 1
        trainer.policy.save(tmp_path / "policy")
    loaded = rlkit.load_policy(tmp_path / "policy", algorithm=Reinforce)
    assert weights(loaded).equal(weights(trainer.policy))
    assert loaded.act(np.float32([1, 0, 0])) == (1, None)


def test_an_own_policy_conforms():
    names = check_policy(Reinforce)
    assert {name.partition("[")[0] for name in names} == {"refuses", "spaces", "resume"}


@pytest.mark.parametrize(
    ("method", "expected"), [("clip", 4), ("tanh", 2 + 2 * np.tanh(2)), (None, 6)]
)
def test_an_own_policy_scales_its_actions(method, expected):
    policy = BasePolicy(Box(0, 4, (1,)), action_scaling=True, action_bound_method=method)
    assert_close(policy.map_action(np.array([[2.0]])), [[expected]])
    assert_close(policy.map_action_inverse(policy.map_action(np.array([[0.5]]))), [[0.5]])


class IgnoresMasks(DQN):
    layer_norm = False

    def explore(self, distribution):
        return distribution.scores.argmax(-1).reshape(-1, *distribution.shape)


class NeverStops(DQN):
    def process_fn(self, batch, buffer, indices):
        batch.discount = np.full(len(indices), self.gamma)
        return batch


class StopsAtTimeLimits(DQN):
    def process_fn(self, batch, buffer, indices):
        batch.discount = batch.discount * ~buffer.truncated[indices]
        return batch


class BranchesOnData(DQN):
    def td_loss(self, error):
        return error.square() if error.sum() > 0 else error.abs()


class DrawsFromElsewhere(DQN):
    def process_fn(self, batch, buffer, indices):
        batch.rew = batch.rew + np.random.default_rng().normal(size=len(indices))
        return batch


class DependsOnTheBatch(Reinforce):
    def forward(self, batch, state=None):
        return Batch(act=np.full(len(batch.obs), len(batch.obs)))


class Idle(Reinforce):
    def learn(self, batch):
        return {}


@pytest.mark.parametrize(
    ("cls", "name", "message"),
    [
        (IgnoresMasks, "masks[info-mask-multi_discrete_start]", "illegal under the mask"),
        (NeverStops, "values[terminated-discrete]", "its values are"),
        (StopsAtTimeLimits, "values[truncated-discrete]", "its values are"),
        (BranchesOnData, "capture[plain]", "runs in eager PyTorch"),
        (DrawsFromElsewhere, "resume[combined-multi_discrete_start]", "Keep all state"),
        (DependsOnTheBatch, "spaces[vector-discrete]", "a single action"),
    ],
)
def test_a_fault_fails_its_check(cls, name, message, monkeypatch):
    monkeypatch.setattr(policy_check, "VALUE_STEPS", 2000)
    with pytest.raises(AssertionError, match=f"(?s){cls.__name__} fails .*{message}"):
        policy_checks(cls)[name]()


def test_check_policy_lists_every_failure():
    with pytest.raises(AssertionError, match=r"4 of 14 checks failed:(\n- Idle .*no weight\.){4}"):
        check_policy(Idle)


def test_thorough_checks_try_every_pair():
    assert sum(name.startswith("spaces") for name in policy_checks("dqn", thorough=True)) == 14 * 4
