"""What off-policy algorithms take a next step to be worth. No gradient flows through it."""

from typing import Any

import torch
from torch import Tensor

from rlkit.nn import Actor, Target, View

__all__ = ["greedy_choice", "smoothed_value"]


@torch.no_grad()
def greedy_choice(target: Target, online: Actor | None, view: View) -> tuple[Any, Tensor]:
    """The target's Q-values, and the best action by them.

    With an `online` network that one picks the action, which is double Q-learning.
    """
    values = target(view)
    return values, (values if online is None else online(view)).mode()


@torch.no_grad()
def smoothed_value(actor: Actor, critics: Target, view: View, noise: float, clip: float) -> Tensor:
    """The lowest critic's value of the actor's action with clipped noise on it; `[sample]`."""
    features = actor.trunk(view)
    act = actor.distribution(features, view).sample(noise, clip)
    return critics(features, act).amin(0).squeeze(1)
