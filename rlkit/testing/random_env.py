"""An env for any pair of spaces, to test that data flows and that actions are legal."""

import copy
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from rlkit.checks import check_count, check_number
from rlkit.spaces import ActionCodec, Columns, Padder, stack
from rlkit.spaces.action import MASK_KEYS
from rlkit.spaces.masks import COUNTED, NONE
from rlkit.testing.strict_env import StrictEnv, Transition, check_choice


class RandomEnv(StrictEnv):
    """Random observations and rewards. An action outside the space or the mask is a ValueError.

    An episode terminates at each step with `termination_probability`, and is truncated after
    `length` steps.

    `mask` is where a random action mask goes, under `mask_key`. In the observation it joins a Dict,
    and any other space moves to the key "obs" of a new Dict. It has one flag for each option of
    each discrete choice. With `blank_final_mask` it is all false once the episode is over.
    A `Pick` must name an element that is there. Graphs have 1 to 6 nodes.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        length: int = 10,
        termination_probability: float = 0.1,
        mask: Literal["obs", "info"] | None = None,
        mask_key: Literal["action_mask", "mask"] = "action_mask",
        blank_final_mask: bool = False,
    ) -> None:
        for space in (observation_space, action_space):
            if not isinstance(space, spaces.Space):
                raise TypeError(f"RandomEnv takes two Gymnasium spaces, not {space!r}.")
        check_choice("mask", mask, ("obs", "info", None))
        check_choice("mask_key", mask_key, MASK_KEYS)
        if mask is None and (blank_final_mask or mask_key != "action_mask"):
            raise ValueError("mask_key and blank_final_mask need mask='obs' or mask='info'.")
        self.length = check_count("length", length, 1)
        self.termination_probability = check_number(
            "termination_probability", termination_probability, 0, 1
        )
        self.mask, self.mask_key, self.blank_final_mask = mask, mask_key, blank_final_mask
        # Copies, because spaces hold generators and several envs may be given the same ones.
        self.action_space = copy.deepcopy(action_space)
        self.observation_space = copy.deepcopy(observation_space)
        if mask is not None:
            self._codec = ActionCodec(self.action_space)
            if not self._codec.mask_size:
                raise ValueError(f"A mask needs Discrete or MultiDiscrete actions: {action_space}.")
        if mask == "obs":
            space = self.observation_space
            parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {"obs": space}
            parts[mask_key] = spaces.MultiBinary(self._codec.mask_size)
            self.observation_space = spaces.Dict(list(parts.items()))
        self._padder = Padder.if_needed(None, self.observation_space, self.action_space, NONE)
        if self._padder is not None:
            self._codec = ActionCodec(self.action_space)
        # Private, so that a caller who samples the observation space cannot change an episode.
        self._sampler = copy.deepcopy(self.observation_space)

    def _start(self) -> tuple[Any, dict[str, Any]]:
        self._sampler.seed(int(self.np_random.integers(2**31)))
        return self._observe(done=False)

    def _advance(self, action: object, step: int) -> Transition:
        is_checked = self.mask or self._padder
        if is_checked and not self._legal[self._options(stack([action], self.action_space))].all():
            legal = self._legal.astype(int)
            raise ValueError(f"The action {action!r} is illegal under the mask {legal}.")
        terminated = bool(self.np_random.random() < self.termination_probability)
        truncated = step == self.length and not terminated
        obs, info = self._observe(terminated or truncated)
        return obs, float(self.np_random.uniform(-1, 1)), terminated, truncated, info

    def _observe(self, done: bool) -> tuple[Any, dict[str, Any]]:
        obs, info, there = self._sample(self._sampler), dict[str, Any](), None
        if self._padder is not None:
            self._padder.widths.clear()
            there = self._padder(stack([obs], self._sampler), {})[1][COUNTED]
            self._legal = there[0]
        if self.mask is not None:
            self._legal = self.np_random.random(self._codec.mask_size) < 0.5
            self._legal[self._options(self._codec.sample(self.np_random, 1, there))] = True
            self._legal &= True if there is None else there[0]
            if done and self.blank_final_mask:
                self._legal[:] = False
            (obs if self.mask == "obs" else info)[self.mask_key] = self._legal.astype(np.int8)
        return obs, info

    def _sample(self, space: spaces.Space) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: self._sample(part) for key, part in space.spaces.items()}
        if isinstance(space, spaces.Graph):  # which by itself always has ten nodes
            return space.sample(num_nodes=int(self.np_random.integers(1, 7)))
        return space.sample()

    def _options(self, actions: Columns) -> np.ndarray:
        """Where in the mask the choices of one action are, given as columns of one row."""
        return self._codec.places(self._codec.from_env(actions), self._codec.mask_size)
