"""Fully parameterised quantile function (Yang et al. 2019, arXiv:1911.02140).

All actions of a state share its fractions. A target is the target network's own staircase at the
next state, each step weighted by its width; the usual equal weights shift the mean once the steps
are uneven. The fractions have the same kind of optimiser as the quantiles, in place of RMSprop. The
rest is as in IQN.
"""

from typing import Any

import torch
from torch import Tensor

from rlkit.data import Batch
from rlkit.nn import FractionHead, Target
from rlkit.policy import shared
from rlkit.policy.base import BasePolicy
from rlkit.policy.families.bootstrap import greedy_choice
from rlkit.policy.hyperparameters import hyperparameter
from rlkit.policy.losses import bellman_target, quantile_huber_loss, weighted_mean
from rlkit.policy.registry import Supports, register


@register("fqf")
class FQF(BasePolicy):
    """Fully parameterised quantile function: IQN that also learns which fractions to look at."""

    explores_with = "epsilon"
    supports = Supports(actions=("Discrete", "MultiDiscrete"))
    includes = (shared.NETWORK, shared.LEARNING, shared.REPLAY, shared.Q_LEARNING, shared.OPTIMIZER)

    num_quantiles = hyperparameter(8, "Steps that stand for a distribution", low=2, fixed=True)
    num_cosines = hyperparameter(64, "Cosines that encode a fraction", low=2, fixed=True)
    kappa = hyperparameter(1.0, "Errors below this are squared in the loss", low=1e-6)
    fraction_lr = hyperparameter(1e-5, "The step size of the layer that proposes fractions")
    entropy_weight = hyperparameter(0.01, "Bonus for fractions that are evenly spread")

    def build(self) -> None:
        self.actor, _ = self.make_actor(
            FractionHead, cosines=self.num_cosines, count=self.num_quantiles, dueling=self.dueling
        )
        self.target = Target(self, "actor")
        layers = [f"actor.head.{name}" for name, _ in self.actor.head.named_children()]
        layers.remove("actor.head.proposal")
        self.optimizer = self.make_optimizer("actor.trunk", "actor.body", *layers)
        self.fraction_optimizer = self.make_optimizer("actor.head.proposal")

    @torch.no_grad()
    def td_target(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns and their probabilities, both `[sample, quantile]`."""
        values, best = greedy_choice(self.target, self.actor if self.double else None, batch.next)
        future = values.quantiles_of(best, values.midpoints).mean(1)
        return bellman_target(batch, future), values.widths

    def td_loss(
        self, quantiles: Tensor, fractions: Tensor, returns: Tensor, probabilities: Tensor
    ) -> Tensor:
        """`[sample, choice]`, for `quantiles` of `[sample, choice, quantile]`."""
        each = quantile_huber_loss(
            quantiles[:, :, None], returns[:, None, :, None], fractions[:, None, None], self.kappa
        )
        return (each * probabilities[:, None]).sum(2)

    def fraction_loss(self, ends: Tensor, at_ends: Tensor, at_midpoints: Tensor) -> Tensor:
        """One value per sample, whose gradient is the 1-Wasserstein error's (proposition 1).

        `ends` are the fractions between the steps. The quantiles are `[sample, choice, fraction]`.
        """
        # The paper's 2 F(τ) - F(τ̂ before) - F(τ̂ after), with signs that hold if quantiles cross.
        slope = (at_ends - at_midpoints[..., :-1]).abs() - (at_midpoints[..., 1:] - at_ends).abs()
        return (slope.detach().mean(1) * ends).sum(1)

    def td_error(self, batch: Batch) -> Tensor:
        values = self.actor(batch)
        quantiles = values.quantiles_of(batch.act, values.midpoints)
        return self.td_loss(quantiles, values.midpoints, *self.td_target(batch))

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        values = self.actor(batch)
        quantiles = values.quantiles_of(batch.act, values.midpoints)
        errors = self.td_loss(quantiles, values.midpoints, *self.td_target(batch)).mean(1)
        loss = weighted_mean(errors, batch)
        with torch.no_grad():
            at_ends = values.quantiles_of(batch.act, values.ends)
        entropy = -(values.widths * values.log_widths).sum(1)
        misfit = self.fraction_loss(values.ends, at_ends, quantiles) - self.entropy_weight * entropy
        slope = self.fraction_optimizer.gradient(weighted_mean(misfit, batch), self.max_grad_norm)
        self.optimizer.minimize(loss, self.lr, self.max_grad_norm)
        self.fraction_optimizer.step(slope, self.fraction_lr)
        q = weighted_mean((quantiles.mean(1) * values.widths).sum(1), batch)
        return {"loss": loss, "q": q, "fraction_entropy": entropy.mean(), "priority": errors}

    def update_target(self, batch: Batch) -> None:
        self.target.follow()

    def learn(self, batch: Batch) -> dict[str, Any]:
        metrics = self.captured(self.gradient_step)(batch)
        if (self.gradient_steps + 1) % self.target_every == 0:
            self.captured(self.update_target)({})
        return metrics
