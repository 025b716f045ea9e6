"""Checking the rows that a user's policy or function returns."""

from typing import Any

import numpy as np
import torch

from rlkit.data.batch.conversion import to_columns
from rlkit.data.batch.core import Batch
from rlkit.spaces import Columns, leaves_with_paths


def check_rows(state: object, count: int) -> None:
    """Refuse a recurrent state whose first axis is not the env, as its rows would get mixed up."""
    if isinstance(state, np.ndarray | torch.Tensor):
        if state.shape[:1] != (count,):
            raise ValueError(
                f"The policy returned a state of shape {tuple(state.shape)} for {count} envs. Put "
                "the env on the first axis of every array in the state."
            )
    elif isinstance(state, dict | Batch | tuple):
        for part in state if isinstance(state, tuple) else state.values():
            check_rows(part, count)
    elif state is not None:
        raise TypeError(
            f"The policy returned a {type(state).__name__} as its state. Return an array or a "
            "tensor with one row per env, or a dict, tuple or Batch of them."
        )


def read_columns(value: Batch | dict[str, Any]) -> dict[str, Columns]:
    """Columns from what a user's function gave. Keys that are only reserved are left out."""
    parts = {
        key: read_columns(part) if isinstance(part, Batch | dict) else to_columns(part)
        for key, part in value.items()
    }
    return {key: part for key, part in parts.items() if not isinstance(part, dict) or part}


def check_length(columns: dict[str, Columns], count: int, source: str) -> None:
    """Refuse columns from a user's function, named by `source`, that have not `count` rows."""
    for path, column in leaves_with_paths(columns):
        if column.shape[:1] != (count,):
            raise ValueError(
                f"{source} gave {'.'.join(path)} of shape {column.shape} for {count} rows. Keep "
                "one entry per row on the first axis."
            )
