"""Knows tensor envs, and the ids of the built-in ones, without importing torch."""

import copy
import importlib
from types import ModuleType
from typing import Any

from rlkit.spelling import suggestion

PREFIX = "tensor:"
CLASSES = {
    "Acrobot-v1": "acrobot:Acrobot",
    "Breakout-v0": "breakout:Breakout",
    "CartPole-v1": "cartpole:CartPole",
    "ConnectFour-v0": "connect_four:ConnectFour",
    "KeyDoor-v0": "key_door:KeyDoor",
    "MountainCar-v0": "mountain_car:MountainCar",
    "MountainCarContinuous-v0": "mountain_car:MountainCarContinuous",
    "Pendulum-v1": "pendulum:Pendulum",
}
"""For each id after the prefix, its module in `rlkit.env.tensor.built_in` and its class."""


def is_id(env: object) -> bool:
    return isinstance(env, str) and env.startswith(PREFIX)


def task(env_id: str) -> str:
    """The key of `CLASSES` that an id names, with or without its version.

    Raises:
        ValueError: If there is none.
    """
    name = env_id.removeprefix(PREFIX)
    for known in CLASSES:
        if name in (known, known.rpartition("-v")[0]):
            return known
    ids = [PREFIX + known for known in CLASSES]
    hint = suggestion(PREFIX + name, ids) or f" There are {', '.join(ids)}."
    raise ValueError(f"No tensor env has the id {env_id!r}.{hint}")


def is_tensor_env(env: object) -> bool:
    """Whether it is an instance of `TensorEnv`."""
    return names_one(type(env))


def names_one(env: object) -> bool:
    """Whether it is the id or the class of a tensor env."""
    bases = env.__mro__ if isinstance(env, type) else ()
    return is_id(env) or any(cls.__module__ == "rlkit.env.tensor.base" for cls in bases)


def is_tensor_vector(envs: object) -> bool:
    """Whether it is a `TensorVectorEnv`."""
    return any(cls.__module__ == "rlkit.env.tensor.vector" for cls in type(envs).__mro__)


def is_tensor_view(env: object) -> bool:
    """Whether it shows a tensor env as one of Gymnasium's."""
    return type(env).__module__ == "rlkit.env.tensor.views"


def as_maker(env: object) -> Any:
    """For an instance of `TensorEnv`, a function that copies it. All else stays as it is."""
    if not is_tensor_env(env):
        return env
    model = copy.deepcopy(env)

    def make(**env_kwargs: object) -> object:
        return making().tensor_env(model, **env_kwargs)

    make.__name__, make.__qualname__ = type(env).__name__, type(env).__qualname__
    make.__module__ = type(env).__module__
    return make


def as_single(env: object) -> Any:
    """For an instance of `TensorEnv`, a Gymnasium env of one row. All else stays as it is."""
    return making().single_env(env) if is_tensor_env(env) else env


def making() -> ModuleType:
    """`rlkit.env.tensor.making`, which imports torch."""
    return importlib.import_module("rlkit.env.tensor.making")
