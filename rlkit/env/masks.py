"""Action masks that an env gives by a method `action_masks()`, as for sb3-contrib."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from rlkit.env.foreign import Steppable
from rlkit.env.numeric import as_numbers

METHOD, KEY = "action_masks", "action_mask"


def find_method(layers: Sequence[object], space: str = "action_space") -> Callable[[], Any] | None:
    """The mask method of the outermost layer that has one, which must fit the outer `space`."""
    for layer in layers:
        if callable(method := getattr(layer, METHOD, None)):
            own, outer = getattr(layer, space, None), getattr(layers[0], space, None)
            if own != outer:
                raise TypeError(
                    f"{type(layer).__name__}.{METHOD}() is a mask for {own}, but its wrappers take "
                    f"{outer}. Give the wrapper that changes the actions a method {METHOD} too."
                )
            return method
    return None


def read(method: Callable[[], Any]) -> Any:
    mask = method()
    return mask if (numbers := as_numbers(mask)) is None else numbers


def read_if_any(method: Callable[[], Any] | None) -> Any:
    """None also where a finished env has no mask to look up, as sb3-contrib never asks then."""
    try:
        return method and read(method)
    except LookupError:
        return None


class MaskInInfo:
    """Steps and resets `env`, and puts what its mask `method` then gives in the info."""

    def __init__(self, env: Steppable, method: Callable[[], Any]) -> None:
        self._env, self._method = env, method

    def reset(self, **kwargs: object) -> Any:
        return self._add(self._env.reset(**kwargs), 2)

    def step(self, action: object) -> Any:
        result = self._env.step(action)
        if not (isinstance(result, tuple | list) and len(result) == 5) or result[2]:
            return result
        if not result[3]:
            return self._add(result, 5)
        # A target needs the mask after a time limit, but sb3-contrib never asks for one there.
        with contextlib.suppress(LookupError):
            result = self._add(result, 5)
        return result

    def _add(self, result: object, length: int) -> Any:
        """A malformed result is left for the host to explain."""
        if not (isinstance(result, tuple | list) and len(result) == length):
            return result
        *values, info = result
        if not isinstance(info, dict | None) or (mask := read(self._method)) is None:
            return result
        return *values, {**(info or {}), KEY: mask}
