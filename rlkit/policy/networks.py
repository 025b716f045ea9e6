"""Builds the Actor that a policy's spaces and hyperparameters call for, and resets networks."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlkit.capture.settings import drawing_from, torch_threads
from rlkit.nn import Actor, Bodies, Trunk
from rlkit.nn.derived import Derived, named_weights
from rlkit.nn.encoders import Encoder, MemberEncoder, cnn_applies
from rlkit.nn.noisy import make_noisy
from rlkit.nn.padded import ROUNDS, GraphEncoder
from rlkit.nn.transformer import Transformer
from rlkit.policy import critic_only
from rlkit.policy.families.natural import free_weights
from rlkit.policy.global_generators import seeded_globals
from rlkit.policy.module import PolicyModule
from rlkit.policy.placement import in_float32
from rlkit.spaces import ActionCodec, ObservationCodec
from rlkit.spaces.columns import walk
from rlkit.spaces.masks import AUTO, NONE
from rlkit.spaces.padded import holds_bytes

_MISSION = "mission"  # envpool gives MiniGrid's under this key, as bytes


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
    whole = observations
    observations, of_critics = critic_only.split(whole, settings.get("critic_only", ()))
    names = "memory", "memory_size", "previous_action", "previous_reward"
    options = {name: settings[name] for name in names}
    if of_critics is None:
        encoder = _encoder(observations, settings["encoder"], frames, settings, gain, actions.picks)
    else:
        critic_only.check_masks(whole, of_critics, actions)
        encoder, options["critic_encoder"] = _both_encoders(
            observations, of_critics, settings, gain, actions.picks
        )
    _check_rounds(settings["graph_rounds"], encoder, options.get("critic_encoder"))
    if settings["memory"] == "transformer":
        sizes = {name: settings[f"memory_{name}"] for name in ("size", "window", "layers")}
        options["memory"] = partial(Transformer, **sizes)
    scales = settings.get("scale_rewards", False)
    trunk = Trunk(observations, actions, encoder, frames=frames, scales_reward=scales, **options)
    hidden, activation = settings["hidden"], settings["activation"]
    bodies = Bodies(hidden, activation, network, gain, settings["architecture"])
    bodies.layer_norm = settings.get("layer_norm", False)
    bodies.features_have_tail = bool(actions.picks)
    body, size = bodies.make(trunk.actor_size)
    actor = Actor(trunk, body, head(size, actions), actions)
    if "noisy_std" in settings and settings["noisy"]:
        # The user's own layers stay as they are.
        own = list(body.modules()) if network is None else []
        make_noisy([*own, actor.head], settings["noisy_std"])
    return actor, bodies


def _encoder(
    codec: ObservationCodec,
    custom: nn.Module | Mapping[str, nn.Module] | None,
    frames: int,
    settings: Mapping[str, Any],
    gain: float | None,
    picks: Sequence[str] = (),
) -> Encoder:
    options = settings["cnn"], settings["min_cnn_side"], settings["graph_rounds"]
    return Encoder(codec, custom, frames, settings["normalize_obs"], gain, *options, picks)


def _check_rounds(rounds: int, *encoders: Encoder | None) -> None:
    parts = (part for each in encoders if each is not None for part in each.modules())
    if rounds != ROUNDS and not any(
        isinstance(part, MemberEncoder) and isinstance(part.network, GraphEncoder) for part in parts
    ):
        raise ValueError(
            "graph_rounds has no effect without a Graph that rlkit's own encoder reads. Leave it "
            "out."
        )


def observation_codec(space: spaces.Space, settings: Mapping[str, Any]) -> ObservationCodec:
    """The codec for a policy with these hyperparameters, of which it reads `text_key`."""
    key, custom = settings.get("text_key", NONE), settings.get("encoder")
    if key == AUTO:  # The user's module gets the bytes, unless it asks for words.
        is_users = custom is not None and not (
            isinstance(custom, Mapping) and _MISSION not in custom
        )
        return ObservationCodec(space, None if is_users else _MISSION)
    names = [".".join(path) for path, leaf in walk(space) if holds_bytes(leaf)]
    if key not in (NONE, *names):
        raise ValueError(
            f"text_key is {key!r}, but the observation's vectors of uint8 are {names}. A Text "
            "space needs no text_key."
        )
    return ObservationCodec(space, None if key == NONE else key)


def _both_encoders(
    of_actor: ObservationCodec,
    of_critics: ObservationCodec,
    settings: Mapping[str, Any],
    gain: float | None,
    picks: Sequence[str],
) -> tuple[Encoder, Encoder]:
    """One module of the user's is the actor's. Of a dict, each goes where its leaf does."""
    custom, hidden = settings["encoder"], None
    if isinstance(custom, Mapping):
        names = {".".join(path) for path, _ in walk(of_critics.space)}
        hidden = {name: module for name, module in custom.items() if name in names}
        custom = {name: module for name, module in custom.items() if name not in names}
    # `cnn` is refused by an encoder that it has no effect on, so it goes to those with an image.
    takes = [_takes_cnn(codec, settings) for codec in (of_actor, of_critics)]
    plain = {**settings, "cnn": "nature"}
    actor_settings = settings if takes[0] or not takes[1] else plain
    return (
        _encoder(of_actor, custom, settings["frame_stack"], actor_settings, gain, picks),
        _encoder(of_critics, hidden, 1, settings if takes[1] else plain, gain),
    )


def _takes_cnn(codec: ObservationCodec, settings: Mapping[str, Any]) -> bool:
    read = (leaf.unless_smaller(settings["min_cnn_side"]) for leaf in codec.leaves)
    return any(leaf.kind == "image" and cnn_applies(settings["cnn"], leaf.sides) for leaf in read)


def check_has_critic(policy: PolicyModule) -> None:
    """Refuse `critic_only` where `build` has made no network that could read those parts."""
    others = (part for name, part in policy.named_children() if name != "actor")
    learns = any(list(part.parameters()) for part in others if not isinstance(part, Derived))
    if not (learns and policy.actor.trunk.has_critic_only):
        raise ValueError(
            f"critic_only has no effect on {type(policy).__name__}, which has no critic apart from "
            "the network that acts. Use an actor-critic, such as ppo or sac, or leave those parts "
            "out of the observation."
        )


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
