"""Drives a `gymnasium.vector` env with NumPy's arrays, also if it works in torch tensors."""

import sys
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from rlkit.spaces import object_array, unstack
from rlkit.spaces.columns import keyed, map_parts
from rlkit.spaces.tensors import array_of, is_tensor


class ArrayDriver:
    """An env whose reset observes tensors gets its actions as tensors, on the same device."""

    def __init__(self, venv: VectorEnv) -> None:
        self._venv = venv
        self._device: Any = None

    def reset(self, **kwargs: Any) -> tuple[Any, Any]:
        is_gymnasiums = type(self._venv.unwrapped).__module__.startswith("gymnasium.")
        if self._device is not None and "reset_mask" in (options := kwargs.get("options") or {}):
            mask = options["reset_mask"]
            options["reset_mask"] = mask if is_gymnasiums else self._tensor(mask)
        obs, info = self._venv.reset(**kwargs)
        map_parts(self._note_device, obs)
        return (obs, info) if self._device is None else map_parts(_array, (obs, info))

    def step(self, actions: object) -> tuple[Any, ...]:
        if self._device is None:
            return self._venv.step(actions)
        *results, info = map_parts(_array, self._venv.step(map_parts(self._tensor, actions)))
        final = info.get("final_obs") if isinstance(info, dict) else None
        if isinstance(final, dict | tuple):  # Batched, where Gymnasium's own have an item per env.
            space = self._venv.single_observation_space
            info["final_obs"] = object_array(unstack(keyed(final, space), space))
        return *results, info

    def _note_device(self, value: Any) -> None:
        if is_tensor(value):
            self._device = value.device

    def _tensor(self, array: object) -> Any:
        return sys.modules["torch"].tensor(array, device=self._device)


def _array(value: Any) -> Any:
    """A copy, since such envs often fill the same tensors at every step."""
    if not is_tensor(value):
        return value
    array = array_of(value)
    return np.array(array, np.float32 if array.dtype == np.float16 else None)
