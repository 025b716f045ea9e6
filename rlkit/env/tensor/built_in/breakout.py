"""A small Breakout, on a grid of 10 by 10 cells."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlkit.env.tensor.base import State, TensorEnv
from rlkit.env.tensor.built_in import drawing

SIDE, BRICK_ROWS = 10, 3
LAST = SIDE - 1


class Breakout(TensorEnv):
    """Keep a ball in play with a paddle, which stays, goes left or goes right. A brick pays 1.

    Rows 1 to 3 are bricks, and the paddle is one cell of the bottom row. The ball moves a cell
    diagonally at each step, and starts downwards from a random column of row 4. It is mirrored at
    the sides and the top. A brick in its way breaks, and so the ball turns and stays in its row;
    the paddle turns it likewise, if it is in the ball's way or right below it, and in the second
    case also sends it back the way it came. The episode ends when the ball enters the bottom row.
    A cleared wall is rebuilt when the paddle next returns the ball.

    The observation has a plane each for the paddle, the ball, the cell that the ball would have
    come from, and the bricks.
    """

    observation_space = spaces.Box(0.0, 1.0, (4, SIDE, SIDE), np.float32)
    action_space = spaces.Discrete(3)
    max_episode_steps = 1000
    metadata = {"render_fps": 15}  # noqa: RUF012

    def reset(self, num_envs: int) -> State:
        start = torch.randint(2 * SIDE, (num_envs,))
        return {
            "paddle": torch.full((num_envs,), SIDE // 2),
            "x": start // 2,
            "y": torch.full((num_envs,), BRICK_ROWS + 1),
            "dx": start % 2 * 2 - 1,
            "dy": torch.ones(num_envs, dtype=torch.int64),
            "bricks": torch.ones(num_envs, BRICK_ROWS, SIDE, dtype=torch.bool),
        }

    def observe(self, state: State) -> Tensor:
        x, y = state["x"], state["y"]
        behind = (x - state["dx"]).clamp(0, LAST), (y - state["dy"]).clamp(0, LAST)
        bricks = torch.nn.functional.pad(state["bricks"], (0, 0, 1, LAST - BRICK_ROWS))
        paddle = _plane(state["paddle"], torch.full_like(y, LAST))
        return torch.stack([paddle, _plane(x, y), _plane(*behind), bricks], dim=1)

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        paddle = (state["paddle"] + (action == 2).long() - (action == 1).long()).clamp(0, LAST)
        x, y, dx, dy = state["x"], state["y"], state["dx"], state["dy"]
        dx = torch.where((x + dx < 0) | (x + dx > LAST), -dx, dx)
        dy = torch.where(y + dy < 0, -dy, dy)
        broken = state["bricks"] & _plane(x + dx, y + dy)[:, 1 : 1 + BRICK_ROWS]
        breaks = broken.flatten(1).any(dim=1)
        from_below = (y + dy == LAST) & (paddle == x)
        returned = from_below | ((y + dy == LAST) & (paddle == x + dx))
        dx, turns = torch.where(from_below, -dx, dx), breaks | returned
        bricks = state["bricks"] & ~broken
        is_rebuilt = returned & ~bricks.flatten(1).any(dim=1)
        state = {
            "paddle": paddle,
            "x": (x + dx).clamp(0, LAST),
            "y": torch.where(turns, y, y + dy),
            "dx": dx,
            "dy": torch.where(turns, -dy, dy),
            "bricks": bricks | is_rebuilt[:, None, None],
        }
        return state, breaks.float(), state["y"] == LAST

    def render(self, state: State) -> Tensor:
        paddle, ball, _, bricks = self.observe(state).unbind(dim=1)
        return drawing.cells([(bricks, drawing.WOOD), (paddle, drawing.INK), (ball, drawing.RED)])


def _plane(x: Tensor, y: Tensor) -> Tensor:
    """`[num_envs, rows, columns]`, true in one cell."""
    line = torch.arange(SIDE, device=x.device)
    return (line == y[:, None])[:, :, None] & (line == x[:, None])[:, None, :]
