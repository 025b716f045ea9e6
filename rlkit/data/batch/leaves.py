"""What a Batch does to one leaf: an array, a tensor, a torch distribution or a lone object."""

import inspect
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution, Independent, TransformedDistribution

from rlkit.spaces import object_array
from rlkit.spaces.tensors import array_of

NUMERIC_KINDS = "biufc"
ARRAYS = (np.ndarray, torch.Tensor)
NUMBERS = (Number, np.bool_)
_NUMERIC = (np.ndarray, *NUMBERS)

Array = np.ndarray | torch.Tensor
Device = str | int | torch.device
Tree = dict[str, Any]
"""A Batch as nested dicts of its leaves."""


def is_reserved(value: object) -> bool:
    """Whether a part of a tree has keys at most, and no leaf."""
    return type(value) is dict and all(map(is_reserved, value.values()))


def object_leaf(items: Sequence[Any]) -> np.ndarray:
    """One item per row, where an array with no axes stands for the value that it holds."""
    return object_array(
        [item[()] if isinstance(item, np.ndarray) and item.ndim == 0 else item for item in items]
    )


def shape_of(leaf: object) -> tuple[int, ...]:
    if isinstance(leaf, Distribution):
        return tuple(leaf.batch_shape)
    return tuple(leaf.shape) if isinstance(leaf, ARRAYS) else ()


def blank_like(leaf: object, shape: tuple[int, ...]) -> Any:
    """Zeros, or `None`s for objects, of the leaf's own kind."""
    if isinstance(leaf, torch.Tensor):
        return leaf.new_zeros(shape)
    if isinstance(leaf, Distribution):
        raise ValueError("a distribution has no zero value, so it must be in every part")
    if isinstance(leaf, NUMBERS):
        leaf = np.asarray(leaf)
    if isinstance(leaf, np.ndarray) and leaf.dtype != object:
        return np.zeros(shape, leaf.dtype)
    return np.empty(shape, object) if shape else None


def map_distributions(function: Callable[..., torch.Tensor], *parts: Any) -> Distribution:
    """A distribution whose every parameter is `function` of that parameter of all `parts`."""
    first = parts[0]
    kind = type(first)
    if any(type(part) is not kind for part in parts):
        names = sorted({type(part).__name__ for part in parts})
        raise TypeError(f"cannot combine values of the different types {names}")
    if kind in (Independent, TransformedDistribution):
        base = map_distributions(function, *(part.base_dist for part in parts))
        if kind is Independent:
            return Independent(base, first.reinterpreted_batch_ndims)
        return TransformedDistribution(base, first.transforms)
    arguments = {}
    for name in _parameter_names(first):
        values = [getattr(part, name) for part in parts]
        is_batched = name in first.arg_constraints
        arguments[name] = function(*values) if is_batched else values[0]
    return kind(**arguments)


def _parameter_names(distribution: Distribution) -> list[str]:
    names = [n for n in inspect.signature(type(distribution)).parameters if n != "validate_args"]
    if "probs" in names and "logits" in names:
        # The form it was built from is exact; the other is clamped.
        inner = getattr(distribution, "_categorical", distribution)
        from_probs = vars(inner).get("probs", False) is getattr(inner, "_param", None)
        names.remove("logits" if from_probs else "probs")
    if "scale_tril" in names:
        names = [name for name in names if not name.endswith("_matrix")]
    batched = any(name in distribution.arg_constraints for name in names)
    if not batched or not all(hasattr(distribution, name) for name in names):
        raise TypeError(
            f"cannot take rows of a {type(distribution).__name__}; "
            "keep its parameters in the Batch instead"
        )
    return names


def _all_tensors(parts: Sequence[Any]) -> bool:
    count = sum(isinstance(part, torch.Tensor) for part in parts)
    if 0 < count < len(parts):
        raise TypeError("tensors are mixed with other values; convert them all to one kind")
    return count > 0


def stack(parts: Sequence[Any], axis: int) -> Any:
    """Join on a new axis. What does not stack becomes an object array."""
    if _all_tensors(parts):
        if len({part.shape for part in parts}) > 1:
            shapes = sorted({tuple(part.shape) for part in parts})
            raise TypeError(f"cannot stack tensors of the different shapes {shapes}")
        return torch.stack(list(parts), axis)
    if isinstance(parts[0], Distribution):
        return map_distributions(lambda *values: torch.stack(values, axis), *parts)
    regular = all(isinstance(part, _NUMERIC) for part in parts)
    if regular and len({np.shape(part) for part in parts}) == 1:
        return np.stack(parts, axis)
    if axis != 0:
        raise ValueError(f"values of different shapes stack only on axis 0, not on axis {axis}")
    return object_leaf(parts)


def concatenate(parts: Sequence[Any]) -> Any:
    """Join on the first axis."""
    if isinstance(parts[0], Distribution):
        return map_distributions(lambda *values: torch.cat(values), *parts)
    shapes = {shape_of(part)[1:] for part in parts}
    if len(shapes) > 1:
        if not any(isinstance(p, np.ndarray) and p.dtype == object and p.ndim == 1 for p in parts):
            raise ValueError(f"the parts have rows of the different shapes {sorted(shapes)}")
        return object_leaf([row for part in parts for row in part])
    return torch.cat(list(parts)) if _all_tensors(parts) else np.concatenate(parts)


def equal(left: object, right: object) -> bool:
    """Same shape and values; NaN equals NaN, so that a Batch equals its copy."""
    if left is right:
        return True
    if isinstance(left, Distribution) or isinstance(right, Distribution):
        if type(left) is not type(right):
            return False
        matches = []

        def compare(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
            matches.append(equal(first, second))
            return first

        map_distributions(compare, left, right)
        return all(matches)
    left, right = as_array(left), as_array(right)
    if not (isinstance(left, _NUMERIC) and isinstance(right, _NUMERIC)):
        return type(left) is type(right) and _equal_objects(left, right)
    left, right = np.asarray(left), np.asarray(right)
    if left.shape != right.shape:
        return False
    if left.dtype != object and right.dtype != object:
        return bool(np.array_equal(left, right, equal_nan=True))
    if left.ndim == 0:
        return bool(left.item() == right.item())
    return all(map(equal, left.flat, right.flat))


def _equal_objects(left: object, right: Any) -> bool:
    if isinstance(left, dict):
        return left.keys() == right.keys() and all(equal(left[key], right[key]) for key in left)
    if isinstance(left, list | tuple):
        return len(left) == len(right) and all(map(equal, left, right))
    return bool(left == right)


def as_array(leaf: object) -> object:
    """A tensor as an array, in the same memory where possible; anything else as it is."""
    return array_of(leaf) if isinstance(leaf, torch.Tensor) else leaf


def as_tensor(leaf: object, dtype: torch.dtype | None, device: Device) -> object:
    """Numbers as a tensor, in the same memory where torch can share it; objects as they are."""
    if isinstance(leaf, _NUMERIC) and (array := np.asarray(leaf)).dtype != object:
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder())
        elif not array.flags.writeable or any(s < 0 or s % array.itemsize for s in array.strides):
            array = array.copy()
        leaf = torch.from_numpy(array)
    return leaf.to(device, dtype) if isinstance(leaf, torch.Tensor) else leaf


def copied(leaf: object) -> object:
    if isinstance(leaf, torch.Tensor):
        return leaf.clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def emptied(leaf: object) -> object:
    """Zeros in the leaf's own memory, if it has any."""
    if not isinstance(leaf, ARRAYS):
        return blank_like(leaf, ())
    leaf[...] = blank_like(leaf, ())
    return leaf
