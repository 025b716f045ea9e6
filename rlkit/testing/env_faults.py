"""The faults of one observation or reward, taken alone."""

import reprlib
from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from rlkit.env.numeric import as_numbers, reader_for
from rlkit.testing.env_report import Severity

_Choices = spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary

Fault = tuple[Severity, str, str, str]
"""Also the check, a key by which each fault is reported once, and the words after "returned"."""


def observation_faults(space: spaces.Space, value: object, name: str = "obs") -> Iterator[Fault]:
    def error(message: str) -> Fault:
        return "error", "observation", name, message

    if isinstance(space, spaces.Dict):
        if not isinstance(value, dict):
            yield error(f"a {type(value).__name__} as {name}, where its space is a Dict.")
            return
        if missing := [key for key in space.spaces if key not in value]:
            yield error(f"{name} without the keys {missing} of its space.")
        if extra := [key for key in value if key not in space.spaces]:
            message = f"{name} with the keys {extra}, which its space lacks. Declare them."
            yield "warning", "observation", f"keys of {name}", message
        for key, inner in space.spaces.items():
            if key in value:
                yield from observation_faults(inner, value[key], f"{name}.{key}")
    elif isinstance(space, spaces.Tuple):
        if not isinstance(value, tuple | list) or len(value) != len(space):
            yield error(f"{name} = {reprlib.repr(value)}, where its space has {len(space)} parts.")
            return
        for i, inner in enumerate(space.spaces):
            yield from observation_faults(inner, value[i], f"{name}.{i}")
    elif isinstance(space, spaces.Box | _Choices):
        if (array := as_numbers(reader_for(space)(value))) is None:
            yield error(f"{name} = {reprlib.repr(value)}, which is not an array of numbers.")
        elif array.shape != space.shape:
            yield error(f"{name} of shape {array.shape}, where its space has shape {space.shape}.")
        elif not np.isfinite(array).all():
            yield _non_finite(array, name)
        elif isinstance(space, spaces.Box):
            yield from _box_faults(space, array, name, hasattr(value, "dtype"))
        elif not _is_option(space, array):
            yield error(f"{name} = {array}, which is not in {space}.")
    elif not space.contains(value):
        yield error(f"{name} = {reprlib.repr(value)}, which is not in {space}.")


def reward_faults(reward: object) -> Iterator[Fault]:
    if (array := as_numbers(reward)) is None:
        message = f"the reward {reprlib.repr(reward)}, which is not a number."
        yield "error", "reward", "type", message
    elif not np.isfinite(array).all():
        yield _non_finite(array, "reward")
    elif array.ndim:
        message = f"a reward of shape {array.shape}. Built-in algorithms need one number."
        yield "warning", "reward", "shape", message


def _first(array: np.ndarray, where: np.ndarray, name: str) -> tuple[tuple[int, ...], str]:
    index = tuple(int(i) for i in np.unravel_index(np.argmax(where), array.shape))
    return index, f"{name}{list(index) or ''} = {array[index]!s}"


def _non_finite(array: np.ndarray, name: str) -> Fault:
    return "error", "non-finite", name, _first(array, ~np.isfinite(array), name)[1] + "."


def _box_faults(space: spaces.Box, array: np.ndarray, name: str, typed: bool) -> Iterator[Fault]:
    if array.dtype != space.dtype and (typed or array.ndim):
        message = f"{name} as {array.dtype}, where its space has {space.dtype}. Cast it."
        yield "warning", "dtype", name, message
    # In the space's own precision: 0.1 as a float64 is below 0.1 as a float32.
    with np.errstate(over="ignore"):
        cast = array.astype(space.dtype) if space.low.dtype.kind == "f" else array
    if (outside := (cast < space.low) | (cast > space.high)).any():
        index, text = _first(array, outside, name)
        bounds = f"[{space.low[index]!s}, {space.high[index]!s}]"
        yield "warning", "bounds", name, f"{text}, outside its bounds {bounds}."


def _is_option(space: _Choices, array: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):
        cast = array.astype(space.dtype)
    return bool((cast == array).all()) and space.contains(cast)
