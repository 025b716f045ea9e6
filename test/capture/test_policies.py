"""Policies whose steps read the user's Python state, or change it."""

import argparse
import dataclasses
import math

import numpy as np
import pytest
import torch
from torch import nn

from rlkit.errors import CaptureWarning
from rlkit.policy import A2C, DQN, losses
from rlkit.testing import RandomEnv
from test.policy.support import collector_for, make, train, weights

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")

args = argparse.Namespace(beta=1.0)
epsilon, global_step, syncs = 1.0, 0, 0
GAIN = 0.5


@dataclasses.dataclass(slots=True)
class Slotted:
    beta: float = 1.0


class Node:
    """Keeps its values as OmegaConf does."""

    def __init__(self, **content):
        self.__dict__["_content"] = content

    def __getattr__(self, name):
        return self.__dict__["_content"][name]

    def __setattr__(self, name, value):
        self._content[name] = value


HOLDERS = {
    "global": lambda policy: args,
    "nested config": lambda policy: policy.cfg.algo,
    "slots": lambda policy: policy.slotted,
    "class attribute": lambda policy: type(policy),
}


@pytest.mark.parametrize("place", HOLDERS)
def test_each_update_uses_the_present_value_of_an_annealed_weight(place):
    holder = HOLDERS[place]

    class Annealed(A2C):
        def actor_loss(self, log_prob, advantage):
            return log_prob * 0 + holder(self).beta

    policy = make(Annealed, capture=True)
    policy.cfg, policy.slotted = Node(algo=Node(beta=1.0)), Slotted()
    collector = collector_for(policy)
    for beta in np.linspace(1, 0, 12).tolist():
        holder(policy).beta = beta
        assert train(policy, 1, collector)["actor_loss"] == pytest.approx(beta)
    assert policy.capture_report()["gradient_step"].startswith("native")


class Explorer(DQN):
    def explore(self, distribution):
        return distribution.sample(epsilon)


@pytest.mark.parametrize("by_the_env", [False, True])
def test_exploring_is_greedy_as_soon_as_a_global_epsilon_drops(by_the_env, monkeypatch):
    class Env(RandomEnv):
        taken = 0

        def step(self, action):
            self.taken += 1
            if by_the_env and self.taken == 40:
                globals()["epsilon"] = 0.0
            return super().step(action)

    monkeypatch.setitem(globals(), "epsilon", 1.0)
    policy = make(Explorer, capture=True)
    spaces = policy.observation_space, policy.action_space
    collector = collector_for(policy, lambda: Env(*spaces, length=500), num_envs=1)
    if not by_the_env:
        collector.collect(n_step=40)
        globals()["epsilon"] = 0.0
    collector.collect(n_step=80 if by_the_env else 40)
    rows = collector.buffer[np.arange(80)]
    greedy = rows.act == policy.act(rows.obs)[0]
    assert greedy[40:].all() and not greedy[:40].all()
    assert policy.capture_report()["act"].startswith("native")


@pytest.mark.parametrize("change", ["float", "submodule", "weight"])
def test_change_that_an_env_makes_to_the_policy_takes_effect_at_its_next_step(change):
    class Scaled(DQN):
        share = None

        def explore(self, distribution):
            share = self.share
            share *= 0.9  # must not add up from call to call
            return distribution.sample(share)

    def actions(capture):
        class Env(RandomEnv):
            taken = 0

            def step(self, action):
                self.taken += 1
                layer = next(m for m in policy.actor.head.modules() if isinstance(m, nn.Linear))
                if self.taken == 20 and change == "float":
                    policy.share = 1.0
                elif self.taken == 20 and change == "weight":
                    layer.weight = nn.Parameter(-layer.weight.detach())
                elif self.taken == 20:
                    policy.actor.body = nn.Sequential(policy.actor.body, nn.Threshold(0.1, -3.0))
                return super().step(action)

        policy = make(Scaled, capture=capture)
        policy.share = 0.3
        spaces = policy.observation_space, policy.action_space
        collector = collector_for(policy, lambda: Env(*spaces, length=500), num_envs=1)
        collector.collect(n_step=60)
        assert policy.capture_report()["act"].startswith("native" if capture else "eager")
        return collector.buffer[np.arange(60)].act.tolist()

    assert actions(True) == actions(False)


def test_global_counter_counts_every_call(monkeypatch):
    class Counting(DQN):
        def count(self, batch):
            global global_step, syncs
            global_step += 1
            if global_step % 100 == 0:
                syncs += 1
                self.target.follow()

    monkeypatch.setitem(globals(), "global_step", 0)
    monkeypatch.setitem(globals(), "syncs", 0)
    policy = make(Counting, capture=True)
    with pytest.warns(CaptureWarning, match="changes `global_step`") as caught:
        for _ in range(2500):
            policy.captured(policy.count)({})
    assert (global_step, syncs, len(caught)) == (2500, 25, 1)
    assert "changes `global_step`" in policy.capture_report()["count"]


def test_ordinary_subclass_with_its_own_network_stays_native():
    class Network(nn.Module):
        def __init__(self, features):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(features, 8), nn.Linear(8, 8)])
            self.activation = "relu"

        def forward(self, x):
            assert x.ndim == 2, f"not rows: {x.shape}"
            for layer in self.layers:
                x = getattr(nn.functional, self.activation)(layer(x)) * math.sqrt(2)
            return x * GAIN

    class Own(A2C):
        def critic_loss(self, value, returns):
            surprise = -torch.distributions.Normal(value, np.exp(GAIN)).log_prob(returns)
            return surprise + super().critic_loss(value, returns) + nn.L1Loss()(value, returns)

    captured, eager = (make(Own, network=Network, capture=capture) for capture in (True, False))
    train(captured), train(eager)
    torch.testing.assert_close(weights(captured), weights(eager), atol=1e-4, rtol=0)
    assert all(how.startswith("native") for how in captured.capture_report().values())


def test_function_of_rlkit_that_is_replaced_is_called_at_once(monkeypatch):
    policy = make(A2C, capture=True)
    train(policy, 5)
    monkeypatch.setattr(losses, "weighted_mean", lambda x, _: x.mean() * 0 + 7)
    assert train(policy, 1)["actor_loss"] == 7
