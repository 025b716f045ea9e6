"""Tensor envs with known answers."""

import numpy as np
import torch
from gymnasium import spaces

from rlkit.env import TensorEnv


class Counter(TensorEnv):
    """Counts from 0 by `stride` times the action. It ends at 3 or more, or after 5 steps."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(2)
    max_episode_steps = 5
    stride = 1.0

    def reset(self, num_envs):
        return {"count": torch.zeros(num_envs)}

    def observe(self, state):
        return state["count"][:, None]

    def step(self, state, action):
        count = state["count"] + self.stride * action
        return {"count": count}, 10 * count, count >= 3


class Corridor(TensorEnv):
    """A Dict observation, a mask, an info, noise, a drawn parameter and one for each env."""

    observation_space = spaces.Dict(at=spaces.Discrete(6), seen=spaces.Box(-9, 9, (2,)))
    action_space = spaces.Discrete(2)
    max_episode_steps = 12
    per_env = ("wins",)
    wins = 0
    prize = 1.0

    def reset(self, num_envs):
        return {"at": torch.randint(5, (num_envs,)), "drawn": {"toll": torch.rand(num_envs)}}

    def observe(self, state):
        seen = torch.stack([state["drawn"]["toll"], torch.rand(len(state["at"]))], dim=1)
        return {"at": state["at"], "seen": seen}

    def action_masks(self, state):
        return torch.stack([state["at"] > 0, state["at"] < 5], dim=1)

    def step(self, state, action):
        # The look-up fails for an illegal move, or for a step after the end.
        state["at"] = torch.arange(6).gather(0, state["at"] + 2 * action - 1)
        won = state["at"] == 5
        self.wins += won
        return state, self.prize * won - 0.1 * state["drawn"]["toll"], won, {"is_success": won}


def changed(base=Counter, **members):
    return type("Changed", (base,), members)
