"""Convert between arrays, tensors, Batches and columns, leaving the input as it is."""

from typing import Any

import numpy as np
import torch

from rlkit.data.batch import leaves
from rlkit.data.batch.core import Batch, map_leaves, parse, wrap


def to_numpy(x: Any) -> Any:
    """An array from a tensor, number or list; a Batch of arrays from a dict or a Batch."""
    value = parse(x)
    if isinstance(value, Batch):
        return Batch.to_numpy(map_leaves(lambda leaf: leaf, value))
    if isinstance(value, torch.Tensor):
        return leaves.tensor_to_array(value)
    return value if isinstance(value, np.ndarray) else leaves.object_leaf([value]).reshape(())


def to_torch(x: Any, dtype: torch.dtype | None = None, device: Any = "cpu") -> Any:
    """A tensor from an array, number or list; a Batch of tensors from a dict or a Batch."""
    value = parse(x)
    if isinstance(value, Batch):
        return Batch.to_torch(map_leaves(lambda leaf: leaf, value), dtype, device)
    if isinstance(value, np.ndarray) and value.dtype != object:
        value = leaves.array_to_tensor(value)
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"Only numbers of a regular shape make a tensor; got {x!r:.200}.")
    return value.to(device, dtype)


def to_torch_as(x: Any, y: torch.Tensor) -> Any:
    """`to_torch` with the dtype and device of `y`."""
    if not isinstance(y, torch.Tensor):
        raise TypeError(f"y must be a tensor, not {type(y).__name__}.")
    return to_torch(x, y.dtype, y.device)


def from_columns(columns: Any) -> Any:
    """A Batch for a nested dict of arrays; an array as it is."""
    return wrap(columns) if type(columns) is dict else columns


def to_columns(value: Any, add_axis: bool = False) -> Any:
    """A nested dict of arrays for a Batch; an array for one of its leaves."""
    if isinstance(value, Batch):
        return {key: to_columns(item, add_axis) for key, item in vars(value).items()}
    if type(value) is not np.ndarray:
        value = np.asarray(to_numpy(value))
    if value.dtype.hasobject:
        # Storing an object array copies references only, and the caller may reuse its arrays.
        items = [item.copy() if isinstance(item, np.ndarray) else item for item in value.flat]
        value = leaves.object_leaf(items).reshape(value.shape)
    return value[None] if add_axis else value
