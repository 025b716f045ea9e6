"""Trust region policy optimisation (Schulman et al. 2015, arXiv:1502.05477).

The natural policy gradient (Kakade 2001) is the same without the line search. Beyond the papers:
generalised advantage estimates, from a critic that Adam fits. Only the natural gradient moves the
actor, and so any encoder or memory that the critic shares: Adam would leave the trust region.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.capture import across
from rlkit.data import Batch, ReplayBuffer
from rlkit.errors import NonFiniteError
from rlkit.nn import Distribution, PolicyHead, ValueNetwork
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.families import natural
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import advantages_and_returns, mean_metrics, weighted_mean
from rlkit.policy.registry import Supports, register
from rlkit.policy.rollouts import RolloutLearner


@register("trpo")
class TRPO(BasePolicy):
    """Trust region policy optimisation: on-policy, for any action space."""

    learner: RolloutLearner
    on_policy = True
    supports = Supports()
    includes = (
        *(shared.NETWORK, shared.LEARNING, shared.REWARDS, shared.ROLLOUT, shared.GAUSSIAN),
        shared.CRITIC_OPTIMIZER,
    )

    activation = "tanh"
    lr = hyperparameter(1e-3, "The optimiser's step size, for the critic", unless="critic_lr")
    batch_size = hyperparameter(128, "Transitions in each of the critic's steps", low=1)
    max_grad_norm = hyperparameter(None, "The critic's gradient is cut to this length", kind=float)
    epochs = hyperparameter(10, "The critic's passes over each rollout", low=1)
    target_kl = hyperparameter(0.01, "Mean divergence between the policies before and after a step")
    damping = hyperparameter(0.1, "Added to the diagonal of the Fisher matrix")
    cg_steps = hyperparameter(10, "Iterations of conjugate gradient", low=1)
    line_search = hyperparameter(10, "Step sizes to try; 0 takes the whole step unchecked")
    shrink = hyperparameter(0.8, "From one of those to the next", high=1, needs="line_search")
    entropy_weight = hyperparameter(0.0, "Of the entropy bonus")
    normalize_advantage = hyperparameter(True, "Standardise the advantages of each rollout")

    def build(self) -> None:
        self.actor, bodies = self.make_actor(
            PolicyHead, orthogonal=True, log_std=self.log_std, gain=0.01
        )
        self.critic = ValueNetwork(self.actor.trunk.size, bodies)
        own = ["actor.trunk.critic_encoder"] if self.critic_only else []
        self.optimizer = self.make_optimizer(critics=["critic", *own], eps=1e-5)

    def value(self, features: Tensor, distribution: Distribution) -> Tensor:
        return self.critic(features).squeeze(1)

    def process_fn(self, batch: Batch, buffer: ReplayBuffer, indices: np.ndarray) -> Batch:
        value, value_next, _ = self.learner.assess(batch)
        batch.advantage, batch.returns = advantages_and_returns(
            batch, value, value_next, self.gamma, self.gae_lambda, self.normalize_advantage
        )
        return batch

    def actor_loss(self, ratio: Tensor, advantage: Tensor) -> Tensor:
        """The surrogate objective (eq. 14), negated; one value per sample."""
        return -ratio * advantage

    def critic_loss(self, value: Tensor, returns: Tensor) -> Tensor:
        """Squared error, one value per sample."""
        return (value - returns).square()

    def objective(self, new: Distribution, old: Distribution, batch: Batch) -> Tensor:
        ratio = (new.log_prob(batch.act) - old.log_prob(batch.act)).exp()
        bonus = self.entropy_weight * new.entropy()
        return weighted_mean(bonus - self.actor_loss(ratio, batch.advantage), batch)

    def policy_gradient(self, batch: Batch) -> dict[str, Tensor]:
        now = self.actor(batch)
        gradient = natural.flat_gradient(self.objective(now, now.frozen(), batch), self.actor)
        return {"gradient": gradient, "entropy": weighted_mean(now.entropy(), batch)}

    def fisher_product(self, batch: Batch) -> dict[str, Tensor]:
        """The Hessian of the divergence times `vector` (appendix C.1)."""
        now = self.actor(batch)
        slope = natural.flat_gradient(weighted_mean(now.frozen().kl(now), batch), self.actor, True)
        product = natural.flat_gradient((slope * batch.vector).sum(), self.actor)
        return {"product": product + self.damping * batch.vector}

    @torch.no_grad()
    def try_step(self, batch: Batch) -> dict[str, Tensor]:
        """What adding `vector` to the weights would do. They end as they were."""
        old, weights = self.actor(batch).frozen(), natural.free_weights(self.actor)
        saved = [weight.clone() for weight in weights]
        natural.add_to(self.actor, batch.vector)
        new = self.actor(batch).frozen()
        for weight, before in zip(weights, saved, strict=True):
            weight.copy_(before)
        gain = self.objective(new, old, batch) - self.objective(old, old, batch)
        return {"gain": across.mean(gain), "kl": across.mean(weighted_mean(old.kl(new), batch))}

    def take_step(self, batch: Batch) -> None:
        natural.add_to(self.actor, batch.vector)

    def critic_step(self, batch: Batch) -> dict[str, Tensor]:
        trunk = self.actor.trunk
        value = self.critic(trunk.for_critics(trunk.advance(batch)[0].detach(), batch)).squeeze(1)
        loss = self.critic_loss(value, batch.returns).mean()
        self.optimizer.minimize(loss, self.lr, self.max_grad_norm)
        return {"critic_loss": loss}

    def improve_actor(self, view: dict[str, Any]) -> dict[str, float]:
        def call(method: Callable[[Batch], Any], **inputs: np.ndarray) -> dict[str, Any]:
            # Not in training mode: dropout would give each product another matrix.
            return self.captured(method, training=False)({**view, **inputs})

        def fisher(vector: np.ndarray) -> np.ndarray:
            return call(self.fisher_product, vector=vector)["product"]

        def outcome(fraction: float) -> tuple[float, float]:
            tried[fraction] = call(self.try_step, vector=fraction * step)
            return tried[fraction]["gain"], tried[fraction]["kl"]

        metrics, tried = call(self.policy_gradient), {0.0: {"gain": 0.0, "kl": 0.0}}
        step = natural.natural_step(fisher, metrics.pop("gradient"), self.target_kl, self.cg_steps)
        fraction = 1.0
        if self.line_search:
            fraction = natural.line_search(outcome, self.target_kl, self.shrink, self.line_search)
        elif not np.isfinite(outcome(fraction)).all():
            raise NonFiniteError("The natural gradient is too long. This step changed no weights.")
        self.captured(self.take_step)({"vector": fraction * step})
        return {**metrics, **tried[fraction], "step_fraction": fraction}

    def learn(self, batch: Batch) -> dict[str, float]:
        frozen = not natural.free_weights(self.actor)
        metrics = {} if frozen else self.improve_actor(self.learner.whole(batch, "advantage"))
        parts = self.learner.minibatches(batch, "returns", epochs=self.epochs)
        return metrics | mean_metrics([*map(self.captured(self.critic_step), parts)])


@register("npg")
class NPG(TRPO):
    """Natural policy gradient: on-policy, for any action space."""

    line_search = 0
