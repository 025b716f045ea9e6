"""`TensorEnv`: what a user writes."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from rlkit.spelling import suggestion

State = dict[str, Any]
"""Tensors, or dicts of them, each with one row per env."""
Tensors = Any
"""A tensor with one row per env, or a dict or tuple of them where the space is a Dict or Tuple."""


class TensorEnv(ABC):
    """Many envs at once, as functions of a state in batched PyTorch.

    Write `reset`, `observe` and `step`. rlkit keeps the state, resets finished rows, applies the
    time limit, seeds PyTorch's random functions, and compiles it all. The methods must keep nothing
    in `self`, and no row may depend on another.

    Args:
        **attributes: Other values for the attributes of the class, as from `env_kwargs`.

    Attributes:
        observation_space: Of one env, as is `action_space`.
        max_episode_steps: Episodes are truncated at this length.
        per_env: The names of attributes that each env has a value of its own for. rlkit turns each
            into a tensor with one row per env, which `step` and `reset` may change in place.
        agents: The players of a game in which they take turns. `state["turn"]` then holds the
            position of the one to move, whose view `observe` gives, and the reward has a column
            for each.
        device: Where the state lives. rlkit sets it, and moves the tensors among the attributes.

    Raises:
        TypeError: If a keyword is no attribute of the class.
    """

    observation_space: spaces.Space
    action_space: spaces.Space
    max_episode_steps: int | None = None
    per_env: tuple[str, ...] = ()
    agents: tuple[str, ...] = ()
    device = torch.device("cpu")
    metadata: dict[str, Any] = {"render_fps": 30}  # noqa: RUF012
    render_mode: str | None = None

    def __init__(self, **attributes: object) -> None:
        cls = type(self)
        known = [name for name in dir(cls) if name[0] != "_" and not callable(getattr(cls, name))]
        for name, value in attributes.items():
            if name not in known:
                hint = suggestion(name, known) or f" It has {', '.join(known)}."
                raise TypeError(f"{cls.__name__} has no setting {name!r}.{hint}")
            is_float = type(getattr(cls, name)) is float  # As a tensor, an int would round.
            setattr(self, name, float(value) if is_float and type(value) is int else value)

    @abstractmethod
    def reset(self, num_envs: int) -> State:
        """A first state for every env. rlkit keeps the rows of those that start an episode."""

    @abstractmethod
    def observe(self, state: State) -> Tensors:
        """What the policy sees. It is cast to the dtype of `observation_space`."""

    @abstractmethod
    def step(self, state: State, action: Tensors) -> tuple[Any, ...]:
        """The next state, the reward, `terminated`, and optionally an info dict of tensors."""

    def action_masks(self, state: State) -> Tensor | None:
        """`[num_envs, actions]`: true for each legal action. By default there is no mask."""
        return None

    def render(self, state: State) -> Tensor:
        """`[num_envs, height, width, 3]` bytes, for videos. It is never compiled."""
        raise NotImplementedError(
            f"To draw {type(self).__name__}, give it a method render(self, state) that returns "
            "uint8 images of shape [num_envs, height, width, 3]."
        )
