"""A small planner in the style of TD-MPC. Run this file to train it on Pendulum.

The Actor's hidden layers encode an observation as a latent state. On replayed sequences, a model
learns to predict the next latent state, the reward and the discount, and a critic learns Q-values.
To act, it tries variations of its last plan in the model, and takes the best one's first action.
"""

import math

import torch
from torch.nn.functional import layer_norm

import rlkit
from rlkit.data import Sequences
from rlkit.nn import Adam, DeterministicHead, Point, Target, ValueNetwork
from rlkit.policy import BasePolicy, Supports, hyperparameter, losses, shared


class Plan(Point):
    """The first action of a plan `[rows, time, size]`. The rest goes on to the next step."""

    def __init__(self, plan, shape):
        super().__init__(plan[:, 0], shape)
        self.plan = plan

    def next_state(self):
        return {"plan": torch.cat([self.plan[:, 1:], self.plan[:, -1:]], 1)}


class Planner(BasePolicy):
    """Plans in a learned latent model, for bounded Box actions."""

    supports = Supports(actions=("Box",), masks=False, memory=False, values=False)
    includes = (shared.NETWORK, shared.LEARNING, shared.REPLAY, shared.REWARDS, shared.TARGETS)
    explores_with = "noise"

    lr = 1e-3
    gamma = 0.98
    tau = 0.02
    n_step = hyperparameter(1, "The model predicts single steps", low=1, high=1)
    noise = hyperparameter(0.2, "Spread of exploration")
    depth = hyperparameter(3, "Steps in a plan, and in a replayed sequence", low=1, fixed=True)
    candidates = hyperparameter(32, "Plans that are tried for each action", low=2, fixed=True)

    def build(self):
        self.actor, bodies = self.make_actor(DeterministicHead)
        _, width = bodies.make(self.actor.trunk.size)
        size = math.prod(self.action_space.shape)
        self.model = ValueNetwork(width + size, bodies, outputs=width + 2)
        self.critic = ValueNetwork(width + size, bodies)
        self.old_body = Target(self, "actor.body")
        self.old_critic = Target(self, "critic")
        self.optimizer = Adam(self, "actor.trunk", "actor.body", "model", "critic")
        self.head_optimizer = Adam(self, "actor.head")
        self.actor.trunk.add_state("plan", (self.depth, size))
        # Drawn once, so that the best action depends on the inputs alone and can be exported.
        self.register_buffer("variations", 0.7 * torch.randn(self.candidates, self.depth, size))

    def batch_spec(self):
        return Sequences(self.batch_size, self.depth, self.gamma)

    def encode(self, body, features):
        hidden = body(features)
        return layer_norm(hidden, hidden.shape[1:])

    def predict(self, latent, act):
        """The next latent state, the reward and the discount."""
        out = self.model(torch.cat([latent, act], 1))
        return layer_norm(latent + out[:, 2:], latent.shape[1:]), out[:, 0], out[:, 1].sigmoid()

    def best_q(self, critic, latent):
        """The value of the action that the Actor's head proposes."""
        act = self.actor.action_features(self.actor.head(latent, None).mode())
        return critic(torch.cat([latent, act], 1))[:, 0]

    def acting_distribution(self, features, view):
        plans = (view["state"]["plan"][:, None] + self.variations).clamp(-1, 1)
        latent = self.encode(self.actor.body, features)
        latent = latent[:, None].expand(-1, self.candidates, -1).flatten(0, 1)
        score, reach = 0, 1
        for act in plans.flatten(0, 1).unbind(1):
            latent, rew, discount = self.predict(latent, act)
            score, reach = score + reach * rew, reach * discount
        score = score + reach * self.best_q(self.critic, latent)
        best = score.view(-1, self.candidates, 1, 1).argmax(1, keepdim=True)
        plan = plans.gather(1, best.expand_as(plans[:, :1]))[:, 0]
        return Plan(plan, self.action_space.shape)

    def gradient_step(self, batch):
        with torch.no_grad():
            following = self.encode(self.old_body, self.actor.trunk(batch.next))
            target = batch.rew + batch.discount * self.best_q(self.old_critic, following)

        # Encode each sequence's first step, and let the model imagine the others.
        features = self.actor.trunk(batch).unflatten(0, (self.depth, -1))
        acts = self.actor.action_features(batch.act)
        latent, steps = self.encode(self.actor.body, features[0]), []
        for act in acts.unflatten(0, (self.depth, -1)):
            steps.append((latent, *self.predict(latent, act)))
            latent = steps[-1][1]
        latents, imagined, rew, discount = map(torch.cat, zip(*steps, strict=True))

        error = self.critic(torch.cat([latents, acts], 1))[:, 0] - target
        miss = (imagined - following).square().mean(1)
        miss = miss + (rew - batch.rew).square() + (discount - batch.discount).square()
        model_loss = losses.weighted_mean(miss, batch)
        critic_loss = losses.weighted_mean(error.square(), batch)
        q = losses.weighted_mean(self.best_q(self.critic, latents.detach()), batch)

        head_gradient = self.head_optimizer.gradient(-q, self.max_grad_norm)
        self.optimizer.minimize(model_loss + 0.1 * critic_loss, self.lr, self.max_grad_norm)
        self.head_optimizer.step(head_gradient, self.lr)
        self.old_body.follow(self.tau)
        self.old_critic.follow(self.tau)
        return {"model_loss": model_loss, "q": q, "priority": error.abs()}

    def learn(self, batch):
        return self.captured(self.gradient_step)(batch)


if __name__ == "__main__":
    trainer = rlkit.train(Planner, "Pendulum-v1", steps=4_000, seed=0)
    print(trainer.evaluate(episodes=10).returns.mean(), trainer.policy.capture_report())
