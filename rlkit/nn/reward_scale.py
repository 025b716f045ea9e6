"""The size of a typical reward, which is the unit that a policy learns in."""

import math

import numpy as np
import torch
from torch import Tensor

from rlkit.nn.precision import KeepsFloat64


class RewardScale(KeepsFloat64):
    """The root mean square of the rewards seen so far that are not zero; 1 until there is one.

    Leaving zeros out keeps a sparse reward near 1 however rare it is. No reward is clipped or
    shifted, so the best policy stays the same.
    """

    totals: Tensor

    def __init__(self) -> None:
        super().__init__()
        # The sum of the squares, their number, and the scale.
        self.register_buffer("totals", torch.tensor([0, 0, 1], dtype=torch.float64))

    def forward(self) -> Tensor:
        return self.totals[2].float()

    def read(self) -> tuple[float, float]:
        """The scale, and the number of rewards behind it."""
        _, count, scale = vars(self)["_buffers"]["totals"].tolist()  # `__getattr__` is slow
        return scale, count

    def observe(self, squares: float, count: float, keep: bool = True) -> float:
        """The scale with what `summarize` gave. Without `keep`, nothing changes."""
        totals = vars(self)["_buffers"]["totals"]
        old_squares, old_count, scale = totals.tolist()
        if 0 < squares < math.inf:  # a reward that is not finite is for the loss to report
            squares, count = old_squares + squares, old_count + count
            scale = math.sqrt(squares / count)
            if keep:
                totals.copy_(torch.from_numpy(np.array([squares, count, scale])))
        return scale


def summarize(rewards: np.ndarray) -> tuple[float, int]:
    """The sum of the squares of `rewards`, and how many are not zero."""
    # `dot` would round by the number of threads that BLAS has.
    return float(np.square(rewards, dtype=np.float64).sum()), int(np.count_nonzero(rewards))
