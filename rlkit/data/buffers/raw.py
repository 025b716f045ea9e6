"""A buffer's raw columns, as `buffer.obs` shows them: open to writing, but never replaced."""

from typing import Any, NoReturn, Self

import numpy as np

from rlkit.checkpoint import register
from rlkit.data.batch.core import Batch
from rlkit.spaces import Columns, tree_map


def show_rows(columns: Columns, rows: slice) -> Any:
    """Those rows of a column, or of a nested one, in the buffer's own memory."""
    if type(columns) is not dict:
        return columns[rows]
    shown = object.__new__(RawColumns)
    vars(shown).update({key: show_rows(column, rows) for key, column in columns.items()})
    return shown


def refuse_replacement(key: str, shown: object, value: object, outer: str = "") -> None:
    """Let only `buffer.rew *= 2` pass, which changes a column and then assigns it to itself."""
    if shown is None:
        raise AttributeError(
            f"Cannot create the column {key!r} by assignment; pass it to add or set_batch."
        )
    if not _is_same_memory(shown, value):
        raise AttributeError(
            f"Cannot replace the column {key!r}; assign to its rows, as in "
            f"buffer.{outer}{key}[:] = values."
        )


@register
class RawColumns(Batch):
    """A nested column. It is made anew at each access, so a change to its keys would be lost."""

    def __setattr__(self, key: str, value: object) -> None:
        refuse_replacement(key, vars(self).get(key), value, "<column>.")

    def __setitem__(self, index: object, value: object) -> None:
        if isinstance(index, str):
            setattr(self, index, value)
        else:
            super().__setitem__(index, value)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "These are a buffer's own columns, whose keys, length and types only add and "
            "set_batch change. Assign to a column's rows with [:], or work on buffer[:], a copy."
        )

    __delattr__ = __delitem__ = pop = update = cat_ = stack_ = _refuse

    def _overwrite(self, result: Batch) -> Self:
        if _types(self) != _types(result):
            self._refuse()
        return super()._overwrite(result)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy belongs to no buffer.
        return Batch, (), vars(self)


def _is_same_memory(column: object, value: object) -> bool:
    if isinstance(column, Batch) and isinstance(value, Batch):
        ours, theirs = vars(column), vars(value)
        same_keys = ours.keys() == theirs.keys()
        return same_keys and all(_is_same_memory(ours[key], theirs[key]) for key in ours)
    if type(column) is np.ndarray and type(value) is np.ndarray:
        return column.__array_interface__ == value.__array_interface__
    return False


def _types(batch: Batch) -> dict[str, object]:
    return tree_map(lambda array: (array.dtype, array.shape), batch)
