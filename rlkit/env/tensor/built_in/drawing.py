"""Draws lines and cells for many envs at once."""

import torch
from torch import Tensor

Colour = tuple[int, int, int]
Point = tuple[Tensor | float, Tensor | float]

INK, WOOD, BLUE, RED, GOLD = (
    (40, 40, 48),
    (202, 152, 101),
    (52, 101, 164),
    (204, 60, 60),
    (237, 185, 30),
)
WHITE, GREY = (255, 255, 255), (150, 150, 158)


class Canvas:
    """White images that show `x` and `y`, each from its first to its second bound, with y upwards.

    Attributes:
        images: `[num_envs, height, width, 3]` bytes.
    """

    def __init__(self, rows: int, x: tuple[float, float], y: tuple[float, float]) -> None:
        width = 320
        height = round(width * (y[1] - y[0]) / (x[1] - x[0]))
        self.x = torch.linspace(*x, width)[None, None, :]
        self.y = torch.linspace(y[1], y[0], height)[None, :, None]
        self.images = torch.full((rows, height, width, 3), 255, dtype=torch.uint8)

    def fill(self, inside: Tensor, colour: Colour) -> None:
        self.images[inside.expand(self.images.shape[:3])] = torch.tensor(colour, dtype=torch.uint8)

    def line(self, start: Point, end: Point, radius: float, colour: Colour) -> None:
        """With round ends, so one of no length is a disc."""
        x0, y0, x1, y1 = (torch.as_tensor(each).cpu().reshape(-1, 1, 1) for each in (*start, *end))
        x, y, dx, dy = self.x - x0, self.y - y0, x1 - x0, y1 - y0
        along = ((x * dx + y * dy) / (dx * dx + dy * dy + 1e-12)).clamp(0, 1)
        self.fill(torch.hypot(x - along * dx, y - along * dy) <= radius, colour)


def cells(layers: list[tuple[Tensor, Colour]], ground: Colour = WHITE, side: int = 24) -> Tensor:
    """Grids as images. Each layer marks cells, `[num_envs, rows, columns]`. The last is on top."""
    grid = torch.tensor(ground, dtype=torch.uint8).repeat(*layers[0][0].shape, 1)
    for marked, colour in layers:
        grid[marked.cpu().bool()] = torch.tensor(colour, dtype=torch.uint8)
    images = grid.repeat_interleave(side, 1).repeat_interleave(side, 2)
    images[:, ::side] = images[:, :, ::side] = torch.tensor(ground, dtype=torch.uint8)
    return images
