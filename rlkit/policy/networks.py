"""Builds the Actor that a policy's spaces and hyperparameters call for, and resets networks."""

import math
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.nn import Actor, Bodies, Trunk
from rlkit.nn.derived import Derived
from rlkit.nn.encoders import Encoder
from rlkit.nn.noisy import make_noisy
from rlkit.spaces import ActionCodec, ObservationCodec


def make_actor(
    observations: ObservationCodec,
    actions: ActionCodec,
    settings: Mapping[str, Any],
    head: Callable[[int, ActionCodec], nn.Module],
    orthogonal: bool,
) -> tuple[Actor, Bodies]:
    network, frames = settings["network"], settings["frame_stack"]
    if network is not None and not callable(network):
        raise TypeError(f"`network` must be a module or make one, not {network!r:.100}.")
    gain = math.sqrt(2) if orthogonal else None
    custom, normalize = settings["encoder"], settings["normalize_obs"]
    images = settings["cnn"], settings["min_cnn_side"]
    encoder = Encoder(observations, custom, frames, normalize, gain, *images)
    names = "memory", "memory_size", "previous_action", "previous_reward"
    options = {name: settings[name] for name in names}
    scales = settings.get("scale_rewards", False)
    trunk = Trunk(observations, actions, encoder, frames=frames, scales_reward=scales, **options)
    hidden, activation = settings["hidden"], settings["activation"]
    bodies = Bodies(hidden, activation, network, gain, settings["architecture"])
    bodies.layer_norm = settings.get("layer_norm", False)
    body, size = bodies.make(trunk.size)
    actor = Actor(trunk, body, head(size, actions), actions)
    if "noisy_std" in settings and settings["noisy"]:
        # The user's own layers stay as they are.
        make_noisy(
            [*(body.modules() if network is None else ()), actor.head], settings["noisy_std"]
        )
    return actor, bodies


@torch.no_grad()
def initial_weights(spare: nn.Module, build: Callable[[], None]) -> list[dict[str, Tensor]]:
    """New weights by name for a copy of a policy: those of its `build`, and of `reset_parameters`.

    The second serve for modules of the user's. A weight that neither has set is NaN.
    """
    for weight in spare.parameters():
        if weight.requires_grad:
            weight.fill_(math.nan)
    for layer in spare.modules():
        getattr(layer, "reset_parameters", lambda: None)()
    of_layers: dict[str, Tensor] = dict(spare.named_parameters(remove_duplicate=False))
    build()
    return [dict(spare.named_parameters(remove_duplicate=False)), of_layers]


@torch.no_grad()
def reset_weights(policy: nn.Module, names: Sequence[str], fresh: list[dict[str, Tensor]]) -> None:
    """Copy the first that fits of the `fresh` weights into the parts that `names` name."""
    new: dict[Tensor, Tensor] = {}
    for name in names:
        part = attrgetter(name)(policy)
        named = part.named_parameters(name) if isinstance(part, nn.Module) else [(name, part)]
        for path, weight in (pair for pair in named if pair[1].requires_grad):
            found = (each[path] for each in fresh if path in each)
            new[weight] = next(each for each in found if each.shape == weight.shape)
            if new[weight].isnan().any():
                raise ValueError(
                    f"{path} cannot be reset: `build` does not make it, and its module has no "
                    "reset_parameters method that sets it. Add one. No weights were changed."
                )
    for weight, value in new.items():
        weight.copy_(value)
    for held in (*policy.modules(), *vars(policy).values()):
        if isinstance(held, Derived):
            held.restart(set(new))
        elif isinstance(held, torch.optim.Optimizer):
            for weight in new:
                held.state.pop(weight, None)
