"""Small envs whose reward is too rare to be found by acting at random."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.checks import check_count
from rlkit.testing.strict_env import StrictEnv, Transition

_MAZE = (
    "S....#.....",
    ".....#.....",
    "...........",
    ".....#.....",
    ".....#.....",
    "########.##",
    ".....#.....",
    ".....#.....",
    "...........",
    ".....#.....",
    "G....#.....",
)
_MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))


class BitFlipEnv(StrictEnv):
    """Flip one of `bits` bits in each step, to match a random goal (Andrychowicz et al. 2017).

    Each step that does not reach the goal costs 1, and after `bits` steps the episode is cut. So a
    failure returns `-bits`, and the best mean return is about `1 - bits / 2`.
    """

    def __init__(self, *, bits: int = 15) -> None:
        self.bits = check_count("bits", bits, 1)
        self.action_space = spaces.Discrete(bits)
        self.observation_space = spaces.Dict(
            achieved_goal=spaces.MultiBinary(bits), desired_goal=spaces.MultiBinary(bits)
        )

    def compute_reward(
        self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: object = None
    ) -> Any:
        """For one pair of goals, or for each row."""
        return np.all(achieved_goal == desired_goal, axis=-1) - 1.0

    def _start(self) -> tuple[Any, dict[str, Any]]:
        while True:
            self._state, self._goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
            if (self._state != self._goal).any():
                return self._observe(), {}

    def _advance(self, action: int, step: int) -> Transition:
        self._state[action] ^= 1
        reward = float(self.compute_reward(self._state, self._goal))
        return self._observe(), reward, reward == 0, reward < 0 and step == self.bits, {}

    def _observe(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self._state.copy(), "desired_goal": self._goal.copy()}


class MazeEnv(StrictEnv):
    """Four rooms in a row, on a grid of 11 by 11. The far corner, 26 moves away, pays 1.

    It observes the number of its cell, and moves up, right, down or left. The episode ends at that
    corner, or is cut after `length` steps.
    """

    best_return = 1.0

    def __init__(self, *, length: int = 50) -> None:
        self.length = check_count("length", length, 1)
        self.action_space = spaces.Discrete(len(_MOVES))
        self.observation_space = spaces.Discrete(len(_MAZE) * len(_MAZE[0]))

    def _start(self) -> tuple[Any, dict[str, Any]]:
        self._place = 0, 0
        return self._cell(), {}

    def _advance(self, action: int, step: int) -> Transition:
        row, column = (at + move for at, move in zip(self._place, _MOVES[action], strict=True))
        if 0 <= row < len(_MAZE) and 0 <= column < len(_MAZE[0]) and _MAZE[row][column] != "#":
            self._place = row, column
        won = _MAZE[self._place[0]][self._place[1]] == "G"
        return self._cell(), float(won), won, not won and step == self.length, {}

    def _cell(self) -> np.int64:
        return np.int64(self._place[0] * len(_MAZE[0]) + self._place[1])
