"""Columns: an array with one row per env, or a nested dict of such arrays.

A Dict space keeps its keys and a Tuple space gets the keys "0", "1", ... Values that do not stack
become an object array.
"""

import copy
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.errors import UnsupportedSpaceError

Columns = Any
"""Only for what may be any nest of arrays. One array is an `np.ndarray`."""
Path = tuple[str, ...]
ArraySpace = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
"""The spaces whose values are numbers in one shape."""

MAX_DEPTH = 64
VARIABLE = (spaces.Sequence, spaces.Graph, spaces.OneOf)
"""Spaces whose values differ in form, even where those of one step happen not to."""
ANY_TEXT = spaces.Text(2**16, min_length=0, charset=string.printable)
"""What files hold in place of an env's own space of strings, which may be code."""


def children(space: spaces.Space | None) -> dict[str, spaces.Space] | None:
    """The parts of a Dict or Tuple space under their column keys; None for any other space."""
    if isinstance(space, spaces.Dict):
        return {str(key): part for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return {str(position): part for position, part in enumerate(space.spaces)}
    return None


def walk(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, spaces.Space]]:
    """Every leaf of a space with its path. Dict keys are sorted, as their order has no meaning."""
    if len(path) > MAX_DEPTH:
        raise UnsupportedSpaceError(f"The space is more than {MAX_DEPTH} levels deep. Flatten it.")
    parts = children(space)
    if parts is None:
        yield path, space
        return
    for key in sorted(parts) if isinstance(space, spaces.Dict) else parts:
        yield from walk(parts[key], (*path, key))


def pick(columns: Columns, path: Path) -> Any:
    for key in path:
        columns = columns[key]
    return columns


def find(columns: object, path: Path) -> tuple[Path, Any] | None:
    """`path` and what `pick` gives, which may itself be None; or None if the path is not there."""
    found: Columns = columns
    for key in path:
        if not is_nested(found) or key not in found:
            return None
        found = found[key]
    return path, found


def nest(paths: Sequence[Path], values: Sequence[Any]) -> Columns:
    """The inverse of picking each path."""
    if not paths[0]:
        return values[0]
    root: dict[str, Any] = {}
    for path, value in zip(paths, values, strict=True):
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = value
    return root


def replaced(columns: Columns, path: Path, value: Columns) -> Columns:
    """New dicts around the same arrays, but for `value` at `path`."""
    if not path:
        return value
    return {**columns, path[0]: replaced(columns[path[0]], path[1:], value)}


def is_text(space: spaces.Space) -> bool:
    """Whether its values are strings: Text, or a space of an env's own such as MiniGrid's."""
    return space.dtype is not None and space.dtype.kind == "U"


def is_nested(value: object) -> bool:
    """Whether it is a dict or a Batch."""
    kind = type(value)
    return kind is dict or (kind is not np.ndarray and hasattr(kind, "items"))


def entries(value: Columns) -> dict[Any, Any]:
    """A dict or a Batch as a dict. A Batch's key such as "items" hides the method of that name."""
    return value if type(value) is dict else dict(type(value).items(value))


def keyed(value: Any, space: spaces.Space | None) -> Any:
    """A value as envs give it, with its tuples and Batches turned into dicts by column key."""
    parts = children(space)
    if parts is None:
        return value
    if isinstance(space, spaces.Dict) and isinstance(value, np.ndarray | list | tuple):
        if not len(value) or not all(hasattr(row, "keys") for row in value):
            raise TypeError(f"A value of {space} is a dict.")
        return stack([keyed(row, space) for row in value], space)
    # One value of a Tuple is a tuple, so a list of tuples holds rows, unless a part is a tuple too.
    rows = isinstance(value, list) and value and all(type(row) is tuple for row in value)
    if rows and not all(isinstance(part, spaces.Tuple) for part in parts.values()):
        return stack(value, space)
    items = entries(value).items() if hasattr(value, "items") else enumerate(value)
    return {str(key): keyed(item, parts.get(str(key))) for key, item in items}


def as_space(columns: Columns, space: spaces.Space) -> Any:
    """The inverse of `keyed`: the same arrays, in tuples and dicts as the space has them."""
    if (parts := children(space)) is None or not isinstance(columns, dict):
        return columns
    values = [as_space(columns[key], part) for key, part in parts.items()]
    return dict(zip(space, values, strict=True)) if isinstance(space, spaces.Dict) else (*values,)


