"""A wrapper that changes how the episodes of a single env end."""

from typing import Any

import gymnasium


class TruncatedAsTerminated(gymnasium.Wrapper):
    """Reports a truncated step as terminated too, so that learners do not bootstrap from it.

    For tasks in which the time limit is part of the task. Put it outside the time limit.
    """

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated or truncated, truncated, info
