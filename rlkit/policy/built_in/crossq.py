"""CrossQ (Bhatt et al. 2024, arXiv:1902.05605): SAC with batch renormalisation, and no targets.

The critics read present and next steps as one batch, so both are normalised alike. Unlike the
paper, critics are by default as wide as the actor, not 2048 units, and both step at once, so a
fault in either loss changes no weight. Encoders and memory are shared, have no normalisation, and
are trained by the critics alone.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.data import Batch
from rlkit.nn import Distribution, PolicyHead, QEnsemble, renormalized, running_statistics
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import bellman_target, critic_metrics, soft_actor_loss, temperature_loss
from rlkit.policy.registry import Supports, register


@register("crossq")
class CrossQ(BasePolicy):
    """Soft actor-critic without target networks: off-policy, for bounded Box actions."""

    supports = Supports(actions=("Box",), masks=False, value_settings=shared.WITHOUT_ENTROPY)
    includes = (shared.ACTOR_CRITIC, shared.ENTROPY, shared.CRITICS, shared.CRITIC_OPTIMIZER)

    lr = 1e-3
    actor_every = 3
    norm_momentum = hyperparameter(0.01, "A batch's share in the statistics", high=1, fixed=True)
    norm_warmup = hyperparameter(100_000, "Batches of plain batch normalisation", fixed=True)

    def build(self) -> None:
        self.actor, bodies = self.make_actor(PolicyHead, squash=True)
        bodies = bodies.varied(self.critic_hidden, self.critic_dropout, self.critic_layer_norm)
        size = self.actor.trunk.size
        self.critics = QEnsemble(size, self.action_codec, bodies, self.num_critics)
        norm = self.norm_momentum, self.norm_warmup
        self.actor.body = renormalized(self.actor.body, self.actor.trunk.actor_size, *norm)
        for critic in self.critics.members:
            critic.body = renormalized(critic.get_submodule("body"), self.critics.inputs, *norm)
        self.log_factor = nn.Parameter(torch.zeros(()))
        make_optimizer = partial(self.make_optimizer, betas=(0.5, 0.999))
        self.actor_optimizer = make_optimizer("actor.body", "actor.head", "log_factor")
        self.critic_optimizer = make_optimizer(critics=["actor.trunk", "critics"])

    def alpha(self) -> Tensor:
        """The weight of entropy: `temperature`, times the factor that tuning has learnt."""
        return self.temperature * self.log_factor.detach().exp()

    def value(self, features: Tensor, distribution: Distribution) -> Tensor:
        return self.critics(features, distribution.mode()).amin(0).squeeze(1)

    def values_and_target(self, batch: Batch, features: Tensor) -> tuple[Tensor, Tensor]:
        """`[critic, sample]` and `[sample]`, from one pass through the critics."""
        with torch.no_grad(), running_statistics():
            next_features = self.actor.trunk(batch.next)
            next_act, _, log_prob = self.actor.distribution(next_features, batch.next).outcomes()
        both = self.critics(torch.cat([features, next_features]), torch.cat([batch.act, next_act]))
        q, next_q = both.squeeze(2).chunk(2, dim=1)
        soft_value = next_q.detach().amin(0) - self.alpha() * log_prob.squeeze(1)
        return q, bellman_target(batch, soft_value)

    def critic_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """Soft Bellman residual, one value per entry of `q`, `[critic, sample]`."""
        return 0.5 * (q - target).square()

    def actor_loss(self, q: Tensor, log_prob: Tensor) -> Tensor:
        """One value per sample."""
        return self.alpha() * log_prob - q

    def temperature_loss(self, entropy: Tensor, distribution: Distribution) -> Tensor:
        return temperature_loss(
            self.log_factor, entropy, self.target_entropy, distribution, self.coordinate_entropy
        )

    def gradient_step(self, batch: Batch, with_actor: bool = True) -> dict[str, Tensor]:
        features = self.actor.trunk(batch)
        q, target = self.values_and_target(batch, features)
        metrics = critic_metrics(batch, self.critic_loss(q, target).sum(0), q - target)
        gradient = self.critic_optimizer.gradient(metrics["critic_loss"], self.max_grad_norm)
        if with_actor:
            metrics |= self.improve_actor(batch, features.detach())
        self.critic_optimizer.step(gradient, self.lr)
        return metrics

    def improve_actor(self, batch: Batch, features: Tensor) -> dict[str, Tensor]:
        distribution = self.actor.distribution(features, batch)
        act, _, log_prob = distribution.outcomes()
        entropy = -log_prob.squeeze(1)
        # A batch's own statistics would hide from the critics a shift of all its actions.
        with running_statistics():
            q = self.critics(features, act).amin(0).squeeze(1)
        losses = self.actor_loss(q, -entropy)
        tuning = self.temperature_loss(entropy, distribution) if self.tune_temperature else None
        loss, metrics = soft_actor_loss(batch, losses, entropy, tuning)
        self.actor_optimizer.minimize(loss, self.lr, self.max_grad_norm)
        return {**metrics, "temperature": self.alpha()}

    def critic_step(self, batch: Batch) -> dict[str, Tensor]:
        return self.gradient_step(batch, with_actor=False)

    def learn(self, batch: Batch) -> dict[str, Any]:
        actor_is_due = (self.gradient_steps + 1) % self.actor_every == 0
        return self.captured(self.gradient_step if actor_is_due else self.critic_step)(batch)
