"""Checks each action that a user's function returns while it is recorded."""

import copy

import numpy as np
from gymnasium import spaces

from rlkit.env.numeric import as_numbers
from rlkit.offline.checks import clipped_to
from rlkit.spaces.columns import ArraySpace, children, entries, is_nested


def checked(action: object, space: spaces.Space) -> object:
    """The action as new arrays of the space's own shapes and dtypes, or a ValueError."""
    if (parts := children(space)) is not None:
        action = list(action) if isinstance(action, np.ndarray) and action.ndim else action
        items = enumerate(action) if isinstance(action, tuple | list) else ()
        given = {str(k): v for k, v in (entries(action).items() if is_nested(action) else items)}
        if given.keys() == parts.keys():
            return {key: checked(given[key], part) for key, part in parts.items()}
    elif not isinstance(space, ArraySpace):
        return copy.deepcopy(action)
    elif (array := as_numbers(action)) is not None and _fits(array.shape, space.shape or ()):
        array, is_real = array.reshape(space.shape or ()), np.dtype(space.dtype).kind == "f"
        if isinstance(space, spaces.Box) and is_real:
            array = clipped_to(array, space, however_far=False)
        with np.errstate(invalid="ignore", over="ignore"):
            cast = array.astype(space.dtype)
        if (is_real or (cast == array).all()) and space.contains(cast):
            return cast
    raise ValueError(
        f"The function to record returned {action!r:.200}, which is not in {space}. It must return "
        "just the action that the env is to take, so clip or round it there."
    )


def _fits(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return [size for size in shape if size != 1] == [size for size in other if size != 1]
