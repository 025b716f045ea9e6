"""CartPole with infos, a Dict observation and a mask, and its twin that does not return them.

Both do the same work and give a network the same four inputs, so that what one costs more than the
other is rlkit's.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv


class RichCartPole(CartPoleEnv):
    def __init__(self, plain: bool = False, render_mode: str | None = None) -> None:
        super().__init__(render_mode=render_mode)
        self.plain, self.legal = plain, np.ones(2, np.int8)
        if not plain:
            high = self.observation_space.high
            parts = {"cart": high[:2], "pole": high[2:]}
            self.observation_space = spaces.Dict({k: spaces.Box(-v, v) for k, v in parts.items()})

    def _shown(self, obs: np.ndarray) -> tuple[Any, dict[str, Any]]:
        position, _, angle, _ = obs.tolist()
        parts = {"cart": obs[:2], "pole": obs[2:]}
        info = {"distance": abs(position), "side": int(position > 0), "upright": abs(angle) < 0.1}
        info["action_mask"] = self.legal.copy()
        return (obs, {}) if self.plain else (parts, info)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self._shown(super().reset(seed=seed, options=options)[0])

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, _ = super().step(action)
        obs, info = self._shown(obs)
        return obs, reward, terminated, truncated, info


gymnasium.register("RichCartPole-v0", RichCartPole, max_episode_steps=500)
