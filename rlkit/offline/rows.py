"""Nested columns that grow in place, so that reading takes little more memory than the data.

Unlike those of `rlkit.spaces`, these helpers are for columns from a file: they may change them, and
refuse bad ones with a `DatasetError`.
"""

from collections.abc import Iterator

import numpy as np

from rlkit.errors import DatasetError
from rlkit.spaces import Columns, allocate, as_objects, has_leaves, holds_objects, tree_map
from rlkit.spaces.columns import MAX_DEPTH, Path, leaves_with_paths, pick

_ALIKE = ("obs", "obs_next", "act", "rew")
_BLOCK_BYTES = 2**20


def check_depth(columns: object, path: Path = ()) -> None:
    """Refuse columns from a file that are nested too deeply to walk, or hold themselves."""
    if len(path) > MAX_DEPTH + 1:
        raise DatasetError(f"{path[0]!r} is nested more than {MAX_DEPTH} levels deep.")
    for key, part in columns.items() if type(columns) is dict else ():
        check_depth(part, (*path, key))


def put(columns: dict[str, Columns], path: Path, value: object) -> None:
    check_depth(value, path)
    for key in path[:-1]:
        columns = columns.setdefault(key, {})
        if type(columns) is not dict:
            break
    if type(columns) is not dict or path[-1] in columns:
        raise DatasetError(f"{'.'.join(path)!r} is given twice.")
    columns[path[-1]] = value


def pruned(columns: dict[str, Columns]) -> dict[str, Columns]:
    """New dicts around the same arrays, without keys that hold nothing."""
    result: dict[str, Columns] = {}
    for path, array in leaves_with_paths(columns):
        put(result, path, array)
    return result


def form(columns: Columns) -> Columns:
    """The keys and the shape of one row."""
    return tree_map(lambda array: array.shape[1:], columns)


def observation_pairs(columns: dict[str, Columns]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each array of `obs_next`, if there is one, after the same array of `obs`."""
    following = leaves_with_paths(columns.get("obs_next", {}))
    return [(pick(columns["obs"], path), after) for path, after in following]


def blocks(array: np.ndarray) -> Iterator[slice]:
    """Stretches of rows that are small enough to make temporary copies of."""
    step = max(1, _BLOCK_BYTES // max(1, array[:1].nbytes))
    return (slice(start, min(start + step, len(array))) for start in range(0, len(array), step))


def select(columns: dict[str, Columns], index: np.ndarray) -> None:
    """Keep the rows `index`, letting go of each old array before the next one is copied."""
    for key in columns:
        if type(columns[key]) is dict:
            select(columns[key], index)
        else:
            columns[key] = columns[key][index]


class Rows:
    """A key that some rows lack reads zero there, and dtypes widen to hold what comes."""

    def __init__(self) -> None:
        self.count = 0
        self._capacity = 0
        self._columns: dict[str, Columns] = {}
        self._is_borrowed = False

    def append(self, rows: dict[str, Columns], count: int) -> None:
        """The first rows are copied only when more follow, and are never changed."""
        if not self.count:
            self._columns, self._is_borrowed = pruned(rows), True
            self.count = self._capacity = count
            return
        for key in _ALIKE:
            old, new = self._columns.get(key), rows.get(key)
            if old is None or new is None or form(old) == form(new):
                continue
            if not (holds_objects(old) or holds_objects(new)):
                shapes = f"the shape {form(new)}, but earlier rows have {form(old)}"
                raise DatasetError(f"{key!r} has {shapes}.")
        if self.count + count > self._capacity:
            self._resize(self._columns, self.count + count + self.count // 16)
        self._write(self._columns, rows, slice(self.count, self.count + count))
        self.count += count

    def finish(self) -> dict[str, Columns]:
        if self._capacity > self.count:
            self._resize(self._columns, self.count)
        columns, self._columns = self._columns, {}
        return columns

    def _resize(self, columns: dict[str, Columns], capacity: int) -> None:
        for key, old in columns.items():
            if type(old) is dict:
                self._resize(old, capacity)
            elif self._is_borrowed or old.dtype.hasobject:
                columns[key] = allocate((capacity, *old.shape[1:]), old.dtype)
                columns[key][: self.count] = old[: self.count]
            else:
                # The system moves the pages of a large array instead of copying them.
                old.resize((capacity, *old.shape[1:]), refcheck=False)
        if columns is self._columns:
            self._capacity, self._is_borrowed = capacity, False

    def _write(self, columns: dict[str, Columns], rows: dict[str, Columns], span: slice) -> None:
        for key, new in rows.items():
            old = columns.get(key)
            if type(new) is dict:
                if not has_leaves(new):
                    continue
                if old is None or type(old) is dict:
                    self._write(columns.setdefault(key, {}), new, span)
                    continue
            elif old is None:
                old = columns[key] = allocate((self._capacity, *new.shape[1:]), new.dtype)
            if type(old) is dict or type(new) is dict or old.shape[1:] != new.shape[1:]:
                new = as_objects(new)
                old = columns[key] = old if holds_objects(old) else as_objects(old)
            if new.dtype != old.dtype and not np.can_cast(new.dtype, old.dtype):
                old = columns[key] = old.astype(np.promote_types(old.dtype, new.dtype))
            old[span] = new
