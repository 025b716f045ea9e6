"""TD7 (Fujimoto et al. 2023, arXiv:2306.02451): TD3 that also reads learnt embeddings.

The paper keeps the actor of its best training episodes for evaluation. Here a run's `best.ckpt`
does that job, so updates follow each step and not each episode. A new row gets the highest priority
so far, where the authors recompute it at each copy. Actor and critics step at once, so a fault in
either loss changes neither. Encoders and memory are shared, and trained by the critics alone.
"""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.capture import across
from rlkit.data import Batch
from rlkit.nn import Bodies, DeterministicHead, Distribution, Target, ValueNetwork
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import bellman_target, huber, weighted_mean
from rlkit.policy.registry import Supports, register


def mean_normalized(x: Tensor) -> Tensor:
    """The paper's AvgL1Norm."""
    return x / x.abs().mean(-1, keepdim=True).clamp_min(1e-8)


class Embeddings(nn.Module):
    """Of a state; and of that with an action, which learns to predict the next state's."""

    def __init__(self, features: int, actions: int, size: int, bodies: Bodies) -> None:
        super().__init__()
        self.features = features
        self.of_state = ValueNetwork(features, bodies, size)
        self.of_pair = ValueNetwork(size + actions, bodies, size)

    def forward(self, features: Tensor) -> Tensor:
        return mean_normalized(self.of_state(features[:, : self.features]))

    def pair(self, z: Tensor, act: Tensor) -> Tensor:
        return self.of_pair(torch.cat([z, act.reshape(len(z), -1)], 1))


class Body(nn.Module):
    """The actor's hidden layers, with the frozen embeddings that they and the critics read."""

    def __init__(self, embeddings: Embeddings, size: int, bodies: Bodies) -> None:
        super().__init__()
        self.embeddings = copy.deepcopy(embeddings).requires_grad_(False)
        self.first = nn.Linear(embeddings.features, size)
        self.layers, self.size = bodies.make(2 * size)

    def forward(self, features: Tensor, z: Tensor | None = None) -> Tensor:
        features = features[:, : self.embeddings.features]
        z = self.embeddings(features) if z is None else z
        return self.layers(torch.cat([mean_normalized(self.first(features)), z], 1))


class Critics(nn.Module):
    def __init__(self, inputs: int, size: int, bodies: Bodies) -> None:
        super().__init__()
        self.firsts = nn.ModuleList(nn.Linear(inputs, size) for _ in range(2))
        self.members = nn.ModuleList(ValueNetwork(3 * size, bodies) for _ in range(2))

    def forward(self, features: Tensor, act: Tensor, z: Tensor, embeddings: Embeddings) -> Tensor:
        """`[critic, sample]`."""
        raw, pair = torch.cat([features, act.reshape(len(z), -1)], 1), embeddings.pair(z, act)
        inputs = [torch.cat([mean_normalized(first(raw)), pair, z], 1) for first in self.firsts]
        return torch.stack([q(x)[:, 0] for q, x in zip(self.members, inputs, strict=True)])


