"""What the actor-critics with a deterministic actor share: its noise, and how it is valued."""

from typing import Any

import torch
from torch import Tensor

from rlkit.nn import QEnsemble
from rlkit.policy.hyperparameters import hyperparameter as declare

NOISE: dict[str, Any] = {
    "action_noise": declare(0.1, "Spread of exploration, for actions scaled to [-1, 1]"),
    "target_noise": declare(0.2, "Spread of the noise that smooths the target's action"),
    "target_noise_clip": declare(0.5, "Bound on that noise", needs="target_noise"),
}


def explore(self: Any, distribution: Any) -> Tensor:
    return distribution.sample(self.action_noise)


def log_prob(self: Any, distribution: Any, act: Tensor) -> Tensor:
    return distribution.log_prob(act, self.action_noise)


def smoothed_target_value(policy: Any, view: Any) -> Tensor:
    """The lowest target value of the target actor's action plus clipped noise: `[sample]`."""
    actor = policy.target_actor.module
    features = actor.trunk(view)
    act = actor.distribution(features, view).sample(policy.target_noise, policy.target_noise_clip)
    return policy.target_critics(features, act).amin(0).squeeze(1)


def first_value(critics: QEnsemble, features: Tensor, act: Tensor) -> Tensor:
    """What the actor maximises: the first critic's value of `act`, which is `[sample, size]`."""
    return critics.members[0](torch.cat([features, act], dim=1)).squeeze(1)
