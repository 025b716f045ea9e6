"""Reading, replacing and joining rows of columns. Nothing here changes its arguments.

A recurrent state is handled too: it may also hold tensors, tuples, Batches and None.
"""

from collections.abc import Sequence
from operator import itemgetter

import numpy as np
from numpy.typing import DTypeLike

from rlkit.spaces.columns import Columns, as_objects, entries, is_nested, tree_map
from rlkit.spaces.tensors import is_tensor

Index = np.ndarray | int | slice | list[int] | tuple[np.ndarray | int | slice, ...]

VALUE, LINKS, PRESENT = "value", "links", "present"
_PADDED_KEYS = frozenset((VALUE, LINKS, PRESENT))


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Zeros, which take no memory until they are written; `None`s for objects."""
    return np.empty(shape, object) if np.dtype(dtype) == object else np.zeros(shape, dtype)


def blank(column: np.ndarray) -> int | None:
    """What a row of that column reads where nothing was written."""
    return None if column.dtype.hasobject else 0


def is_padded(tree: Columns) -> bool:
    """Whether it holds the arrays of a `PaddedPart`, which more zeros leave as they are."""
    return type(tree) is dict and PRESENT in tree and len(tree) > 1 and tree.keys() <= _PADDED_KEYS


def widened(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """`array` with zeros that fill up its last axes to `shape`."""
    shape = (*array.shape[: array.ndim - len(shape)], *shape)
    if array.shape == shape:
        return array
    wide = np.zeros(shape, array.dtype)
    wide[tuple(map(slice, array.shape))] = array
    return wide


def aligned(trees: Sequence[Columns], leading: Sequence[int] | None = None) -> Sequence[Columns]:
    """Columns with their padded parts at one width, so that their rows can be joined.

    Args:
        leading: How many axes of each tree count its rows; by default one.
    """
    if not all(type(tree) is dict for tree in trees):
        return trees
    axes = leading or [1] * len(trees)

    def widen(*arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        shapes = (array.shape[count:] for array, count in zip(arrays, axes, strict=True))
        shape = [max(sizes) for sizes in zip(*shapes, strict=True)]
        return tuple(widened(array, shape) for array in arrays)

    if all(map(is_padded, trees)):
        wide = tree_map(widen, *trees)
        return [tree_map(itemgetter(number), wide) for number in range(len(trees))]
    nested = [key for key, part in trees[0].items() if type(part) is dict]
    for key in nested:
        parts = aligned([tree.get(key) for tree in trees], leading)
        pairs = zip(trees, parts, strict=True)
        trees = [tree if part is None else {**tree, key: part} for tree, part in pairs]
    return trees


def take(tree: Columns, index: Index) -> Columns:
    """`leaf[index]` for every leaf: copies for an array of positions, views for a slice."""
    if type(index) is np.ndarray and index.dtype.kind == "i":
        # For an array of positions the method is several times faster than indexing.
        if type(tree) is dict:
            return {
                key: part.take(index, 0) if type(part) is np.ndarray else take(part, index)
                for key, part in tree.items()
            }
        if type(tree) is np.ndarray:
            return tree.take(index, 0)
    if isinstance(tree, dict):
        return {key: take(part, index) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple(take(part, index) for part in tree)
    return None if tree is None else tree[index]


def concatenate(parts: Sequence[Columns]) -> Columns:
    """Join columns that have the same keys on their first axis."""
    return tree_map(lambda *arrays: np.concatenate(arrays), *aligned(parts))


def join_rows(rows: Sequence[Columns]) -> Columns:
    """Columns from single rows, each given as columns of length 1, or None for a gap."""
    given = [row for row in rows if row is not None]
    if given and len(given) == len(rows) and all(map(is_padded, given)):
        return concatenate(given)
    if all(isinstance(row, dict) for row in given):
        keys = {key: None for row in given for key in row}
        return {key: join_rows([(row or {}).get(key) for row in rows]) for key in keys}
    if any(isinstance(row, dict) or row.shape != given[0].shape for row in given):
        return join_rows([None if row is None else as_objects(row) for row in rows])
    gap = allocate((1, *given[0].shape[1:]), given[0].dtype)
    return np.concatenate([gap if row is None else row for row in rows])


def zero_rows(tree: Columns, index: Index) -> Columns:
    """A copy in which the given rows are zero, or None where they hold objects."""
    if isinstance(tree, np.ndarray):
        tree = tree.copy()
        tree[index] = blank(tree)
    elif is_nested(tree):
        return _like(tree, {key: zero_rows(part, index) for key, part in entries(tree).items()})
    elif isinstance(tree, tuple):
        return tuple(zero_rows(part, index) for part in tree)
    elif is_tensor(tree):
        tree = tree.detach().clone()
        tree[index] = 0
    return tree


def put_rows(tree: Columns, index: Index, rows: Columns, size: int) -> Columns:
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
        if PRESENT in tree:
            tree, rows = aligned([tree, rows])
        return {key: put_rows(part, index, rows[key], size) for key, part in tree.items()}
    elif rows is None:
        return zero_rows(tree, index)
    if is_nested(rows) and not isinstance(tree, np.ndarray):
        old, new = {} if tree is None else entries(tree), entries(rows)
        return _like(rows, {k: put_rows(old.get(k), index, new.get(k), size) for k in old | new})
    if isinstance(rows, tuple):
        olds = (None,) * len(rows) if tree is None else tree
        return tuple(put_rows(a, index, b, size) for a, b in zip(olds, rows, strict=True))
    if is_tensor(rows):
        tree = rows.new_zeros((size, *rows.shape[1:])) if tree is None else tree.detach().clone()
    elif tree is None:
        tree = allocate((size, *rows.shape[1:]), rows.dtype)
    elif isinstance(tree, dict) or isinstance(rows, dict) or tree.shape[1:] != rows.shape[1:]:
        tree, rows = as_objects(tree), as_objects(rows)
    else:
        tree = tree.astype(np.promote_types(tree.dtype, rows.dtype))
    tree[index] = rows
    return tree


def _like(model: Columns, parts: dict[str, Columns]) -> Columns:
    """A Batch if `model` is one."""
    return parts if isinstance(model, dict) else type(model)(parts)
