"""Check the indices that callers pass to buffers, before any kernel sees them."""

import numpy as np
import torch
from numpy.typing import ArrayLike


def check_indices(index: ArrayLike, size: int, noun: str = "Slot") -> np.ndarray:
    """An int64 array, of the index's shape, within `[0, size)`. Negatives count from the end."""
    array = np.asarray(index.cpu() if isinstance(index, torch.Tensor) else index)
    # Read as unsigned, a negative number is larger than any size.
    if array.dtype == np.int64 and array.view(np.uint64).max(initial=0) < size:
        return array
    if array.dtype == bool and array.shape == (size,):
        return np.flatnonzero(array)
    if array.size == 0:
        return np.zeros(array.shape, np.int64)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{noun}s must be integers or a mask of length {size}, not {index!r:.200}.")
    low, high = int(array.min()), int(array.max())
    if low < -size or high >= size:
        raise IndexError(f"{noun} {high if high >= size else low} is out of range for size {size}.")
    array = array.astype(np.int64, copy=False)
    return np.where(array < 0, array + size, array) if low < 0 else array


def check_buffer_ids(ids: ArrayLike | None, count: int) -> np.ndarray:
    """Distinct int64 ids of rings, within `[0, count)`. `None` is all of them."""
    every = np.arange(count)
    array = every if ids is None else np.asarray(ids)
    if array.dtype == every.dtype and array.ndim == 1 and array.tobytes() == every.tobytes():
        return every
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"buffer_ids must be a list of integers, not {ids!r:.200}.")
    listed = array.tolist()
    if listed and (min(listed) < 0 or max(listed) >= count):
        raise IndexError(f"buffer_ids must lie between 0 and {count - 1}, but are {listed}.")
    if len(set(listed)) < len(listed):
        raise ValueError(f"buffer_ids {listed} repeat an id; add those rows one at a time.")
    return array.astype(np.int64)
