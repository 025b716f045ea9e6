"""The base of the test envs, which raise on every misuse that a real env might let pass."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

Transition = tuple[Any, float, bool, bool, dict[str, Any]]


class StrictEnv(gymnasium.Env):
    """Checks actions and the order of calls. Subclasses draw only from `np_random`."""

    steps: int | None = None
    """Steps taken in this episode; None when no episode is running."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if options:
            raise ValueError(f"{type(self).__name__}.reset takes no options, but got {options}.")
        super().reset(seed=seed)
        self.steps = 0
        return self._start()

    def step(self, action: object) -> Transition:
        if self.steps is None:
            raise RuntimeError(f"{type(self).__name__} has no episode running: reset it first.")
        if not _contains(self.action_space, action):
            raise ValueError(f"The action {action!r} is not in {self.action_space}.")
        obs, reward, terminated, truncated, info = self._advance(action, self.steps + 1)
        self.steps = None if terminated or truncated else self.steps + 1
        return obs, reward, terminated, truncated, info

    def _start(self) -> tuple[Any, dict[str, Any]]:
        raise NotImplementedError

    def _advance(self, action: Any, step: int) -> Transition:
        """Take step number `step` of the episode, counting from 1."""
        raise NotImplementedError


def _contains(space: spaces.Space, action: Any) -> bool:
    """As `space.contains`, which warns about anything but an array for a Box, even a scalar."""
    if isinstance(space, spaces.Dict):
        has_keys = isinstance(action, dict) and action.keys() == space.spaces.keys()
        return has_keys and all(_contains(space[key], action[key]) for key in action)
    if isinstance(space, spaces.Tuple):
        has_parts = isinstance(action, tuple | list) and len(action) == len(space)
        return has_parts and all(map(_contains, space.spaces, action))
    if isinstance(space, spaces.Box) and not isinstance(action, np.ndarray):
        array, is_python = np.asarray(action), not isinstance(action, np.generic)
        # Python's numbers have no width to get wrong.
        can_cast = is_python and np.can_cast(array.dtype, space.dtype, "same_kind")
        action = array.astype(space.dtype) if can_cast else array
    try:
        return bool(space.contains(action))
    except OverflowError:
        return False


def check_choice(name: str, value: object, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}.")
