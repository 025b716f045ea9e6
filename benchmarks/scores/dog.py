"""envpool's DogStand as it is published: each action lasts two steps, and the rewards add up."""

from typing import Any

import envpool
import gymnasium
import numpy as np
from gymnasium import spaces


class DogStand(gymnasium.Env):
    def __init__(self) -> None:
        self._pool = envpool.make_gymnasium("DogStand-v1", num_envs=1)
        size = spaces.flatdim(self._pool.observation_space)
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.action_space = spaces.Box(-1, 1, self._pool.action_space.shape, np.float32)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Any, ...]:
        super().reset(seed=seed)
        if seed is not None:  # a pool takes a seed only when it is made
            self._pool = envpool.make_gymnasium("DogStand-v1", num_envs=1, seed=seed % 2**31)
        return _flat(self._pool.reset()[0]), {}

    def step(self, action: np.ndarray) -> tuple[Any, ...]:
        _, first, *_ = self._pool.step(action[None])
        obs, second, terminated, truncated, _ = self._pool.step(action[None])
        return _flat(obs), float(first[0] + second[0]), bool(terminated[0]), bool(truncated[0]), {}


def _flat(obs: dict[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([part.ravel() for part in obs.values()]).astype(np.float32)