@register("td7")
class TD7(BasePolicy):
    """TD3 with embeddings and prioritised replay: also offline, for bounded Box actions."""

    explores_with = "action_noise"
    supports = Supports(actions=("Box",), masks=False)
    includes = (
        *(shared.ACTOR_CRITIC, shared.DELAYED_ACTOR, shared.ACTION_NOISE),
        shared.CRITIC_OPTIMIZER,
    )

    actor_every = 2
    prioritized = True
    priority_alpha = 0.4
    priority_beta = 0.0
    embedding_size = hyperparameter(
        256, "Of the embeddings, and of the first layers", low=1, fixed=True
    )
    target_every = hyperparameter(250, "Gradient steps between copies of networks", low=1)
    cloning_weight = hyperparameter(0.0, "Of the distance to the data's actions; 0.1 offline")

    target_range: Tensor
    """The lowest and the highest target so far: `[0]` now, and `[1]` at the last copy."""

    def build(self) -> None:
        if not self.hidden and self.network is None:
            raise ValueError("`hidden` needs a layer, or critics are almost linear in the action.")
        self.actor, bodies = self.make_actor(DeterministicHead)
        trunk, actions, size = self.actor.trunk, self.actor.action_size, self.embedding_size
        elu = Bodies(self.hidden, "elu", self.network, architecture=self.architecture)
        self.embeddings = Embeddings(trunk.actor_size, actions, size, elu)
        self.actor.body = body = Body(self.embeddings, size, bodies)
        self.actor.head = DeterministicHead(body.size, self.action_codec)
        self.critics = Critics(trunk.size + actions, size, elu)
        self.register_buffer("target_range", torch.tensor([[math.inf, -math.inf], [0, 0]]))
        self.target_actor, self.target_critics = Target(self, "actor"), Target(self, "critics")
        self.embedding_optimizer = self.make_optimizer("embeddings")
        unfrozen = "actor.body.first", "actor.body.layers", "actor.head"
        self.actor_optimizer = self.make_optimizer(*unfrozen)
        self.critic_optimizer = self.make_optimizer(critics=["actor.trunk", "critics"])

    @property
    def frozen(self) -> nn.Module:
        """The embeddings as they were at the last copy."""
        return self.actor.body.get_submodule("embeddings")

    def value(self, features: Tensor, distribution: Distribution) -> Tensor:
        z = self.frozen(features)
        return self.critics(features, distribution.mode(), z, self.frozen).amin(0)

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        actor = self.target_actor.module
        features, older = actor.trunk(batch.next), actor.body.embeddings
        point = actor.head(actor.body(features, z := older(features)))
        act = point.sample(self.target_noise, self.target_noise_clip)
        q = self.target_critics(features, act, z, older).amin(0)
        return bellman_target(batch, q.clamp(*self.target_range[1]))

    def embedding_loss(self, batch: Batch, features: Tensor) -> Tensor:
        """One value per sample."""
        with torch.no_grad():
            following = self.embeddings(self.actor.trunk(batch.next))
        predicted = self.embeddings.pair(self.embeddings(features), batch.act)
        return (predicted - following).square().mean(1)

    def critic_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """One value per entry of `q`, `[critic, sample]`."""
        return huber(q - target)

    def actor_loss(self, q: Tensor, act: Tensor, data_act: Tensor) -> Tensor:
        """One value per sample. `q` is `[critic, sample]`; actions, `[sample, coordinate]`."""
        weight = self.cloning_weight * across.mean(q.detach().abs().mean())
        return weight * (act - data_act).square().mean(1) - q.mean(0)

    def gradient_step(self, batch: Batch, with_actor: bool = True) -> dict[str, Tensor]:
        features = self.actor.trunk(batch)
        z, target = self.frozen(features.detach()), self.td_target(batch)
        q = self.critics(features, batch.act, z, self.frozen)
        critic_loss = weighted_mean(self.critic_loss(q, target).sum(0), batch)
        embedding_loss = weighted_mean(self.embedding_loss(batch, features.detach()), batch)
        of_critics = self.critic_optimizer.gradient(critic_loss, self.max_grad_norm)
        of_embeddings = self.embedding_optimizer.gradient(embedding_loss, self.max_grad_norm)
        metrics = {"critic_loss": critic_loss, "embedding_loss": embedding_loss}
        if with_actor:
            metrics["actor_loss"] = self.improve_actor(batch, features.detach(), z)
        self.critic_optimizer.step(of_critics, self.lr)
        self.embedding_optimizer.step(of_embeddings, self.lr)
        low, high = self.target_range[0]
        least, most = across.minimum(target.amin()), across.maximum(target.amax())
        self.target_range[0] = torch.stack([low.minimum(least), high.maximum(most)])
        return {**metrics, "priority": (q - target).abs().amax(0).clamp_min(1)}

    def improve_actor(self, batch: Batch, features: Tensor, z: Tensor) -> Tensor:
        act = self.actor.head(self.actor.body(features, z)).mode().reshape(len(z), -1)
        q = self.critics(features, act, z, self.frozen)
        loss = weighted_mean(self.actor_loss(q, act, batch.act.reshape(act.shape)), batch)
        self.actor_optimizer.minimize(loss, self.lr, self.max_grad_norm)
        return loss

    def critic_step(self, batch: Batch) -> dict[str, Tensor]:
        return self.gradient_step(batch, with_actor=False)

    @torch.no_grad()
    def update_target(self, batch: Batch) -> None:
        """The target actor takes the frozen embeddings with it, before those are renewed."""
        self.target_actor.follow()
        self.target_critics.follow()
        for old, new in zip(self.frozen.parameters(), self.embeddings.parameters(), strict=True):
            old.copy_(new)
        self.target_range[1] = self.target_range[0]

    def learn(self, batch: Batch) -> dict[str, Any]:
        actor_is_due = (self.gradient_steps + 1) % self.actor_every == 0
        metrics = self.captured(self.gradient_step if actor_is_due else self.critic_step)(batch)
        if (self.gradient_steps + 1) % self.target_every == 0:
            self.captured(self.update_target)({})
        return metrics
