"""Algorithms that use only what docs/extending.md describes."""

import ast
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

import rlkit
from rlkit.data import Batch, Sequences
from rlkit.nn import (
    Adam,
    DeterministicHead,
    Point,
    PolicyHead,
    Target,
    ValueNetwork,
    normal_like,
)
from rlkit.policy import DQN, PPO, SAC, BasePolicy, Supports, hyperparameter, losses, shared
from test.policy.support import filled, make, train, weights

ROOT = Path(__file__).parents[2]


class PPG(BasePolicy):
    on_policy = True
    supports = Supports()
    includes = (shared.NETWORK, shared.LEARNING, shared.ROLLOUT, shared.REWARDS)

    def build(self):
        self.actor, bodies = self.make_actor(PolicyHead)
        self.critic = ValueNetwork(self.actor.trunk.size, bodies)
        self.auxiliary = nn.Linear(self.hidden[-1], 1)
        self.old_actor = Target(self, "actor")
        self.optimizer = Adam(self, "actor", "critic", "auxiliary")
        self.rollouts = []

    def value(self, features, distribution):
        return self.critic(features).squeeze(1)

    def process_fn(self, batch, buffer, indices):
        value, value_next, batch.log_prob = self.learner.assess(batch)
        batch.advantage, batch.returns = losses.advantages_and_returns(
            batch, value, value_next, self.gamma, self.gae_lambda
        )
        return batch

    def policy_step(self, batch):
        ratio = (self.actor(batch).log_prob(batch.act) - batch.log_prob).exp()
        loss = -(ratio * batch.advantage).mean()
        self.optimizer.minimize(loss, self.lr)
        return {"loss": loss}

    def auxiliary_step(self, batch):
        features = self.actor.trunk(batch)
        error = self.auxiliary(self.actor.body(features))[:, 0] - batch.returns
        kl = self.old_actor(batch).kl(self.actor.distribution(features, batch))
        self.optimizer.minimize((error.square() + kl).mean(), self.lr)
        return {"kl": kl.mean()}

    def learn(self, batch):
        parts = self.learner.minibatches(batch, "log_prob", "advantage")
        metrics = self.learner.fit(self.policy_step, parts)
        self.rollouts.append(batch)
        if len(self.rollouts) == 2:
            self.old_actor.follow()
            parts = self.learner.minibatches(Batch.cat(self.rollouts), "returns", size=16)
            metrics |= self.learner.fit(self.auxiliary_step, parts)
            self.rollouts = []
        return metrics


class Plan(Point):
    def next_state(self):
        return {"plan": self.act}


class Planner(BasePolicy):
    supports = Supports(actions=("Box",), masks=False, values=False)
    includes = (shared.NETWORK, shared.LEARNING, shared.REPLAY, shared.REWARDS)
    explores_with = "noise"
    noise = hyperparameter(0.1, "Spread of exploration")

    def build(self):
        self.actor, _ = self.make_actor(DeterministicHead)
        self.actor.trunk.add_state("plan", (1,))
        self.model = nn.Linear(9, 9)  # a latent state and an action to the next and a reward
        self.optimizer = Adam(self, "actor.body", "model")

    def batch_spec(self):
        return Sequences(self.batch_size, 2, self.gamma)

    def acting_distribution(self, features, view):
        latent = self.actor.body(features)[:, None].expand(-1, 4, -1)
        acts = (view["state"]["plan"][:, None] + normal_like(latent[..., :1])).tanh()
        best = self.model(torch.cat([latent, acts], 2))[..., 8:].argmax(1, keepdim=True)
        return Plan(acts.gather(1, best)[:, 0], (1,))

    def gradient_step(self, batch):
        latent, predicted = self.actor.body(self.actor.trunk(batch)).chunk(2)[0], []
        for act in batch.act.unflatten(0, (2, -1)):
            latent, reward = self.model(torch.cat([latent, act], 1)).split(8, 1)
            predicted.append(reward[:, 0])
        loss = losses.weighted_mean((torch.cat(predicted) - batch.rew).square(), batch)
        self.optimizer.minimize(loss, self.lr)
        return {"loss": loss}

    def learn(self, batch):
        if self.gradient_steps == 24:
            self.reset_networks("model")
        return self.captured(self.gradient_step)(batch)


