"""Running statistics of a stream of arrays."""

from typing import Any

import numpy as np

from rlkit.errors import NonFiniteError

__all__ = ["RunningMeanStd"]


class RunningMeanStd:
    """The mean and variance of all rows so far, in float64 (Chan, Golub and LeVeque 1979).

    `mean` and `std` hold until the first update, and carry no weight after it. `norm` clips its
    result at `clip_max`, and adds `epsilon` to the variance.
    """

    mean: Any
    var: Any
    count: int

    def __init__(
        self,
        mean: float | np.ndarray = 0.0,
        std: float | np.ndarray = 1.0,
        clip_max: float | None = 10.0,
        epsilon: float = float(np.finfo(np.float32).eps),
    ) -> None:
        if clip_max is not None and not clip_max > 0:
            raise ValueError(f"clip_max must be positive or None, got {clip_max}.")
        self.mean = np.array(mean, np.float64)
        self.var = np.square(np.array(std, np.float64))
        self.count = 0
        self.clip_max = clip_max
        self.eps = epsilon

    def update(self, data_array: Any) -> None:
        """Take in rows, `[n, ...]`. Raises `NonFiniteError` for NaN or infinity."""
        data = np.asarray(data_array, np.float64)
        if data.ndim == 0:
            raise ValueError(f"update takes a batch of rows, got {data}. Pass [{data}].")
        if not np.isfinite(data).all():
            raise NonFiniteError("The data holds NaN or infinity. The statistics are unchanged.")
        if len(data):
            self._add(data.mean(axis=0), data.var(axis=0), len(data))

    def merge(self, other: "RunningMeanStd") -> None:
        """Take in all that `other` has seen, as if its rows had been passed to `update`."""
        if other.count:
            self._add(other.mean, other.var, other.count)

    def _add(self, mean: Any, var: Any, count: int) -> None:
        if not self.count:
            self.mean, self.var, self.count = mean.copy(), var.copy(), count
            return
        if mean.shape != self.mean.shape:
            raise self._shape_error(mean.shape)
        total = self.count + count
        share, delta = count / total, mean - self.mean
        self.mean = self.mean + share * delta
        self.var = (1 - share) * self.var + share * var + share * (1 - share) * delta**2
        self.count = total

    def norm(self, data_array: Any) -> Any:
        """Standardise and clip. The result is float32, unless the data is float64."""
        data = np.asarray(data_array)
        if self.mean.ndim and data.shape[-self.mean.ndim :] != self.mean.shape:
            raise self._shape_error(data.shape[1:])
        result = (data - self.mean) / np.sqrt(self.var + self.eps)
        if self.clip_max is not None:
            result = np.clip(result, -self.clip_max, self.clip_max)
        return result.astype(np.float64 if data.dtype == np.float64 else np.float32)

    def _shape_error(self, shape: tuple[int, ...]) -> ValueError:
        expected = f"The statistics are for rows of shape {self.mean.shape}"
        return ValueError(f"{expected}, but these have shape {shape}.")
