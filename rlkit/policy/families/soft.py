"""What the maximum-entropy actor-critics share: their critics, and the tuning of temperature."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from torch import Tensor

from rlkit.data import Batch
from rlkit.nn import QEnsemble
from rlkit.nn.distributions import Choices
from rlkit.nn.mlp import Bodies
from rlkit.policy import shared
from rlkit.policy.hyperparameters import hyperparameter as declare
from rlkit.policy.losses import weighted_mean

if TYPE_CHECKING:
    from rlkit.policy.base import BasePolicy

ENTROPY: dict[str, Any] = {
    "temperature": declare(1.0, "Weight of entropy; tuning learns a factor on it"),
    "tune_temperature": declare(True, "Steer the entropy towards target_entropy"),
    "target_entropy": declare(
        None,
        "By default -1 for each Box coordinate, or 0.4 of a uniform choice's",
        kind=float,
        low=-math.inf,
        needs="tune_temperature",
    ),
}
WITHOUT_ENTROPY = {"temperature": 0.0, "tune_temperature": False}

_LAYERS: dict[str, Any] = {"fixed": True, "unless": "network"}
CRITICS: dict[str, Any] = {
    "num_critics": declare(2, "Independent Q-networks", low=1, fixed=True),
    "critic_hidden": declare(None, "Their hidden layers; by default hidden", kind=tuple, **_LAYERS),
    "critic_dropout": declare(0.0, "Share of their units that is dropped", high=0.99, **_LAYERS),
    "critic_layer_norm": declare(False, "Layer normalisation before their activations", **_LAYERS),
    **shared.DELAYED_ACTOR,
}


def make_critics(policy: BasePolicy, bodies: Bodies, outputs: int = 1) -> QEnsemble:
    """The ensemble that the hyperparameters `CRITICS` call for."""
    bodies = bodies.varied(policy.critic_hidden, policy.critic_dropout, policy.critic_layer_norm)
    if (bodies.dropout or bodies.layer_norm) and not bodies.hidden:
        raise ValueError(
            "critic_dropout and critic_layer_norm have no effect without hidden layers. Set "
            "critic_hidden, or turn them off."
        )
    size = policy.actor.trunk.size
    return QEnsemble(size, policy.action_codec, bodies, policy.num_critics, outputs)


def alpha(self: Any) -> Tensor:
    """The weight of entropy: `temperature`, times the factor that tuning has learnt."""
    return self.temperature * self.log_factor.detach().exp()


def temperature_loss(log_factor: Tensor, entropy: Tensor, target: Any, distribution: Any) -> Tensor:
    """Haarnoja et al. 2018, eq. 18, in the logarithm of the temperature; one value per sample."""
    if target is None and isinstance(distribution, Choices):
        target = 0.4 * distribution.count_legal().squeeze(1).log()
    elif target is None:
        target = -math.prod(distribution.shape)
    return log_factor * (entropy.detach() - target)


def step_actor(
    policy: BasePolicy, batch: Batch, actor_loss: Tensor, entropy: Tensor, distribution: Any
) -> dict[str, Tensor]:
    """One step of the actor and, if it is tuned, of the temperature. Gives their metrics."""
    loss = actor_loss
    if policy.tune_temperature:
        loss = loss + weighted_mean(policy.temperature_loss(entropy, distribution), batch)
    policy.actor_optimizer.minimize(loss, policy.lr, policy.max_grad_norm)
    return {"actor_loss": actor_loss, "entropy": entropy.mean(), "temperature": policy.alpha()}
