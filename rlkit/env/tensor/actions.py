"""Checks the actions that a caller gives a tensor env, whose arithmetic would take any number."""

import numpy as np
from gymnasium import spaces

from rlkit.env import rows
from rlkit.env.numeric import as_numbers
from rlkit.spaces import Columns, nest, pick, stack
from rlkit.spaces.columns import keyed, range_of_choices, walk


class TensorActionCheck:
    """Turns one action per env, as rows or as columns, into columns of the space's shapes."""

    def __init__(self, space: spaces.Space) -> None:
        self._space, self._leaves = space, list(walk(space))

    def __call__(self, actions: object, count: int) -> Columns:
        """Raises `ValueError` for a wrong shape, or a choice that the space does not have."""
        if actions is None or not count:
            raise ValueError("A step of a tensor env needs at least one env, and its action.")
        if isinstance(actions, np.ndarray) and actions.dtype == object:
            actions = stack(list(actions), self._space)
        columns = keyed(actions, self._space)
        paths = [path for path, _ in self._leaves]
        return nest(paths, [_fitted(pick(columns, p), space, count) for p, space in self._leaves])


def _fitted(given: object, space: spaces.Space, count: int) -> np.ndarray:
    if (array := as_numbers(given)) is None or not array.ndim:
        raise TypeError(f"Expected one action of {space} per env, got {given!r:.200}.")
    if len(array) != count:
        raise rows.count_error(len(array), count)
    shape = (count, *(space.shape or ()))
    if array.shape != shape and not array.size == count == np.prod(shape):
        raise ValueError(f"Got actions of shape {array.shape[1:]}, but the env takes {space}.")
    array = array.reshape(shape)
    if (bounds := range_of_choices(space)) is None:
        return array
    start, end = bounds
    if not (legal := (array >= start) & (array < end) & (array % 1 == 0)).all():
        raise ValueError(f"Got the action {array[np.argwhere(~legal)[0, 0]]}, not one of {space}.")
    return array
