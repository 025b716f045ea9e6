"""Standardising by running statistics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.capture import across
from rlkit.nn.precision import KeepsFloat64, beside, in_float64
from rlkit.utils import RunningMeanStd

CLIP = 10.0
# Only so that nothing is divided by zero. A larger one would be a unit below which inputs vanish.
EPSILON = 1e-30
_MAX_RECORDED = 4096
_MAX_RECORDED_BYTES = 2**26
_MERGED_SHARE = 64


class Normalizer(KeepsFloat64):
    """Standardises by the rows that have been recorded and merged, and clips to ±10.

    Recording changes no output, so the statistics can stay frozen through a rollout. Along an
    axis where `shape` is 1, such as the sides of an image, all entries share their statistics.
    Within an update of several learners, a merge takes in the rows of them all.
    """

    per_learner = ("recorded", "pending", "follows_buffer")
    _version = 2
    _unsaved = ("_rows",)

    mean: Tensor
    var: Tensor
    count: Tensor
    _rows: int

    def __init__(self, shape: Sequence[int] = ()) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(tuple(shape), dtype=torch.float64))
        self.register_buffer("var", torch.ones(tuple(shape), dtype=torch.float64))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.recorded: list[np.ndarray] = []
        self.pending = RunningMeanStd()
        self.epsilon = EPSILON
        self.follows_buffer = False
        self._after_load()

    def _after_load(self) -> None:
        vars(self)["_rows"] = sum(map(len, self.recorded))

    def _migrate(self, state: dict[str, Any], version: int) -> None:
        state.update(epsilon=1e-8, follows_buffer=False)

    def forward(self, x: Tensor) -> Tensor:
        # A spread below float32's resolution at the mean is rounding, as in a constant input.
        floor = self.epsilon + (2**-23 * self.mean).square()
        scale = beside((self.var + floor).rsqrt().to(x.dtype), x)
        return ((x - beside(self.mean.to(x.dtype), x)) * scale).clamp(-CLIP, CLIP)

    def root_mean_square(self) -> Tensor:
        return (self.var + self.mean.square() + self.epsilon).sqrt().float()

    @torch.no_grad()
    def absorb(self, rows: Tensor) -> None:
        """Take in `rows` at once. Unlike `record`, it can be part of a captured step."""
        rows, mean = in_float64(rows), across.mean(in_float64(rows).mean(0))
        self.count.add_(count := len(rows) * across.count())
        share, shift = count / in_float64(self.count), mean - self.mean
        within = (1 - share) * self.var + share * across.mean((rows - mean).square().mean(0))
        self.var.copy_(within + share * (1 - share) * shift.square())
        self.mean.add_(share * shift)

    def record(self, rows: np.ndarray) -> None:
        """Keep `rows` for the next merge. The caller must not change them afterwards."""
        self.recorded.append(rows)
        vars(self)["_rows"] += len(rows)  # past `__setattr__`, which is slow
        calls = len(self.recorded)
        if calls >= _MAX_RECORDED or calls * rows.nbytes >= _MAX_RECORDED_BYTES:
            self.pending = self.take_pending()

    def waiting(self) -> int:
        """How many rows await a merge."""
        return self.pending.count + self._rows

    def merge_if_due(self) -> None:
        """Merge once enough rows wait to move the statistics. Frequent merges cost much time."""
        waiting = across.total(self.pending.count + self._rows)
        if waiting * _MERGED_SHARE >= vars(self)["_buffers"]["count"].item():
            self.merge()

    def take_pending(self) -> RunningMeanStd:
        """The statistics of the rows that await a merge, which this normaliser then forgets."""
        pending = self.pending
        if self.recorded:
            rows = np.concatenate(self.recorded)
            self.recorded.clear()  # first, so that rows which are refused do not come back
            vars(self)["_rows"] = 0
            pending.update(self._pooled(rows))
        vars(self)["pending"] = RunningMeanStd()
        return pending

    def moments_of(self, rows: np.ndarray) -> RunningMeanStd:
        """What `rows` would add to `pending`. Nothing changes."""
        moments = RunningMeanStd()
        moments.update(self._pooled(rows))
        return moments

    def _pooled(self, rows: np.ndarray) -> np.ndarray:
        """Entries that share their statistics, as so many more rows."""
        shape = tuple(self.mean.shape)
        if rows.shape[1:] == shape or rows.ndim != 1 + len(shape):
            return rows
        shared = [axis for axis, size in enumerate(shape, 1) if size == 1]
        return np.moveaxis(rows, shared, range(1, 1 + len(shared))).reshape(-1, *shape)

    def merge(self) -> None:
        """Take the recorded rows into the statistics."""
        other, *of_others = across.gather(self.take_pending())
        for each in of_others:
            other.merge(each)
        if other.count:
            total, buffers = RunningMeanStd(), (self.mean, self.var, self.count)
            total.mean, total.var = self.mean.cpu().numpy(), self.var.cpu().numpy()
            total.count = int(self.count)
            total.merge(other)
            for buffer, value in zip(buffers, (total.mean, total.var, total.count), strict=True):
                buffer.copy_(torch.from_numpy(np.asarray(value)))
