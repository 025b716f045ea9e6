"""Reading and replacing some envs' rows of columns or of a recurrent state.

Nothing here changes its arguments: a policy, a hook or a buffer may still hold them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rlkit.data.batch.conversion import to_columns
from rlkit.data.batch.core import Batch
from rlkit.spaces import Columns, unstack


def take_rows(tree: Any, index: np.ndarray) -> Any:
    """The rows at the integer positions `index`."""
    if type(tree) is np.ndarray:
        return tree.take(index, 0)
    if isinstance(tree, dict):
        return {
            key: part.take(index, 0) if type(part) is np.ndarray else take_rows(part, index)
            for key, part in tree.items()
        }
    if isinstance(tree, tuple):
        return tuple(take_rows(part, index) for part in tree)
    return None if tree is None else tree[index]


def zero_rows(tree: Any, index: np.ndarray | slice) -> Any:
    """A copy in which the given rows are zero, or None where they hold objects."""
    if isinstance(tree, np.ndarray):
        tree = tree.copy()
        tree[index] = None if tree.dtype == object else 0
    elif isinstance(tree, torch.Tensor):
        tree = tree.detach().clone()
        tree[index] = 0
    elif isinstance(tree, dict | Batch):
        parts = {key: zero_rows(part, index) for key, part in tree.items()}
        return Batch(parts) if isinstance(tree, Batch) else parts
    elif isinstance(tree, tuple):
        return tuple(zero_rows(part, index) for part in tree)
    return tree


def put_rows(tree: Any, index: np.ndarray, rows: Any, size: int) -> Any:
    """A copy of `tree`, which has `size` rows or is None, with `rows` at `index`.

    A key that one side lacks reads zero there, dtypes widen, and rows that differ in shape from
    the others turn their column into an object array.
    """
    if type(tree) is type(rows) is np.ndarray:
        if tree.dtype is rows.dtype and tree.shape[1:] == rows.shape[1:]:
            tree = tree.copy()
            tree[index] = rows
            return tree
    elif type(tree) is type(rows) is dict and tree.keys() == rows.keys():
        return {key: put_rows(part, index, rows[key], size) for key, part in tree.items()}
    elif rows is None:
        return zero_rows(tree, index)
    if isinstance(rows, dict | Batch) and not isinstance(tree, np.ndarray):
        old = {} if tree is None else dict(tree.items())
        parts = {
            key: put_rows(old.get(key), index, rows.get(key), size)
            for key in {**old, **dict(rows.items())}
        }
        return Batch(parts) if isinstance(rows, Batch) else parts
    if isinstance(rows, tuple):
        olds = (None,) * len(rows) if tree is None else tree
        return tuple(put_rows(a, index, b, size) for a, b in zip(olds, rows, strict=True))
    if isinstance(rows, torch.Tensor):
        tree = rows.new_zeros((size, *rows.shape[1:])) if tree is None else tree.detach().clone()
    elif tree is None:
        tree = _blank(rows, size)
    elif isinstance(tree, dict) or isinstance(rows, dict) or tree.shape[1:] != rows.shape[1:]:
        tree, rows = as_objects(tree), as_objects(rows)
    else:
        tree = tree.astype(np.promote_types(tree.dtype, rows.dtype))
    tree[index] = rows
    return tree


def join_rows(rows: Sequence[Columns]) -> Columns:
    """Columns from single rows, each given as columns of length 1, or None for a gap."""
    given = [row for row in rows if row is not None]
    if all(isinstance(row, dict) for row in given):
        keys = {key: None for row in given for key in row}
        return {key: join_rows([(row or {}).get(key) for row in rows]) for key in keys}
    if any(isinstance(row, dict) or row.shape != given[0].shape for row in given):
        return join_rows([None if row is None else as_objects(row) for row in rows])
    gap = _blank(given[0], 1)
    return np.concatenate([gap if row is None else row for row in rows])


def as_objects(columns: Columns) -> np.ndarray:
    """A new object array with one item per row."""
    items = unstack(columns)
    return np.fromiter(items, object, len(items))


def check_rows(state: Any, count: int) -> None:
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


def check_length(columns: Columns, count: int, source: str, path: str = "") -> None:
    """Refuse columns from a user's function, named by `source`, that have not `count` rows."""
    if isinstance(columns, dict):
        for key, part in columns.items():
            check_length(part, count, source, f"{path}.{key}" if path else key)
    elif columns.shape[:1] != (count,):
        raise ValueError(
            f"{source} gave {path} of shape {columns.shape} for {count} rows. Keep one entry per "
            "row on the first axis."
        )


def _blank(like: np.ndarray, size: int) -> np.ndarray:
    shape = (size, *like.shape[1:])
    return np.full(shape, None) if like.dtype == object else np.zeros(shape, like.dtype)
