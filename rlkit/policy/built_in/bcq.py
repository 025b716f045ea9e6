"""Batch-constrained Q-learning: the best action among those that the data makes likely.

For a Box it is Fujimoto et al. 2019a (arXiv:1812.02900), and for a Discrete action Fujimoto et al.
2019b (arXiv:1910.01708). Unlike the papers, all networks have the sizes `hidden` and step at once,
and targets always follow by `tau`. Since a critic acts, all are part of the Actor.

For a Box, the authors' code acts on 100 proposals from new latents. Here there are `candidates`, as
in targets, from one saved draw, so that an action repeats and exports. Targets take their proposals
from the target's copy of the decoder, so that the trunk runs once for them. The perturbation does
not train the trunk.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn

from rlkit.data import Batch
from rlkit.nn import Distribution, LikelyQHead, ProposalHead, SideBySide, Target, normal_like
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.families.bootstrap import greedy_choice
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import bellman_target, critic_metrics, huber, weighted_mean
from rlkit.policy.registry import Supports, register

BOX: dict[str, Any] = {"for_actions": "Box"}
DISCRETE: dict[str, Any] = {"for_actions": "Discrete"}


@register("bcq")
class BCQ(BasePolicy):
    """Batch-constrained Q-learning: from a dataset, for bounded Box and for Discrete actions."""

    needs_dataset = True
    supports = Supports(actions=("Box", "Discrete"))
    includes = (shared.ACTOR_CRITIC, shared.TARGETS, shared.OPTIMIZER)

    candidates = hyperparameter(10, "Proposals that it picks among", low=1, fixed=True, **BOX)
    max_perturbation = hyperparameter(
        0.05, "Of a proposal, for actions scaled to [-1, 1]", high=2, fixed=True, **BOX
    )
    pessimism = hyperparameter(0.75, "Weight of the lower critic in targets", high=1, **BOX)
    kl_weight = hyperparameter(0.5, "In the autoencoder; with less, proposals vary more", **BOX)
    action_noise = hyperparameter(0.1, "Spread of exploration, if it goes on online", **BOX)
    min_likelihood = hyperparameter(
        0.3, "Of an option, as a share of the data's likeliest", high=1, fixed=True, **DISCRETE
    )
    logit_penalty = hyperparameter(0.01, "On the model of the data's choice", **DISCRETE)
    epsilon = hyperparameter(0.1, "Chance of a random action, if online", high=1, **DISCRETE)

    @property
    def discrete(self) -> bool:
        return self.action_codec.leaves[0].kind == "choice"

    @property
    def explores_with(self) -> str:  # type: ignore[override]
        return "epsilon" if self.discrete else "action_noise"

    @property
    def proposer(self) -> ProposalHead:
        """The networks of a Box."""
        return cast(ProposalHead, self.actor.head)

    def build(self) -> None:
        if self.discrete:
            self.actor, bodies = self.make_actor(LikelyQHead, threshold=self.min_likelihood)
            self.actor.body = SideBySide([self.actor.body, bodies.make(self.actor.trunk.size)[0]])
            self.optimizer = self.make_optimizer("actor")
        else:
            self.actor, bodies = self.make_actor(nn.Identity)
            options = bodies, self.candidates, self.max_perturbation
            self.actor.body = nn.Identity()
            self.actor.head = ProposalHead(self.actor.trunk.size, self.action_codec, *options)
            parts = (f"actor.head.{name}" for name in ("critics", "encoder", "decoder"))
            self.optimizer = self.make_optimizer("actor.trunk", *parts)
            self.perturbation_optimizer = self.make_optimizer("actor.head.perturbation")
        self.target = Target(self, "actor")

    def value(self, features: Tensor, distribution: Distribution) -> Tensor:
        if self.discrete:
            return super().value(features, distribution)
        return self.proposer.critics(features, distribution.mode()).amin(0).squeeze(1)

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        if self.discrete:
            values, best = greedy_choice(self.target, self.actor, batch.next)
            return bellman_target(batch, values.of(best).squeeze(1))
        head = self.target.module.head
        features = self.target.module.trunk(batch.next).repeat(self.candidates, 1)
        q = head.critics(features, head.perturb(features, head.decode(features)))
        q = self.pessimism * q.amin(0) + (1 - self.pessimism) * q.amax(0)  # eq. 13
        return bellman_target(batch, q.reshape(self.candidates, -1).amax(0))

    def critic_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """One value per entry of `q`, `[critic, sample]`: Huber's if Discrete, else the square."""
        return huber(q - target) if self.discrete else (q - target).square()

    def autoencoder_loss(self, features: Tensor, act: Tensor) -> Tensor:
        """One value per sample: means over the coordinates of the action and of its latent."""
        mean, log_std = self.proposer.encode(features, act)
        decoded = self.proposer.decode(features, mean + log_std.exp() * normal_like(mean))
        kl = 0.5 * (mean.square() + (2 * log_std).exp() - 1) - log_std
        return (decoded - act).square().mean(1) + self.kl_weight * kl.mean(1)

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        features, target = self.actor.trunk(batch), self.td_target(batch)
        if self.discrete:
            values = self.actor.distribution(features, batch)
            q = values.of(batch.act).T
            penalty = self.logit_penalty * values.mean_square_logit()
            cloning = penalty - values.behaviour.log_prob(batch.act)
        else:
            act = batch.act.reshape(len(features), -1)
            q = self.proposer.critics(features, act).squeeze(2)
            cloning = self.autoencoder_loss(features, act)
        metrics = critic_metrics(batch, self.critic_loss(q, target).sum(0), q - target)
        metrics.update(cloning_loss=weighted_mean(cloning, batch), q=q.mean())
        loss = metrics["critic_loss"] + metrics["cloning_loss"]
        gradient = self.optimizer.gradient(loss, self.max_grad_norm)
        if not self.discrete:
            metrics["actor_loss"] = self.improve_perturbation(batch, features.detach())
        self.optimizer.step(gradient, self.lr)
        self.target.follow(self.tau)
        return metrics

    def improve_perturbation(self, batch: Batch, features: Tensor) -> Tensor:
        head = self.proposer
        act = head.perturb(features, head.decode(features).detach())
        loss = -weighted_mean(head.critics.first_value(features, act), batch)
        self.perturbation_optimizer.minimize(loss, self.lr, self.max_grad_norm)
        return loss

    def learn(self, batch: Batch) -> dict[str, Any]:
        return self.captured(self.gradient_step)(batch)
