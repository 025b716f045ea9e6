"""Gymnasium spaces as flat lists of leaves, and the helpers for nested arrays.

Internal: the rest of rlkit builds on it, and users meet it only through policies and envs.
"""

# ruff: noqa: F401
from rlkit.spaces.action import ActionCodec, ActionLeaf, Pick
from rlkit.spaces.columns import (
    Columns,
    Path,
    as_objects,
    entries,
    find,
    has_leaves,
    holds_objects,
    is_nested,
    leaves,
    leaves_with_paths,
    nest,
    object_array,
    pick,
    stack,
    tree_map,
    unstack,
)
from rlkit.spaces.leaf import Fault, ObservationError, ObservationLeaf
from rlkit.spaces.observation import ObservationCodec
from rlkit.spaces.padder import Padder
from rlkit.spaces.rows import allocate, blank, concatenate, join_rows, put_rows, take, zero_rows
from rlkit.spaces.sizes import round_up
