"""Joins the two parts of a mixture's batch, each of so many transitions or sequences."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from rlkit.data.batch.core import AlignedBatch, Batch, wrap
from rlkit.data.batch.leaves import Array
from rlkit.spaces import Columns, tree_map
from rlkit.spaces.rows import aligned

# What a part that lacks one of these means: no reweighting, and nothing forbidden.
_ONES = ("weight", "mask", "mask_next")


def completed(parts: Sequence[Batch]) -> list[Batch]:
    """Both parts with the weights and masks that only one has."""
    first, second = (dict(vars(part)) for part in parts)
    for this, other in ((first, second), (second, first)):
        for key in _ONES:
            if key in other and key not in this:
                this[key] = np.ones((len(this["obs"]), *other[key].shape[1:]), other[key].dtype)
    return [wrap(first), wrap(second)]


def join_views(parts: Sequence[Batch], counts: tuple[int, int]) -> Batch:
    first, second = map(vars, completed(parts))
    joined: dict[str, Columns] = {}
    for key in first:
        pair: Sequence[Columns] = first[key], second[key]
        if key in ("next", "history"):
            joined[key] = join_views(pair, counts)
        elif key == "restart":
            joined[key] = np.concatenate(pair, axis=1)
        else:
            if key == "position":  # It names rows of the history, which move too.
                pair = [
                    rows // count * sum(counts) + rows % count + offset
                    for rows, count, offset in zip(pair, counts, (0, counts[0]), strict=True)
                ]
            if key in ("obs", "global_state"):
                pair = aligned([tree_map(lambda array: array, part) for part in pair])
            joined[key] = tree_map(lambda *arrays: side_by_side(arrays, counts), *pair)
    return wrap(joined, AlignedBatch if "restart" in joined else Batch)


def side_by_side(pair: Sequence[Array], counts: tuple[int, int]) -> Columns:
    """Rows are `[time * sequence]`, so the parts interleave. Transitions have only one time."""
    times, shape = len(pair[0]) // counts[0], pair[0].shape[1:]
    concatenate: Callable[..., Array] = torch.cat if torch.is_tensor(pair[0]) else np.concatenate
    if times == 1:
        return concatenate(pair)
    grids = [part.reshape(times, count, *shape) for part, count in zip(pair, counts, strict=True)]
    return concatenate(grids, 1).reshape(times * sum(counts), *shape)
