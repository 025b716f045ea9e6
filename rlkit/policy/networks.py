"""Builds the Actor that a policy's spaces and hyperparameters call for, and resets networks."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.capture.settings import drawing_from, torch_threads
from rlkit.nn import Actor, Bodies, Trunk
from rlkit.nn.derived import Derived, named_weights
from rlkit.nn.encoders import Encoder
from rlkit.nn.noisy import make_noisy
from rlkit.policy.families.natural import free_weights
from rlkit.policy.global_generators import seeded_globals
from rlkit.policy.module import PolicyModule
from rlkit.policy.placement import in_float32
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
        own = list(body.modules()) if network is None else []
        make_noisy([*own, actor.head], settings["noisy_std"])
    return actor, bodies


@contextmanager
def building(seed: int, weights: torch.Generator) -> Iterator[None]:
    """Makes new weights depend on these two alone, whatever the caller has set in PyTorch."""
    seeded = seeded_globals(seed, "build")
    with seeded, drawing_from(weights), torch_threads(1), torch.inference_mode(False), in_float32():
        yield


@torch.no_grad()
def _initial_weights(spare: PolicyModule) -> list[dict[str, Tensor]]:
    """New weights by name for a copy of a policy: those of its `build`, and of `reset_parameters`.

    The second serve for modules of the user's. A weight that neither has set is NaN.
    """
    for weight in free_weights(spare):
        weight.fill_(math.nan)
    for layer in spare.modules():
        getattr(layer, "reset_parameters", lambda: None)()
    of_layers: dict[str, Tensor] = dict(spare.named_parameters(remove_duplicate=False))
    spare.build()
    return [dict(spare.named_parameters(remove_duplicate=False)), of_layers]


@torch.no_grad()
def reset(policy: PolicyModule, names: Sequence[str], seed: int) -> None:
    """Give the parts that `names` name the initial weights of `seed`."""
    with building(seed, torch.Generator().manual_seed(seed)):
        fresh = _initial_weights(copy.deepcopy(policy).cpu())
    new: dict[Tensor, Tensor] = {}
    for name in names:
        for path, weight in (pair for pair in named_weights(policy, name) if pair[1].requires_grad):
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
