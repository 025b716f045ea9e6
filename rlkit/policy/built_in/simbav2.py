"""SimbaV2 (Lee et al. 2025, arXiv:2502.15280): SAC on the unit sphere, with categorical critics.

Rewards are divided so that returns fit the critics' atoms. The paper follows returns as it
collects; here they are read from replay, so that workers, hindsight and datasets have them too.
There are two critics on any task, where the authors keep one unless episodes can terminate. Actor
and critics step at once, so a fault in either loss changes neither. Encoders and memory are shared,
and trained by the critics alone.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.capture import across
from rlkit.data import Batch, ReplayBuffer
from rlkit.nn import Distribution, QEnsemble, SphereOutput, Squashed, Target, to_sphere
from rlkit.policy import losses, shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.families.categorical import project, sampled_returns
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.registry import Supports, register

_LAST_ATOM = 5.0
_MEASURE_EVERY = 100


class Head(nn.Module):
    """The tanh of a Gaussian, whose log spread lies in [-10, 2]."""

    def __init__(self, in_features: int, actions: object, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        self.mean = SphereOutput(in_features, math.prod(shape))
        self.spread = SphereOutput(in_features, math.prod(shape))

    def forward(self, hidden: Tensor, mask: Tensor | None = None) -> Squashed:
        return Squashed(self.mean(hidden), 6 * self.spread(hidden).tanh() - 4, self.shape)


@register("simbav2")
class SimbaV2(BasePolicy):
    """SAC with normalised features and weights: off-policy, for bounded Box actions."""

    supports = Supports(actions=("Box",), masks=False, value_settings=shared.WITHOUT_ENTROPY)
    includes = (
        *(shared.ACTOR_CRITIC, shared.TARGETS, shared.ENTROPY, shared.CRITICS),
        shared.CRITIC_OPTIMIZER,
    )

    architecture = "sphere"
    hidden = (128,)
    lr = 1e-4
    temperature = 0.01
    coordinate_entropy = -0.5
    num_atoms = hyperparameter(101, "Evenly spaced returns that it can predict", low=2, fixed=True)

    atoms: Tensor
    returns_seen: Tensor
    """Their spread of late, and the largest size so far, in the env's units."""
    return_unit: Tensor
    """The return, in the units of `batch.rew`, that the critics hold as 1."""

    def build(self) -> None:
        self.actor, bodies = self.make_actor(Head, shape=self.action_space.shape)
        bodies = bodies.varied(self.critic_hidden, self.critic_dropout, self.critic_layer_norm)
        self.critics = QEnsemble(self.actor.trunk.size, self.action_codec, bodies, self.num_critics)
        for critic in self.critics.members:
            width = critic.get_parameter("output.weight").shape[1]
            critic.output = SphereOutput(width, self.num_atoms)
        self.log_factor = nn.Parameter(torch.zeros(()))
        self.register_buffer("atoms", torch.linspace(-_LAST_ATOM, _LAST_ATOM, self.num_atoms))
        self.register_buffer("return_unit", torch.ones(()))
        self.register_buffer("returns_seen", torch.zeros(2))
        self.target_trunk = Target(self, "actor.trunk")
        self.target_critics = Target(self, "critics", dropout=self.critic_dropout > 0)
        self.actor_optimizer = self.make_optimizer("actor.body", "actor.head", "log_factor")
        self.critic_optimizer = self.make_optimizer(critics=["actor.trunk", "critics"])

    def process_fn(self, batch: Batch, buffer: ReplayBuffer, indices: np.ndarray) -> Batch:
        """The unit is the returns' spread, or a fifth of the largest so far if that is more."""
        (spread, largest), unit = self.returns_seen.tolist(), self.learner.reward_unit
        horizon, returns = 1 / max(1 - self.gamma, 1e-3), batch.rew * unit
        # The bonus for curiosity is in no buffer, nor in the env's units, so it counts apart.
        bonus = self.curiosity_weight * horizon * unit if self.curiosity else 0.0
        if buffer.relabels:  # such rewards are in no buffer either, and may come at every step
            returns = returns * horizon
        else:
            returns = np.zeros(1) if bonus else returns
            if self.gradient_steps % _MEASURE_EVERY == 0:
                sampled = sampled_returns(buffer, indices, self.gamma)
                spread += 0.1 * (across.mean(float(sampled.std())) - spread)
                returns = np.concatenate([returns, sampled])
        largest = across.maximum(max(largest, float(np.abs(returns).max())))
        self.returns_seen.copy_(torch.tensor([spread, largest]))
        self.return_unit.fill_(max(spread, (largest + bonus) / _LAST_ATOM) / unit or 1.0)
        return batch

    def alpha(self) -> Tensor:
        """The weight of entropy: `temperature`, times the factor that tuning has learnt."""
        return self.temperature * self.log_factor.detach().exp()

    def lowest_mean(self, features: Tensor, act: Tensor) -> Tensor:
        return (self.critics(features, act).softmax(2) * self.atoms).sum(2).amin(0)

    def value(self, features: Tensor, distribution: Distribution) -> Tensor:
        return self.lowest_mean(features, distribution.mode()) * self.return_unit

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        """`[sample, atom]`: the Bellman update of the critic that has the lowest mean."""
        act, _, log_prob = self.actor(batch.next).outcomes()
        each = self.target_critics(self.target_trunk(batch.next), act).softmax(2)
        lowest = (each * self.atoms).sum(2, keepdim=True).argmin(0, keepdim=True)
        following = each.gather(0, lowest.expand(-1, -1, self.num_atoms))[0]
        future = (self.atoms - self.alpha() * log_prob) * self.return_unit
        returns = losses.bellman_target(batch, future) / self.return_unit
        return project(returns, following, self.atoms)

    def critic_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """Cross-entropy `[critic, sample]`, from `logits` of `[critic, sample, atom]`."""
        return -(target * logits.log_softmax(2)).sum(2)

    def actor_loss(self, q: Tensor, log_prob: Tensor) -> Tensor:
        """One value per sample."""
        return self.alpha() * log_prob - q

    def gradient_step(self, batch: Batch, with_actor: bool = True) -> dict[str, Tensor]:
        target, features = self.td_target(batch), self.actor.trunk(batch)
        logits = self.critics(features, batch.act)
        error = ((logits.softmax(2) - target) * self.atoms).sum(2)
        metrics = losses.critic_metrics(batch, self.critic_loss(logits, target).sum(0), error)
        gradient = self.critic_optimizer.gradient(metrics["critic_loss"], self.max_grad_norm)
        if with_actor:
            metrics |= self.improve_actor(batch, features.detach())
        self.critic_optimizer.step(gradient, self.lr)
        to_sphere(self.critics)
        self.target_trunk.follow(self.tau)
        self.target_critics.follow(self.tau)
        return metrics

    def improve_actor(self, batch: Batch, features: Tensor) -> dict[str, Tensor]:
        distribution = self.actor.distribution(features, batch)
        act, _, log_prob = distribution.outcomes()
        entropy = -log_prob.squeeze(1)
        tuning = losses.temperature_loss(
            self.log_factor, entropy, self.target_entropy, distribution, self.coordinate_entropy
        )
        each = self.actor_loss(self.lowest_mean(features, act), -entropy)
        loss, metrics = losses.soft_actor_loss(
            batch, each, entropy, tuning if self.tune_temperature else None
        )
        self.actor_optimizer.minimize(loss, self.lr, self.max_grad_norm)
        to_sphere(self.actor)
        return {**metrics, "temperature": self.alpha()}

    def critic_step(self, batch: Batch) -> dict[str, Tensor]:
        return self.gradient_step(batch, with_actor=False)

    def learn(self, batch: Batch) -> dict[str, Any]:
        actor_is_due = (self.gradient_steps + 1) % self.actor_every == 0
        return self.captured(self.gradient_step if actor_is_due else self.critic_step)(batch)
