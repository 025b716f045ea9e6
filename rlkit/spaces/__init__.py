"""Gymnasium spaces as flat lists of leaves, and their values as columns of arrays.

Internal: the rest of rlkit builds on it, and users meet it only through policies and envs.
"""

from rlkit.spaces.action import ActionCodec, ActionLeaf
from rlkit.spaces.columns import (
    Columns,
    holds_objects,
    object_array,
    stack,
    take,
    tree_map,
    unstack,
)
from rlkit.spaces.observation import Fault, ObservationCodec, ObservationLeaf

__all__ = [
    "ActionCodec",
    "ActionLeaf",
    "Columns",
    "Fault",
    "ObservationCodec",
    "ObservationLeaf",
    "holds_objects",
    "object_array",
    "stack",
    "take",
    "tree_map",
    "unstack",
]
