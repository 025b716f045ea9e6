"""A step's inputs and outputs: nested dicts of arrays."""

from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rlkit.spaces import tree_map
from rlkit.spaces.tensors import array_of, is_wide_unsigned

Arrays: TypeAlias = dict[str, Any]
"""Each value is an array, or another such dict."""


def layout_of(tree: Arrays) -> Hashable:
    """Equal for trees with the same keys, in the same order, and the same shapes and dtypes."""
    return tuple(
        (key, layout_of(value)) if isinstance(value, dict) else (key, value.shape, value.dtype)
        for key, value in tree.items()
    )


def as_input(value: object) -> np.ndarray:
    """PyTorch has few operations for wide unsigned integers, and capture none for float16."""
    array = value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"A step takes numeric arrays, not one of dtype {array.dtype}.")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    if is_wide_unsigned(array.dtype):
        return array.astype(np.int64)
    return array.astype(np.float32) if array.dtype == np.float16 else array


def to_numpy(outputs: dict[str, Any]) -> Arrays:
    """What a step has returned, as fresh arrays."""
    return tree_map(lambda value: array_of(torch.as_tensor(value)).copy(), outputs)
