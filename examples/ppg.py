"""Phasic Policy Gradient (Cobbe et al. 2021). Run this file to train it on CartPole.

The policy phase is PPO with a critic whose gradients stay out of the Actor. After every few
rollouts, an auxiliary phase teaches the Actor's hidden layers to predict those rollouts' returns,
while a KL penalty holds its actions in place.
"""

import torch

import rlkit
from rlkit.data import Batch
from rlkit.nn import Adam, PolicyHead, Target, ValueNetwork
from rlkit.policy import BasePolicy, Supports, hyperparameter, losses, shared


def value_loss(value, batch):
    return 0.5 * losses.weighted_mean((value - batch.returns).square(), batch)


class PPG(BasePolicy):
    """PPO's policy phase, and an auxiliary phase over stored rollouts."""

    on_policy = True
    supports = Supports()
    includes = (shared.NETWORK, shared.LEARNING, shared.ROLLOUT, shared.REWARDS)

    lr = 1e-3
    clip = hyperparameter(0.2, "How far the probability ratio may move from 1")
    entropy_weight = hyperparameter(0.01, "Weight of the entropy bonus")
    epochs = hyperparameter(1, "Passes over a rollout in the policy phase", low=1)
    aux_every = hyperparameter(8, "Rollouts from one auxiliary phase to the next", low=1)
    aux_epochs = hyperparameter(6, "Passes over the stored rollouts", low=1)
    clone_weight = hyperparameter(1.0, "Weight of the KL penalty in the auxiliary phase")

    def build(self):
        self.actor, bodies = self.make_actor(PolicyHead, orthogonal=True, gain=0.01)
        _, width = bodies.make(self.actor.trunk.actor_size)
        self.aux_head = torch.nn.Linear(width, 1)
        self.critic = ValueNetwork(self.actor.trunk.size, bodies)
        self.old_actor = Target(self, "actor")
        self.optimizer = Adam(self, "actor", "critic")
        # The KL's first gradient is only rounding error, which a smaller eps would make a step of.
        self.aux_optimizer = Adam(self, "actor", "aux_head", "critic", eps=1e-5)
        self.rollouts = []

    def value(self, features, distribution):
        return self.critic(features.detach())[:, 0]

    def process_fn(self, batch, buffer, indices):
        value, value_next, batch.log_prob = self.learner.assess(batch)
        advantage, batch.returns = losses.advantages_and_returns(
            batch, value, value_next, self.gamma, self.gae_lambda
        )
        batch.advantage = losses.standardize(advantage)
        return batch

    def policy_step(self, batch):
        features = self.actor.trunk(batch)
        distribution = self.actor.distribution(features, batch)
        ratio = (distribution.log_prob(batch.act) - batch.log_prob).exp()
        clipped = ratio.clamp(1 - self.clip, 1 + self.clip)
        gain = torch.minimum(ratio * batch.advantage, clipped * batch.advantage)
        actor_loss = -losses.weighted_mean(
            gain + self.entropy_weight * distribution.entropy(), batch
        )
        critic_loss = value_loss(self.value(features, distribution), batch)
        self.optimizer.minimize(actor_loss + critic_loss, self.lr, self.max_grad_norm, apart=True)
        return {"actor_loss": actor_loss, "critic_loss": critic_loss}

    def copy_step(self, batch):
        self.old_actor.follow()

    def aux_step(self, batch):
        features = self.actor.trunk(batch)
        hidden = self.actor.body(features[:, : self.actor.trunk.actor_size])
        distribution = self.actor.head(hidden, batch.get("mask"))
        kl = losses.weighted_mean(self.old_actor(batch).kl(distribution), batch)
        aux_loss = value_loss(self.aux_head(hidden)[:, 0], batch)
        critic_loss = value_loss(self.value(features, distribution), batch)
        loss = aux_loss + self.clone_weight * kl + critic_loss
        self.aux_optimizer.minimize(loss, self.lr, self.max_grad_norm, apart=True)
        return {"aux_loss": aux_loss, "aux_kl": kl}

    def learn(self, batch):
        columns = ("log_prob", "advantage", "returns")
        parts = self.learner.minibatches(batch, *columns, epochs=self.epochs)
        metrics = self.learner.fit(self.policy_step, parts)

        # The unit of rewards moves between rollouts, so returns are stored in the env's units.
        batch.returns = batch.returns * self.learner.reward_unit
        self.rollouts.append(batch)
        if len(self.rollouts) >= self.aux_every:
            stored, self.rollouts = Batch.cat(self.rollouts), []
            stored.returns = stored.returns / self.learner.reward_unit
            self.captured(self.copy_step)({})
            parts = self.learner.minibatches(stored, "returns", epochs=self.aux_epochs)
            metrics |= self.learner.fit(self.aux_step, parts)
        return metrics


if __name__ == "__main__":
    trainer = rlkit.train(PPG, "CartPole-v1", steps=30_000, seed=0)
    print(trainer.evaluate(episodes=10).returns.mean(), trainer.policy.capture_report())