@pytest.mark.parametrize(
    ("cls", "settings", "steps"),
    [
        (PPG, {"rollout_steps": 16}, {"act", "assess", "policy_step", "auxiliary_step"}),
        (Planner, {"learning_starts": 8, "iteration_steps": 16}, {"act", "gradient_step"}),
    ],
)
def test_it_is_captured_and_resumes_exactly(cls, settings, steps):
    settings = {"hidden": (8,), "batch_size": 8, "num_envs": 1, "seed": 0, **settings}
    unbroken = rlkit.train(cls, "Pendulum-v1", 16, progress=False, eval_every=None, **settings)
    resumed = rlkit.load(unbroken.save(), algorithm=cls)
    for trainer in (unbroken, resumed):
        trainer.run(steps=48)
    assert torch.equal(weights(unbroken.policy), weights(resumed.policy))
    report = unbroken.policy.capture_report()
    assert {name for name, how in report.items() if how.startswith("native")} == steps


def test_a_reset_renews_a_network_with_its_optimiser_and_target_and_nothing_else():
    policy = make(SAC, normalize_obs=True)
    train(policy)
    actor, critics = weights(policy.actor), weights(policy.critics)
    statistics = policy.normalizers[0][1].mean.clone()
    policy.reset_networks("actor.trunk", "critics")
    assert (weights(policy.critics) != critics).all()
    assert torch.equal(weights(policy.target_critics), weights(policy.critics))
    assert not any(state.any() for state in policy.critic_optimizer.buffers())
    assert torch.equal(weights(policy.actor), actor) and policy.actor_optimizer.steps == 3
    assert torch.equal(policy.normalizers[0][1].mean, statistics)


def test_a_reset_initialises_as_build_does_and_reaches_own_layers_that_are_not_frozen():
    encoder = nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Linear(4, 4))
    policy = make(PPO, action_space=Box(-1, 1, (1,)), encoder=encoder, log_std=-1.0, lr=0.1)
    train(policy, 1)
    frozen, own = weights(encoder[0]), weights(encoder[1])
    policy.reset_networks("actor")
    (head,) = policy.actor.head.leaves
    assert head.log_std.item() == -1 and head.output.weight.norm().item() == pytest.approx(0.01)
    assert torch.equal(weights(encoder[0]), frozen) and (weights(encoder[1]) != own).all()


def test_a_weight_that_nothing_initialises_cannot_be_reset():
    policy = make(DQN)
    policy.actor.head.gain = nn.Parameter(torch.ones(1))
    before = weights(policy.actor)
    with pytest.raises(ValueError, match=r"actor\.head\.gain cannot be reset"):
        policy.reset_networks("actor")
    assert torch.equal(weights(policy.actor), before)


def test_an_attribute_of_the_users_may_be_called_reward_scale():
    policy = make(DQN)
    policy.reward_scale = 0.5
    assert train(policy, 1) and policy.learner.reward_unit == 1


def test_a_changed_hyperparameter_changes_the_next_batch():
    policy, sizes = make(DQN, action_space=Discrete(2)), []
    policy.process_fn = lambda batch, buffer, indices: sizes.append(np.size(indices)) or batch
    buffer = filled(policy)
    for policy.batch_size in (8, 5):
        policy.update(buffer)
    assert sizes == [8, 5]


@pytest.mark.parametrize("path", sorted((ROOT / "rlkit/policy/built_in").glob("[a-z]*.py")))
def test_a_built_in_algorithm_uses_only_public_names(path):
    public = {"NonFiniteError"}
    for name in re.findall(r"^::: (rlkit\.[a-z_.]+)$", (ROOT / "docs/api.md").read_text(), re.M):
        public |= {name.rpartition(".")[2], *getattr(pkgutil.resolve_name(name), "__all__", ())}
    tree = ast.parse(path.read_text("utf-8"))
    imports = [n for n in tree.body if isinstance(n, ast.ImportFrom) and "rlkit" in n.module]
    assert {alias.name for node in imports for alias in node.names} <= public
    private = {n.attr for n in ast.walk(tree) if isinstance(n, ast.Attribute) and n.attr[0] == "_"}
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    assert private <= {"__name__", *own}


def test_a_class_refuses_the_hyperparameters_that_it_excludes():
    class OneStep(BasePolicy):
        includes, excludes = (shared.REPLAY,), ("n_step",)

    assert OneStep.hyperparameters.keys() == {"mask_key", *shared.REPLAY} - {"n_step"}
    with pytest.raises(TypeError, match="has no hyperparameter 'n_step'"):
        OneStep(Discrete(2), n_step=3)
    with pytest.raises(TypeError, match="excludes 'nstep'"):
        type("Misspelt", (BasePolicy,), {"includes": (shared.REPLAY,), "excludes": ("nstep",)})


def test_an_actor_knows_the_widths_of_its_body_and_of_its_actions():
    actions = Dict(choice=Discrete(3), torque=Box(-1, 1, (2,)))
    actor = make(PPO, action_space=actions, hidden=(4, 6)).actor
    assert (actor.body_size, actor.action_size) == (6, 3 + 2)
