"""Wrappers of single envs: discrete actions, and time limits that end the task."""

import functools
import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlkit.env import masks
from rlkit.env.layers import wrapper_chain


class ContinuousToDiscrete(gymnasium.ActionWrapper):
    """Offers `action_per_dim` evenly spaced values on each axis of a Box, as a MultiDiscrete.

    Raises:
        TypeError: If the env's actions are not a bounded Box.
        ValueError: If a count is below 2, or there is not one for each axis.
    """

    def __init__(self, env: gymnasium.Env, action_per_dim: int | list[int]) -> None:
        super().__init__(env)
        box = env.action_space
        if not isinstance(box, spaces.Box) or not box.is_bounded():
            raise TypeError(f"ContinuousToDiscrete needs a bounded Box of actions, not {box}.")
        counts = np.asarray(action_per_dim)
        if counts.dtype.kind not in "iu" or counts.shape not in ((), box.shape) or counts.min() < 2:
            raise ValueError(
                "action_per_dim must be an integer of at least 2, or one for each entry of the "
                f"shape {box.shape}; got {action_per_dim!r}."
            )
        self._box = box
        self._counts = np.broadcast_to(counts, box.shape).astype(np.int64)
        self.action_space = spaces.MultiDiscrete(self._counts)

    def action(self, action: int | np.ndarray) -> np.ndarray:
        """The Box action for a choice, or for each of a batch of choices."""
        choice = np.asarray(action)
        fits = choice.shape[choice.ndim - self._counts.ndim :] == self._counts.shape
        if not fits or not ((choice >= 0) & (choice < self._counts) & (choice % 1 == 0)).all():
            raise ValueError(f"The action {action} is not in {self.action_space}.")
        share = choice / (self._counts - 1)
        value = self._box.low * (1 - share) + self._box.high * share
        return (value if self._box.low.dtype.kind == "f" else value.round()).astype(self._box.dtype)


class MultiDiscreteToDiscrete(gymnasium.ActionWrapper):
    """Numbers all combinations of a MultiDiscrete, the last axis changing fastest."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        if not isinstance(env.action_space, spaces.MultiDiscrete):
            raise TypeError(
                f"MultiDiscreteToDiscrete needs MultiDiscrete actions, not {env.action_space}."
            )
        self._multi = env.action_space
        self._total = math.prod(self._multi.nvec.ravel().tolist())
        if self._total >= 2**63:
            raise ValueError(f"{self._multi} has too many combinations for one Discrete space.")
        self.action_space = spaces.Discrete(self._total)
        if (inner := masks.find_method(wrapper_chain(env))) is not None:
            self._inner_masks, self.action_masks = inner, self._combined_masks

    def _combined_masks(self) -> np.ndarray:
        """A combination is legal if each of its choices is."""
        flat = np.concatenate([np.ravel(part) for part in self._inner_masks()])
        parts = np.split(flat.astype(bool), np.cumsum(self._multi.nvec.ravel())[:-1])
        return functools.reduce(np.logical_and.outer, parts).ravel()

    def action(self, action: int | np.ndarray) -> np.ndarray:
        """The combination with this number, or with each of a batch of numbers."""
        number = np.asarray(action)
        if not ((number >= 0) & (number < self._total) & (number % 1 == 0)).all():
            raise ValueError(f"The action {action} is not in {self.action_space}.")
        digits = np.unravel_index(number.astype(np.int64), self._multi.nvec.ravel())
        choices = np.stack(digits, axis=-1).reshape(number.shape + self._multi.nvec.shape)
        return (choices + self._multi.start).astype(self._multi.dtype)


class TruncatedAsTerminated(gymnasium.Wrapper):
    """Reports a truncated step as terminated too, so that learners do not bootstrap from it.

    For tasks in which the time limit is part of the task. Put it outside the time limit.
    """

    def step(self, action: object) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated or truncated, truncated, info
