"""Clipping and scaling the Box actions of a policy that has no Actor; one that has does both."""

from types import ModuleType
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces
from torch import Tensor

from rlkit.data.batch.conversion import to_numpy
from rlkit.errors import UnsupportedSpaceError
from rlkit.spaces import ActionCodec

Array = TypeVar("Array", np.ndarray, Tensor)
_ARRAY_LIKE = (np.ndarray, Tensor, list, tuple)
_NEEDS_BOUNDS = "action_scaling needs a Box with finite bounds to scale to"

CLIP_TO_ONE = "clip to one"
"""The "clip" of a policy saved at version 1, which is to [-1, 1] even without scaling."""


def check_scaling(space: spaces.Space, scaling: bool, bound_method: str | None) -> None:
    if bound_method not in ("clip", "tanh", None):
        raise ValueError(
            f"action_bound_method must be 'clip', 'tanh' or None, not {bound_method!r}."
        )
    if scaling and not (isinstance(space, spaces.Box) and space.is_bounded()):
        raise UnsupportedSpaceError(f"{_NEEDS_BOUNDS}, not {space}.")


def check_left_to_actor(
    cls: type, codec: ActionCodec, scaling: bool | None, bound_method: str | None
) -> None:
    """Refuse to be asked for other than an Actor does. `scaling` is None if nobody asked."""
    if bound_method != "clip":
        raise ValueError(
            f"{cls.__name__} bounds its actions itself. Leave action_bound_method out."
        )
    boxes = [leaf for leaf in codec.leaves if leaf.kind == "box" and leaf.bounded.any()]
    if scaling and not boxes:
        raise UnsupportedSpaceError(f"{_NEEDS_BOUNDS}, not {codec.space}.")
    if scaling is False and any(leaf.center.any() or (leaf.scale != 1).any() for leaf in boxes):
        raise ValueError(
            f"{cls.__name__} always scales its actions to the bounds of {codec.space}. Leave "
            "action_scaling out."
        )


def scale(act: object, space: spaces.Space, scaling: bool, bound_method: str | None) -> Any:
    """The env's actions for a policy's own. Only those of a Box change."""
    if isinstance(space, spaces.Box) and isinstance(act, _ARRAY_LIKE):
        values = act if isinstance(act, np.ndarray) else to_numpy(act)
        return scale_box(np, values, space, scaling, bound_method)
    return act


def scale_box(
    library: ModuleType, act: Array, space: spaces.Box, scaling: bool, bound_method: str | None
) -> Array:
    """`scale` in `library`, which is NumPy or, for export, PyTorch."""
    low, high = library.asarray(space.low), library.asarray(space.high)
    if bound_method == "tanh":
        act = library.tanh(act)
    elif bound_method == CLIP_TO_ONE or (scaling and bound_method == "clip"):
        act = library.clip(act, -1, 1)
    if scaling:
        return low + (high - low) * (act + 1) / 2
    if bound_method not in ("clip", "tanh"):
        return act
    # An action of another shape than its space keeps that shape, within the widest bounds.
    fits = act.shape[max(act.ndim - low.ndim, 0) :] == space.shape
    return library.clip(act, low, high) if fits else library.clip(act, low.min(), high.max())


def unscale(act: object, space: spaces.Space, scaling: bool, bound_method: str | None) -> Any:
    if isinstance(space, spaces.Box) and isinstance(act, _ARRAY_LIKE):
        act = act if isinstance(act, np.ndarray) else to_numpy(act)
        if scaling:
            width = space.high - space.low
            act = 2 * (act - space.low) / np.where(width == 0, 1, width) - 1
        if bound_method == "tanh":
            act = np.arctanh(np.clip(act, -1 + 1e-7, 1 - 1e-7))
    return act
