"""envpool's DogStand as it is published: each action lasts two steps, and the rewards add up."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from pool_env import PoolEnv


class DogStand(gymnasium.Env):
    def __init__(self) -> None:
        self._env = PoolEnv("DogStand-v1", 0)
        size = spaces.flatdim(self._env.observation_space)
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.action_space = spaces.Box(-1, 1, self._env.action_space.shape, np.float32)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Any, ...]:
        super().reset(seed=seed)
        if seed is not None:
            self._env = PoolEnv("DogStand-v1", seed % 2**31)
        return _flat(self._env.reset()[0]), {}

    def step(self, action: np.ndarray) -> tuple[Any, ...]:
        _, first, *_ = self._env.step(action)
        obs, second, *rest = self._env.step(action)
        return _flat(obs), first + second, *rest


def _flat(obs: dict[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(part) for part in obs.values()]).astype(np.float32)
