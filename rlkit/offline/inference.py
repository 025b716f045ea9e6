"""Spaces for data that declares none."""

import numpy as np
from gymnasium import spaces

from rlkit.offline.rows import blocks
from rlkit.spaces import Columns

MAX_CHOICES = 10_000


def infer_space(name: str, *seen: Columns) -> spaces.Space:
    """The `name`d space for numbers of one form. Only actions get bounds: those of the data."""
    first, is_action = seen[0], name == "action_space"
    if type(first) is dict:
        parts = {key: infer_space(name, *(each[key] for each in seen)) for key in first}
        positions = [str(position) for position in range(len(parts))]
        if parts.keys() == set(positions):
            return spaces.Tuple([parts[key] for key in positions])
        return spaces.Dict(parts)
    dtype, shape = np.result_type(*seen), first.shape[1:]
    if dtype.kind == "b":
        return spaces.MultiBinary(shape) if shape else spaces.Discrete(2)
    if dtype.kind == "f":
        is_choice = is_action and not shape and all(map(_is_whole, seen))
    else:
        is_choice = is_action or not shape
    if is_action or is_choice:
        low = np.min([each.min(0) for each in seen], 0)
        high = np.max([each.max(0) for each in seen], 0)
        if is_choice and (low > -MAX_CHOICES).all() and (high < MAX_CHOICES).all():
            start = np.minimum(low, 0).astype(np.int64)
            counts = high.astype(np.int64) - start + 1
            if shape in ((), (1,)):
                return spaces.Discrete(counts.item(), start=start.item())
            return spaces.MultiDiscrete(counts, start=start)
        if is_action:
            return spaces.Box(np.atleast_1d(low), np.atleast_1d(high), dtype=dtype.type)
    if dtype.kind == "u":
        return spaces.Box(0, np.iinfo(dtype).max, shape or (1,), dtype.type)
    return spaces.Box(-np.inf, np.inf, shape or (1,), dtype.type)


def _is_whole(values: np.ndarray) -> bool:
    return all((values[span] == values[span].round()).all() for span in blocks(values))
