"""Makes tensor envs from ids, classes and instances, in the form that the caller asks for."""

import copy
import importlib
from collections.abc import Callable
from typing import Any

import gymnasium
import torch
from gymnasium.vector import VectorEnv

from rlkit.checks import check_count
from rlkit.env import tensor_ids
from rlkit.env.tensor.base import TensorEnv
from rlkit.env.tensor.games import TensorGames
from rlkit.env.tensor.vector import TensorVectorEnv
from rlkit.env.tensor.views import SingleView, VectorView

Source = str | TensorEnv | Callable[..., TensorEnv]


def tensor_env(env: Source, /, **env_kwargs: object) -> TensorEnv:
    """A new `TensorEnv` from an id such as "tensor:CartPole-v1", a class, or one to copy.

    Raises:
        ValueError: If no tensor env has that id.
        TypeError: If `env` makes something else.
    """
    if isinstance(env, TensorEnv):
        made = copy.deepcopy(env)
        TensorEnv.__init__(made, **env_kwargs)
        return made
    if isinstance(env, str):
        module, name = tensor_ids.CLASSES[tensor_ids.task(env)].split(":")
        env = getattr(importlib.import_module(f"rlkit.env.tensor.built_in.{module}"), name)
    if not callable(env) or not isinstance(made := env(**env_kwargs), TensorEnv):
        raise TypeError(f"Expected a TensorEnv, its class or its id, got {env!r}.")
    return made


def vector_env(env: TensorEnv, num_envs: int, options: dict[str, Any]) -> TensorVectorEnv:
    """`options` are those that `make_envs` was given."""
    if unknown := [name for name in options if name not in ("device", "capture")]:
        raise ValueError(
            f"{type(env).__name__} is vectorised by itself, so it takes no {', '.join(unknown)}. "
            "Leave that out, or use more cores with num_workers."
        )
    return (TensorGames if env.agents else TensorVectorEnv)(env, num_envs, **options)


def single_env(env: TensorEnv) -> gymnasium.Env:
    """For hosts, which step one agent's env at a time."""
    if env.agents:
        raise ValueError(
            f"{type(env).__name__} is a game, so it takes neither wrappers nor vectorize. Subclass "
            "it to change it, and use more cores with num_workers."
        )
    return SingleView(TensorVectorEnv(env, 1))


def to_gymnasium(env: Source, *, capture: bool = True, **env_kwargs: object) -> gymnasium.Env:
    """One row of a tensor env, as a Gymnasium env.

    In a game the caller plays every seat: it gets the observation of the agent on turn, whom
    `info["turn"]` names, and the reward of the one who has moved.

    Args:
        env: An id such as "tensor:CartPole-v1", a subclass of `TensorEnv`, or an instance to copy.
        capture: If false, the env runs in eager PyTorch.
        **env_kwargs: For the env, such as `render_mode="rgb_array"`.
    """
    return SingleView(TensorVectorEnv(tensor_env(env, **env_kwargs), 1, capture=capture))


def to_gymnasium_vector(
    env: Source,
    num_envs: int,
    *,
    device: str | torch.device | None = None,
    capture: bool = True,
    **env_kwargs: object,
) -> VectorEnv:
    """A tensor env as a `gymnasium.vector` env, which resets in the step after an episode's last.

    The arguments are as for `to_gymnasium`. `device` is where the state lives.
    """
    made, count = tensor_env(env, **env_kwargs), check_count("num_envs", num_envs)
    return VectorView(TensorVectorEnv(made, count, device, capture))
