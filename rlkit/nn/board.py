"""The network for boards, `cnn="board"`."""

import torch
from torch import Tensor, nn

_REACH = 3
_FILTERS, _FEATURES = 32, 16


class BoardNetwork(nn.Module):
    """Applies one small network to the 7 by 7 cells around each cell of a board's planes.

    There are no strides, so what is learnt of one place holds for every other. A move may name a
    row, a column or a cell, so it gives the maxima along each row and column, and one feature of
    each cell.

    Attributes:
        emphasis: Scales the window's weights, and so how fast they learn. A cell's neighbours
            count most, and then the cells in a straight or diagonal line with it.
    """

    emphasis: Tensor

    def __init__(self, planes: int) -> None:
        super().__init__()
        across = torch.arange(-_REACH, _REACH + 1).abs()
        down = across[:, None]
        far = torch.where((across == down) | (across * down == 0), 1.5, 0.5)
        emphasis = torch.where(across.maximum(down) <= 1, 3.0, far)
        self.register_buffer("emphasis", emphasis, persistent=False)
        self.window = nn.Conv2d(planes + 1, _FILTERS, len(across))
        self.cell = nn.Linear(_FILTERS, _FEATURES)

    def forward(self, board: Tensor) -> Tensor:
        # One more plane tells an empty cell from the zeros beyond the edge.
        planes = torch.stack([*board.unbind(dim=1), 1 - board.amax(dim=1)], dim=-1).movedim(-1, 1)
        weight = self.window.weight * self.emphasis
        seen = nn.functional.conv2d(planes, weight, self.window.bias, padding=_REACH)
        cells = self.cell(seen.movedim(1, -1).relu())
        parts = cells.amax(dim=1), cells.amax(dim=2), cells[..., 0]
        return torch.cat([part.flatten(1) for part in parts], dim=1)
