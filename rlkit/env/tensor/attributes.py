"""The attributes of a tensor env: those that all rows share, and those with a row for each."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.checks import check_optional_count
from rlkit.env.resuming.changes import ChangeTracker
from rlkit.env.rows import detach
from rlkit.env.sharing import SharedEnvError
from rlkit.env.tensor.base import TensorEnv

_IN_USE = "_has_rows"
_FIXED = ("observation_space", "action_space", "per_env", "agents", "device")


def attributes_of(env: TensorEnv) -> dict[str, object]:
    """Its own, and those of its classes."""
    bases = reversed(type(env).__mro__)
    inherited = {k: v for base in bases for k, v in vars(base).items() if not k.startswith("__")}
    return inherited | vars(env)


class Attributes:
    """Gives the attributes that `env.per_env` names a row for each of `count` envs.

    Attributes:
        own: Those tensors, by name. They only ever change in place.
    """

    def __init__(self, env: TensorEnv, count: int) -> None:
        self._env, self._count, name = env, count, type(env).__name__
        if isinstance(env.per_env, str):
            raise TypeError(f"{name}.per_env must list names: write ({env.per_env!r},).")
        if env.per_env and _IN_USE in vars(env):
            raise SharedEnvError(
                f"This {name} already has rows for other envs. Have the function make a new one at "
                "each call."
            )
        if str(env.device) != "cpu":
            raise ValueError(
                f"{name}.device is {env.device}, but rlkit sets that. Build the env on the CPU, "
                "and pass `device` to rlkit.train or make_envs."
            )
        vars(env)["device"] = TensorEnv.device
        self.own: dict[str, Tensor] = {}
        self._copies: dict[str, Tensor] = {}
        for key in env.per_env:
            if not hasattr(env, key):
                raise AttributeError(f"{name}.per_env names {key!r}. Give it a first value.")
            value = _as_tensor(getattr(env, key))
            self.own[key] = value.expand(count, *value.shape).clone()
        vars(env).update({**self.own, _IN_USE: True} if self.own else {})
        self._changes = ChangeTracker([env], [], [*self.own, "device"])

    def get(self, key: str, ids: list[int]) -> list[Any]:
        if key not in self.own:
            return [getattr(self._env, key)] * len(ids)
        values = self.own[key].cpu().numpy()[ids]
        return values.tolist() if values.ndim == 1 else list(values)

    def set(self, key: str, value: object, ids: list[int]) -> None:
        env, name = self._env, type(self._env).__name__
        if key in self.own:
            return self._set_rows(key, _as_tensor(value), ids)
        if key in _FIXED:
            raise ValueError(f"{name}.{key} cannot change once the envs are made.")
        if len(ids) < self._count:
            raise ValueError(
                f"All envs share {name}.{key}, so it cannot be set in some. Name it in `per_env`."
            )
        if key == "max_episode_steps":
            check_optional_count(key, value)
        old = getattr(env, key, None)
        if isinstance(old, Tensor):
            value = _like(_as_tensor(value), old, f"{name}.{key}")
            # The first tensor may be shared with other envs. Refilling a copy needs no new trace.
            is_copy = self._copies.get(key) is old and value.shape == old.shape
            value = self._copies[key] = old.copy_(value) if is_copy else value.clone()
        elif type(old) is float and isinstance(value, int | np.floating):
            value = float(value)  # A float that changes needs no new trace.
        setattr(env, key, value if isinstance(value, Tensor) else detach(value))

    def _set_rows(self, key: str, value: Tensor, ids: list[int]) -> None:
        target, label = self.own[key], f"{type(self._env).__name__}.{key}"
        one = tuple(target.shape[1:])
        if tuple(value.shape) not in (one, (len(ids), *one)):
            raise ValueError(
                f"{label} takes one value of shape {list(one)}, or one for each of the {len(ids)} "
                f"envs, not a value of shape {list(value.shape)}."
            )
        target[ids] = _like(value, target, label)

    def move(self, device: torch.device) -> None:
        """Put the env's tensors and modules on a device, and tell it so."""
        env = self._env
        if device.type == env.device.type == "cpu":
            return
        if isinstance(env, nn.Module):
            env.to(device)
        for key, value in attributes_of(env).items():
            if isinstance(value, Tensor | nn.Module):
                setattr(env, key, value.to(device))
        env.device, self.own = device, {key: getattr(env, key) for key in self.own}

    def saved(self) -> dict[str, Any]:
        """What has changed in the shared attributes since the env was made."""
        return self._changes.read(owns_generators=True)

    def load(self, tree: dict[str, Any]) -> list[str]:
        problems = self._changes.write(tree)
        self.move(self._env.device)
        return problems


def _as_tensor(value: object) -> Tensor:
    """Floats get PyTorch's default precision, unless they are a tensor already."""
    if isinstance(value, Tensor):
        return value.detach()
    tensor = torch.as_tensor(np.array(value))
    return tensor.to(torch.get_default_dtype()) if tensor.is_floating_point() else tensor


def _like(value: Tensor, old: Tensor, label: str) -> Tensor:
    cast = value.to(old)
    if not old.is_floating_point() and not torch.equal(cast.to(value), value):
        raise ValueError(
            f"{label} holds {old.dtype}, as its first value did, so it cannot take {value.tolist()}"
            ". Write the first value as a float."
        )
    return cast