def tree_map(function: Callable[..., object], tree: Columns, *others: Columns) -> Columns:
    """`function(leaf, *other leaves)` for every leaf of nested dicts or Batches, as dicts."""
    if not is_nested(tree):
        return function(tree, *others)
    return {
        key: tree_map(function, part, *[other[key] for other in others])
        for key, part in entries(tree).items()
    }


def map_parts(function: Callable[[Any], Any], value: Any) -> Any:
    """`tree_map` for a value as envs give it, in which tuples and lists hold parts too."""
    if isinstance(value, Mapping):
        return {key: map_parts(function, part) for key, part in value.items()}
    if type(value) is tuple or type(value) is list:
        return type(value)([map_parts(function, part) for part in value])
    return function(value)


def leaves(tree: object) -> Iterator[Any]:
    """The leaves of nested dicts, in the order of their keys."""
    if type(tree) is dict:
        for part in tree.values():
            yield from leaves(part)
    else:
        yield tree


def leaves_with_paths(tree: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if type(tree) is dict:
        for key, part in tree.items():
            yield from leaves_with_paths(part, (*path, key))
    else:
        yield path, tree


def has_leaves(tree: object) -> bool:
    """Whether it holds an array, and not only keys."""
    return next(leaves(tree), None) is not None


def stack(items: Sequence[Any], space: spaces.Space | None = None) -> Columns:
    """Copy one value per env into columns. The values decide shape and dtype, not the space."""
    first = items[0]
    if type(space) in VARIABLE:
        return _objects(items)
    if type(first) is not np.ndarray:
        if isinstance(space, spaces.Tuple) and isinstance(first, tuple | list):
            items = [dict(enumerate(item)) for item in items]
            first = items[0]
        if isinstance(first, dict):
            keys = first.keys()
            if not all(isinstance(item, dict) and item.keys() == keys for item in items):
                return _objects(items)
            parts = children(space) or {}
            return {
                str(key): stack([item[key] for item in items], parts.get(str(key))) for key in keys
            }
        if not isinstance(first, int | float | np.number | np.bool_ | list | tuple):
            return _objects(items)
    try:
        array = np.array(items)
    except ValueError:  # ragged
        return _objects(items)
    return array if array.dtype.kind in "biufc" else _objects(items)


def _objects(items: Sequence[Any]) -> np.ndarray:
    return object_array([_copied(item) for item in items])


def _copied(value: Any) -> Any:
    """`copy.deepcopy`, several times faster for arrays and graphs."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if type(value) is spaces.GraphInstance:
        return spaces.GraphInstance(*map(_copied, value))
    return copy.deepcopy(value)


def object_array(items: Sequence[Any]) -> np.ndarray:
    """One item per row. NumPy's own constructor would look inside the items."""
    return np.fromiter(items, object, len(items))


def holds_objects(columns: Columns) -> bool:
    """Whether it is one column with an object in each row."""
    return type(columns) is not dict and columns.dtype.hasobject and columns.ndim == 1


def as_objects(columns: Columns) -> np.ndarray:
    """A new object array with one item per row."""
    return object_array(unstack(columns))


def unstack(columns: Columns, space: spaces.Space | None = None) -> list[Any]:
    """One value per env, with dicts and tuples where the space has them."""
    if not isinstance(columns, dict):
        return list(columns)
    parts = children(space) or {}
    keys: list[Any] = list(columns)
    if isinstance(space, spaces.Tuple):
        return list(zip(*(unstack(columns[key], part) for key, part in parts.items()), strict=True))
    rows = zip(*(unstack(columns[key], parts.get(key)) for key in keys), strict=True)
    if isinstance(space, spaces.Dict):
        original = {str(key): key for key in space.spaces}
        keys = [original.get(key, key) for key in keys]
    return [dict(zip(keys, row, strict=True)) for row in rows]


def range_of_choices(space: spaces.Space) -> tuple[np.ndarray, np.ndarray] | None:
    """The first value of each choice, and the one after its last. None if it has no choices."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        start = np.asarray(space.start, np.int64)
        return start, start + (space.n if isinstance(space, spaces.Discrete) else space.nvec)
    return (np.array(0), np.array(2)) if isinstance(space, spaces.MultiBinary) else None
