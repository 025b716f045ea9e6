"""A grid world: fetch the key, open the door, reach the goal."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlkit.checks import check_count
from rlkit.env.tensor.base import State, TensorEnv
from rlkit.env.tensor.built_in import drawing

_PLACES = ("agent", "key", "door", "goal")


class KeyDoor(TensorEnv):
    """A wall with a locked door splits a square room. Each episode has a new layout.

    The agent and the key start left of the wall, and the goal is right of it. The actions go up,
    right, down and left. The agent takes the key by entering its cell, and can then pass the door.
    Only the goal pays: 1, and `info["is_success"]`. The observation has the agent's row and column,
    the way from there to the key (zero once taken), to the door and to the goal, all as shares of
    the room's side; and whether the agent has the key.

    Args:
        size: The cells along a side, at least 4.
    """

    observation_space = spaces.Box(-1.0, 1.0, (9,), np.float32)
    action_space = spaces.Discrete(4)
    max_episode_steps = 100
    metadata = {"render_fps": 8}  # noqa: RUF012

    def __init__(self, size: int = 7, **attributes: object) -> None:
        super().__init__(**attributes)
        self.size = check_count("size", size, least=4)

    def reset(self, num_envs: int) -> State:
        size, draws = self.size, torch.rand(5, num_envs)
        wall = 1 + (draws[0] * (size - 2)).long()
        # Cells are numbered down the columns, so those left of the wall come first.
        left, right = wall * size, (size - 1 - wall) * size
        agent = (draws[1] * left).long()
        key = (agent + 1 + (draws[2] * (left - 1)).long()) % left
        door, goal = left + (draws[3] * size).long(), left + size + (draws[4] * right).long()
        places = {"agent": agent, "key": key, "door": door, "goal": goal}
        state = {name: torch.stack([at % size, at // size], dim=1) for name, at in places.items()}
        return {**state, "has_key": torch.zeros(num_envs, dtype=torch.bool)}

    def observe(self, state: State) -> Tensor:
        agent, has_key = state["agent"], state["has_key"][:, None]
        ways = [(state["key"] - agent) * ~has_key, state["door"] - agent, state["goal"] - agent]
        return torch.cat([torch.cat([agent, *ways], dim=1) / (self.size - 1), has_key], dim=1)

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor, dict[str, Tensor]]:
        down = (action == 2).long() - (action == 0).long()
        right = (action == 1).long() - (action == 3).long()
        ahead = (state["agent"] + torch.stack([down, right], dim=1)).clamp(0, self.size - 1)
        at_door = ahead == state["door"]
        is_blocked = at_door[:, 1] & ~(at_door[:, 0] & state["has_key"])
        agent = torch.where(is_blocked[:, None], state["agent"], ahead)
        has_key = state["has_key"] | (agent == state["key"]).all(dim=1)
        arrived = (agent == state["goal"]).all(dim=1)
        state = {**state, "agent": agent, "has_key": has_key}
        return state, arrived.float(), arrived, {"is_success": arrived}

    def render(self, state: State) -> Tensor:
        line = torch.arange(self.size, device=self.device)
        rows, columns = ({k: line == state[k][:, i, None] for k in _PLACES} for i in range(2))
        at = {name: rows[name][:, :, None] & columns[name][:, None, :] for name in _PLACES}
        wall = columns["door"][:, None, :].expand_as(at["door"])
        key = at["key"] & ~state["has_key"][:, None, None]
        things = [(wall, drawing.INK), (at["door"], drawing.WOOD), (key, drawing.GOLD)]
        return drawing.cells([*things, (at["goal"], drawing.BLUE), (at["agent"], drawing.RED)])
