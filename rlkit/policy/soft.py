"""What the maximum-entropy actor-critics share: their critics, and the tuning of temperature."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from torch import Tensor

from rlkit.nn import QEnsemble
from rlkit.nn.distributions import Choices
from rlkit.nn.mlp import Bodies
from rlkit.policy.hyperparameters import hyperparameter as declare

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
    "actor_every": declare(1, "Gradient steps of the critics for each of the actor", low=1),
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


def temperature_loss(log_factor: Tensor, entropy: Tensor, target: Any, distribution: Any) -> Tensor:
    """Haarnoja et al. 2018, eq. 18, in the logarithm of the temperature; one value per sample."""
    if target is None and isinstance(distribution, Choices):
        target = 0.4 * distribution.count_legal().squeeze(1).log()
    elif target is None:
        target = -math.prod(distribution.shape)
    return log_factor * (entropy.detach() - target)
