"""Stable-Baselines3 with its defaults, on one env, with or without `VecNormalize`.

Dict observations are flattened, as `MultiInputPolicy` would do but for MiniGrid's 7×7 grid, which
it takes for an image that is too small for its CNN.
"""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
from gymnasium.spaces import Box, Dict, flatdim, flatten
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from unseen.catalogue import Row


def learn(row: Row, seed: int, keywords: dict[str, Any]) -> tuple[Callable[[Any], Any], int]:
    """The deterministic policy, and the env steps that were taken."""
    env = row.task.make(seed)
    space = env.observation_space

    def encode(obs: Any) -> Any:
        return flatten(space, obs).astype(np.float32) if isinstance(space, Dict) else obs

    if isinstance(space, Dict):
        flat = Box(-np.inf, np.inf, (flatdim(space),), np.float32)
        env = gymnasium.wrappers.TransformObservation(env, encode, flat)
    envs = DummyVecEnv([lambda: env])
    if row.library == "sb3-normalized":
        envs = VecNormalize(envs, norm_obs=isinstance(envs.observation_space, Box))
    cls = getattr(stable_baselines3, row.algorithm.upper())
    model = cls("MlpPolicy", envs, seed=seed, device="cpu", **keywords).learn(row.steps)
    envs.close()

    def act(obs: Any) -> Any:
        seen = envs.normalize_obs(encode(obs)) if isinstance(envs, VecNormalize) else encode(obs)
        return model.predict(seen, deterministic=True)[0]

    return act, model.num_timesteps
