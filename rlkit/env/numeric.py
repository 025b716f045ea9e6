"""Turns whatever an env observes into arrays, where its space says that it is numbers."""

import functools
import math
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.env.rows import detach
from rlkit.spaces.columns import ArraySpace

Reader = Callable[[Any], Any]

_BARE = (int, float, np.number, np.bool_)


def as_numbers(value: object) -> np.ndarray | None:
    """A new array for a tensor, a series, a list or the like. None if it is not numbers."""
    if hasattr(value, "requires_grad") and hasattr(value, "detach"):
        value = value.detach().cpu()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):  # It is ragged, or refuses.
        return None
    if array.dtype == object and all(isinstance(each, Number | np.bool_) for each in array.flat):
        return array.astype(np.float64)
    return array.copy() if array.dtype.kind in "biuf" else None


def reader_for(space: spaces.Space | None) -> Reader:
    """A function that copies one observation. What does not fit `space` is only copied."""
    if isinstance(space, spaces.Dict):
        return functools.partial(_read_dict, {k: reader_for(v) for k, v in space.spaces.items()})
    if isinstance(space, spaces.Tuple):
        return functools.partial(_read_tuple, [reader_for(part) for part in space.spaces])
    if not isinstance(space, ArraySpace):
        return _copy
    shape = space.shape or ()
    return functools.partial(_read_leaf, shape if math.prod(shape) == 1 else ())


def _copy(value: object) -> Any:
    return detach(value, objects=True)


def _read_dict(readers: dict[Any, Reader], value: object) -> Any:
    if type(value) is not dict and not isinstance(value, Mapping):
        return _copy(value)
    return {key: readers.get(key, _copy)(part) for key, part in value.items()}


def _read_tuple(readers: list[Reader], value: object) -> Any:
    if (type(value) is tuple or type(value) is list) and len(value) == len(readers):
        return type(value)([read(part) for read, part in zip(readers, value, strict=True)])
    return _copy(value)


def _read_leaf(shape_of_one: tuple[int, ...], value: object) -> Any:
    """`shape_of_one` is what a bare number stands for."""
    if type(value) is np.ndarray and value.ndim and not value.dtype.hasobject:
        return value.copy()
    if not shape_of_one and isinstance(value, _BARE):
        return value
    if isinstance(value, Mapping) or (array := as_numbers(value)) is None:
        return _copy(value)
    return array if array.ndim else array.reshape(shape_of_one)
