"""What the problems written for this benchmark have in common."""

from typing import Any

import gymnasium
import numpy as np

Observation = np.ndarray | dict[str, Any]


class Problem(gymnasium.Env):
    """A process with no end of its own, cut off after `horizon` steps, and a good policy for it."""

    horizon: int

    def start(self) -> None:
        """Draw the first state."""
        raise NotImplementedError

    def advance(self, action: Any) -> float:
        """Take one step, and return its reward."""
        raise NotImplementedError

    def observe(self) -> Observation:
        raise NotImplementedError

    @classmethod
    def good_action(cls, obs: Observation) -> Any:
        """The policy that scores 1. It sees only what a learner sees."""
        raise NotImplementedError

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps = 0
        self.start()
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        reward = self.advance(action)
        self.steps += 1
        return self.observe(), reward, False, self.steps >= self.horizon, {}


def clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
