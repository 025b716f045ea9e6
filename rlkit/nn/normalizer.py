"""Standardising by running statistics."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.utils import RunningMeanStd

CLIP = 10.0
EPSILON = 1e-8
_MAX_RECORDED = 4096


class Normalizer(nn.Module):
    """Standardises by the rows that have been recorded and merged, and clips to ±10.

    Recording changes no output, so the statistics can stay frozen through a rollout.
    """

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, shape: Sequence[int] = ()) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(tuple(shape), dtype=torch.float64))
        self.register_buffer("var", torch.ones(tuple(shape), dtype=torch.float64))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.recorded: list[np.ndarray] = []
        self.pending = RunningMeanStd()

    def forward(self, x: Tensor) -> Tensor:
        scale = (self.var + EPSILON).rsqrt().to(x.dtype)
        return ((x - self.mean.to(x.dtype)) * scale).clamp(-CLIP, CLIP)

    def root_mean_square(self) -> Tensor:
        return (self.var + self.mean.square() + EPSILON).sqrt().float()

    @torch.no_grad()
    def absorb(self, rows: Tensor) -> None:
        """Take in `rows` at once. Unlike `record`, it can be part of a captured step."""
        rows, mean = rows.double(), rows.double().mean(0)
        self.count.add_(len(rows))
        share, shift = len(rows) / self.count.double(), mean - self.mean
        within = (1 - share) * self.var + share * (rows - mean).square().mean(0)
        self.var.copy_(within + share * (1 - share) * shift.square())
        self.mean.add_(share * shift)

    def record(self, rows: np.ndarray) -> None:
        """Keep `rows` for the next merge. The caller must not change them afterwards."""
        self.recorded.append(rows)
        if len(self.recorded) >= _MAX_RECORDED:
            self.pending = self.take_pending()

    def take_pending(self) -> RunningMeanStd:
        """The statistics of the rows that await a merge, which this normaliser then forgets."""
        pending = self.pending
        if self.recorded:
            rows = np.concatenate(self.recorded)
            self.recorded.clear()  # first, so that rows which are refused do not come back
            pending.update(rows)
        vars(self)["pending"] = RunningMeanStd()
        return pending

    def merge(self, other: RunningMeanStd | None = None) -> None:
        """Take in the recorded rows, or the statistics of another's."""
        other = self.take_pending() if other is None else other
        if other.count:
            total, buffers = RunningMeanStd(), (self.mean, self.var, self.count)
            total.mean, total.var = self.mean.cpu().numpy(), self.var.cpu().numpy()
            total.count = int(self.count)
            total.merge(other)
            for buffer, value in zip(buffers, (total.mean, total.var, total.count), strict=True):
                buffer.copy_(torch.from_numpy(np.asarray(value)))
