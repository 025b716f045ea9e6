"""Convert between arrays, tensors, Batches and columns, leaving the input as it is."""

from typing import Any

import numpy as np
import torch

from rlkit.data.batch import leaves
from rlkit.data.batch.core import Batch, map_leaves, parse, wrap


def to_numpy(x: object) -> Any:
    """An array from a tensor, number or list; a Batch of arrays from a dict or a Batch."""
    value = parse(x)
    if isinstance(value, Batch):
        return map_leaves(leaves.as_array, value)
    value = leaves.as_array(value)
    return value if isinstance(value, np.ndarray) else leaves.object_leaf([value]).reshape(())


def to_torch(x: object, dtype: torch.dtype | None = None, device: leaves.Device = "cpu") -> Any:
    """A tensor from an array, number or list; a Batch of tensors from a dict or a Batch."""
    value = parse(x)
    if isinstance(value, Batch):
        return map_leaves(lambda leaf: leaves.as_tensor(leaf, dtype, device), value)
    value = leaves.as_tensor(value, dtype, device)
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"Only numbers of a regular shape make a tensor; got {x!r:.200}.")
    return value


def to_torch_as(x: object, y: torch.Tensor) -> Any:
    """`to_torch` with the dtype and device of `y`."""
    if not isinstance(y, torch.Tensor):
        raise TypeError(f"y must be a tensor, not {type(y).__name__}.")
    return to_torch(x, y.dtype, y.device)


def from_columns(columns: np.ndarray | dict[str, Any]) -> Any:
    """A Batch for a nested dict of arrays; an array as it is."""
    return wrap(columns) if type(columns) is dict else columns


def to_columns(value: object, add_axis: bool = False) -> Any:
    """A nested dict of arrays for a Batch; an array for one of its leaves."""
    if isinstance(value, Batch):
        return {key: to_columns(item, add_axis) for key, item in vars(value).items()}
    array = value if type(value) is np.ndarray else np.asarray(to_numpy(value))
    if array.dtype.hasobject:
        # Storing an object array copies references only, and the caller may reuse its arrays.
        items = [item.copy() if isinstance(item, np.ndarray) else item for item in array.flat]
        array = leaves.object_leaf(items).reshape(array.shape)
    return array[None] if add_axis else array
