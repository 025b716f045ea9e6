"""Stable-Baselines3 with its defaults, on one env, with or without `VecNormalize`.

Observations reach it as flat float32 vectors, with Discrete parts one-hot, as its own policies
encode them. Left as they are, it takes MiniGrid's 7×7 grid for an image, and its DQN fails on
Discrete observations under `VecNormalize`.
"""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
from gymnasium.spaces import Box, flatdim, flatten
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from unseen.catalogue import Row


def learn(row: Row, seed: int, keywords: dict[str, Any]) -> tuple[Callable[[Any], Any], int]:
    """The deterministic policy, and the env steps that were taken."""
    env = row.task.make(seed)
    space = env.observation_space

    def encode(obs: Any) -> Any:
        return flatten(space, obs).astype(np.float32)

    flat = Box(-np.inf, np.inf, (flatdim(space),), np.float32)
    env = gymnasium.wrappers.TransformObservation(env, encode, flat)
    envs = DummyVecEnv([lambda: env])
    if row.library == "sb3-normalized":
        envs = VecNormalize(envs)
    cls = getattr(stable_baselines3, row.algorithm.upper())
    model = cls("MlpPolicy", envs, seed=seed, device="cpu", **keywords).learn(row.steps)
    envs.close()

    def act(obs: Any) -> Any:
        seen = envs.normalize_obs(encode(obs)) if isinstance(envs, VecNormalize) else encode(obs)
        return model.predict(seen, deterministic=True)[0]

    return act, model.num_timesteps
