"""One env of envpool as a Gymnasium env."""

from typing import Any

import gymnasium
import numpy as np


class PoolEnv(gymnasium.Env):
    """For tasks with Dict observations. The seed is the constructor's: envpool takes no other."""

    def __init__(self, task: str, seed: int) -> None:
        import envpool

        self.pool = envpool.make_gymnasium(task, num_envs=1, seed=seed)
        self.observation_space = self.pool.observation_space
        self.action_space = self.pool.action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        return _first(self.pool.reset()[0]), {}

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, _ = self.pool.step(np.asarray(action)[None])
        return _first(obs), float(reward[0]), bool(terminated[0]), bool(truncated[0]), {}

    def close(self) -> None:
        self.pool.close()


def _first(batch: dict[str, np.ndarray]) -> dict[str, Any]:
    return {key: rows[0] for key, rows in batch.items()}
