"""Action masks that an env gives by a method `action_masks()`, as for sb3-contrib."""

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
    """Steps and resets `env`, and puts what its mask `method` then gives in the info.

    A malformed result is left for the host to explain.
    """

    def __init__(self, env: Steppable, method: Callable[[], Any]) -> None:
        self._env, self._method = env, method

    def reset(self, **kwargs: object) -> Any:
        result = self._env.reset(**kwargs)
        return self._add(result, read) if is_sound(result, 2) else result

    def step(self, action: object) -> Any:
        result = self._env.step(action)
        if not is_sound(result, 5) or result[2]:
            return result
        # A target needs the mask after a time limit, but sb3-contrib never asks for one there.
        return self._add(result, read_if_any if result[3] else read)

    def _add(self, result: Sequence[Any], reader: Callable[..., Any]) -> Any:
        mask = reader(self._method)
        return result if mask is None else (*result[:-1], {**(result[-1] or {}), KEY: mask})


def is_sound(result: object, length: int) -> bool:
    """Whether a reset or step has returned so many values, the last an info."""
    items = result if isinstance(result, tuple | list) else ()
    return len(items) == length and isinstance(items[-1], dict | None)
