"""Connect Four, for two agents."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlkit.env.tensor.base import State, TensorEnv
from rlkit.env.tensor.built_in import drawing

ROWS, COLUMNS = 6, 7


def has_four(discs: Tensor) -> Tensor:
    """For boolean boards `[..., rows, columns]`: whether four are in a line."""
    found = []
    for down, right in ((0, 1), (1, 0), (1, 1), (1, -1)):
        height, width, left = ROWS - 3 * down, COLUMNS - 3 * abs(right), 3 * (right < 0)
        a, b, c, d = (
            discs.narrow(-2, n * down, height).narrow(-1, left + n * right, width) for n in range(4)
        )
        found.append((a & b & c & d).flatten(-2).any(dim=-1))
    return found[0] | found[1] | found[2] | found[3]


class ConnectFour(TensorEnv):
    """Drop a disc into a column that is not full. Four in a line pay 1, and cost the other 1.

    The observation has a plane for the discs of the agent on turn, and one for the other's. Row 0
    is the top.
    """

    agents = ("player_0", "player_1")
    observation_space = spaces.Box(0.0, 1.0, (2, ROWS, COLUMNS), np.float32)
    action_space = spaces.Discrete(COLUMNS)
    metadata = {"render_fps": 2}  # noqa: RUF012

    def reset(self, num_envs: int) -> State:
        discs = torch.zeros(num_envs, 2, ROWS, COLUMNS, dtype=torch.bool)
        return {"discs": discs, "turn": torch.zeros(num_envs, dtype=torch.int64)}

    def observe(self, state: State) -> Tensor:
        is_first = (state["turn"] == 0)[:, None, None, None]
        return torch.where(is_first, state["discs"], state["discs"].flip(1))

    def action_masks(self, state: State) -> Tensor:
        return ~state["discs"][:, :, 0].any(dim=1)

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        """A move into a full column loses."""
        line = torch.arange(COLUMNS, device=action.device)
        is_mover, column = line[:2] == state["turn"][:, None], line == action[:, None]
        height = (state["discs"] & column[:, None, None, :]).sum(dim=(1, 2, 3))
        cell = (line[:ROWS] == (ROWS - 1 - height)[:, None])[:, :, None] & column[:, None, :]
        discs = state["discs"] | (is_mover[:, :, None, None] & cell[:, None])
        outcome = has_four(discs).any(dim=1).float() - (height == ROWS).float()
        is_full = discs[:, :, 0].any(dim=1).all(dim=1)
        reward = torch.where(is_mover, outcome[:, None], -outcome[:, None])
        return {"discs": discs, "turn": 1 - state["turn"]}, reward, (outcome != 0) | is_full

    def render(self, state: State) -> Tensor:
        first, second = state["discs"].unbind(dim=1)
        layers = [(~(first | second), drawing.WHITE), (first, drawing.RED), (second, drawing.GOLD)]
        return drawing.cells(layers, ground=drawing.BLUE, side=40)
