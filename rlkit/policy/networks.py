"""Builds the Actor that a policy's spaces and hyperparameters call for."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gymnasium import spaces
from torch import nn

from rlkit.nn import Actor
from rlkit.nn.critics import CentralCritic, ValueNetwork
from rlkit.nn.encoders import Encoder
from rlkit.nn.mlp import Bodies
from rlkit.nn.noisy import make_noisy
from rlkit.nn.trunk import Trunk
from rlkit.policy.units import scale_of
from rlkit.spaces import ObservationCodec

if TYPE_CHECKING:
    from rlkit.policy.base import BasePolicy


def make_critic(policy: BasePolicy, bodies: Bodies) -> ValueNetwork:
    """A value network for the trunk's features and, with `central_critic`, the global state."""
    size = policy.actor.trunk.size
    if not policy.central_critic:
        return ValueNetwork(size, bodies)
    if not isinstance(policy.state_space, spaces.Space):
        raise ValueError(
            "central_critic needs the space of the env's global state. Use a PettingZoo env that "
            "has `state_space` and `state()`, or pass state_space."
        )
    codec = ObservationCodec(policy.state_space)
    return CentralCritic(size, Encoder(codec, None, 1, policy.normalize_obs, bodies.gain), bodies)


def make_actor(
    policy: BasePolicy, head: Callable[..., nn.Module], orthogonal: bool, options: dict[str, Any]
) -> tuple[Actor, Bodies]:
    observations, actions = policy.observation_codec, policy.action_codec
    if policy.memory and not policy.supports.memory:
        raise ValueError(f"{type(policy).__name__} cannot train memory. Try frame_stack.")
    if policy.network is not None and not callable(policy.network):
        raise TypeError(f"`network` must be a module or make one, not {policy.network!r:.100}.")
    gain = math.sqrt(2) if orthogonal else None
    encoder = Encoder(
        observations, policy.encoder, policy.frame_stack, policy.normalize_obs, gain, policy.cnn
    )
    trunk = Trunk(
        observations,
        actions,
        encoder,
        frames=policy.frame_stack,
        memory=policy.memory,
        memory_size=policy.memory_size,
        previous_action=policy.previous_action,
        previous_reward=policy.previous_reward,
        scales_reward=scale_of(policy) is not None,
    )
    bodies = Bodies(policy.hidden, policy.activation, policy.network, gain, policy.architecture)
    if "layer_norm" in policy.hyperparameters:
        bodies = bodies.varied(None, 0.0, policy.layer_norm)
    body, size = bodies.make(trunk.size)
    actor = Actor(trunk, body, head(size, actions, **options), actions)
    if "noisy_std" in policy.hyperparameters and policy.noisy:
        # The user's own layers stay as they are.
        hidden = body.modules() if policy.network is None else ()
        make_noisy([*hidden, actor.head], policy.noisy_std)
    return actor, bodies
